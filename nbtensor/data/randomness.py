"""Random numbers for augmentation. Each batch has its own, whoever loads it and whenever."""

from collections.abc import Callable
from contextvars import Context, ContextVar
from functools import cache
from typing import TypeVar

import numpy as np

from nbtensor.core import generator

T = TypeVar("T")
Key = tuple[int, ...]

_SOURCE: ContextVar[Callable[[], "np.random.Generator"]] = ContextVar("nbtensor.data.rng")


def rng() -> "np.random.Generator":
    """The NumPy generator to draw from in a dataset or a transform. `nbt.random.seed` seeds it.

    In a loader it belongs to the batch being made. Elsewhere each call gives a new one.
    """
    source = _SOURCE.get(None)
    return source() if source else np.random.default_rng(new_key())


def current_key() -> Key:
    """Where the shuffling stream stands."""
    seed, _, shuffles = generator.get_state()
    return seed, shuffles


def new_key() -> Key:
    generator.permutation(1)  # moves the stream on
    return current_key()


def run_keyed(key: Key, function: Callable[[], T]) -> T:
    """Call `function` with the generators of this key, and outside any `record()` of the caller."""
    context = Context()
    context.run(_SOURCE.set, cache(lambda: np.random.default_rng(key)))
    context.run(generator.CURRENT.set, generator.Generator(generator.seeded_by(key)))
    return context.run(function)
