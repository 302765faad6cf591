"""Shrinking a whole array to a picture's worth of blocks, losing no NaN or infinity."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nbtensor.display.card.reading import Slab
from nbtensor.display.card.sources import Array, Index, LibraryArray

_MAP_SIDE = 128
_LINE_POINTS = 400

Pair = tuple[int, int]


class BlockReader:
    """Reads the slabs of a matrix into blocks. Only the blocks leave the array's device."""

    def __init__(self, shape: Pair, block: Pair) -> None:
        self.shape, self.block = shape, block
        self._sizes = np.outer(_lengths(shape[0], block[0]), _lengths(shape[1], block[1]))
        self._left_out = np.zeros(self._sizes.shape)
        self.bad = np.zeros(self._sizes.shape, bool)  # holds a NaN or an infinity

    @property
    def empty(self) -> Array:
        """Which blocks hold no good value."""
        return self._left_out >= self._sizes

    def add(self, slab: Slab) -> None:
        if slab.good is not None:
            source = slab.source
            place, counts = self._fold(slab, source.cast(~slab.good, "float32"), source.xp.sum)
            self._left_out[place] += counts
            if slab.masked is not None:
                counts = self._fold(slab, source.cast(slab.bad(), "float32"), source.xp.sum)[1]
            self.bad[place] |= counts > 0

    def _fold(
        self, slab: Slab, values: LibraryArray, reduce: Callable[..., LibraryArray]
    ) -> tuple[tuple[slice, ...], Array]:
        """The blocks that `slab` touches, and its `values` reduced within each."""
        tile = values.reshape(-1, min(slab.size, self.shape[1]))
        place = []
        for axis, start in enumerate(divmod(slab.start, self.shape[1])):
            block = self.block[axis]
            place.append(slice(start // block, (start + tile.shape[axis] - 1) // block + 1))
            if block > 1:
                parts = [reduce(runs, axis + 1) for runs in _runs(tile, axis, start, block)]
                tile = parts[0] if len(parts) == 1 else slab.source.xp.concatenate(parts, axis)
        return tuple(place), slab.source.host(tile).astype(np.float64)


class Means(BlockReader):
    def __init__(self, shape: Pair, block: Pair) -> None:
        super().__init__(shape, block)
        self._shares = np.zeros(self._sizes.shape)  # sums over block sizes, which cannot overflow

    def add(self, slab: Slab) -> None:
        super().add(slab)
        place, sums = self._fold(slab, slab.floats, slab.source.xp.sum)
        self._shares[place] += sums / self._sizes[place] * slab.unit

    def means(self) -> Array:
        """The mean of each block's good values; 0 where it has none."""
        means = self._shares * (self._sizes / np.maximum(self._sizes - self._left_out, 1))
        return np.nan_to_num(means)  # rounding may carry the largest floats over the top


class Extremes(BlockReader):
    def __init__(self, shape: Pair, block: Pair) -> None:
        super().__init__(shape, block)
        self._lows = np.full(self._sizes.shape, np.inf)
        self._highs = -self._lows

    def add(self, slab: Slab) -> None:
        super().add(slab)
        xp = slab.source.xp
        ends = (
            (self._lows, xp.amin, np.minimum, np.inf),
            (self._highs, xp.amax, np.maximum, -np.inf),
        )
        for kept, reduce, merge, loser in ends:
            values = slab.floats
            values = values if slab.good is None else xp.where(slab.good, values, loser)
            place, found = self._fold(slab, values, reduce)
            kept[place] = merge(kept[place], found * slab.unit)

    def ends(self) -> tuple[Array, Array]:
        """The lowest and the highest good value of each block; NaN where it has none."""
        return np.where(self.empty, np.nan, self._lows), np.where(self.empty, np.nan, self._highs)


@dataclass(frozen=True)
class HeatMap:
    """An array laid out as a matrix, its first `split` axes being the rows."""

    split: int
    shape: Pair
    block: Pair
    means: Array  # of each block's good values
    bad: Array  # whether each block holds a NaN or an infinity
    empty: Array  # whether it holds no good value

    def block_of(self, position: int) -> Pair:
        row, column = divmod(position, self.shape[1])
        return row // self.block[0], column // self.block[1]


@dataclass(frozen=True)
class Envelope:
    """A vector as the lowest and highest good value of each run; NaN where a run has none."""

    run: int
    lows: Array
    highs: Array
    bad: Array


class HeatMapReader(Means):
    """Makes the map of an array with several axes."""

    def __init__(self, shape: Index) -> None:
        def sides(split: int) -> Pair:
            return math.prod(shape[:split]), math.prod(shape[split:])

        self._split = min(range(1, len(shape)), key=lambda split: max(sides(split)))
        rows, columns = sides(self._split)
        super().__init__((rows, columns), (-(-rows // _MAP_SIDE), -(-columns // _MAP_SIDE)))

    def picture(self) -> HeatMap:
        return HeatMap(self._split, self.shape, self.block, self.means(), self.bad, self.empty)


class EnvelopeReader(Extremes):
    """Makes the envelope of an array with one long axis."""

    def __init__(self, shape: Index) -> None:
        size = math.prod(shape)
        super().__init__((1, size), (1, -(-size // _LINE_POINTS)))

    def picture(self) -> Envelope:
        lows, highs = self.ends()
        return Envelope(self.block[1], lows[0], highs[0], self.bad[0])


def _lengths(size: int, block: int) -> Array:
    return np.minimum(block, size - np.arange(0, size, block))


def _runs(tile: LibraryArray, axis: int, start: int, block: int) -> list[LibraryArray]:
    """`tile` with `axis` split into (blocks, block): a partial block, whole ones, a partial one."""
    length = tile.shape[axis]
    head = min(length, -start % block)
    tail = head + (length - head) // block * block
    runs = []
    for first, last in ((0, head), (head, tail), (tail, length)):
        if first < last:
            run = min(block, last - first)
            if axis == 0:
                runs.append(tile[first:last].reshape(-1, run, tile.shape[1]))
            else:
                runs.append(tile[:, first:last].reshape(tile.shape[0], -1, run))
    return runs
