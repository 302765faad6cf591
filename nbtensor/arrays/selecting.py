"""Picking, grouping, sorting and looking up elements. NaN sorts after every number."""

import operator
from typing import Any, Literal, NamedTuple, Never

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.elementwise import maximum
from nbtensor.arrays.reductions import accumulating
from nbtensor.arrays.shaping import moveaxis
from nbtensor.arrays.writing import into
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.operands import ordered
from nbtensor.core.tensor import Tensor, apply
from nbtensor.graph.devices import array_module, using
from nbtensor.graph.dtypes import as_dtype, bool_, float16, float32, int64
from nbtensor.graph.errors import DTypeError, ShapeError
from nbtensor.graph.op import Op
from nbtensor.graph.shapes import as_shape, broadcast, one_axis
from nbtensor.graph.sizes import Shape
from nbtensor.ops import indexing, sorting
from nbtensor.ops.indexing import along, gather, in_range, scatter_add
from nbtensor.ops.movement import broadcast_to
from nbtensor.ops.sources import positions


def whole_numbers(name: str, indices: Any, like: Tensor) -> Tensor:
    """`indices` as a tensor of integers. Lists and arrays go to the device of `like`."""
    if not isinstance(indices, Tensor):
        empty = isinstance(indices, list | tuple | range) and not len(indices)
        indices = asarray(np.empty(0, int64) if empty else indices, device=like.device)
    if indices.dtype.kind not in "ui":
        raise DTypeError(
            f"{name}: expected integers but got {indices.dtype}. Convert with .astype(nbt.int64)."
        )
    return indices


def take(
    x: Any,
    indices: Any,
    /,
    axis: int | None = None,
    *,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """The elements at `indices` along `axis`. `axis=None` flattens first."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    skipped = [slice(None)] * one_axis("take", axis, x.shape)
    return into(out, x[*skipped, whole_numbers("take", indices, x)])


def take_along_axis(x: Any, indices: Any, /, axis: int | None = -1, **misspelt: Never) -> Tensor:
    """From each line along `axis`, the elements at that line of `indices`, as from `argsort`."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis, places = (
        one_axis("take_along_axis", axis, x.shape),
        whole_numbers("take_along_axis", indices, x),
    )
    if places.ndim != x.ndim:
        raise ShapeError(
            f"take_along_axis: the tensor has shape {x.shape} but the indices have shape "
            f"{places.shape}. Give both as many axes, as with indices[..., None]."
        )
    broadcast("take_along_axis", *((*s[:axis], 1, *s[axis + 1 :]) for s in (x.shape, places.shape)))
    return gather(x, *along(in_range(places, axis=axis, size=x.shape[axis]), axis, x.shape))


def nonzero(x: Any, /) -> tuple[Tensor, ...]:
    """The positions of the elements that are not zero, as one vector for each axis."""
    x = asarray(x, bool_)
    if not x.ndim:
        raise ShapeError("nonzero: a scalar has no positions. Pass x.reshape(1).")
    with using(x.device):
        found = array_module(x.device).nonzero(x._values("looks for nonzero elements"))
    return tuple(asarray(places, int64, copy=True) for places in found)


def _ids(name: str, ids: Tensor, count: Any) -> tuple[Tensor, Any]:
    """The ids, checked, and the number of groups: by default, just enough."""
    if count is None:
        count = max(operator.index(ids.max()) + 1, 0) if ids.size else 0
    (count,) = as_shape(count)
    return indexing.group_ids(ids, count=count, name=name), count


def one_hot(labels: Any, /, num_classes: int | None = None, dtype: Any = float32) -> Tensor:
    """(...) -> (..., num_classes): 1 at each label's position, 0 elsewhere."""
    labels = asarray(labels)
    ids, count = _ids("one_hot", whole_numbers("one_hot", labels, labels), num_classes)
    return (ids[..., None] == positions(ids, shape=(count,))).astype(as_dtype(dtype), copy=False)


def _segments(name: str, x: Tensor, ids: Any, count: Any) -> tuple[Tensor, Shape]:
    ids = whole_numbers(name, ids, x)
    if ids.shape != x.shape[: ids.ndim]:
        raise ShapeError(
            f"{name}: the data has shape {x.shape} but the ids have shape {ids.shape}. Pass one "
            "id for each row."
        )
    ids, count = _ids(name, ids, count)
    return ids, (count, *x.shape[ids.ndim :])


def segment_sum(x: Any, segment_ids: Any, /, num_segments: int | None = None) -> Tensor:
    """Row i of the result is the total of the rows of `x` whose id is i. Ids need no order."""
    x = accumulating(x, None)
    ids, shape = _segments("segment_sum", x, segment_ids, num_segments)
    return scatter_add(x, ids, shape=shape)


def segment_mean(x: Any, segment_ids: Any, /, num_segments: int | None = None) -> Tensor:
    """Like `segment_sum`, but the average. An empty segment gives 0."""
    x = asarray(x)
    if x.dtype == float16:  # its sum would soon overflow
        return segment_mean(x.astype(float32), segment_ids, num_segments).astype(float16)
    ids, shape = _segments("segment_mean", x, segment_ids, num_segments)
    ones = broadcast_to(asarray(1, device=x.device), shape=ids.shape)
    counts = scatter_add(ones, ids, shape=shape[:1]).reshape(shape[0], *[1] * (len(shape) - 1))
    return scatter_add(accumulating(x, None), ids, shape=shape) / maximum(counts, 1)


def _extreme(op: Op, x: Any, segment_ids: Any, count: int | None) -> Tensor:
    x = ordered(op.name, asarray(x))
    ids, shape = _segments(op.name, x, segment_ids, count)
    return op(x, ids, shape=shape)


def segment_max(x: Any, segment_ids: Any, /, num_segments: int | None = None) -> Tensor:
    """Like `segment_sum`, but the largest. An empty segment gives 0; ties share the gradient."""
    return _extreme(indexing.segment_max, x, segment_ids, num_segments)


def segment_min(x: Any, segment_ids: Any, /, num_segments: int | None = None) -> Tensor:
    """Like `segment_sum`, but the smallest. An empty segment gives 0; ties share the gradient."""
    return _extreme(indexing.segment_min, x, segment_ids, num_segments)


def _along(op: Op, x: Any, axis: int | None, descending: bool) -> Tensor:
    x = ordered(op.name, asarray(x))
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = one_axis(op.name, axis, x.shape)
    return moveaxis(op(moveaxis(x, axis, -1), descending=bool(descending)), -1, axis)


def sort(
    x: Any,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    **misspelt: Never,
) -> Tensor:
    """The elements in order along `axis`. `axis=None` flattens first."""
    if misspelt:
        refuse_keywords(misspelt)
    return _along(sorting.sort, x, axis, descending)


def argsort(
    x: Any,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    **misspelt: Never,
) -> Tensor:
    """The positions that put the elements in order. Equal elements always keep theirs."""
    if misspelt:
        refuse_keywords(misspelt)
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
