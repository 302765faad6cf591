"""Where image functions and a loader's workers get their random numbers."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import numpy as np

from nbtensor.data import randomness
from nbtensor.mx import util

T = TypeVar("T")

_OF_BATCH: ContextVar[Callable[[], random.Random]] = ContextVar("nbtensor.mx.chance")


def chance() -> Any:
    """What `mx.image` draws from: Python's `random`, but in a worker the batch's own generator."""
    source = _OF_BATCH.get(None)
    return source() if source else random


def numpy_chance() -> Any:
    """The same for the functions that draw from `numpy.random`."""
    return randomness.rng() if _OF_BATCH.get(None) else np.random


def as_worker(key: randomness.Key, function: Callable[[], T]) -> Callable[[], T]:
    """A job for any thread. Its random numbers depend only on `key`."""
    shapes, arrays = util.is_np_shape(), util.is_np_array()

    def prepared() -> T:
        _OF_BATCH.set(cache(lambda: random.Random(repr(key))))
        with util.np_shape(shapes), util.np_array(arrays):
            return function()

    return lambda: randomness.run_keyed(key, prepared)
