"""What loaders and image functions share: arrays from NumPy values, and random numbers."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.data import randomness
from nbtensor.mx import util
from nbtensor.mx.arrays import BaseArray, array_kind
from nbtensor.mx.context import Context, as_context, device_of


def from_numpy(values: NDArray[Any], ctx: Context | None = None) -> Any:
    """An array of the kind in use, which keeps the dtype and takes over the memory of `values`."""
    return _made(array_kind(), values, as_context(ctx))


def like(model: BaseArray, values: NDArray[Any]) -> Any:
    """The same, but of the kind and in the context of an operator's input."""
    return _made(type(model), values, model._ctx._of_results)


def _made(kind: type[BaseArray], values: NDArray[Any], ctx: Context) -> BaseArray:
    return kind._wrap(
        asarray(np.require(values, requirements=["C", "W"]), device=device_of(ctx)), ctx
    )


def delivered(result: Any, out: Any) -> Any:
    """An operator's result, by way of its `out=` argument if it was given one."""
    return result if out is None else result.copyto(out)


T = TypeVar("T")

_BATCH_RNG: ContextVar[Callable[[], random.Random]] = ContextVar("nbtensor.mx.batch_rng")


def python_rng() -> Any:
    """What `mx.image` draws from: Python's `random`, but in a worker the batch's own generator."""
    source = _BATCH_RNG.get(None)
    return source() if source else random


def numpy_rng() -> Any:
    """The same for the functions that draw from `numpy.random`."""
    return randomness.rng() if _BATCH_RNG.get(None) else np.random


def as_worker(key: randomness.Key, function: Callable[[], T]) -> Callable[[], T]:
    """A job for any thread. Its random numbers depend only on `key`."""
    shapes, arrays = util.is_np_shape(), util.is_np_array()

    def prepared() -> T:
        _BATCH_RNG.set(cache(lambda: random.Random(repr(key))))
        with util.np_shape(shapes), util.np_array(arrays):
            return function()

    return lambda: randomness.run_keyed(key, prepared)
