"""Samplers: the order in which a loader reads a dataset."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_ENDINGS = ("keep", "discard", "rollover")


class Sampler:
    """Numbers of samples. A subclass defines `__iter__` and `__len__`."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")


class SequentialSampler(Sampler):
    """`length` numbers in order, from `start`."""

    def __init__(self, length: int, start: int = 0) -> None:
        self._numbers = range(start, start + length)

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


class RandomSampler(Sampler):
    """The numbers below `length`, in a new order each time. `numpy.random.seed` seeds it."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __iter__(self) -> Iterator[int]:
        return iter(np.random.permutation(self._length).tolist())

    def __len__(self) -> int:
        return self._length


class FilterSampler(Sampler):
    """The numbers of the samples of `dataset` for which `fn` is true."""

    def __init__(self, fn: Callable[[Any], Any], dataset: Any) -> None:
        self._numbers = [number for number in range(len(dataset)) if fn(dataset[number])]

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


class BatchSampler(Sampler):
    """Another sampler's numbers, in lists.

    Args:
        sampler: A sampler, or any collection of numbers.
        batch_size: Numbers in a list.
        last_batch: What becomes of a short last list: "keep", "discard", or "rollover" to begin
            the next epoch with it.
    """

    def __init__(self, sampler: Any, batch_size: int, last_batch: str = "keep") -> None:
        if last_batch not in _ENDINGS:
            raise ValueError(f"last_batch is {last_batch!r}. Choose from {list(_ENDINGS)}.")
        if batch_size < 1 or batch_size % 1:
            raise ValueError(f"batch_size is {batch_size}. Give a whole number from 1.")
        self._sampler, self._batch_size, self._last_batch = sampler, int(batch_size), last_batch
        self._left_over: list[Any] = []

    def __iter__(self) -> Iterator[list[Any]]:
        filling, self._left_over = self._left_over, []
        for number in self._sampler:
            filling.append(number)
            if len(filling) == self._batch_size:
                full, filling = filling, []
                yield full
        if self._last_batch == "rollover":
            self._left_over = filling
        elif filling and self._last_batch == "keep":
            yield filling

    def __len__(self) -> int:
        full, rest = divmod(len(self._left_over) + len(self._sampler), self._batch_size)
        return full + (rest > 0 and self._last_batch == "keep")
