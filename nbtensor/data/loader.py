"""Batches from any dataset, transformed and loaded ahead."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.data import randomness
from nbtensor.data.batching import RowOrder, as_tensors, positive
from nbtensor.data.collating import Collator, as_numbers, parts_of, shaped_like
from nbtensor.data.datasets import as_dataset
from nbtensor.data.prefetching import prefetched
from nbtensor.graph.devices import Device, as_device
from nbtensor.graph.dtypes import as_dtype, float32
from nbtensor.graph.errors import DataError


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
