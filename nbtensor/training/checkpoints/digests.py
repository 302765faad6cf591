"""Telling data apart without keeping it. Checkpoints hold these numbers, so they never change."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.checks import Columns
from nbtensor.graph.dtypes import DType

_BLOCK = 1 << 18  # elements at a time, so that a memory-mapped array is never held whole


def of_rows(columns: Columns, floats: DType, first: int | None = None) -> int:
    """A checksum of the rows as training sees them. Those of the parts of some data add up.

    The order of the rows counts only if `first`, the number of the first one, is given.
    """
    count, sums = len(columns[0]), []
    step = max(_BLOCK * count // max(sum(column.size for column in columns), 1), 1)
    for start in range(0, count, step):
        hashes = np.zeros(size := min(step, count - start), np.uint64)
        if first is not None:
            hashes += _mixed(np.arange(size, dtype=np.uint64) + np.uint64(first + start))
        for column in columns:
            # Platforms differ in their default integer.
            dtype = floats if column.dtype.kind == "f" else column.dtype
            dtype = np.dtype(np.int64) if dtype.kind in "iu" and dtype.itemsize > 1 else dtype
            block = np.ascontiguousarray(column[start : start + step], dtype).reshape(size, -1)
            words = block.view(f"u{min(dtype.itemsize, 4)}")
            hashes = _mixed(hashes + np.einsum("ij,j", words, _factors(words.shape[1])))
        sums.append(int(hashes.sum()))
    return total(sums)


def total(checksums: Iterable[int]) -> int:
    return sum(checksums) % 2**64


def fractions(count: int) -> NDArray[np.float64]:
    """Fixed numbers between 0 and 1, with no pattern."""
    return np.resize(_factors(65521) / 2.0**64, count)


@lru_cache(maxsize=8)
def _factors(count: int) -> NDArray[np.uint64]:
    return _mixed(np.arange(count, dtype=np.uint64)) | np.uint64(1)


def _mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for _ in range(3):
        words = (words + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        words ^= words >> np.uint64(31)
    return words
