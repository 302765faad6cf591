"""Sorting, looking up and finding unique elements. NaN counts as larger than any number."""

from typing import Any, Literal, NamedTuple

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.shaping import moveaxis
from nbtensor.core.dispatch import apply
from nbtensor.core.operands import ordered
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import array_module, using
from nbtensor.graph.dtypes import int64
from nbtensor.graph.op import Op
from nbtensor.graph.shapes import one_axis
from nbtensor.ops import sorting


def _along(op: Op, x: Any, axis: int | None, descending: bool) -> Tensor:
    x = ordered(op.name, asarray(x))
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = one_axis(op.name, axis, x.shape)
    return moveaxis(op(moveaxis(x, axis, -1), descending=bool(descending)), -1, axis)


def sort(
    x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The elements in order along `axis`. `axis=None` flattens first."""
    return _along(sorting.sort, x, axis, descending)


def argsort(
    x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that put the elements in order. Equal elements always keep theirs."""
    return _along(sorting.argsort, x, axis, descending)


def searchsorted(
    x1: Any, x2: Any, /, side: Literal["left", "right"] = "left", sorter: Any = None
) -> Tensor:
    """Where each of `x2` would go in the rising vector `x1`, or in `x1[sorter]`."""
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side is {side!r}. Choose 'left' or 'right'.")
    line = ordered("searchsorted", asarray(x1))
    return apply(
        sorting.searchsorted, (line if sorter is None else line[sorter], x2), {"side": side}
    )


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is anywhere in `x2`."""
    found: Tensor = apply(sorting.isin, (x1, x2), {})
    return ~found if invert else found


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Any, /) -> UniqueAll:
    """The distinct values in rising order, where each first occurs, where x's are, and how often.

    Each NaN is distinct. A value's gradient goes to its first occurrence.
    """
    x = asarray(x)
    with using(x.device):
        data = x._values("looks for unique elements").reshape(-1)
        _, *found = array_module(x.device).unique(
            data, return_index=True, return_inverse=True, return_counts=True, equal_nan=False
        )
    first, inverse, counts = (asarray(part, int64, copy=True) for part in found)
    return UniqueAll(x.reshape(-1)[first], first, inverse.reshape(x.shape), counts)


def unique_counts(x: Any, /) -> UniqueCounts:
    """The distinct values in rising order, and how often each occurs."""
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Any, /) -> UniqueInverse:
    """The distinct values in rising order, and the indices into them that give `x` back."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Any, /) -> Tensor:
    """The distinct values in rising order."""
    return unique_all(x).values
