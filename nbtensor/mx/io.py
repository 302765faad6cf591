"""`mx.io`: the iterators that came before Gluon's `DataLoader`. Each is reset for an epoch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.io.files import PathLike
from nbtensor.mx.arrays import BaseArray, array_kind
from nbtensor.mx.base import MXNetError
from nbtensor.mx.context import current_context, device_of
from nbtensor.mx.unsupported import names_left_out

__all__ = [
    "CSVIter", "DataBatch", "DataDesc", "DataIter", "NDArrayIter", "PrefetchingIter", "ResizeIter",
]  # fmt: skip

__getattr__ = names_left_out(
    "io",
    "ImageDetRecordIter ImageRecordInt8Iter ImageRecordIter ImageRecordUInt8Iter LibSVMIter "
    "MNISTIter MXDataIter",
    "MXNet's native iterators",
    "Use NDArrayIter, or a DataLoader on gluon.data.vision.MNIST or ImageFolderDataset.",
)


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


Named = list[tuple[str, BaseArray]]
Rows = NDArray[np.intp]

_ENDINGS = ("pad", "discard", "roll_over")


class Epochs:
    """Cuts each epoch's samples into full batches, and deals with those that are left over."""

    def __init__(self, batch_size: int, last_batch_handle: str) -> None:
        if last_batch_handle not in _ENDINGS:
            raise ValueError(
                f"last_batch_handle is {last_batch_handle!r}. Choose from {list(_ENDINGS)}."
            )
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"batch_size is {batch_size!r}. Give a whole number from 1.")
        self._size, self._ending = batch_size, last_batch_handle
        self._waiting: Rows = np.empty(0, np.intp)
        self._ended = False

    def begin(self, order: Rows, *, afresh: bool) -> None:
        rolls = self._ending == "roll_over" and self._ended and not afresh
        self._carried = len(self._waiting) if rolls else 0
        self._order = order
        self._waiting = np.concatenate([self._waiting[: self._carried], order])
        self._ended = False

    def take(self) -> tuple[Rows, int] | None:
        """The next batch's samples, and how many of them are not this epoch's."""
        missing = max(self._size - len(self._waiting), 0)
        if missing and (self._ending != "pad" or not len(self._waiting)):
            self._ended = True
            return None
        rows = np.concatenate([self._waiting[: self._size], np.resize(self._order, missing)])
        pad, self._carried = missing + self._carried, 0
        self._waiting = self._waiting[self._size :]
        return rows, pad


class EpochIter(BatchIter):
    """An iterator over numbered samples: `_begin` orders an epoch, and `_batch` reads some."""

    _epochs: Epochs

    def _begin(self, *, afresh: bool) -> None:
        raise NotImplementedError

    def _batch(self, rows: Rows, pad: int) -> DataBatch:
        raise NotImplementedError

    def reset(self) -> None:
        self._begin(afresh=False)

    def hard_reset(self) -> None:
        """Begin a new epoch, and forget the samples that were to roll over."""
        self._begin(afresh=True)

    def _advance(self) -> DataBatch | None:
        taken = self._epochs.take()
        return None if taken is None else self._batch(*taken)


def _named(arrays: Any, default: str) -> Named:
    if isinstance(arrays, BaseArray | np.ndarray):
        arrays = [arrays]
    if isinstance(arrays, list):
        single = len(arrays) == 1
        arrays = {default if single else f"_{i}_{default}": part for i, part in enumerate(arrays)}
    if not isinstance(arrays, dict):
        raise TypeError(
            f"NDArrayIter got a {type(arrays).__name__} as {default}. Pass an array, or a list or "
            "a dict of arrays."
        )
    return [(name, _as_array(arrays[name], np.float32)) for name in sorted(arrays)]


def _as_array(values: Any, dtype: Any) -> BaseArray:
    if isinstance(values, BaseArray):
        return values
    ctx = current_context()
    return array_kind(False)._wrap(asarray(np.array(values, dtype), device=device_of(ctx)), ctx)


