"""Batches from any dataset: stacked, padded, transformed and loaded ahead."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nbtensor.data import randomness
from nbtensor.data.batching import RowOrder, as_tensors, positive
from nbtensor.data.datasets import as_dataset
from nbtensor.graph.devices import Device, as_device
from nbtensor.graph.dtypes import as_dtype, float32
from nbtensor.graph.errors import DataError

T = TypeVar("T")


class Loader:
    """A dataset as batches of tensors. Each loop over it is one epoch, and `fit` takes it as data.

    Args:
        data: A dataset, a list of samples, or arrays such as (X, y).
        batch_size: Samples in a batch; the last may have fewer. None means all.
        shuffle: Take the samples in a new random order each epoch.
        replacement: Draw every sample of every batch afresh, so that samples may repeat.
        drop_last: Leave out a last batch that is short.
        transform: A function for the first part of each batch, which it gets as a NumPy array.
        pad: What fills up the smaller samples of a batch: one number, or one for each part.
        pad_multiple: Pad lengths up to a multiple of this, so that fewer shapes get compiled.
        lengths: Put the first part's lengths before padding after it, as in (x, lengths, y).
        collate: A function from a list of samples to a batch, in place of stacking them.
        workers: Threads that load batches ahead. The batches are the same for any number.
        prefetch: Batches that each worker may be ahead.
        dtype: What floats become. Integers and booleans stay as they are.
        device: Where the tensors go.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None = 32,
        *,
        shuffle: bool = True,
        replacement: bool = False,
        drop_last: bool = False,
        transform: Callable[[Any], Any] | None = None,
        pad: Any = None,
        pad_multiple: int = 1,
        lengths: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        workers: int = 0,
        prefetch: int = 2,
        dtype: Any = float32,
        device: Device | None = None,
    ) -> None:
        self.dataset, self._source = as_dataset(data), data
        for name, function in (("transform", transform), ("collate", collate)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} is {function!r}. Pass one function, or None.")
        for fill in parts_of(pad).values():
            if fill is not None and (fill is True or not isinstance(fill, Real)):
                raise TypeError(f"pad is {pad!r}. Pass the number to fill with, such as pad=0.")
        if pad is None and (lengths or pad_multiple != 1):
            raise ValueError("lengths= and pad_multiple= are for padded batches. Pass pad=0 too.")
        if pad is not None and collate:
            raise ValueError("collate= replaces the stacking that pad= is part of. Give only one.")
        self._order = (batch_size, shuffle, replacement, drop_last)
        self._shuffle, self._transform, self._collate = shuffle, transform, collate
        self._stack = Collator(pad, positive("pad_multiple", pad_multiple), lengths)
        self._workers = 0 if workers == 0 else positive("workers, if not 0,", workers)
        self._ahead = self._workers * positive("prefetch", prefetch)
        self._dtype, self._device = as_dtype(dtype), as_device(device)
        self._new_order()  # refuses bad arguments now, not at the first batch

    def _new_order(self) -> RowOrder:
        if not len(self.dataset):
            raise DataError("The dataset has no samples. Check how it was loaded or split.")
        return RowOrder(len(self.dataset), *self._order)

    def __len__(self) -> int:
        return self._new_order().per_epoch

    def __repr__(self) -> str:
        return f"Loader({len(self.dataset)} samples in {len(self)} batches)"

    def __iter__(self) -> Generator[Any]:
        # All of an epoch's draws are made here, so that loading ahead cannot reorder them.
        order = self._new_order()
        runs = order.take(order.per_epoch)
        key = randomness.current_key() if self._shuffle else randomness.new_key()
        jobs = (
            partial(randomness.run_keyed, (*key, number), partial(self._load, rows))
            for number, rows in enumerate((rows for run in runs for rows in run), 1)
        )
        if self._workers:
            batches = prefetched(jobs, self._workers, self._ahead)
        else:
            batches = (job() for job in jobs)
        with closing(batches):
            for batch in batches:
                yield self._as_tensors(batch)

    def _load(self, rows: NDArray[np.int64]) -> Any:
        plain = self._collate is None and self._stack.pad is None
        batch = self.dataset._stacked(rows) if plain else None
        if batch is None:
            numbers = rows.tolist()
            samples = [self._sample(row) for row in numbers]
            batch = self._collate(samples) if self._collate else self._stack(samples, numbers)
        if self._transform is None:
            return batch
        parts = parts_of(batch)
        first = next(iter(parts))
        result = as_numbers(self._transform(parts[first]), "The transform's result")
        if result.shape[:1] != (len(parts[first]),):
            raise DataError(
                f"The transform turned a batch of shape {np.shape(parts[first])} into shape "
                f"{result.shape}. It gets a whole batch; for single samples use Dataset.map."
            )
        return shaped_like(batch, parts | {first: np.require(result, requirements="W")})

    def _sample(self, row: int) -> Any:
        try:
            return self.dataset[row]
        except Exception as error:
            error.add_note(f"This happened while the loader read sample {row} of the dataset.")
            raise

    def _as_tensors(self, batch: Any) -> Any:
        parts = parts_of(batch)
        for key, part in parts.items():
            if isinstance(part, np.ndarray):
                (parts[key],) = as_tensors([part], self._dtype, self._device)
        return shaped_like(batch, parts)


# Stacking samples into a batch, with padding where their shapes differ


