"""Where `fit` gets its batches: from arrays, many at a time, or from any iterable, one by one."""

import json
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, suppress
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.batching import RowOrder, Rows, cast_floats, is_columns
from nbtensor.data.checks import Columns, as_columns, check_finite, is_table
from nbtensor.data.copying import mapped_file
from nbtensor.data.loader import Loader, parts_of
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import DataError
from nbtensor.training import randomness
from nbtensor.training.checkpoints import digests
from nbtensor.training.run import log

_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 1000, 1 << 20
_CHECKED_ROWS = 256  # of a dataset, at a time
_CHUNK_BYTES = 16 << 20  # read from a file at a time, unless one batch is more


# A block in which the model has other weights, for data that may depend on them.
OtherModel = Callable[[], AbstractContextManager[None]]


class DataChangedError(Exception):
    """An iterable repeats itself, but does not give the rows that a checkpoint was trained on."""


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

    def checksum(self) -> int | None:
        """Of every row. None if they are not at hand, and so can only be compared by `seek`."""

    def example(self) -> Columns:
        """A batch that is the same each time that the run is resumed."""

    def position(self) -> dict[str, Any]:
        """How far it has come."""

    def seek(self, position: dict[str, Any], sample: list[Columns], other: OtherModel) -> None:
        """Carry on from a `position`, with the sample of that time. It may use random numbers."""


def is_arrays(data: Any, *, target: bool) -> bool:
    """Whether it is all the rows at once, and not batches.

    With no target, a list of arrays could be either. It counts as batches, such as episodes.
    """
    if isinstance(data, list) and not target:
        return bool(data) and _is_plain(data[0])
    return is_columns(data) or hasattr(data, "shape")


def _is_plain(row: Any) -> bool:
    """Whether it is a number, or lists of numbers."""
    return _is_plain(row[0]) if isinstance(row, list) and row else isinstance(row, Real)


def checked_columns(arrays: Any, what: str, dtype: DType, *, target: bool = True) -> Columns:
    """If no `target` is needed, one array will do."""
    if isinstance(arrays, Mapping):
        raise DataError(
            f"{what} is a dict with the keys {list(arrays)!s:.200}. Pass its arrays as a tuple."
        )
    if not target:
        arrays = arrays if is_columns(arrays) else (arrays,)
    elif is_table(arrays):
        raise DataError(
            f"{what} is one {type(arrays).__name__}. Say which column is the target, as in "
            "(table.drop(columns='label'), table['label'])."
        )
    elif not isinstance(arrays, tuple | list) or len(arrays) < 2:
        got = f"{len(arrays)} array" if isinstance(arrays, tuple | list) else type(arrays).__name__
        raise DataError(
            f"{what} must hold inputs and targets, as (X, y), but got {got}. If there are no "
            "targets, leave out loss=, and have the model return its own loss."
        )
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
        self,
        columns: Columns,
        order: RowOrder,
        dtype: DType,
        *,
        remote: Callable[[], int] | None = None,
    ) -> None:
        """Columns on a cluster are only asked for a few rows, and `remote` gives their checksum."""
        self._order, self._dtype, self._remote = order, dtype, remote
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

    def checksum(self) -> int | None:
        return self._remote() if self._remote else digests.of_rows(self._columns, self._dtype, 0)

    def example(self) -> Columns:
        return spaced_rows(self._columns, min(self._order.sizes[0], _SAMPLE_ROWS), _CHUNK_BYTES)

    def position(self) -> dict[str, Any]:
        return {"steps": self._steps, "order": self._order.position()}

    def seek(self, position: dict[str, Any], sample: list[Columns], other: OtherModel) -> None:
        self._count(position["steps"])
        self._order.seek(*position["order"])