class NDArrayIter(EpochIter):
    """Batches of the rows of arrays. NumPy arrays become float32.

    Args:
        data: An array, a list of them, or a dict of them, which is sorted by name.
        label: The same, or None.
        batch_size: Samples in every batch.
        shuffle: Take the samples in a new order each epoch. `numpy.random.seed` seeds it.
        last_batch_handle: "pad" fills the last batch up with the first samples, "discard" drops
            it, and "roll_over" begins the next epoch with it.
        data_name: The name of data that has none.
        label_name: The same for the labels.
        layout: Its "N" marks the axis of the samples.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        last_batch_handle: str = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
        layout: str = "NCHW",
    ) -> None:
        super().__init__(batch_size)
        self.data = _named(data, data_name)
        self.label = [] if label is None else _named(label, label_name)
        self.shuffle, self.last_batch_handle, self.layout = shuffle, last_batch_handle, layout
        self._axis = axis = DataDesc.get_batch_axis(layout)
        shapes = [array.shape for _, array in self.data + self.label]
        counts = {shape[axis] if 0 <= axis < len(shape) else None for shape in shapes}
        if not self.data or len(counts) > 1 or None in counts:
            raise AssertionError(
                f"NDArrayIter got the shapes {shapes} and the layout {layout!r}. It needs data, "
                "and equally many samples on the axis N of every array."
            )
        self.num_data = shapes[0][axis]
        self.idx = np.arange(self.num_data)
        self.provide_data, self.provide_label = map(self._described, (self.data, self.label))
        self._epochs = Epochs(batch_size, last_batch_handle)
        self._begin(afresh=True)

    def _described(self, named: Named) -> list[DataDesc]:
        axis, size = self._axis, self.batch_size
        return [
            DataDesc(name, (*a.shape[:axis], size, *a.shape[axis + 1 :]), a.dtype, self.layout)
            for name, a in named
        ]

    def _begin(self, *, afresh: bool) -> None:
        if self.shuffle:
            self.idx = np.random.permutation(self.num_data)
        self._epochs.begin(self.idx, afresh=afresh)

    def _batch(self, rows: Rows, pad: int) -> DataBatch:
        place = (*(slice(None),) * self._axis, rows)
        data, label = (
            [array._wrap(array._tensor[place], array._ctx._of_results) for _, array in named]
            for named in (self.data, self.label)
        )
        return DataBatch(data, label, pad)


class CSVIter(NDArrayIter):
    """Batches of the rows of a file of numbers with no header, which is read whole.

    Args:
        data_csv: The file.
        data_shape: The shape of one row.
        batch_size: Samples in every batch. The first rows fill the last one up.
        label_csv: The file of the labels. Without one they are 0.
        label_shape: The shape of one of its rows.
        round_batch: Begin the next epoch after the rows that filled up.
        dtype: "float32", "int32" or "int64".
    """

    def __init__(
        self,
        *,
        data_csv: PathLike,
        data_shape: int | Sequence[int],
        batch_size: int,
        label_csv: PathLike | None = None,
        label_shape: int | Sequence[int] = (1,),
        round_batch: bool = True,
        dtype: Any = "float32",
        data_name: str = "data",
        label_name: str = "softmax_label",
        prefetch_buffer: int = 4,
        ctx: Any = None,
    ) -> None:
        data = _rows_of(data_csv, data_shape)
        label = np.zeros(len(data)) if label_csv is None else _rows_of(label_csv, label_shape)
        label = label[:, 0] if label.shape[1:] == (1,) else label
        self._round_batch, self._start = round_batch, 0
        arrays = _as_array(data, dtype), _as_array(label, dtype)
        super().__init__(*arrays, batch_size, data_name=data_name, label_name=label_name)

    def _begin(self, *, afresh: bool) -> None:
        self._epochs.begin(self.idx[0 if afresh else self._start :], afresh=True)
        self._start = 0

    def _batch(self, rows: Rows, pad: int) -> DataBatch:
        if pad:
            rows[-pad:] = np.resize(self.idx, pad)
            self._start = pad % self.num_data if self._round_batch else 0
        batch = super()._batch(rows, pad)
        batch.index = rows.astype(np.uint64)
        return batch


def _rows_of(path: PathLike, shape: int | Sequence[int]) -> NDArray[Any]:
    sizes = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
    try:
        table = np.loadtxt(path, delimiter=",", ndmin=2)
    except (OSError, ValueError) as error:
        raise MXNetError(f"CSVIter cannot read {path} as rows of numbers: {error}") from None
    if table.shape[1] != math.prod(sizes):
        raise MXNetError(f"{path} has {table.shape[1]} numbers a row, which is not shape {sizes}.")
    return table.reshape(len(table), *sizes)
