"""Every test that takes `gpu` runs twice: on the stand-in for CuPy, and on a real GPU if any."""

import sys
from pathlib import Path

import cupy_stand_in
import pytest
from cupy_stand_in import cublas, kernels

import nbtensor as nbt
from nbtensor import ops
from nbtensor.compiler import eager
from nbtensor.core import on_gpu
from nbtensor.graph import devices
from nbtensor.graph.errors import DeviceError

# The cases of the CPU's tests serve here too.
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("compiler", "nn")]
ops.load_all()


@pytest.fixture(autouse=True)
def _seeded():
    """`make test-gpu` leaves out the conftest above this one, and all that it imports."""
    nbt.random.seed(0)


@pytest.fixture
def stand_in(monkeypatch):
    """The make-believe machine, with its CuPy in the place of the real one."""
    monkeypatch.setitem(sys.modules, "cupy", cupy_stand_in.cupy)
    monkeypatch.setitem(sys.modules, "cupyx", cupy_stand_in.cupyx)
    monkeypatch.setattr(devices, "_GPUS", {})
    monkeypatch.setattr(devices, "USED", set())
    monkeypatch.setattr("nbtensor.compiler.backends.cuda.cublas.library", lambda: cublas)
    monkeypatch.setattr(eager, "_programs", type(eager._programs)(2048))
    # Starting a C++ compiler for every op would take too long: see `fused`.
    monkeypatch.setattr(on_gpu, "program_for", lambda *_: None)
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


@pytest.fixture
def fused(cuda, monkeypatch):
    """A GPU whose eager ops run as generated kernels, as they always do on hardware."""
    monkeypatch.setattr(on_gpu, "program_for", eager.program_for)
    return cuda


@pytest.fixture(params=[False, True], ids=["own products", "cuBLAS"])
def products_of_any_size(request, monkeypatch):
    """The second time, even tiny products go to cuBLAS, and larger copies are made in pieces."""
    if request.param:
        for name, value in (("SMALLEST", 0), ("NARROWEST", 2), ("LARGEST_COPY", 500)):
            monkeypatch.setattr(f"nbtensor.compiler.backends.cuda.products.{name}", value)