class IterableFeed:
    """It never reads ahead, as the iterable may look at the model to make its next batch."""

    def __init__(
        self, source: Iterable[Any], dtype: DType, *, resumable: bool, target: bool = True
    ) -> None:
        self._source, self._dtype, self._resumable = source, dtype, resumable
        self._target = target
        self._batches: Iterator[Any] = iter(())
        self._count = 0  # batches of the latest epoch
        self._opening: dict[str, Any] = {}  # the random state at its start, and its first batch
        self._latest: str | None = None  # the fingerprint of its latest batch
        self._passes = 0  # that have been begun in this process
        self._first_epoch: dict[str, Any] = {}  # its opening, and the count and checksum so far
        self._layout: list[Any] = []  # of the run's first batch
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
        if self._resumable:
            self._opening = {"random": randomness.get_state(), "counters": self._counters()}
        if not self.epochs:
            self._first_epoch = self._opening | {"count": 0, "checksum": 0}
        self._passes += 1
        self._batches, self._count, self.between_epochs = iter(self._source), 0, False
        self._reservoir = Reservoir(_SAMPLE_ROWS, _SAMPLE_ELEMENTS)

    def _counters(self) -> dict[str, Any]:
        """The numbers that the iterable keeps, such as that of its epoch."""
        attributes = getattr(self._source, "__dict__", {})
        return {name: value for name, value in attributes.items() if type(value) is int}

    def _next(self) -> Columns | None:
        for batch in self._batches:
            columns = checked_columns(
                batch, f"Batch {self._count}", self._dtype, target=self._target
            )
            columns = [cast_floats(column, self._dtype) for column in columns]
            if self._resumable:
                self._latest = _fingerprint(columns)
                self._opening = {"first": self._latest} | self._opening
                self._layout = self._layout or [_layout(column) for column in columns]
            if not self._sample:
                self._reservoir.offer(columns)
            self._count += 1
            if self._resumable and not self.epochs:
                sums = self._first_epoch["checksum"], digests.of_rows(columns, self._dtype)
                news = {"count": self._count, "checksum": digests.total(sums)}
                self._first_epoch = self._first_epoch | news
            return columns
        return None

    def sample(self) -> list[Columns]:
        return self._sample or self._reservoir.sample()

    def describe(self) -> dict[str, Any]:
        return {"the batching": f"an iterable of {self.per_epoch or 'uncounted'} batches"}

    def checksum(self) -> int | None:
        """An epoch of a loader may leave rows out."""
        if type(self._source) is not Loader:
            return None
        dataset, sums = self._source.dataset, []
        for first in range(0, len(dataset), _CHECKED_ROWS):
            rows = np.arange(first, min(first + _CHECKED_ROWS, len(dataset)))
            if (batch := dataset._stacked(rows)) is None:
                return None
            sums.append(digests.of_rows([*parts_of(batch).values()], self._dtype, first))
        return digests.total(sums)

    def example(self) -> Columns:
        """Made up, as the batches may never come again, and are to stay out of the file."""
        return [
            np.ones(shape, dtype) if whole else digests.fractions(math.prod(shape)).reshape(shape)
            for shape, dtype, whole in self._layout
        ]

    def position(self) -> dict[str, Any]:
        counts = {"epochs": self.epochs, "count": self._count}
        latest = {"ended": self.between_epochs, "latest": self._latest, **self._opening}
        return {**counts, **latest, "first epoch": self._first_epoch, "layout": self._layout}

    def seek(self, position: dict[str, Any], sample: list[Columns], other: OtherModel) -> None:
        """An iterable cannot be rewound, so the latest epoch is read again up to where it was."""
        earlier = position["epochs"] - position["ended"]
        once_only = isinstance(self._source, Iterator)
        first, same = position.get("first epoch"), False
        # An iterable that has been used in this process has counted on already.
        counters = position["counters"] if first and first["counters"] == self._counters() else None
        if first and not once_only:
            matches = self._check_first_epoch(first, bool(position["epochs"]), other)
            same = matches and not earlier and self._latest == position["latest"]
        same = same or (self._reopen(position, counters) and self._catch_up(position))
        if not same and self._passes <= earlier and not once_only:
            # It has a state of its own, such as a generator that shuffles. Bring that up to date.
            deque(self._batches, maxlen=0)
            for _ in range(earlier - self._passes):
                deque(self._source, maxlen=0)
            same = self._reopen(position, counters) and self._catch_up(position)
        if not same:
            log.warning(
                "nbtensor: the data gives other batches than before the checkpoint, so the run "
                "carries on, but not exactly as it would have. Seed what makes the batches."
            )
        if same or not once_only:
            self._catch_up(position)
            if position["ended"]:
                next(self._batches, None)  # it may have something to do at its end
        self._opening = {key: position.get(key) for key in ("random", "first", "counters")}
        self._layout = position.get("layout", self._layout)
        # Reading the first epoch again has filled the reservoir, but perhaps with other rows.
        if position["epochs"]:
            self._sample, self._first_epoch = sample, first or {}
        elif position.get("latest") != self._latest:
            self._reservoir.adopt(sample)
        self._count, self.epochs = position["count"], position["epochs"]
        self.between_epochs, self._latest = position["ended"], position.get("latest")

    def _check_first_epoch(self, first: dict[str, Any], whole: bool, other: OtherModel) -> bool:
        """Whether it has the same rows, in any order. If not, raise, unless it never repeats."""

        def checksum(between: Callable[[], None]) -> Any:
            randomness.set_state(first["random"])
            self._open()
            while (whole or self._count < first["count"]) and self._next() is not None:
                between()
            return self._first_epoch["checksum"]

        counters, again = self._counters(), None
        if (found := checksum(lambda: None)) == first["checksum"]:
            return True
        # The steps drew random numbers and moved the weights, which the batches may depend on.
        with other(), suppress(Exception):
            again = checksum(randomness.advance)
        if again == found and counters in (first["counters"], self._counters()):
            raise DataChangedError
        return False

    def _reopen(self, position: dict[str, Any], counters: dict[str, Any] | None) -> bool:
        """Whether a new epoch starts as that of `position` did."""
        randomness.set_state(position["random"])
        self._open()
        counted = counters in (None, self._opening["counters"])
        return self._next() is not None and self._opening["first"] == position["first"] and counted

    def _catch_up(self, position: dict[str, Any]) -> bool:
        """Read on to `position`. False if the batch there shows that the data has changed."""

        def random_state() -> str:
            return json.dumps(randomness.get_state(), default=np.ndarray.tolist)

        before = random_state()
        while self._count < position["count"] and self._next() is not None:
            pass
        # A batch from a global generator proves nothing, as the steps drew from it in between.
        return position.get("latest") in (None, self._latest) or random_state() != before


