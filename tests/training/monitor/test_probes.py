"""Which snapshots of a run are kept."""

import numpy as np
import pytest

from nbtensor.training.monitor.probes import FRAMES, Snapshots


@pytest.mark.parametrize("total", [5, 100, 3000, 7001])
def test_a_whole_run_keeps_the_evenly_spaced_steps(total):
    snapshots = Snapshots(total)
    for step in range(total + 1):
        snapshots.add(step, None)
        assert len(snapshots.items) <= 2 * FRAMES + 1
    evenly_spaced = sorted({-(-total * number // FRAMES) for number in range(1, FRAMES + 1)})
    assert [step for step, _ in snapshots.items] == [0, *evenly_spaced]


@pytest.mark.parametrize("total", [None, 10**6])
def test_the_snapshots_of_a_run_cut_short_are_still_full_and_even(total):
    snapshots = Snapshots(total)
    for step in range(5000):
        snapshots.add(step, None)
    gaps = np.diff([step for step, _ in snapshots.items])
    assert len(gaps) >= FRAMES and np.ptp(gaps[:-1]) <= 1 and gaps.sum() == 4999