def parts_of(sample: Any) -> dict[Any, Any]:
    """A sample's or a batch's parts, by position or key. A bare array is the part None."""
    if isinstance(sample, tuple):
        return dict(enumerate(sample))
    return dict(sample) if isinstance(sample, Mapping) else {None: sample}


def shaped_like(sample: Any, parts: dict[Any, Any]) -> Any:
    """The inverse of `parts_of`."""
    if isinstance(sample, Mapping):
        return parts
    return tuple(parts.values()) if isinstance(sample, tuple) or len(parts) > 1 else parts[None]


def as_numbers(value: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:
        raise DataError(
            f"{name} is a list whose items differ in shape. Write (x, y) as a tuple."
        ) from None
    if array.dtype.kind not in "buifc":
        raise DataError(
            f"{name} is {value!r:.60}, not numbers. Convert it with the dataset's map(), or pass "
            "collate= to build batches yourself."
        )
    return array


@dataclass(frozen=True)
class Collator:
    """Makes one array of each part of the samples. The fields are the loader's arguments."""

    pad: Any
    pad_multiple: int
    lengths: bool

    def __call__(self, samples: Sequence[Any], rows: Sequence[int]) -> Any:
        split = [parts_of(sample) for sample in samples]
        for row, parts in zip(rows, split, strict=True):
            if parts.keys() != split[0].keys():
                raise DataError(
                    f"Sample {rows[0]} has the parts {list(split[0])} but sample {row} has "
                    f"{list(parts)}. Give every sample the same parts."
                )
        batch: dict[Any, Any] = {}
        for key, fill in self._fills(list(split[0])).items():
            part = "" if key is None else f"[{key!r}]"
            names = [f"dataset[{row}]{part}" for row in rows]
            arrays = [as_numbers(p[key], name) for p, name in zip(split, names, strict=True)]
            batch[key] = self._stack(arrays, names, fill)
            if self.lengths and len(batch) == 1:
                if not arrays[0].ndim or "lengths" in split[0]:
                    raise DataError(
                        "lengths=True needs samples that start with a sequence, and have no part "
                        f"named 'lengths'. {names[0]} has shape {arrays[0].shape}."
                    )
                batch["lengths"] = np.array([len(array) for array in arrays], np.int64)
        return shaped_like(samples[0], batch)

    def _fills(self, keys: list[Any]) -> dict[Any, Any]:
        if not isinstance(self.pad, tuple | Mapping):
            return dict.fromkeys(keys, self.pad)
        fills = parts_of(self.pad)
        if fills.keys() != set(keys):
            raise DataError(
                f"pad is {self.pad!r}, but a sample has the parts {keys}. Give one value for all, "
                "or one for each part, with None for no padding."
            )
        return {key: fills[key] for key in keys}

    def _stack(self, arrays: list[NDArray[Any]], names: list[str], fill: Any) -> NDArray[Any]:
        first = arrays[0]
        for array, name in zip(arrays, names, strict=True):
            if array.ndim != first.ndim or (fill is None and array.shape != first.shape):
                way_out = "Pass pad=0 to fill up" if array.ndim == first.ndim else "Reshape"
                raise DataError(
                    f"{names[0]} has shape {first.shape} but {name} has shape {array.shape}. "
                    f"{way_out} the smaller ones."
                )
        if fill is None or not first.ndim:
            return np.array(arrays)
        length, *rest = np.max([array.shape for array in arrays], axis=0).tolist()
        length += -length % self.pad_multiple
        # An empty list has no dtype of its own, and must not turn token numbers into floats.
        dtype = np.result_type(*({a.dtype for a in arrays if a.size} or {np.asarray(fill).dtype}))
        with np.errstate(invalid="ignore"):
            if dtype.kind in "bui" and np.asarray(fill).astype(dtype) != fill:
                raise DataError(
                    f"pad is {fill!r}, which {names[0]} cannot hold, as it is {dtype}. Choose "
                    "another value, or convert the samples."
                )
        batch = np.full((len(arrays), length, *rest), fill, dtype)
        for place, array in enumerate(arrays):
            batch[place][tuple(slice(size) for size in array.shape)] = array
        return batch


# Running jobs ahead of their use, on threads


class _Workers:
    """Threads that end as soon as no job waits.

    A pool's threads would wait to be told, and a notebook can hold a half-used iterator for ever,
    in a variable or in the last traceback.
    """

    def __init__(self, most: int) -> None:
        self._most, self._busy = most, 0
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self.process = os.getpid()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.append((job, future))
            if self._busy == self._most:
                return future
            self._busy += 1
        thread = threading.Thread(target=self._work, name="nbtensor-loader", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                try:
                    job, future = self._waiting.popleft()
                except IndexError:
                    self._busy -= 1
                    return
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

    def stop(self) -> None:
        self._waiting.clear()
        if threading.current_thread() not in self._threads:  # any thread may collect garbage
            for thread in self._threads:
                thread.join()


def prefetched(jobs: Iterator[Callable[[], T]], workers: int, ahead: int) -> Generator[T]:
    """The results of `jobs`, in order. A job's error is raised when its turn comes."""
    pool = _Workers(workers)
    try:
        begun = deque((job, pool.submit(job)) for job in islice(jobs, ahead))
        while begun:
            if pool.process != os.getpid():  # a fork takes no threads
                pool = _Workers(workers)
                begun = deque((job, pool.submit(job)) for job, _ in begun)
            result = begun.popleft()[1].result()
            begun.extend((job, pool.submit(job)) for job in islice(jobs, 1))
            yield result
    finally:
        pool.stop()
