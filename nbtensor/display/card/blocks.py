"""Shrinking a whole array to a picture's worth of blocks, losing no NaN or infinity."""

import math
from dataclasses import dataclass

import numpy as np

from nbtensor.display.card.reading import Array, Index, pieces

_MAP_SIDE = 128
_LINE_POINTS = 400


@dataclass(frozen=True)
class Map:
    """An array laid out as a matrix, its first `split` axes being the rows."""

    split: int
    shape: tuple[int, int]
    block: tuple[int, int]
    means: Array  # of each block's finite values
    bad: Array  # whether each block holds a NaN or an infinity

    def block_of(self, position: int) -> tuple[int, int]:
        row, column = divmod(position, self.shape[1])
        return row // self.block[0], column // self.block[1]


@dataclass(frozen=True)
class Line:
    """A vector as the lowest and highest finite value of each run; NaN where a run has none."""

    run: int
    lows: Array
    highs: Array
    bad: Array


def shrink_to_map(array: Array, largest: float) -> Map:
    """The block means of an array with several axes, whose finite values reach `largest`."""
    split = _squarest_split(array.shape)
    rows, columns = math.prod(array.shape[:split]), math.prod(array.shape[split:])
    block = -(-rows // _MAP_SIDE), -(-columns // _MAP_SIDE)
    heights, widths = _lengths(rows, block[0]), _lengths(columns, block[1])
    sums = np.zeros((len(heights), len(widths)))
    bad = np.zeros_like(sums)
    unit = float(largest) or 1.0  # so that no sum overflows
    for start, piece in pieces(array):
        tile = (piece / unit).reshape(-1, min(piece.size, columns))
        corner = divmod(start, columns)
        good = np.isfinite(tile)
        if not good.all():
            _add_blocks(bad, (~good).astype(np.float64), corner, block)
            tile[~good] = 0
        _add_blocks(sums, tile, corner, block)
    means = sums / np.maximum(np.outer(heights, widths) - bad, 1) * unit
    return Map(split, (rows, columns), block, means, bad > 0)


def shrink_to_line(array: Array) -> Line:
    """The envelope of an array with one long axis."""
    run = -(-array.size // _LINE_POINTS)
    lows = np.full(-(-array.size // run), np.nan)
    highs, bad = lows.copy(), np.zeros(len(lows), bool)
    for start, piece in pieces(array):
        cuts, runs = _cuts(start, piece.size, run)
        good = np.isfinite(piece)
        finite = np.where(good, piece, np.nan)  # fmin and fmax pass over NaN
        lows[runs] = np.fmin(lows[runs], np.fmin.reduceat(finite, cuts))
        highs[runs] = np.fmax(highs[runs], np.fmax.reduceat(finite, cuts))
        bad[runs] |= ~np.logical_and.reduceat(good, cuts)
    return Line(run, lows, highs, bad)


def _squarest_split(shape: Index) -> int:
    def longer_side(split: int) -> int:
        return max(math.prod(shape[:split]), math.prod(shape[split:]))

    return min(range(1, len(shape)), key=longer_side)


def _lengths(size: int, block: int) -> Array:
    return np.minimum(block, size - np.arange(0, size, block))


def _cuts(start: int, length: int, block: int) -> tuple[Array, slice]:
    """Where blocks begin within a stretch of values, and which blocks those are."""
    first, last = start // block, (start + length - 1) // block
    return np.maximum(np.arange(first, last + 1) * block - start, 0), slice(first, last + 1)


def _add_blocks(totals: Array, tile: Array, corner: Index, block: Index) -> None:
    row_cuts, rows = _cuts(corner[0], tile.shape[0], block[0])
    column_cuts, columns = _cuts(corner[1], tile.shape[1], block[1])
    totals[rows, columns] += np.add.reduceat(np.add.reduceat(tile, column_cuts, 1), row_cuts)
