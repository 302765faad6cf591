"""Where `fit` gets its batches: from arrays, many at a time, or from any iterable, one by one."""

import json
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np

from nbtensor.data.batching import RowOrder, Rows, cast_floats
from nbtensor.data.checks import Columns, as_columns, check_finite, is_table
from nbtensor.data.copying import mapped_file
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import DataError
from nbtensor.training import randomness
from nbtensor.training.logs import log
from nbtensor.training.sampling import Reservoir, random_rows, sample_size, taken

_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 1000, 1 << 20
_CHUNK_BYTES = 16 << 20  # read from a file at a time, unless one batch is more


class Chunk(NamedTuple):
    """Some steps' worth of data. A step's batch is `column[rows]`, for the rows of each run."""

    columns: Columns
    runs: list[Rows]
    sizes: list[int]  # the batch sizes that chunks like this have

    @property
    def steps(self) -> int:
        return sum(map(len, self.runs))

    def part(self, start: int, stop: int) -> "Chunk":
        """The steps from `start` up to `stop`."""
        runs = []
        for rows in self.runs:
            if len(inside := rows[max(start, 0) : max(stop, 0)]):
                runs.append(inside)
            start, stop = start - len(rows), stop - len(rows)
        return self._replace(runs=runs)

    def in_memory(self, dtype: DType) -> "Chunk":
        """With only the rows that it uses, each read once, in the order of the data."""
        wanted = np.concatenate([rows.reshape(-1) for rows in self.runs])
        wanted, places = np.unique(wanted, return_inverse=True)
        columns = [cast_floats(column[wanted], dtype) for column in self.columns]
        parts = np.split(places, np.cumsum([rows.size for rows in self.runs[:-1]], dtype=int))
        runs = [new.reshape(old.shape) for new, old in zip(parts, self.runs, strict=True)]
        return Chunk(columns, runs, self.sizes)


class Feed(Protocol):
    per_epoch: int | None  # None if the data does not tell
    epochs: int  # finished so far
    between_epochs: bool  # `take` has just given None
    columns: Columns | None  # all the data, if it is at hand

    def take(self, steps: int) -> Chunk | None:
        """Data for at most this many steps; None where an epoch turns out to have ended."""

    def sample(self) -> list[Columns]:
        """A bounded part of the data, to measure the model on."""

    def describe(self) -> dict[str, Any]:
        """What tells this data from other data, in words for a message."""

    def position(self) -> dict[str, Any]:
        """How far it has come."""

    def seek(self, position: dict[str, Any], sample: list[Columns]) -> None:
        """Carry on from a `position`, with the sample of that time. It may use random numbers."""


def checked_columns(arrays: Any, what: str, dtype: DType) -> Columns:
    if is_table(arrays):
        raise DataError(
            f"{what} is one {type(arrays).__name__}. Say which column is the target, as in "
            "(table.drop(columns='label'), table['label'])."
        )
    if not isinstance(arrays, tuple | list) or len(arrays) < 2:
        got = f"{len(arrays)} array" if isinstance(arrays, tuple | list) else type(arrays).__name__
        raise DataError(f"{what} must hold inputs and targets, as (X, y), but got {got}.")
    columns = as_columns(arrays, what)
    check_finite(columns, what, dtype)
    return columns


def spaced_rows(columns: Columns, most: int, elements: int) -> Columns:
    """A copy of evenly spaced rows: at most so many, with about so many elements of input."""
    count = sample_size(columns[0], most, elements)
    return taken(columns, np.linspace(0, len(columns[0]) - 1, count).astype(np.int64))


