"""`mx` gives the answers that real MXNet gave, on a machine with no GPU."""

import pytest
from mx_cases import FOLDER, check, read_cases

import nbtensor.mx as mx
from nbtensor.graph import devices

CASES = [
    pytest.param(case, id=f"{path.stem}/{case['id']}")
    for path in sorted(FOLDER.glob("cases*.jsonl"))
    for case in read_cases(path)
]


@pytest.mark.parametrize("case", CASES)
def test_recorded_case(case, monkeypatch):
    monkeypatch.setattr(devices, "_count_gpus", lambda: 0)
    check(case, mx)
