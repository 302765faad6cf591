"""The stand-in is as strict as it claims, and has nothing that the real CuPy lacks."""

import re
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from cupy_stand_in import cupy, cupyx, genuine

import nbtensor as nbt

needs_cupy = pytest.mark.skipif(not genuine.MODULES, reason="CuPy is not installed.")


def names_in(path, holder):
    for name, value in vars(holder).items():
        if not name.startswith("_"):
            yield f"{path}.{name}"
            if isinstance(value, ModuleType) or value is cupy.ndarray:
                yield from names_in(f"{path}.{name}", value)


@needs_cupy
def test_every_name_is_cupys():
    names = [*names_in("cupy", cupy), *names_in("cupyx", cupyx)]
    assert "cupy.ndarray.reshape" in names and "cupy.linalg.svd" in names
    for name in names:
        genuine.find(name)


@needs_cupy
def test_so_is_every_name_in_the_source_even_on_lines_that_no_test_reaches():
    files = Path(nbt.__file__).parent.rglob("*.py")
    text = "".join(path.read_text("utf-8") for path in files if "display" not in path.parts)
    names = set(re.findall(r"\bxp\.(\w+(?:\.\w+)*)", text))
    assert "add.at" in names
    for name in names:
        genuine.find(f"cupy.{name}")


@needs_cupy
def test_a_keyword_or_a_dtype_that_only_numpy_takes_is_caught():
    x = cupy.asarray([2.0, 1.0])
    for call in (
        lambda: cupy.sort(x, stable=True),
        lambda: x.max(initial=0),
        lambda: cupy.add(x, x, where=True),
        lambda: cupy.fmod(x.astype("longdouble"), 2),
    ):
        with pytest.raises(genuine.NotInCupy):
            call()


def test_host_and_device_do_not_mix():
    x = cupy.arange(3)
    for mix in (np.asarray, lambda x: x + np.ones(3), lambda x: np.ones(3) * x, np.ones(3).dot):
        with pytest.raises(TypeError):
            mix(x)
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="current device"):
        x + 1


def test_it_departs_from_numpy_where_cupy_does():
    x = cupy.asarray([10.0, 20.0, 30.0])
    assert type(x.sum()) is type(x[0]) is cupy.ndarray
    assert x[[4]].tolist() == [20]
    x[[0, 0]] = cupy.asarray([1.0, 2.0])
    assert x[0].item() != 2
    assert np.isnan(cupy.linalg.inv(cupy.zeros((2, 2))).get()).all()
    assert (cupy.asarray(1.0) // 0.1).item() == 10
    with pytest.raises(TypeError):
        cupy.add.at(cupy.zeros(2, "int8"), [0], 1)
