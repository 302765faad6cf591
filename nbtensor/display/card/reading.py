"""Reading an array of any size and layout in bounded memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Index = tuple[int, ...]

PIECE = 1 << 16  # values read at a time: few enough to stay in the cache


def pieces(array: Array) -> Iterator[tuple[int, Array]]:
    """The values in C order as flat real pieces, each with the position of its first value.

    However the axes are later split into rows and columns, a piece is either whole rows or part
    of one row.
    """
    start = 0
    for piece in _split(array):
        yield start, real(piece.reshape(-1))
        start += piece.size


def _split(array: Array) -> Iterator[Array]:
    if array.size <= PIECE:
        yield array
    elif step := PIECE // (array.size // len(array)):
        for first in range(0, len(array), step):
            yield array[first : first + step]
    else:
        for part in array:
            yield from _split(part)


def real(values: Array) -> Array:
    """What is measured and tinted: the values, or the sizes of complex ones."""
    if values.dtype.kind == "c":
        sizes: Array = np.abs(values.astype(np.complex128))
        return sizes
    if values.dtype.kind == "b":
        return values.astype(np.uint8)
    return values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values


def all_whole(values: Array) -> bool:
    """Whether no finite value has a fractional part."""
    finite = values[np.isfinite(values)]
    return bool((finite == np.floor(finite)).all())


def sample(array: Array, limit: int) -> tuple[Array, Index]:
    """A view of at most `limit` evenly spaced values, and its step along each axis."""
    steps = [1] * array.ndim
    sizes = list(array.shape)
    while math.prod(sizes) > limit:
        axis = sizes.index(max(sizes))
        # An odd step does not lock on to data that alternates.
        steps[axis] = (steps[axis] + steps[axis] // 4 + 1) | 1
        sizes[axis] = -(-array.shape[axis] // steps[axis])
    return array[tuple(slice(None, None, step) for step in steps)], tuple(steps)


def index_of(position: int, shape: Index) -> Index:
    """The index of the value at `position` in C order."""
    return tuple(int(i) for i in np.unravel_index(position, shape))
