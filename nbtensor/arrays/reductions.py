"""Functions that combine the elements along some axes. `axis=None` means all of them."""

from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.dispatch import apply
from nbtensor.arrays.tensor import Axis, Tensor
from nbtensor.graph.dtypes import bool_, int64, uint64
from nbtensor.graph.op import Op
from nbtensor.graph.shapes import one_axis, some_axes
from nbtensor.ops import indexing, reductions


def _reduce(op: Op, x: Any, axis: Axis, keepdims: bool) -> Tensor:
    x = asarray(x)
    axes = tuple(sorted(some_axes(op.name, axis, x.shape)))
    result: Tensor = apply(op, (x,), {"axes": axes, "keepdims": bool(keepdims)})
    return result


def sum(x: Any, /, axis: Axis = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The total. Booleans and integers are added up in 64 bits."""
    x = asarray(x)
    if dtype is None:
        dtype = {"b": int64, "i": int64, "u": uint64}.get(x.dtype.kind, x.dtype)
    return _reduce(reductions.sum_, x.astype(dtype, copy=False), axis, keepdims)


def mean(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The average."""
    return _reduce(reductions.mean, x, axis, keepdims)


def max(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The largest element. Ties share the gradient evenly."""
    return _reduce(reductions.max_, x, axis, keepdims)


def min(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element. Ties share the gradient evenly."""
    return _reduce(reductions.min_, x, axis, keepdims)


def any(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element is true."""
    return sum(asarray(x, bool_), axis, keepdims=keepdims) > 0


def all(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return ~any(~asarray(x, bool_), axis, keepdims=keepdims)


def _place(op: Op, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    x = asarray(x)
    if axis is not None:
        return _reduce(op, x, one_axis(op.name, axis, x.shape), keepdims)
    place = _reduce(op, x.reshape(-1), 0, False)
    return place.reshape((1,) * x.ndim) if keepdims else place


def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element."""
    return _place(reductions.argmax, x, axis, keepdims)


def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element."""
    return _place(reductions.argmin, x, axis, keepdims)


def topk(x: Any, /, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along `axis`, largest first, and their positions."""
    x = asarray(x)
    order = list(range(x.ndim))
    axis = one_axis("topk", axis, x.shape)
    if axis == x.ndim - 1:
        values, places = indexing.topk(x, k=k)
        return values, places
    order[axis], order[-1] = order[-1], order[axis]
    values, places = indexing.topk(x.transpose(order), k=k)
    return values.transpose(order), places.transpose(order)
