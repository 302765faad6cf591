"""Where `fit` gets its batches: from arrays, many at a time, or from any iterable, one by one."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np

from nbtensor.data.batching import RowOrder, Rows, cast_floats
from nbtensor.data.checks import Columns, as_columns, check_finite
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import DataError


class Chunk(NamedTuple):
    """Some steps' worth of data. A step's batch is `column[rows]`, for the rows of each run."""

    columns: Columns
    runs: list[Rows]
    sizes: list[int]  # the batch sizes that chunks like this have


class Feed(Protocol):
    per_epoch: int | None  # None if the data does not tell
    epochs: int  # finished so far
    columns: Columns | None  # all the data, if it is at hand

    def take(self, steps: int) -> Chunk | None:
        """Data for at most this many steps; None where an epoch turns out to have ended."""


def checked_columns(arrays: Any, what: str, dtype: DType) -> Columns:
    if not isinstance(arrays, tuple | list) or len(arrays) < 2:
        got = f"{len(arrays)} array" if isinstance(arrays, tuple | list) else type(arrays).__name__
        raise DataError(f"{what} must hold inputs and targets, as (X, y), but got {got}.")
    columns = as_columns(arrays, what)
    check_finite(columns, what, dtype)
    return columns


class ArrayFeed:
    def __init__(self, columns: Columns, order: RowOrder, dtype: DType) -> None:
        self._order, self._dtype = order, dtype
        # A file may be larger than memory, so it is read and converted chunk by chunk.
        self._on_disk = any(isinstance(column, np.memmap) for column in columns)
        self._columns = columns if self._on_disk else [cast_floats(c, dtype) for c in columns]
        self.columns: Columns | None = self._columns
        self.per_epoch: int | None = order.per_epoch
        self.epochs = self._steps = 0

    def take(self, steps: int) -> Chunk | None:
        columns, runs = self._columns, self._order.take(steps)
        self._steps += steps
        self.epochs = self._steps // self._order.per_epoch
        if self._on_disk:
            wanted = np.concatenate([rows.reshape(-1) for rows in runs])
            columns = [cast_floats(column[wanted], self._dtype) for column in columns]
            places = np.split(np.arange(len(wanted)), np.cumsum([rows.size for rows in runs[:-1]]))
            runs = [new.reshape(old.shape) for new, old in zip(places, runs, strict=True)]
        return Chunk(columns, runs, self._order.sizes)


class IterableFeed:
    """It never reads ahead, as the iterable may look at the model to make its next batch."""

    def __init__(self, source: Iterable[Any], dtype: DType) -> None:
        self._source, self._dtype = source, dtype
        self._batches: Iterator[Any] | None = None
        self._count = 0
        self.columns: Columns | None = None
        self.per_epoch = len(source) if isinstance(source, Sized) else None
        self.epochs = 0

    def take(self, steps: int) -> Chunk | None:
        if self._batches is None:
            self._batches, self._count = iter(self._source), 0
        for batch in self._batches:
            columns = checked_columns(batch, f"Batch {self._count}", self._dtype)
            self._count += 1
            size = len(columns[0])
            return Chunk(
                [cast_floats(c, self._dtype) for c in columns], [np.arange(size)[None]], [size]
            )
        if not self._count:
            again = f" after {self.epochs} epochs. A generator can be used once only: pass a list"
            raise DataError(
                f"The data gave no batches{again if self.epochs else '. Check how it was made'}."
            )
        self._batches, self.epochs = None, self.epochs + 1
        return None
