"""Operators that combine, or put in order, the elements along some axes."""

from collections.abc import Callable
from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import one_axis, some_axes
from nbtensor.mx.base import dtype_of
from nbtensor.mx.operators import gradients
from nbtensor.mx.operators.operands import in_floats, one_of, with_an_axis
from nbtensor.mx.operators.table import operator
from nbtensor.ops import reductions


def _axes(name: str, x: Tensor, axis: Any, exclude: bool = False) -> tuple[int, ...]:
    """No axis at all means every axis, even with `exclude`."""
    named = some_axes(name, axis, x.shape)
    if axis is None or not named:
        return tuple(range(x.ndim))
    return tuple(each for each in range(x.ndim) if (each in named) != bool(exclude))


def _reduction(rule: Callable[..., Any], doc: str, *names: str) -> Callable[..., Tensor]:
    @operator(*names)
    def function(
        data: Tensor, axis: Any = None, keepdims: bool = False, exclude: bool = False
    ) -> Tensor:
        axes = _axes(names[0], data, axis, exclude)
        # A vector keeps its axis, which spares the graph a reshape.
        result = rule(data, axes=axes, keepdims=bool(keepdims) or len(axes) == data.ndim == 1)
        return with_an_axis(result)

    function.__name__ = names[0]
    function.__doc__ = f"{doc} along `axis`, or with `exclude` along all the other axes."
    return function


def _mean(x: Tensor, **how: Any) -> Any:
    if x.dtype.kind == "f":
        return reductions.mean(x, **how)
    return in_floats(lambda x: reductions.mean(x, **how), x)


def _prod(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    return nbt.prod(x, axes, dtype=x.dtype, keepdims=keepdims)


def _ignoring_nan(rule: Callable[..., Any], neutral: int) -> Callable[..., Any]:
    return lambda x, **how: rule(nbt.where(nbt.isnan(x), neutral, x), **how)


sum = _reduction(reductions.sum_, "The total", "sum", "sum_axis")
mean = _reduction(_mean, "The average", "mean")
prod = _reduction(_prod, "The product", "prod")
max = _reduction(gradients.max_, "The largest element", "max", "max_axis")
min = _reduction(gradients.min_, "The smallest element", "min", "min_axis")
nansum = _reduction(_ignoring_nan(reductions.sum_, 0), "The total of all but NaN", "nansum")
nanprod = _reduction(_ignoring_nan(_prod, 1), "The product of all but NaN", "nanprod")


@operator()
def norm(
    data: Tensor, ord: int = 2, axis: Any = None, out_dtype: Any = None, keepdims: bool = False
) -> Tensor:
    """The 1-norm or the 2-norm of the elements along `axis`."""
    one_of("ord", ord, 1, 2)
    x = data if out_dtype is None else data.astype(dtype_of(out_dtype), copy=False)
    if ord == 1:
        return sum(abs(x), axis, keepdims)
    how: Any = {"axis": _axes("norm", x, axis), "keepdims": bool(keepdims)}
    return with_an_axis(in_floats(lambda x: nbt.linalg.vector_norm(x, **how), x))


@operator()
def moments(data: Tensor, axes: Any = None, keepdims: bool = False) -> list[Tensor]:
    """The mean and the (biased) variance along `axes`."""
    centred = data - mean(data, axes, True)
    return [mean(data, axes, keepdims), mean(centred * centred, axes, keepdims)]


@operator()
def cumsum(a: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running total along `axis`; by default, over all elements."""
    dtype = a.dtype if dtype is None else dtype_of(dtype)
    return nbt.cumsum(a.reshape(-1) if axis is None else a, axis or 0, dtype=dtype)


@operator()
def argmax(data: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, in the dtype of the data."""
    return with_an_axis(nbt.argmax(data, axis, keepdims=keepdims).astype(data.dtype))


@operator()
def argmin(data: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, in the dtype of the data."""
    return with_an_axis(nbt.argmin(data, axis, keepdims=keepdims).astype(data.dtype))


@operator()
def argmax_channel(data: Tensor) -> Tensor:
    """`argmax` along axis 1."""
    return argmax(data, 1)


def _order(x: Tensor, axis: int | None, ascending: bool) -> tuple[Tensor, int, Tensor]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, one_axis("sort", axis, x.shape))
    return x, axis, nbt.argsort(x, axis, descending=not ascending)


@operator()
def sort(data: Tensor, axis: int | None = -1, is_ascend: bool = True) -> Tensor:
    """The elements in order along `axis`. None flattens first."""
    x, axis, order = _order(data, axis, is_ascend)
    return nbt.take_along_axis(x, order, axis)


@operator()
def argsort(
    data: Tensor, axis: int | None = -1, is_ascend: bool = True, dtype: Any = None
) -> Tensor:
    """The positions that would put the elements in order, as float32 by default."""
    return _order(data, axis, is_ascend)[2].astype(dtype_of(dtype))


@operator()
def topk(
    data: Tensor,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: Any = None,
) -> Tensor | list[Tensor]:
    """The `k` largest along `axis`: their "indices", their "value", "both", or a "mask"."""
    one_of("ret_typ", ret_typ, "indices", "value", "both", "mask")
    x, axis, order = _order(data, axis, is_ascend)
    if k > x.shape[axis]:
        raise ShapeError(f"k is {k}, but axis {axis} of shape {x.shape} is shorter.")
    k = k if k > 0 else x.shape[axis]
    if ret_typ == "mask":
        return (nbt.argsort(order, axis) < k).astype(x.dtype).reshape(data.shape)
    chosen = order[(*[slice(None)] * axis, slice(k))]
    indices = chosen.astype(dtype_of(dtype))
    if ret_typ == "indices":
        return indices
    values = nbt.take_along_axis(x, chosen, axis)
    return values if ret_typ == "value" else [values, indices]


@operator()
def all_finite(data: Tensor, init_output: bool = True) -> Tensor:
    """[1] if there is neither NaN nor infinity, otherwise [0]."""
    return nbt.isfinite(data).all().astype(nbt.float32).reshape(1)


@operator()
def histogram(a: Tensor, bins: Any = 10, range: Any = None) -> list[Tensor]:
    """The counts and the edges of the bins. `bins` is their number, or their edges."""
    if isinstance(bins, Tensor):
        edges = bins
    else:
        low, high = (float(a.min()), float(a.max())) if range is None else range
        low, high = (low - 0.5, high + 0.5) if low == high else (low, high)
        edges = nbt.linspace(low, high, bins + 1, dtype=nbt.float64, device=a.device)
    values, count = a.reshape(-1).astype(edges.dtype), len(edges) - 1
    found = nbt.searchsorted(edges, values, "right") - 1
    found = nbt.where(values == edges[-1], count - 1, found)  # the last bin has both its edges
    inside = ((found >= 0) & (found < count)).astype(nbt.int64)
    return [nbt.segment_sum(inside, nbt.clip(found, 0, count - 1), count), edges.astype(a.dtype)]