class ArrayFeed:
    between_epochs = False  # its chunks run on from one epoch into the next

    def __init__(
        self, columns: Columns, order: RowOrder, dtype: DType, *, remote: bool = False
    ) -> None:
        """`remote` columns stand for arrays on a cluster, and are only asked for a few rows."""
        self._order, self._dtype = order, dtype
        # A file may be larger than memory, so it is read and converted chunk by chunk.
        self.on_disk = any(mapped_file(column) is not None for column in columns)
        self._columns = (
            columns if self.on_disk or remote else [cast_floats(c, dtype) for c in columns]
        )
        batch_bytes = sum(column.nbytes for column in columns) * order.sizes[0] // len(columns[0])
        self._most_read = max(_CHUNK_BYTES // max(batch_bytes, 1), 1)
        self._sample: list[Columns] = []
        self.columns: Columns | None = self._columns
        self.per_epoch: int | None = order.per_epoch
        self.epochs = self._steps = 0

    def take(self, steps: int) -> Chunk | None:
        steps = min(steps, self._most_read) if self.on_disk else steps
        chunk = Chunk(self._columns, self._order.take(steps), self._order.sizes)
        self._count(self._steps + steps)
        return chunk.in_memory(self._dtype) if self.on_disk else chunk

    def _count(self, steps: int) -> None:
        self._steps, self.epochs = steps, steps // self._order.per_epoch

    def sample(self) -> list[Columns]:
        if not self._sample:
            rows = random_rows(self._columns[0], _SAMPLE_ROWS, _SAMPLE_ELEMENTS)
            self._sample = [[cast_floats(c, self._dtype) for c in taken(self._columns, rows)]]
        return self._sample

    def describe(self) -> dict[str, Any]:
        spaced = spaced_rows(self._columns, _SAMPLE_ROWS, _SAMPLE_ELEMENTS)
        return {
            "the data's shape": " and ".join(str(column.shape) for column in self._columns),
            "the data's fingerprint": _fingerprint([cast_floats(c, self._dtype) for c in spaced]),
            "the batching": str(self._order),
        }

    def position(self) -> dict[str, Any]:
        return {"steps": self._steps, "order": self._order.position()}

    def seek(self, position: dict[str, Any], sample: list[Columns]) -> None:
        self._count(position["steps"])
        self._order.seek(*position["order"])


class IterableFeed:
    """It never reads ahead, as the iterable may look at the model to make its next batch."""

    def __init__(self, source: Iterable[Any], dtype: DType, *, resumable: bool) -> None:
        self._source, self._dtype, self._resumable = source, dtype, resumable
        self._batches: Iterator[Any] = iter(())
        self._count = 0  # batches of the latest epoch
        self._opening: dict[str, Any] = {}  # the random state at its start, and its first batch
        self._latest: str | None = None  # the fingerprint of its latest batch
        self._sample: list[Columns] = []  # of the first epoch, once that is over
        self._reservoir = Reservoir(_SAMPLE_ROWS, _SAMPLE_ELEMENTS)  # until then
        self.columns: Columns | None = None
        self.per_epoch = len(source) if isinstance(source, Sized) else None
        self.epochs = 0
        self.between_epochs = True

    def take(self, steps: int) -> Chunk | None:
        if self.between_epochs:
            self._open()
        if (columns := self._next()) is not None:
            size = len(columns[0])
            return Chunk(columns, [np.arange(size)[None]], [size])
        if not self._count:
            again = f" after {self.epochs} epochs. A generator can be used once only: pass a list"
            raise DataError(
                f"The data gave no batches{again if self.epochs else '. Check how it was made'}."
            )
        self._sample = self.sample()
        self.between_epochs, self.epochs = True, self.epochs + 1
        return None

    def _open(self) -> None:
        self._opening = {"random": randomness.get_state()} if self._resumable else {}
        self._batches, self._count, self.between_epochs = iter(self._source), 0, False
        self._reservoir = Reservoir(_SAMPLE_ROWS, _SAMPLE_ELEMENTS)

    def _next(self) -> Columns | None:
        for batch in self._batches:
            columns = checked_columns(batch, f"Batch {self._count}", self._dtype)
            columns = [cast_floats(column, self._dtype) for column in columns]
            if self._resumable:
                self._latest = _fingerprint(columns)
                self._opening = {"first": self._latest} | self._opening
            if not self._sample:
                self._reservoir.offer(columns)
            self._count += 1
            return columns
        return None

    def sample(self) -> list[Columns]:
        return self._sample or self._reservoir.sample()

    def describe(self) -> dict[str, Any]:
        return {"the batching": f"an iterable of {self.per_epoch or 'uncounted'} batches"}

    def position(self) -> dict[str, Any]:
        counts = {"epochs": self.epochs, "count": self._count}
        return {**counts, "ended": self.between_epochs, "latest": self._latest, **self._opening}

    def seek(self, position: dict[str, Any], sample: list[Columns]) -> None:
        """An iterable cannot be rewound, so the latest epoch is read again up to where it was."""
        earlier = position["epochs"] - position["ended"]
        once_only = isinstance(self._source, Iterator)
        same = self._reopen(position) and self._catch_up(position)
        if not same and earlier and not once_only:
            # It has a state of its own, such as a generator that shuffles. Bring that up to date.
            deque(self._batches, maxlen=0)
            for _ in range(earlier - 1):
                deque(self._source, maxlen=0)
            same = self._reopen(position) and self._catch_up(position)
        if not same:
            log.warning(
                "nbtensor: the data gives other batches than before the checkpoint, so the run "
                "carries on, but not exactly as it would have. Seed what makes the batches."
            )
        if same or not once_only:
            self._catch_up(position)
            if position["ended"]:
                next(self._batches, None)  # it may have something to do at its end
        self._opening = {"random": position["random"], "first": position["first"]}
        # Reading the first epoch again has filled the reservoir, but perhaps with other rows.
        if position["epochs"]:
            self._sample = sample
        elif position.get("latest") != self._latest:
            self._reservoir.adopt(sample)
        self._count, self.epochs = position["count"], position["epochs"]
        self.between_epochs, self._latest = position["ended"], position.get("latest")

    def _reopen(self, position: dict[str, Any]) -> bool:
        """Whether a new epoch starts as that of `position` did."""
        randomness.set_state(position["random"])
        self._open()
        return self._next() is not None and self._opening["first"] == position["first"]

    def _catch_up(self, position: dict[str, Any]) -> bool:
        """Read on to `position`. False if the batch there shows that the data has changed."""

        def random_state() -> str:
            return json.dumps(randomness.get_state(), default=np.ndarray.tolist)

        before = random_state()
        while self._count < position["count"] and self._next() is not None:
            pass
        # A batch from a global generator proves nothing, as the steps drew from it in between.
        return position.get("latest") in (None, self._latest) or random_state() != before


def _fingerprint(columns: Columns) -> str:
    """It does not depend on the dtypes, or on the byte order."""
    total = 0
    for column in columns:
        with np.errstate(over="ignore"):
            total = zlib.crc32(column.astype("<f4").tobytes(), total)
    return f"{total:08x}"
