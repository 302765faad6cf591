"""Datasets: anything with a length whose samples can be read by number."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nbtensor.core import generator
from nbtensor.data.checks import as_columns, names_for
from nbtensor.graph.errors import DataError


class Dataset(ABC):
    """Numbered samples. A subclass defines `__len__` and `__getitem__`.

    A sample is an array or a number, or a tuple or dict of them, such as (image, label).
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} samples)"

    def map(self, function: Callable[..., Any]) -> "Dataset":
        """Samples go through `function` each time they are read. A tuple gives its arguments."""
        return Mapped(self, function)

    def subset(self, indices: Any) -> "Dataset":
        """The samples that a slice, a list of numbers or a mask picks. Nothing is copied."""
        rows = np.arange(len(self))[indices if isinstance(indices, slice) else _index(indices)]
        return Subset(self, rows)

    def split(self, *shares: float, shuffle: bool = True) -> tuple["Dataset", ...]:
        """Parts with no sample in common, such as `train, test = dataset.split(0.8, 0.2)`."""
        if not math.isclose(sum(shares), 1) or min(shares) <= 0:
            raise ValueError(
                f"split got the shares {list(shares)}. They must be positive and add up to 1, as "
                "in split(0.8, 0.2)."
            )
        count = len(self)
        ends = np.rint(np.cumsum(shares) * count).astype(np.int64)
        if not np.diff(ends, prepend=0).all():
            raise DataError(
                f"Splitting {count} samples into {list(shares)} leaves a part empty. Give it a "
                "larger share."
            )
        rows = generator.permutation(count) if shuffle else np.arange(count)
        return tuple(Subset(self, part) for part in np.split(rows, ends[:-1]))

    def _stacked(self, rows: NDArray[np.int64]) -> Any:
        """A copy of these samples as a batch, if there is a quicker way than one by one."""
        return None


def _index(indices: Any) -> NDArray[Any]:
    index = np.asarray(indices)
    if index.ndim != 1:
        raise ValueError(
            f"subset got indices of shape {index.shape}. Pass a list of numbers, a mask, or a "
            "slice such as slice(100)."
        )
    return index if index.size else index.astype(np.int64)


class ArrayDataset(Dataset):
    """Sample `i` is row `i` of each array. A list may hold rows that differ in shape."""

    def __init__(self, *arrays: Any) -> None:
        names = names_for(len(arrays))
        self.arrays = tuple(_column(*pair) for pair in zip(names, arrays, strict=True))
        if len({len(array) for array in self.arrays}) != 1:
            counts = " but ".join(
                f"{name} has {len(array):,}" for name, array in zip(names, self.arrays, strict=True)
            )
            raise DataError(
                f"A dataset needs arrays with equally many rows, such as (X, y): "
                f"{counts or 'it got none'}."
            )

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: Any) -> Any:
        # Copies, so that a function which changes its sample in place leaves the data whole.
        parts = [array[index] for array in self.arrays]
        parts = [np.array(part) if isinstance(part, np.ndarray | list) else part for part in parts]
        return tuple(parts) if len(parts) > 1 else parts[0]

    def _stacked(self, rows: NDArray[np.int64]) -> Any:
        overridden = type(self).__getitem__ is not ArrayDataset.__getitem__
        if overridden or any(isinstance(array, list) for array in self.arrays):
            return None
        parts = [array[rows] for array in self.arrays]
        return tuple(parts) if len(parts) > 1 else parts[0]


def _column(name: str, array: Any) -> Any:
    """An array of numbers, or else a list: of ragged rows, or of file names for `map` to open."""
    if isinstance(array, Sequence) and not isinstance(array, str):
        return list(array)
    if getattr(getattr(array, "dtype", None), "kind", "f") in "OUT" and array.ndim == 1:
        return list(array)
    return as_columns([array], "The dataset", [name])[0]


class Mapped(Dataset):
    def __init__(self, source: Dataset, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"map got {function!r}. Pass a function, like lambda x, y: (x / 2, y).")
        self._source, self._function = source, function

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Any:
        sample = self._source[index]
        return self._function(*sample) if isinstance(sample, tuple) else self._function(sample)


class Subset(Dataset):
    def __init__(self, source: Any, rows: NDArray[np.int64]) -> None:
        self._source, self._rows = source, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._source[int(self._rows[index])]

    def _stacked(self, rows: NDArray[np.int64]) -> Any:
        source = self._source
        return source._stacked(self._rows[rows]) if isinstance(source, Dataset) else None


def as_dataset(data: Any) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if isinstance(data, tuple):
        return ArrayDataset(*data)
    if hasattr(data, "shape"):
        return ArrayDataset(data)
    numbered = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not numbered or isinstance(data, str | bytes | Mapping):
        raise TypeError(
            f"A {type(data).__name__} has no numbered samples. Pass (X, y), a list of samples, or "
            "an object with __len__ and __getitem__."
        )
    return Subset(data, np.arange(len(data)))


class Labelled(tuple[Any, Any]):
    """Unpacks to the NumPy arrays (X, y), and goes wherever such a pair does.

    Attributes:
        classes: The name of each class number in y, or None if y was numbers to begin with.
    """

    classes: list[str] | None

    def __new__(cls, X: NDArray[Any], y: NDArray[Any] | None, **names: Any) -> Self:
        pair = super().__new__(cls, (X, y))
        vars(pair).update(names)
        return pair

    def __getnewargs__(self) -> tuple[Any, ...]:  # for pickle and copy
        return tuple(self)

    @property
    def X(self) -> NDArray[Any]:
        return self[0]

    @property
    def y(self) -> NDArray[Any] | None:
        return self[1]

    def __repr__(self) -> str:
        y = None if self.y is None else f"{self.y.dtype} {self.y.shape}"
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"{type(self).__name__}(X: {self.X.dtype} {self.X.shape}, y: {y}{classes})"
