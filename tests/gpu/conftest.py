"""Every test that takes `gpu` runs twice: on the stand-in for CuPy, and on a real GPU if any."""

import sys
from pathlib import Path

import cupy_stand_in
import pytest
from cupy_stand_in import kernels

import nbtensor as nbt
from nbtensor import ops
from nbtensor.graph import devices
from nbtensor.graph.errors import DeviceError

# The cases of the CPU's tests serve here too.
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("compiler", "nn")]
ops.load_all()


@pytest.fixture
def stand_in(monkeypatch):
    """The make-believe machine, with its CuPy in the place of the real one."""
    monkeypatch.setitem(sys.modules, "cupy", cupy_stand_in.cupy)
    monkeypatch.setitem(sys.modules, "cupyx", cupy_stand_in.cupyx)
    monkeypatch.setattr(devices, "_GPUS", {})
    yield cupy_stand_in.machine
    assert cupy_stand_in.machine.current == 0, "the user's current device was left changed"


@pytest.fixture(params=["stand-in", pytest.param("hardware", marks=pytest.mark.gpu)])
def gpu(request):
    """The last GPU. If there are several it is not the current one, which is the harder case."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    try:
        nbt.gpu()
    except DeviceError as error:
        pytest.skip(str(error))
    return nbt.gpus()[-1]


@pytest.fixture
def cuda(gpu):
    """A GPU that can run generated kernels."""
    if sys.modules["cupy"] is cupy_stand_in.cupy and kernels.COMPILER is None:
        pytest.skip("The stand-in runs kernels through a C++ compiler, and there is no `c++`.")
    return gpu
