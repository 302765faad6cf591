"""Copying data in any form, so that later writes to the original do not reach it."""

import copy
import mmap
import tempfile
from collections import deque
from collections.abc import Collection, Iterable, Iterator, ValuesView
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.errors import DataError

_PLAIN = frozenset({bool, int, float, str, bytes, type(None)})


def copy_data(data: Any, shared: Collection[Storage] = ()) -> Any:
    """`data` with copies of its arrays and lists, also those inside datasets and loaders.

    Unlike `deepcopy`, it shares all else: functions, models, open files, and the `shared` tensors.
    """
    known: dict[int, tuple[Any, Any]] = {}  # each original, which keeps its id taken, and its copy

    def visit(x: Any) -> Any:
        if type(x) in _PLAIN:
            return x
        if id(x) not in known:
            known[id(x)] = x, x  # where it refers to itself
            known[id(x)] = x, copied(x)
        return known[id(x)][1]

    def has_data(parts: Iterable[Any]) -> bool:
        return any(visit(part) is not part for part in parts)

    def copied(x: Any) -> Any:
        if isinstance(x, Tensor) and x._storage in shared:
            return x
        if type(x) is Tensor:
            return wrap(visit(x._values("is used as data")))
        if isinstance(x, np.ndarray):
            return np.frompyfunc(visit, 1, 1)(x) if x.dtype == object else _copy_array(x)
        if isinstance(x, list | deque) and x:  # an empty one is a log, or the like
            (items := copy.copy(x)).clear()
            items.extend(map(visit, x))
            return items
        if isinstance(x, dict) and has_data(x.values()):
            (table := copy.copy(x)).update({key: visit(part) for key, part in x.items()})
            return table
        if isinstance(x, ValuesView):
            return [*map(visit, x)]
        kind = type(x)
        # The copy of an object with `__del__` would close the original's files.
        if callable(x) or isinstance(x, Iterator) or hasattr(kind, "__del__"):
            return x
        for method in ("clone", "copy"):  # of another library's array or table
            if hasattr(kind, "shape") and hasattr(kind, method):
                return getattr(x, method)()
        return rebuilt(x) if hasattr(kind, "__getitem__") or hasattr(kind, "__iter__") else x

    def rebuilt(x: Any) -> Any:
        """A tuple, a dataset or an iterable, without a call of any of its own methods."""
        state: Any = object.__getstate__(x)
        attributes = (state[0] or {}) | state[1] if isinstance(state, tuple) else state or {}
        items = x if isinstance(x, tuple) else ()
        if not has_data((*items, *attributes.values())):
            return x
        try:
            new = tuple.__new__(type(x), map(visit, items)) if items else object.__new__(type(x))
        except TypeError:  # a class that is written in C
            return x
        for name, part in attributes.items():
            object.__setattr__(new, name, visit(part))
        return new

    return visit(data)


def _copy_array(array: NDArray[Any]) -> NDArray[Any]:
    file = mapped_file(array)
    if not array.size or (file is not None and memoryview(file).readonly):
        return array
    low, high = byte_bounds(array)
    if high - low < array.nbytes and min(array.strides) >= 0:  # sliding windows stay as small
        span = as_strided(array, (-((low - high) // array.itemsize),), (array.itemsize,))
        span = span.copy() if file is None else _copy_to_file(span)
        return np.ndarray(array.shape, array.dtype, span, strides=array.strides)
    return array.copy() if file is None else _copy_to_file(array)


def _copy_to_file(array: NDArray[Any]) -> NDArray[Any]:
    """It may be larger than memory."""
    try:
        with tempfile.TemporaryFile() as file:
            array.tofile(file)
            return np.memmap(file, array.dtype, "r+", shape=array.shape)
    except OSError as error:
        raise DataError(
            f"A memory-mapped array of {array.nbytes:,} bytes can be written to, and copying it to "
            f"{tempfile.gettempdir()} failed: {error}. Open it with mmap_mode='r', which needs no "
            "copy."
        ) from error


def mapped_file(array: Any) -> mmap.mmap | None:
    """The file that it looks into, also if it has lost the class `memmap` on the way."""
    while not isinstance(array, mmap.mmap | None):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array
