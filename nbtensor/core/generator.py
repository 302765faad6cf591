"""The state of the random generator: a seed, and how many draws each stream has made."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.core.modes import MODE
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import Device, move
from nbtensor.graph.dtypes import float32, int64, uint64
from nbtensor.graph.locks import fork_safe
from nbtensor.ops.random import GOLDEN, MIX64, random_key, uniform, words

SMALL = 128  # elements
_BLOCK = 32  # draws
_LOW_64 = 2**64 - 1

State = tuple[int, int, int]


class Generator:
    """The process has one. Work that goes on beside other code has its own: see `using`."""

    def __init__(self, state: State = (0, 0, 0)) -> None:
        # Shuffling counts its own draws, so the order of the data does not depend on the model.
        self.seed, self.draws, self.shuffles = (np.array(n, uint64) for n in state)
        # As tensors, so that compiled code reads and advances them like any other state.
        self.tensors = wrap(self.seed), wrap(self.draws)

    def follow(self, other: "Generator") -> None:
        """Draw next what `other` would."""
        for own, tensor in zip(self.tensors, other.tensors, strict=True):
            own._storage.opened()[...] = tensor._data


SHARED = Generator((int.from_bytes(os.urandom(8)), 0, 0))
CURRENT: ContextVar[Generator] = ContextVar("nbtensor.generator", default=SHARED)
_lock = fork_safe(threading.Lock())


def get_state() -> State:
    own = CURRENT.get()
    return int(own.seed), int(own.draws), int(own.shuffles)


def set_state(state: State) -> None:
    own = CURRENT.get()
    with _lock:
        own.seed[...], own.draws[...], own.shuffles[...] = state


@contextmanager
def using(generator: Generator) -> Iterator[None]:
    """Draw from, and seed, only this generator in the block."""
    token = CURRENT.set(generator)
    try:
        yield
    finally:
        CURRENT.reset(token)


def seeded_by(numbers: Iterable[int]) -> State:
    """The start of a sequence that has nothing in common with that of any other numbers."""
    seed = 0
    for number in numbers:
        seed = _mixed((seed ^ number) + GOLDEN)
    return seed, 0, 0


def split() -> Generator:
    """A generator that carries on from here. The current one goes on with other numbers."""
    state = get_state()
    set_state(seeded_by(state))
    return Generator(state)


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
        # In a static graph they only stand for the variables that each session has.
        seeds, draws = (SHARED if trace.defines_graph else CURRENT.get()).tensors
        with trace.drawing():
            key: Tensor = random_key(seeds, draws)
            draws[...] = draws + 1
        return key.to(device)
    seed, draw = _next_draw()
    # This is `random_key` on Python's integers, which are quicker than arrays of one element.
    number = _mixed(_mixed(seed + GOLDEN) + draw * GOLDEN)
    return wrap(move(np.array(number, uint64), device))


def _next_draw() -> tuple[int, int]:
    own = CURRENT.get()
    with _lock:
        seed, draw = own.seed.item(), own.draws.item()
        own.draws[()] = draw + 1
    return seed, draw


def small_draw(count: int) -> NDArray[np.float32]:
    """The next draw of up to `SMALL` float32 in [0, 1): what the op `uniform` would give."""
    seed, draw = _next_draw()
    numbers: NDArray[np.float32] = _block_of_draws(seed, draw // _BLOCK)[draw % _BLOCK, :count]
    return numbers.copy()


@lru_cache(maxsize=8)
def _block_of_draws(seed: int, number: int) -> NDArray[np.float32]:
    """The starts of several draws in a row, which NumPy computes in little more time than one."""
    draws = np.arange(_BLOCK, dtype=uint64) + number * _BLOCK
    keys = random_key(np.array(seed, uint64), draws)
    return uniform(keys, shape=(SMALL,), dtype=float32)


def _mixed(x: int) -> int:
    for shift, factor in MIX64:
        x &= _LOW_64
        x = (x ^ x >> shift) * factor
    return x & _LOW_64


def _shuffle_words(draws: int, count: int) -> NDArray[Any]:
    own = CURRENT.get()
    with _lock:
        numbers = np.arange(draws, dtype=uint64) + own.shuffles
        own.shuffles[...] = own.shuffles + draws
    wide: NDArray[Any] = words(np, random_key(~own.seed, numbers), count).astype(uint64)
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