def _layout(column: Any) -> list[Any]:
    """Its shape and dtype, and whether it holds whole numbers, as labels and tokens are."""
    return [column.shape, column.dtype.name, column.dtype.kind != "f" or not (column % 1).any()]


def _fingerprint(columns: Columns) -> str:
    """It does not depend on the dtypes, or on the byte order."""
    total = 0
    for column in columns:
        with np.errstate(over="ignore"):
            total = zlib.crc32(column.astype("<f4").tobytes(), total)
    return f"{total:08x}"


# Bounded samples of the data, to measure the model on. They are random, as evenly spaced rows could
# fall in step with a pattern in the data. Each has a generator of its own with a fixed seed, so it
# is the same in every run and disturbs none.


def sample_size(inputs: Any, most: int, elements: int) -> int:
    """At most so many rows, with about so many elements."""
    return min(len(inputs), most, max(elements * len(inputs) // max(int(inputs.size), 1), 2))


def random_rows(inputs: Any, most: int, elements: int) -> NDArray[Any]:
    """The numbers of `sample_size` different rows, in order."""
    count = sample_size(inputs, most, elements)
    return np.sort(np.random.default_rng(0).choice(len(inputs), count, replace=False))


def taken(columns: Columns, rows: NDArray[Any]) -> Columns:
    return [np.asarray(column[rows]) for column in columns]


def merged(batches: list[Columns]) -> list[Columns]:
    """One batch for each shape of row."""

    def shapes(batch: Columns) -> list[tuple[int, ...]]:
        return [column.shape[1:] for column in batch]

    groups = groupby(sorted(batches, key=shapes), shapes)
    return [[*map(np.concatenate, zip(*alike, strict=True))] for _, alike in groups]


class Reservoir:
    """A sample of a stream of batches. Each row gets a random key, and the lowest keys stay."""

    def __init__(self, most: int, elements: int) -> None:
        self._most, self._elements = most, elements
        self._random = np.random.default_rng(0)
        self._held: list[tuple[NDArray[Any], Columns]] = []  # keys, and their rows
        self._limit = 1.0  # the lowest key that was turned away
        self._load = 0.0  # what has come in since the last trim, as a share of the room

    def offer(self, batch: Columns) -> None:
        keys = self._random.random(len(batch[0]))
        if (wanted := keys < self._limit).any():
            rows = taken(batch, wanted)
            self._held.append((keys[wanted], rows))
            self._load += max(len(rows[0]) / self._most, rows[0].size / self._elements)
            if self._load > 0.5:
                self._trim()

    def sample(self) -> list[Columns]:
        if self._load:
            self._trim()
        return merged([rows for _, rows in self._held])

    def adopt(self, sample: list[Columns]) -> None:
        """Hold the rows of an earlier `sample` in place of its own, if they are as many."""
        if [batch[0].shape for batch in self.sample()] == [batch[0].shape for batch in sample]:
            keyed = merged([[keys, *rows] for keys, rows in self._held])
            self._held = [(own[0], rows) for own, rows in zip(keyed, sample, strict=True)]

    def _trim(self) -> None:
        keys = np.concatenate([keys for keys, _ in self._held])
        sizes = np.concatenate([np.full(len(k), rows[0][0].size) for k, rows in self._held])
        order = np.argsort(keys)
        count = min(self._most, max(int((sizes[order].cumsum() <= self._elements).sum()), 2))
        if count < len(keys):
            self._limit = keys[order[count]]
        held = ((keys < self._limit, keys, rows) for keys, rows in self._held)
        self._held = [(keys[stay], taken(rows, stay)) for stay, keys, rows in held if stay.any()]
        self._load = 0.0
