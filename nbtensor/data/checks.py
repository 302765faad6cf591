"""Reading the user's data as arrays, and refusing what cannot be trained on."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.core.gradients import keep_gradient
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, move
from nbtensor.graph.errors import DataError

Columns = list[NDArray[Any]]  # arrays with one row for each sample

_BLOCK = 1 << 18  # elements that are checked at a time
MOST_ROWS = 2**32


def names_for(count: int) -> list[str]:
    """What messages call the arrays. The last is the target."""
    if count <= 2:
        return ["X", "y"][:count]
    return [*(f"X{place}" for place in range(1, count)), "y"]


def as_columns(arrays: Sequence[Any], what: str, names: list[str] | None = None) -> Columns:
    """The arrays as NumPy's, checked to have rows, and equally many. `what` names the whole."""
    names = names or names_for(len(arrays))
    columns = [
        _as_array(array, f"{what}: {name}") for name, array in zip(names, arrays, strict=True)
    ]
    if not columns:
        raise DataError(f"{what} holds no arrays. Pass (X, y).")
    if len({len(column) for column in columns}) > 1:
        counts = [
            f"{name} has {len(c):,} (shape {c.shape})"
            for name, c in zip(names, columns, strict=True)
        ]
        raise DataError(
            f"{what}: the arrays differ in their number of rows: {' but '.join(counts)}. Give each "
            "one row a sample, on the first axis."
        )
    if not 0 < len(columns[0]) <= MOST_ROWS:
        way_out = (
            "Split it." if len(columns[0]) else "It is empty: check how it was loaded or split."
        )
        raise DataError(
            f"{what}: {names[0]} has shape {columns[0].shape}, but must have from 1 to "
            f"{MOST_ROWS:,} rows. {way_out}"
        )
    _check_aligned(arrays, names, what)
    return columns


def is_table(value: Any) -> bool:
    """Whether it is a DataFrame, of pandas or of a library like it."""
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def _check_aligned(arrays: Sequence[Any], names: list[str], what: str) -> None:
    """Rows are paired by position, so labels in another order mean that one side was sorted."""
    indexed = [(n, a.index) for n, a in zip(names, arrays, strict=True) if hasattr(a, "iloc")]
    for (name, index), (other_name, other) in pairwise(indexed):
        if not index.equals(other) and index.is_unique and other.isin(index).all():
            raise DataError(
                f"{what}: {name} and {other_name} have the same index in different orders, but "
                f"rows are paired by position. Pass {other_name}.loc[{name}.index], or "
                f"{other_name}.to_numpy() if the positions are right."
            )


def _table_values(table: Any, name: str) -> NDArray[Any]:
    """A DataFrame's numbers. Column by column, as mixed dtypes would meet as Python objects."""
    parts = []
    for place, label in enumerate(table.columns):
        column = table.iloc[:, place] if hasattr(table, "iloc") else table[label]
        parts.append(_as_array(column, f"{name}[{label!r}]"))
    return np.stack(parts, axis=1) if parts else np.empty(table.shape, np.float32)


def _as_array(value: Any, name: str) -> NDArray[Any]:
    if value is None:
        raise DataError(
            f"{name} is None, as read_table's y is when it has no target. Name the column to "
            'predict, as in read_table(path, target="label"), or leave the None out.'
        )
    if isinstance(value, Tensor):
        keep_gradient(value, "it is used as data. Index it, as in x[rows], or pass x.detach().")
        value = value._values("is used as data")
    if is_table(value):
        return _table_values(value, name)
    if hasattr(value, "isna") and (gaps := np.flatnonzero(value.isna())).size:
        raise DataError(
            f"{name} has no value in {len(gaps):,} rows, first at position {gaps[0]}. Drop them "
            "with .dropna(), or fill them with .fillna(value)."
        )
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise DataError(f"{name} has masked values. Fill them, with .filled(value), or drop them.")
    try:
        array = (
            np.asanyarray(value) if isinstance(value, np.memmap) else np.asarray(move(value, CPU))
        )
    except ValueError:
        raise DataError(f"{name} has rows of different lengths. Pad or cut them to one.") from None
    if array.dtype.kind == "O" and not any(isinstance(item, str) for item in array.flat):
        with suppress(TypeError, ValueError):
            array = array.astype(np.float64)  # a table whose columns differ in dtype
    if array.dtype.kind not in "buif":
        example = f", such as {array.flat[0]!r}" if array.size else ""
        raise DataError(
            f"{name} holds {array.dtype} values{example}, not real numbers. Convert it; text "
            "labels become class numbers with np.unique(y, return_inverse=True)[1]."
        )
    if not array.ndim:
        raise DataError(
            f"{name} is the single number {array}. Give it one row a sample; a list of single "
            "samples becomes batches with nbt.data.Loader(samples)."
        )
    return array


def check_finite(columns: Columns, what: str, dtype: Any, names: list[str] | None = None) -> None:
    """Refuse NaN, infinity, and numbers that would become infinite as `dtype`."""
    for name, column in zip(names or names_for(len(columns)), columns, strict=True):
        if column.dtype.kind != "f" or not column.size:
            continue
        rows = max(1, _BLOCK * len(column) // column.size)
        for start in range(0, len(column), rows):
            with np.errstate(over="ignore"):
                finite = np.isfinite(column[start : start + rows].astype(dtype, copy=False))
            if not finite.all():
                first, *rest = (int(place) for place in np.argwhere(~finite)[0])
                place = (start + first, *rest)
                beyond = f", too large for {dtype}" if np.isfinite(column[place]) else ""
                raise DataError(
                    f"{what}: {name}{list(place)} is {column[place]}{beyond}. No model can use "
                    "such a value. Drop those rows, or fill them in, as with np.nan_to_num."
                )
