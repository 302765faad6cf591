"""Gluon's loader, and how it joins samples into a batch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor.data import randomness
from nbtensor.data.loader import prefetched
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import FAULTS, MXNetError, translated
from nbtensor.mx.context import Context, cpu_pinned, cpu_shared, device_of
from nbtensor.mx.gluon.data.dataset import stacked
from nbtensor.mx.gluon.data.sampler import BatchSampler, RandomSampler, SequentialSampler
from nbtensor.mx.loading import as_worker, from_numpy

_UNEVEN = "Resize or pad the samples, or pass a batchify_fn that does."


def default_batchify_fn(data: Sequence[Any]) -> Any:
    """Stack samples along a new first axis. Tuples give a list, with an array for each part."""
    first = data[0]
    if isinstance(first, tuple):
        return [default_batchify_fn(part) for part in zip(*data, strict=True)]
    if not isinstance(first, BaseArray):
        return _as_array(data)
    for sample in data:
        if sample.shape != first.shape or sample.dtype != first.dtype:
            one, other = (f"{np.dtype(part.dtype)} {part.shape}" for part in (first, sample))
            raise MXNetError(f"One sample of a batch is {one} but another is {other}. {_UNEVEN}")
    try:
        return first._wrap(nbt.stack([sample._tensor for sample in data]), first._ctx._of_results)
    except FAULTS as fault:
        raise translated(fault, "DataLoader") from None


def default_mp_batchify_fn(data: Sequence[Any]) -> Any:
    """`default_batchify_fn`, with the result in the context `cpu_shared(0)`."""
    return _moved(default_batchify_fn(data), cpu_shared())


def _as_array(values: Any) -> Any:
    if isinstance(values, BaseArray):
        return values
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":  # as the rows of a table with columns of several dtypes are
            array = np.array(array.tolist())
    except ValueError:
        raise ValueError(f"The samples of a batch differ in shape. {_UNEVEN}") from None
    if array.dtype.kind not in "buif":
        raise TypeError(
            f"A sample holds {array.flat[0]!r}, but only numbers, arrays and tuples of them can "
            "be stacked. Pass a batchify_fn for anything else."
        )
    return from_numpy(array)


def _moved(batch: Any, ctx: Context) -> Any:
    if isinstance(batch, BaseArray):
        return batch._wrap(batch._tensor.to(device_of(ctx)), ctx)
    return [_moved(part, ctx) for part in batch] if isinstance(batch, list | tuple) else batch


class DataLoader:
    """A dataset as batches. Each loop over it is one epoch.

    Args:
        dataset: A `Dataset`, a list or an array.
        batch_size: Samples in a batch.
        shuffle: Take the samples in a new random order each epoch.
        sampler: The numbers of the samples to take, in place of `shuffle`.
        last_batch: What becomes of a short last batch: "keep", "discard" or "rollover".
        batch_sampler: Lists of such numbers, in place of the four arguments above.
        batchify_fn: A function from a list of samples to a batch. By default they are stacked.
        num_workers: Threads that load batches ahead.
        pin_memory: Give the batches the context `cpu_pinned(pin_device_id)`.
        prefetch: Batches that the workers may be ahead. By default two each.
        thread_pool: Has no effect: workers are always threads.
        timeout: Has no effect: a thread cannot be lost as a process can.
        auto_reload: Has no effect: loading starts with the loop.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        sampler: Any = None,
        last_batch: str | None = None,
        batch_sampler: Any = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        pin_device_id: int = 0,
        prefetch: int | None = None,
        thread_pool: bool = False,
        timeout: float = 120,
        auto_reload: bool = False,
    ) -> None:
        if batch_sampler is not None:
            if shuffle or any(part is not None for part in (batch_size, sampler, last_batch)):
                raise ValueError(
                    "A batch_sampler decides batch_size, shuffle, sampler and last_batch. Leave "
                    "those out."
                )
        elif batch_size is None:
            raise ValueError("DataLoader needs a batch_size, or else a batch_sampler.")
        elif shuffle and sampler is not None:
            raise ValueError("A sampler decides the order. Leave out shuffle=True.")
        else:
            if sampler is None:
                sampler = (RandomSampler if shuffle else SequentialSampler)(len(dataset))
            batch_sampler = BatchSampler(sampler, batch_size, last_batch or "keep")
        self._dataset, self._batch_sampler, self._batchify_fn = dataset, batch_sampler, batchify_fn
        self._num_workers = max(num_workers, 0)
        self._prefetch = 2 * self._num_workers if prefetch is None else max(int(prefetch), 1)
        shared = self._num_workers and batchify_fn is None
        self._ctx = cpu_pinned(pin_device_id) if pin_memory else cpu_shared() if shared else None

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        if not self._num_workers:
            yield from map(self._load, self._batch_sampler)
            return
        key = randomness.new_key()
        jobs = (
            as_worker((*key, place), partial(self._load, list(numbers)))
            for place, numbers in enumerate(self._batch_sampler, 1)
        )
        yield from prefetched(jobs, self._num_workers, self._prefetch)

    def _load(self, numbers: Any) -> Any:
        numbers = list(numbers)
        batch = None
        if self._batchify_fn is None and all(isinstance(n, int | np.integer) for n in numbers):
            batch = stacked(self._dataset, np.array(numbers, np.intp))
        if batch is None:
            batch = (self._batchify_fn or default_batchify_fn)(list(map(self._sample, numbers)))
        else:
            batch = list(map(_as_array, batch)) if isinstance(batch, list) else _as_array(batch)
        return batch if self._ctx is None else _moved(batch, self._ctx)

    def _sample(self, number: Any) -> Any:
        try:
            return self._dataset[number]
        except Exception as error:
            error.add_note(f"This happened while the loader read sample {number} of the dataset.")
            raise

    def refresh(self) -> None:
        """Has no effect: every loop starts afresh."""

    def clean(self) -> None:
        """Has no effect: nothing is loaded outside a loop."""
