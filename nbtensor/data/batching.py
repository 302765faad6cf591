"""Cutting arrays into batches."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.core import generator
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.data.checks import as_columns
from nbtensor.graph.devices import Device, as_device, move
from nbtensor.graph.dtypes import DType, as_dtype, float32

Rows = NDArray[np.int64]  # (batches, batch size): the numbers of the rows in each batch


class RowOrder:
    """Which rows make up each batch, epoch after epoch."""

    def __init__(
        self, count: int, batch_size: int | None, shuffle: bool, replacement: bool, drop_last: bool
    ) -> None:
        size = count if batch_size is None else positive("batch_size", batch_size)
        if replacement and not shuffle:
            raise ValueError("replacement=True draws rows at random, so it needs shuffle=True.")
        if drop_last and size > count and not replacement:
            raise ValueError(
                f"drop_last=True leaves no batch of {size} in {count} rows. Lower batch_size."
            )
        self._count, self._shuffle, self._replacement = count, shuffle, replacement
        self._size = size = size if replacement else min(size, count)
        self._whole, left = divmod(count, size)
        self._short = 0 if drop_last or replacement else left
        self.per_epoch = -(-count // size) if replacement else self._whole + bool(self._short)
        self.sizes = [size, self._short] if self._short else [size]
        self._epoch: NDArray[np.int64] = np.empty(0, np.int64)
        self._done = self.per_epoch  # batches of `_epoch`
        self._drawn = 0, 0  # the seed, and the number of the shuffle that gave `_epoch`

    def take(self, steps: int) -> list[Rows]:
        """The next batches, in runs of equal size. It draws no more random numbers than it uses."""
        if self._replacement:
            return [generator.choices(self._count, steps, self._size)]
        runs = self._from_epoch(steps)
        steps -= sum(map(len, runs))
        if steps >= self.per_epoch and not self._short:  # small epochs run on without a break
            epochs, steps = divmod(steps, self.per_epoch)
            runs.append(self._orders(epochs)[:, : self._whole * self._size].reshape(-1, self._size))
        for order in self._orders(-(-steps // self.per_epoch)) if steps else ():
            self._epoch, self._done = order, 0
            runs += self._from_epoch(steps)
            steps -= self._done
            seed, _, shuffles = generator.get_state()
            self._drawn = seed, shuffles - self._shuffle
        return runs

    def position(self) -> tuple[int, int, int]:
        """The arguments for `seek`. Later epochs depend on the generator alone."""
        return self._done, *self._drawn

    def seek(self, done: int, seed: int, number: int) -> None:
        self._done, self._drawn = done, (seed, number)
        if done < self.per_epoch:
            with generator.preserved():
                generator.set_state((seed, 0, number))
                (self._epoch,) = self._orders(1)

    def __str__(self) -> str:
        how = (
            "with replacement" if self._replacement else "shuffled" if self._shuffle else "in order"
        )
        return f"{self.per_epoch} batches of {self._size}, {how}"

    def _orders(self, epochs: int) -> Rows:
        if self._shuffle:
            return generator.permutations(self._count, epochs)
        return np.broadcast_to(np.arange(self._count), (epochs, self._count))

    def _from_epoch(self, steps: int) -> list[Rows]:
        start, stop, size = self._done, min(self._done + steps, self.per_epoch), self._size
        runs = []
        if start < (end := min(stop, self._whole)):
            runs.append(self._epoch[start * size : end * size].reshape(-1, size))
        if start <= self._whole < stop:
            runs.append(self._epoch[None, self._whole * size :])
        self._done = stop
        return runs


def positive(name: str, value: Any) -> int:
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not whole or value < 1:
        raise ValueError(f"{name} is {value!r}. It must be a whole number, 1 or more.")
    return operator.index(value)


def cast_floats(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    return np.asarray(array, dtype if array.dtype.kind == "f" else as_dtype(array.dtype), order="C")


class Batches:
    """What `batches` returns. Each loop over it is a new epoch."""

    def __init__(
        self, data: Any, order: tuple[int | None, bool, bool, bool], dtype: DType, device: Device
    ) -> None:
        self._source, self._single = data, not is_columns(data)
        self.columns = as_columns([data] if self._single else data, "The data")
        self._order, self._dtype, self._device = order, dtype, device
        self._length = self.new_order().per_epoch

    def new_order(self) -> RowOrder:
        return RowOrder(len(self.columns[0]), *self._order)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        order = self.new_order()
        for _ in range(self._length):
            ((rows,),) = order.take(1)
            batch = as_tensors([column[rows] for column in self.columns], self._dtype, self._device)
            yield batch[0] if self._single else batch

    def __repr__(self) -> str:
        return f"Batches({len(self.columns[0])} rows in {self._length} batches)"


def as_tensors(arrays: list[NDArray[Any]], dtype: DType, device: Device) -> tuple[Tensor, ...]:
    """Tensors that may take over the memory of these arrays."""
    return tuple([wrap(move(cast_floats(array, dtype), device)) for array in arrays])


def is_columns(data: Any) -> bool:
    """Whether `data` is like (X, y), and not one array or a sequence of batches."""
    if isinstance(data, list):
        return bool(data) and all(len(getattr(item, "shape", ())) for item in data)
    return isinstance(data, tuple) and not (data and all(map(_is_batch, data)))


def _is_batch(item: Any) -> bool:
    return isinstance(item, tuple) and all(len(getattr(part, "shape", ())) for part in item)


def batches(
    data: Any,
    batch_size: int | None = 32,
    *,
    shuffle: bool = True,
    replacement: bool = False,
    drop_last: bool = False,
    dtype: Any = float32,
    device: Device | None = None,
) -> Batches:
    """The rows of `data` as batches of tensors. Each loop over the result is one epoch.

    Args:
        data: A tuple of arrays with equally many rows, such as (X, y), or one array.
        batch_size: Rows in a batch; the last may have fewer. None means all.
        shuffle: Take the rows in a new random order each epoch.
        replacement: Draw every row of every batch afresh, so that rows may repeat.
        drop_last: Leave out a last batch that is short.
        dtype: What floats become. Integers and booleans stay as they are.
        device: Where the tensors go.
    """
    order = (batch_size, shuffle, replacement, drop_last)
    return Batches(data, order, as_dtype(dtype), as_device(device))
