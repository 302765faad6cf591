"""A stand-in for CuPy that counts the bytes copied to the host. It says nothing about speed.

It offers only names that CuPy has, and like CuPy refuses to mix its arrays with NumPy's.
"""

import operator
import sys
import types
from contextlib import contextmanager

import numpy as np

from nbtensor.graph import devices

FUNCTIONS = (
    "abs amax amin concatenate count_nonzero floor isfinite isnan searchsorted sort sum where"
)
METHODS = "any argmax argmin astype reshape sum"
OPERATORS = "and_ eq ge invert le mul ne or_ sub truediv"


class Device:
    id = 1
    current = False

    def get(self):
        return int(self.current)

    def set(self, index):
        self.current = index == self.id


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = None
    copied = 0
    device = Device()
    base = None

    def __init__(self, values):
        self._values = np.asarray(values)
        for name in ("dtype", "itemsize", "nbytes", "ndim", "shape", "size"):
            setattr(self, name, getattr(self._values, name))

    def get(self):
        ndarray.copied += self.nbytes
        return self._values.copy()

    def item(self):
        return self.get().item()

    def __int__(self):
        return int(self.item())

    def __float__(self):
        return float(self.item())

    def __bool__(self):
        return bool(self.item())

    def __len__(self):
        return len(self._values)

    def __repr__(self):
        return repr(self.get())

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __getitem__(self, key):
        return ndarray(self._values[_inner(key)])


def _inner(value):
    if isinstance(value, np.ndarray):
        raise TypeError("A NumPy array was mixed with arrays on the device.")
    if isinstance(value, list | tuple):
        return type(value)(map(_inner, value))
    return value._values if isinstance(value, ndarray) else value


def _kernel(function):
    def run(*args, **kwargs):
        if not ndarray.device.current:
            raise RuntimeError("The array is not on the current device.")
        return ndarray(function(*map(_inner, args), **kwargs))

    return run


for name in METHODS.split():
    setattr(ndarray, name, _kernel(getattr(np.ndarray, name)))
for name in OPERATORS.split():
    setattr(ndarray, f"__{name.rstrip('_')}__", _kernel(getattr(operator, name)))


@contextmanager
def installed(monkeypatch):
    cupy = types.ModuleType("cupy")
    cupy.ndarray = ndarray
    cupy.asarray = lambda values, **options: ndarray(np.asarray(values, **options))
    cupy.cuda = types.SimpleNamespace(
        runtime=types.SimpleNamespace(getDevice=ndarray.device.get, setDevice=ndarray.device.set),
        driver=types.SimpleNamespace(ctxGetCurrent=lambda: 1),
    )
    for name in FUNCTIONS.split():
        setattr(cupy, name, _kernel(getattr(np, name)))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setattr(ndarray, "copied", 0)
        patch.setattr(devices, "USED", set())  # later tests must have used no GPU
        yield cupy
