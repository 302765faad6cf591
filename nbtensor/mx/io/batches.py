"""Iterators that are reset for each epoch, and the batches that they give."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np


class _Described(NamedTuple):
    name: str
    shape: tuple[int, ...]


class DataDesc(_Described):
    """The pair (name, shape) of one input, which also has a `dtype` and a `layout`."""

    dtype: Any
    layout: str | None

    def __new__(
        cls, name: str, shape: tuple[int, ...], dtype: Any = np.float32, layout: str | None = "NCHW"
    ) -> Self:
        pair = super().__new__(cls, name, shape)
        pair.dtype, pair.layout = dtype, layout
        return pair

    def __repr__(self) -> str:
        return f"DataDesc[{self.name},{self.shape},{self.dtype},{self.layout}]"

    @staticmethod
    def get_batch_axis(layout: str | None) -> int:
        """The place of "N" in a layout such as "TNC"; -1 if it has none."""
        return 0 if layout is None else layout.find("N")

    @staticmethod
    def get_list(shapes: Iterable[Any], types: Iterable[Any] | None) -> list["DataDesc"]:
        """Descriptions from pairs of (name, shape) and of (name, dtype)."""
        dtypes = None if types is None else dict(types)
        return [
            DataDesc(name, shape, np.float32 if dtypes is None else dtypes[name])
            for name, shape in shapes
        ]


@dataclass(eq=False, repr=False)
class DataBatch:
    """One batch of an iterator.

    Args:
        data: A list of arrays.
        label: A list of arrays, or None.
        pad: How many samples only fill the batch up.
        index: The numbers of the samples, if they are known.
    """

    data: Any
    label: Any = None
    pad: int | None = None
    index: Any = None
    bucket_key: Any = None
    provide_data: Any = None
    provide_label: Any = None

    def __post_init__(self) -> None:
        for name, part in (("data", self.data), ("label", self.label)):
            if not isinstance(part, list | tuple | None):
                raise AssertionError(f"DataBatch takes lists of arrays. Pass {name}=[{name}].")

    def __str__(self) -> str:
        data = [array.shape for array in self.data]
        label = [array.shape for array in self.label] if self.label else None
        return f"{type(self).__name__}: data shapes: {data} label shapes: {label}"


class DataIter:
    """Batches until the epoch ends; `reset()` begins the next.

    A subclass defines `next`, or else `iter_next` and the four getters.
    """

    def __init__(self, batch_size: int = 0) -> None:
        self.batch_size = batch_size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DataBatch:
        return self.next()

    def next(self) -> DataBatch:
        """The next batch. Raises `StopIteration` at the end of the epoch."""
        if not self.iter_next():
            raise StopIteration
        return DataBatch(self.getdata(), self.getlabel(), self.getpad(), self.getindex())

    def reset(self) -> None:
        """Begin a new epoch."""

    def iter_next(self) -> bool:
        """Move on to the next batch, and say whether there is one."""
        return False

    def getdata(self) -> Any:
        """The present batch's data."""

    def getlabel(self) -> Any:
        """The present batch's labels."""

    def getindex(self) -> Any:
        """The numbers of the present batch's samples."""

    def getpad(self) -> Any:
        """How many of the present batch's samples only fill it up."""


class BatchIter(DataIter):
    """An iterator whose `_advance` makes whole batches, from which the getters read."""

    current_batch: Any = None

    def _advance(self) -> DataBatch | None:
        raise NotImplementedError

    def iter_next(self) -> bool:
        self.current_batch = self._advance()
        return self.current_batch is not None

    def _current(self) -> DataBatch:
        if self.current_batch is None:
            raise AssertionError("There is no present batch. Call reset(), then iter_next().")
        return self.current_batch

    def getdata(self) -> Any:
        return self._current().data

    def getlabel(self) -> Any:
        return self._current().label

    def getindex(self) -> Any:
        return self._current().index

    def getpad(self) -> Any:
        return self._current().pad


class ResizeIter(BatchIter):
    """Another iterator, cut short or repeated.

    Args:
        data_iter: The iterator.
        size: Batches in an epoch.
        reset_internal: Have `reset()` reset `data_iter` too.
    """

    def __init__(self, data_iter: Any, size: int, reset_internal: bool = True) -> None:
        super().__init__(data_iter.batch_size)
        self.data_iter, self.size, self.reset_internal = data_iter, size, reset_internal
        self.provide_data, self.provide_label = data_iter.provide_data, data_iter.provide_label
        self.cur = 0

    def reset(self) -> None:
        self.cur = 0
        if self.reset_internal:
            self.data_iter.reset()

    def _advance(self) -> DataBatch | None:
        if self.cur >= self.size:
            return None
        self.cur += 1
        if (batch := next(self.data_iter, None)) is None:
            self.data_iter.reset()
            batch = next(self.data_iter, None)
        return batch


class PrefetchingIter(BatchIter):
    """Several iterators side by side, as one. Batches are made when they are asked for.

    Args:
        iters: An iterator, or a list of them with equally many batches.
        rename_data: For each iterator, a dict from its data's names to new ones.
        rename_label: The same for the labels.
    """

    def __init__(
        self,
        iters: Any,
        rename_data: Sequence[Mapping[str, str]] | None = None,
        rename_label: Sequence[Mapping[str, str]] | None = None,
    ) -> None:
        self.iters = iters if isinstance(iters, list) else [iters]
        self.provide_data = _renamed([part.provide_data for part in self.iters], rename_data)
        self.provide_label = _renamed([part.provide_label for part in self.iters], rename_label)
        super().__init__(self.provide_data[0][1][0])

    def reset(self) -> None:
        for part in self.iters:
            part.reset()

    def _advance(self) -> DataBatch | None:
        batches: list[Any] = [next(part, None) for part in self.iters]
        if len({batch and (batch.pad or 0) for batch in batches}) > 1:
            raise AssertionError("The iterators of a PrefetchingIter differ in their lengths.")
        if (first := batches[0]) is None:
            return None
        data = [array for batch in batches for array in batch.data]
        label = [array for batch in batches for array in batch.label or ()]
        return DataBatch(data, label, first.pad, first.index)


def _renamed(groups: list[Any], names: Sequence[Mapping[str, str]] | None) -> list[Any]:
    if names is None:
        return [pair for group in groups for pair in group]
    return [
        DataDesc(new[pair[0]], pair[1], getattr(pair, "dtype", np.float32))
        for group, new in zip(groups, names, strict=True)
        for pair in group
    ]
