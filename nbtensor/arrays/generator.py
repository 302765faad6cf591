"""The state of the random generator: a seed, and how many draws each stream has made."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.modes import MODE
from nbtensor.arrays.tensor import Tensor, wrap
from nbtensor.graph.devices import Device, move
from nbtensor.graph.dtypes import float32, int64, uint64
from nbtensor.ops.random import GOLDEN, MIX64, random_key, uniform, words

SMALL = 128  # elements
_SHEET = 32  # draws
_LOW_64 = 2**64 - 1

# They are tensors so that compiled code reads and advances them like any other state.
_seed = np.array(int.from_bytes(os.urandom(8)), uint64)
_draws = np.zeros((), uint64)
_SEED, _DRAWS = wrap(_seed), wrap(_draws)
# Shuffling counts its own draws, so the order of the data does not depend on the model.
_shuffles = np.zeros((), uint64)
_lock = threading.Lock()

State = tuple[int, int, int]


def get_state() -> State:
    return int(_seed), int(_draws), int(_shuffles)


def set_state(state: State) -> None:
    with _lock:
        _seed[...], _draws[...], _shuffles[...] = state


@contextmanager
def preserved() -> Iterator[None]:
    """Put the generator back as it was after the block."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)


def next_key(device: Device) -> Tensor:
    """The key of a new draw."""
    if trace := MODE.get().trace:
        with trace.drawing():
            key: Tensor = random_key(_SEED, _DRAWS)
            _DRAWS[...] = _DRAWS + 1
        return key.to(device)
    seed, draw = _next_draw()
    # This is `random_key` on Python's integers, which are quicker than arrays of one element.
    number = _mixed(_mixed(seed + GOLDEN) + draw * GOLDEN)
    return wrap(move(np.array(number, uint64), device))


def _next_draw() -> tuple[int, int]:
    with _lock:
        seed, draw = _seed.item(), _draws.item()
        _draws[()] = draw + 1
    return seed, draw


def small_draw(count: int) -> NDArray[np.float32]:
    """The next draw of up to `SMALL` float32 in [0, 1): what the op `uniform` would give."""
    seed, draw = _next_draw()
    numbers: NDArray[np.float32] = _sheet(seed, draw // _SHEET)[draw % _SHEET, :count]
    return numbers.copy()


@lru_cache(maxsize=1)
def _sheet(seed: int, number: int) -> NDArray[np.float32]:
    """The starts of several draws in a row, which NumPy computes in little more time than one."""
    draws = np.arange(_SHEET, dtype=uint64) + number * _SHEET
    keys = random_key(np.array(seed, uint64), draws)
    return uniform(keys, shape=(SMALL,), dtype=float32)


def _mixed(x: int) -> int:
    for shift, factor in MIX64:
        x &= _LOW_64
        x = (x ^ x >> shift) * factor
    return x & _LOW_64


def _shuffle_words(draws: int, count: int) -> NDArray[Any]:
    with _lock:
        numbers = np.arange(draws, dtype=uint64) + _shuffles
        _shuffles[...] = _shuffles + draws
    wide: NDArray[Any] = words(np, random_key(~_seed, numbers), count).astype(uint64)
    return wide


def permutation(count: int) -> NDArray[np.int64]:
    """The numbers below `count` in random order, from the shuffling stream."""
    return permutations(count, 1)[0]


def permutations(count: int, draws: int) -> NDArray[np.int64]:
    """What so many calls of `permutation` would give, one in each row."""
    tagged = _shuffle_words(draws, count) << 32 | np.arange(count, dtype=uint64)
    tagged.sort()
    return (tagged & 0xFFFFFFFF).view(int64)


def choices(count: int, draws: int, each: int) -> NDArray[np.int64]:
    """(draws, each) numbers below `count`, from the shuffling stream. Each row is one draw."""
    return (_shuffle_words(draws, each) * count >> 32).view(int64)
