"""Functions that combine the elements along some axes. `axis=None` means all of them."""

from typing import Any, Never

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.writing import into
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.operands import ordered
from nbtensor.core.tensor import Tensor, apply
from nbtensor.graph.dtypes import bool_, int64, uint64
from nbtensor.graph.op import Op
from nbtensor.graph.shapes import Axis, one_axis, some_axes
from nbtensor.ops import indexing, reductions

_WIDEST = {"b": int64, "i": int64, "u": uint64}


def reduce(op: Op, x: Any, axis: Axis, keepdims: bool) -> Tensor:
    x = x if isinstance(x, Tensor) else asarray(x)
    if isinstance(op, reductions.Selection):
        ordered(op.name, x)
    axes = some_axes(op.name, axis, x.shape)
    if axis is not None and len(axes) > 1:
        axes = tuple(sorted(axes))
    result: Tensor = apply(op, (x,), {"axes": axes, "keepdims": bool(keepdims)})
    return result


def accumulating(x: Any, dtype: Any) -> Tensor:
    """`x` in the dtype to add it up in: by default, 64 bits for booleans and integers."""
    tensor = x if isinstance(x, Tensor) else asarray(x)
    if dtype is None:
        dtype = _WIDEST.get(tensor.dtype.kind)
    return tensor if dtype is None else tensor.astype(dtype, copy=False)


def sum(
    x: Any,
    /,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """The total. Booleans and integers are added up in 64 bits."""
    if misspelt:
        refuse_keywords(misspelt)
    return into(out, reduce(reductions.sum_, accumulating(x, dtype), axis, keepdims))


def mean(
    x: Any,
    /,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """The average. With a `dtype`, `x` is converted to it first."""
    if misspelt:
        refuse_keywords(misspelt)
    x = x if dtype is None else asarray(x, dtype)
    return into(out, reduce(reductions.mean, x, axis, keepdims))


def max(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """The largest element. Ties share the gradient evenly."""
    if misspelt:
        refuse_keywords(misspelt)
    return into(out, reduce(reductions.max_, x, axis, keepdims))


def min(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """The smallest element. Ties share the gradient evenly."""
    if misspelt:
        refuse_keywords(misspelt)
    return into(out, reduce(reductions.min_, x, axis, keepdims))


def any(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """Whether any element is true."""
    if misspelt:
        refuse_keywords(misspelt)
    return into(out, sum(asarray(x, bool_), axis, keepdims=keepdims) > 0)


def all(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """Whether every element is true."""
    if misspelt:
        refuse_keywords(misspelt)
    return into(out, ~any(~asarray(x, bool_), axis, keepdims=keepdims))


def _place(op: Op, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    x = asarray(x)
    if axis is not None:
        return reduce(op, x, one_axis(op.name, axis, x.shape), keepdims)
    place = reduce(op, x.reshape(-1), 0, False)
    return place.reshape((1,) * x.ndim) if keepdims else place


def argmax(
    x: Any,
    /,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """The position of the first largest element."""
    if misspelt:
        refuse_keywords(misspelt)
    return into(out, _place(reductions.argmax, x, axis, keepdims))


def argmin(
    x: Any,
    /,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """The position of the first smallest element."""
    if misspelt:
        refuse_keywords(misspelt)
    return into(out, _place(reductions.argmin, x, axis, keepdims))


def topk(x: Any, /, k: int, axis: int = -1, **misspelt: Never) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along `axis`, largest first, and their positions."""
    if misspelt:
        refuse_keywords(misspelt)
    x = ordered("topk", asarray(x))
    order = list(range(x.ndim))
    axis = one_axis("topk", axis, x.shape)
    if axis == x.ndim - 1:
        values, places = indexing.topk(x, k=k)
        return values, places
    order[axis], order[-1] = order[-1], order[axis]
    values, places = indexing.topk(x.transpose(order), k=k)
    return values.transpose(order), places.transpose(order)
