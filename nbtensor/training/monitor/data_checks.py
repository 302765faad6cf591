"""What the findings need to know of the data: its scale, and whether the validation is held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.checks import Columns
from nbtensor.data.datasets import Dataset
from nbtensor.data.loader import parts_of

_COMPARED_ROWS, _HASHED_ELEMENTS = 1000, 1 << 21
_STACKED_BYTES = 1 << 26


class Scale(NamedTuple):
    """Of one column of a table, or of all the inputs if they are no table."""

    name: str | None
    mean: float
    std: float


class Overlap(NamedTuple):
    shared: int  # validation rows that are training rows too
    checked: int
    natural: float  # the share of training rows that have a twin among the others


@dataclass(frozen=True)
class DataFacts:
    scales: tuple[Scale, ...] = ()
    overlap: Overlap | None = None
    classes: Sequence[str] = ()


def columns_in(data: Any) -> Columns | None:
    """A copy of the rows of a dataset that is only arrays, and not too large."""
    if not isinstance(data, Dataset) or (first := data._stacked(np.arange(1))) is None:
        return None
    if len(data) * sum(part.nbytes for part in parts_of(first).values()) > _STACKED_BYTES:
        return None
    return list(parts_of(data._stacked(np.arange(len(data)))).values())


def scales_of(inputs: NDArray[Any], names: Sequence[Any] | None) -> tuple[Scale, ...]:
    if inputs.dtype.kind not in "fiu" or not inputs.size:
        return ()
    values = inputs.astype(np.float64)
    if values.ndim != 2:
        return (Scale(None, float(values.mean()), float(values.std())),)
    names = names if names and len(names) == values.shape[1] else range(values.shape[1])
    words = [repr(name) if isinstance(name, str) else f"column {name}" for name in names]
    return tuple(map(Scale, words, values.mean(0).tolist(), values.std(0).tolist()))


def overlap_of(training: Columns, validation: Columns, end: int | None = -1) -> Overlap | None:
    """Up to 1,000 validation rows are looked for. Only the columns up to `end` count."""
    if [c.shape[1:] for c in training[:end]] != [c.shape[1:] for c in validation[:end]]:
        return None
    training = [column[:_HASHED_ELEMENTS] for column in training[:end]]
    count = min(len(validation[0]), _COMPARED_ROWS)
    rows = np.linspace(0, len(validation[0]) - 1, count).astype(int)
    pairs = zip(validation, training, strict=False)
    held_out = [np.asarray(column[rows]).astype(like.dtype) for column, like in pairs]
    width = max(_HASHED_ELEMENTS // len(training[0]), 1)
    keys, wanted = _keys(training, width), _keys(held_out, width)
    order = keys.argsort()
    keys = keys[order]

    def same(columns: Columns, own: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
        equal = [a[own] == b[others] for a, b in zip(columns, training, strict=True)]
        return np.all([x.all(axis=tuple(range(1, x.ndim))) for x in equal], axis=0)

    nearest = order[keys.searchsorted(wanted).clip(0, len(keys) - 1)]
    at = np.linspace(0, len(keys) - 1, min(len(keys), _COMPARED_ROWS)).astype(int)
    twins = [same(training, order[at], order[(at + side) % len(keys)]) for side in (-1, 1)]
    shared = same(held_out, np.arange(count), nearest)
    return Overlap(int(shared.sum()), count, float((twins[0] | twins[1]).mean()))


def _keys(columns: Columns, width: int) -> NDArray[Any]:
    """A hash of about `width` elements of each row."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        flat = column.reshape(len(column), -1)
        with np.errstate(over="ignore"):
            bits = flat[:, :: -(-flat.shape[1] // width) | 1].astype(np.float32).view(np.uint32)
        odd = np.random.default_rng(0).integers(1 << 62, size=bits.shape[1], dtype=np.uint64) | 1
        keys = keys * np.uint64(31) + (bits * odd).sum(axis=1, dtype=np.uint64)
    return keys
