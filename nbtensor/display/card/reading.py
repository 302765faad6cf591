"""Reading an array of any size and layout in bounded memory."""

import math
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from nbtensor.display.card.sources import Array, ArraySource, Index, LibraryArray

A = TypeVar("A", Array, ArraySource)


class Slab:
    """A stretch of an array's values in C order, and the few facts that every reader needs.

    A value is good if it is finite and not masked. `good` is None where all are.
    """

    def __init__(self, source: ArraySource, start: int) -> None:
        self.source, self.start, self.size = source, start, source.size
        self.values, self.masked = source.flat()
        self.good: LibraryArray | None = None
        self.count = self.size  # of good values
        self._find_extremes(self.values)
        # A NaN or an infinity would be an extreme, so a clean slab needs no further look.
        if self.masked is not None or not (math.isfinite(self.low) and math.isfinite(self.high)):
            self._set_aside()
        floats = source.floats(self.values)
        if self.good is not None:
            floats = source.xp.where(self.good, floats, 0)
        largest = float(max(abs(self.low), abs(self.high)))
        reach = 1e12 if floats.itemsize == 4 else 1e100
        self.unit = largest if largest and not 1 / reach < largest < reach else 1.0
        # In units that let no sum or square overflow or vanish, and 0 where a value is not good.
        self.floats = floats if self.unit == 1 else floats / self.unit

    def first(self, chosen: LibraryArray) -> int:
        """The place in this slab of the first value that is `chosen`."""
        return int(self.source.cast(chosen, "uint8").argmax())

    def bad(self) -> LibraryArray:
        """Which values are NaN or infinite. Only for a slab that is not all good."""
        assert self.good is not None
        return ~self.good if self.masked is None else ~(self.good | self.masked)

    def _find_extremes(self, values: LibraryArray) -> None:
        self.low_at, self.high_at = int(values.argmin()), int(values.argmax())
        self.low, self.high = values[self.low_at].item(), values[self.high_at].item()

    def _set_aside(self) -> None:
        xp = self.source.xp
        good = xp.isfinite(self.values)
        self.good = good = good if self.masked is None else good & ~self.masked
        self.count = int(xp.count_nonzero(good))
        if self.count == 0:
            self.low = self.high = 0
            return
        first = self.first(good)  # a good value stands in for the others
        self._find_extremes(xp.where(good, self.values, self.values[first]))
        self.low_at, self.high_at = max(self.low_at, first), max(self.high_at, first)


def slabs(source: ArraySource, first: int = 0) -> Iterator[Slab]:
    """The slabs from the one that holds position `first`.

    However the axes are split into rows and columns, a slab is whole rows or part of one row.
    """
    start = 0
    for part in _split(source, source.slab_size):
        if start + part.size > first:
            yield Slab(part, start)
        start += part.size


def _split(source: ArraySource, most: int) -> Iterator[ArraySource]:
    if source.size <= most:
        yield source
    elif step := most // (source.size // source.shape[0]):
        for first in range(0, source.shape[0], step):
            yield source[slice(first, first + step),]
    else:
        for row in range(source.shape[0]):
            yield from _split(source[row,], most)


def real(values: Array) -> Array:
    """What is tinted: the values, or the sizes of complex ones."""
    if values.dtype.kind == "c":
        sizes: Array = np.abs(values.astype(np.complex128))
        return sizes
    return values.astype(np.float64, copy=False)


def all_whole(values: Array) -> bool:
    """Whether no finite value has a fractional part."""
    finite = values[np.isfinite(values)]
    return bool((finite == np.floor(finite)).all())


def sample(array: A, limit: int) -> tuple[A, Index]:
    """A view of at most `limit` evenly spaced values, and its step along each axis."""
    steps = [1] * array.ndim
    sizes = list(array.shape)
    if math.prod(sizes) <= limit:
        return array, tuple(steps)
    while math.prod(sizes) > limit:
        axis = sizes.index(max(sizes))
        # An odd step does not lock on to data that alternates.
        steps[axis] = (steps[axis] + steps[axis] // 4 + 1) | 1
        sizes[axis] = -(-array.shape[axis] // steps[axis])
    return array[tuple(slice(None, None, step) for step in steps)], tuple(steps)


def index_of(position: int, shape: Index) -> Index:
    """The index of the value at `position` in C order."""
    return tuple(int(i) for i in np.unravel_index(position, shape))
