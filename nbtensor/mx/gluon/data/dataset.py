"""Gluon's datasets: anything with a length whose samples can be read by number."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.gluon.data.sampler import FilterSampler, Sampler, SequentialSampler

Rows = NDArray[np.intp]


class Dataset:
    """Numbered samples. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, idx: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def transform(self, fn: Callable[..., Any], lazy: bool = True) -> "Dataset":
        """The samples after `fn`, which gets the parts of a tuple as its arguments.

        Args:
            fn: The function.
            lazy: Call it each time a sample is read. False calls it once for each, now.
        """
        transformed = _Transformed(self, fn)
        return transformed if lazy else SimpleDataset(list(transformed))

    def transform_first(self, fn: Callable[[Any], Any], lazy: bool = True) -> "Dataset":
        """`transform` for only the first part of each sample, which leaves a label as it is."""
        return self.transform(_OnFirst(fn), lazy)

    def filter(self, fn: Callable[[Any], Any]) -> "Dataset":
        """The samples for which `fn` is true."""
        return self.sample(FilterSampler(fn, self))

    def take(self, count: int | None) -> "Dataset":
        """The first `count` samples, or all there are."""
        return self.sample(SequentialSampler(len(self) if count is None else min(count, len(self))))

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """One of `num_shards` runs of samples. The first ones are longer by one, if any are."""
        if not 0 <= index < num_shards:
            raise AssertionError(f"Of {num_shards} shards, none has the index {index}.")
        each, longer = divmod(len(self), num_shards)
        start = each * index + min(index, longer)
        return self.sample(SequentialSampler(each + (index < longer), start))

    def sample(self, sampler: Sampler) -> "Dataset":
        """The samples that one pass of `sampler` picks."""
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sample takes a gluon.data.Sampler, not a {type(sampler).__name__}.")
        return _Picked(self, list(sampler))

    def _stacked(self, rows: Rows) -> list[Any] | Any:
        """These samples at once: an array, or a list with one for each part. None if it cannot."""
        return None


def stacked(dataset: Any, rows: Rows) -> Any:
    """`dataset._stacked(rows)`, unless a subclass has since changed how a sample is read."""
    for kind in type(dataset).__mro__:
        if "_stacked" in vars(kind) and isinstance(dataset, Dataset):
            return dataset._stacked(rows)
        if "__getitem__" in vars(kind):
            break
    return None


def gathered(columns: list[Any], rows: Rows) -> list[Any] | None:
    """These rows of each column, if all are arrays."""
    if not all(type(column) is np.ndarray or isinstance(column, BaseArray) for column in columns):
        return None
    return [
        column._wrap(column._tensor[rows], column._ctx._of_results)
        if isinstance(column, BaseArray)
        else column[rows]
        for column in columns
    ]


class SimpleDataset(Dataset):
    """The items of a list, or the rows of an array."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __getitem__(self, idx: Any) -> Any:
        return self._data[idx]

    def __len__(self) -> int:
        return len(self._data)


class ArrayDataset(Dataset):
    """Sample `i` is item `i` of each argument. An array with one axis gives NumPy scalars."""

    def __init__(self, *args: Any) -> None:
        if len(set(lengths := [len(column) for column in args])) != 1:
            raise AssertionError(
                f"ArrayDataset got arrays of the lengths {lengths}. Pass one or more, all of the "
                "same length."
            )
        self._data = [
            column.asnumpy() if isinstance(column, BaseArray) and column.ndim == 1 else column
            for column in args
        ]

    def __getitem__(self, idx: Any) -> Any:
        parts = tuple(column[idx] for column in self._data)
        return parts if len(parts) > 1 else parts[0]

    def __len__(self) -> int:
        return len(self._data[0])

    def _stacked(self, rows: Rows) -> Any:
        parts = gathered(self._data, rows)
        return parts[0] if parts and len(parts) == 1 else parts


class _OnFirst:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, first: Any, *others: Any) -> Any:
        return (self.function(first), *others) if others else self.function(first)


def takes_batches(function: Any) -> bool:
    """Whether it is a transform that does to a batch of pictures what it does to each."""
    return hasattr(function, "_takes_batches") and function._takes_batches()


class _Transformed(Dataset):
    def __init__(self, source: Dataset, function: Callable[..., Any]) -> None:
        if not callable(
            wanted := function.function if isinstance(function, _OnFirst) else function
        ):
            raise TypeError(f"A transform is a function or a block, but this is {wanted!r}.")
        self._source, self._function = source, function

    def __getitem__(self, idx: Any) -> Any:
        sample = self._source[idx]
        return self._function(*sample) if isinstance(sample, tuple) else self._function(sample)

    def __len__(self) -> int:
        return len(self._source)

    def _stacked(self, rows: Rows) -> Any:
        if not (isinstance(self._function, _OnFirst) and takes_batches(self._function.function)):
            return None
        parts = stacked(self._source, rows)
        if not (isinstance(parts, list) and isinstance(parts[0], BaseArray) and parts[0].ndim == 4):
            return None
        return list(self._function(*parts))


class _Picked(Dataset):
    def __init__(self, source: Dataset, numbers: list[int]) -> None:
        self._source, self._numbers = source, numbers

    def __getitem__(self, idx: Any) -> Any:
        return self._source[self._numbers[idx]]

    def __len__(self) -> int:
        return len(self._numbers)

    def _stacked(self, rows: Rows) -> Any:
        return stacked(self._source, np.array([self._numbers[row] for row in rows], np.intp))
