"""Bounded samples of the data, to measure the model on.

They are random, as evenly spaced rows could fall in step with a pattern in the data. Each has a
generator of its own with a fixed seed, so it is the same in every run and disturbs none.
"""

from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.checks import Columns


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
