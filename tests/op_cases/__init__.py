"""Example calls of every op, each with NumPy's answer. Every module here adds its `CASES`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Case:
    op: str  # the op in the table that `call` must use
    call: Callable  # on tensors; returns one or a tuple
    reference: Callable  # the same on NumPy arrays, written without nbtensor
    inputs: tuple[Callable, ...]  # each takes a NumPy generator and returns an array
    smooth: bool = True  # whether finite differences apply at such inputs

    def draw(self, dtype=np.float64, seed=0):
        rng = np.random.default_rng(seed)
        arrays = [np.asarray(make(rng)) for make in self.inputs]
        return [a.astype(dtype) if a.dtype.kind == "f" else a for a in arrays]


def case(op, call, reference, *inputs, smooth=True):
    """`reference=None` means that the same code runs on NumPy arrays."""
    return Case(op, call, reference or call, inputs, smooth)


def real(*shape):
    return lambda rng: rng.normal(size=shape)


def between(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def positive(*shape):
    return between(0.5, 3, *shape)


def whole(low, high, *shape):
    return lambda rng: rng.integers(low, high, shape)


def mask(*shape):
    return lambda rng: rng.random(shape) < 0.5


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def all_cases():
    modules = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return [c for name in modules for c in importlib.import_module(f"{__name__}.{name}").CASES]
