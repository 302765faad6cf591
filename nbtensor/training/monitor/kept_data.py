"""A run's data, kept for a trial in such a way that a run never keeps much of it alive."""

import copy
from collections.abc import Callable
from typing import Any
from weakref import ref

import numpy as np

from nbtensor.data.batching import Batches, is_columns
from nbtensor.data.checks import Columns, as_columns
from nbtensor.data.datasets import Dataset, as_dataset
from nbtensor.data.loader import Loader
from nbtensor.data.matching import source_of
from nbtensor.training.feeds import spaced_rows

_ROWS, _ELEMENTS = 64, 1 << 14  # that tell whether arrays are still the same
_MOST_PARTS = 10_000


class KeptData:
    """`used` is what the run reads: arrays, or a source of batches. The user passed `given`."""

    def __init__(self, used: Any, given: Any) -> None:
        self.are_arrays = is_columns(used) and all(isinstance(x, np.ndarray) for x in used)
        self.repeats = self.are_arrays or isinstance(used, Dataset | Loader | list | tuple)
        self.repeats &= self.are_arrays or not is_columns(used)  # as on a cluster
        self._used: Any = used if self.repeats else None
        if self.are_arrays:
            given = source_of(given)
        elif isinstance(given, Dataset) and isinstance(used, Loader):
            given = _loading(used, given)
        self._given = _weakly(given)  # not `used`, which may be a copy that only the run has
        self._mark: Columns = []

    @property
    def columns(self) -> Columns | None:
        return self._used if self.are_arrays else None

    def get(self) -> Any:
        """None if it has been let go, and the user no longer has it as it was."""
        if (used := self._used) is not None or not self.repeats:
            return used
        if (given := self._given()) is None or not self.are_arrays:
            return given
        columns = as_columns(given, "The data")
        now = spaced_rows(columns, _ROWS, _ELEMENTS)
        same = (np.array_equal(a.astype(b.dtype), b) for a, b in zip(now, self._mark, strict=True))
        return columns if all(same) else None

    def own(self) -> None:
        if self.are_arrays:
            self._used = [np.array(column) for column in self._used]

    def let_go(self) -> None:
        if self.are_arrays:
            self._mark = spaced_rows(self._used, _ROWS, _ELEMENTS)
        self._used = None


def _weakly(data: Any) -> Callable[[], Any]:
    """A function that gives `data` for as long as someone else keeps its arrays or its dataset."""
    if isinstance(data, Batches):
        return _weakly(data._source)
    if isinstance(data, Loader):
        blank, source = _loading(data, None), _weakly(data._source)
        return lambda: None if (found := source()) is None else _loading(blank, found)
    if isinstance(data, tuple | list):
        if len(data) > _MOST_PARTS:
            return lambda: None
        parts, kind = [_weakly(x) for x in data], list if isinstance(data, list) else tuple
        return lambda: None if any(p() is None for p in parts) else kind(p() for p in parts)
    try:
        return ref(data)
    except TypeError:  # a number, or the like
        return lambda: None


def _loading(loader: Loader, source: Any) -> Loader:
    """A loader with the same settings."""
    twin: Any = copy.copy(loader)
    twin._source, twin.dataset = source, None if source is None else as_dataset(source)
    return twin
