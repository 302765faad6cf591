"""Products, running totals, spreads and quantiles. `axis=None` means all axes."""

import functools
import math
from typing import Any, Never

import numpy as np

from nbtensor.arrays.creation import asarray, full, promote_operands
from nbtensor.arrays.elementwise import add, hypot, isnan, where
from nbtensor.arrays.reductions import accumulating, reduce
from nbtensor.arrays.selecting import sort
from nbtensor.arrays.shaping import broadcast_to, concat, moveaxis
from nbtensor.arrays.writing import into
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import bool_, float16, float32, real_of
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import Op
from nbtensor.graph.shapes import Axis, one_axis, some_axes
from nbtensor.graph.sizes import Shape, same_size
from nbtensor.ops import reductions, statistics
from nbtensor.ops.reductions import reduced


def floats(x: Any) -> Tensor:
    """`x` as a tensor of floats; of float32 unless it has floats already."""
    tensor = asarray(x)
    return tensor if tensor.dtype.kind in "fc" else tensor.astype(float32)


def _lines(name: str, x: Tensor, axis: Axis, keepdims: bool) -> tuple[Tensor, Shape]:
    """`x` with these axes merged into a last one, and the shape that reducing them leaves."""
    axes = some_axes(name, axis, x.shape)
    others = [i for i in range(x.ndim) if i not in axes]
    shape = (*(x.shape[i] for i in others), math.prod(x.shape[i] for i in axes))
    return x.transpose((*others, *axes)).reshape(shape), reduced(x.shape, axes, keepdims)


def prod(
    x: Any,
    /,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """The product. Booleans and integers are multiplied in 64 bits."""
    if misspelt:
        refuse_keywords(misspelt)
    lines, shape = _lines("prod", accumulating(x, dtype), axis, keepdims)
    return into(out, reductions.prod(lines).reshape(shape))


def logsumexp(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    if misspelt:
        refuse_keywords(misspelt)
    x = floats(x)
    if same_size(x.size, 0):
        return into(out, x.sum(axis, keepdims=keepdims) - math.inf)
    if x.dtype == float16:  # its sum would soon overflow
        return into(out, logsumexp(x.astype(float32), axis, keepdims=keepdims).astype(float16))
    return into(out, reduce(statistics.logsumexp, x, axis, keepdims))


def count_nonzero(
    x: Any, /, axis: Axis = None, *, keepdims: bool = False, **misspelt: Never
) -> Tensor:
    """How many elements are not zero."""
    if misspelt:
        refuse_keywords(misspelt)
    return asarray(x, bool_).sum(axis, keepdims=keepdims)


def _deviations(op: Op, x: Tensor, axis: Axis, keepdims: bool) -> list[Tensor]:
    """This measure of the distances from the mean, for each part of a complex or real `x`."""
    if x.dtype.kind == "c":
        return [reduce(op, part, axis, keepdims) for part in (x.real, x.imag)]
    # The squares of float16 would soon overflow.
    return [reduce(op, x.astype(float32) if x.dtype == float16 else x, axis, keepdims)]


def _freedom(name: str, x: Tensor, axis: Axis, correction: float) -> Any:
    count = math.prod(x.shape[i] for i in some_axes(name, axis, x.shape))
    freedom = count - correction if correction else count
    return math.nan if isinstance(freedom, int | float | np.number) and freedom <= 0 else freedom


def _either(correction: float, ddof: float) -> float:
    if correction and ddof:
        raise ValueError(f"Got correction={correction} and ddof={ddof}. Pass one: they are alike.")
    return correction or ddof


def var(
    x: Any,
    /,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """The variance: the squared deviations, over their count less `correction` (or `ddof`)."""
    if misspelt:
        refuse_keywords(misspelt)
    x = floats(x)
    freedom = _freedom("var", x, axis, _either(correction, ddof))
    squares = functools.reduce(add, _deviations(statistics.squared_deviations, x, axis, keepdims))
    return into(out, (squares / freedom).astype(real_of(x.dtype), copy=False))


def std(
    x: Any,
    /,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """The square root of `var`. Where all elements are equal, its gradient is 0."""
    if misspelt:
        refuse_keywords(misspelt)
    x = floats(x)
    freedom = _freedom("std", x, axis, _either(correction, ddof))
    norm = functools.reduce(hypot, _deviations(statistics.norm_of_deviations, x, axis, keepdims))
    if not isinstance(freedom, int | float):
        freedom = asarray(freedom, norm.dtype, device=x.device)
    return into(out, (norm / freedom**0.5).astype(real_of(x.dtype), copy=False))


def quantile(
    x: Any, q: Any, /, axis: Axis = None, *, keepdims: bool = False, **misspelt: Never
) -> Tensor:
    """The value that a share `q` of the elements lie below, interpolated between neighbours.

    The axes of `q`, if it has any, come first in the result.
    """
    if misspelt:
        refuse_keywords(misspelt)
    lines, shape = _lines("quantile", floats(x), axis, keepdims)
    shares, count = np.asarray(q, np.float64), int(lines.shape[-1])
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"quantile: q is {q}. Choose from 0 to 1.")
    if count == 0:
        raise ShapeError(f"quantile: there are no elements along axis {axis} to choose from.")
    lines, places = sort(lines), shares.reshape(-1) * (count - 1)
    below, above = (lines[..., end(places).astype(np.int64)] for end in (np.floor, np.ceil))
    weight = asarray(places % 1, lines.dtype, device=lines.device)
    between = below * (1 - weight) + above * where(weight == 0, 1, weight)
    result = where(isnan(lines[..., -1:]), math.nan, where(weight == 0, below, between))
    return moveaxis(result, -1, 0).reshape((*shares.shape, *shape))


def median(x: Any, /, axis: Axis = None, *, keepdims: bool = False, **misspelt: Never) -> Tensor:
    """The middle element, or the mean of the two middle ones."""
    if misspelt:
        refuse_keywords(misspelt)
    return quantile(x, 0.5, axis, keepdims=keepdims)


def _scan(op: Op, x: Tensor, axis: int | None, initial: int | None = None) -> Tensor:
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = one_axis(op.name, axis, x.shape)
    lines = moveaxis(x, axis, -1)
    if initial is not None:
        lines = concat([full((*lines.shape[:-1], 1), initial, x.dtype, device=x.device), lines], -1)
    return moveaxis(op(lines), -1, axis)


def _standard_scan(op: Op, x: Tensor, axis: int | None, initial: int | None) -> Tensor:
    if axis is None and x.ndim > 1:
        raise ShapeError(f"Shape {x.shape} has several axes. Name one, or flatten with {op}(x).")
    return _scan(op, x, axis, initial)


def cumsum(
    x: Any,
    /,
    axis: int | None = None,
    dtype: Any = None,
    *,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """Each element plus all before it. `axis=None` flattens first."""
    if misspelt:
        refuse_keywords(misspelt)
    return into(out, _scan(reductions.cumsum, accumulating(x, dtype), axis))


def cumprod(
    x: Any,
    /,
    axis: int | None = None,
    dtype: Any = None,
    *,
    out: Tensor | None = None,
    **misspelt: Never,
) -> Tensor:
    """Each element times all before it. `axis=None` flattens first."""
    if misspelt:
        refuse_keywords(misspelt)
    return into(out, _scan(reductions.cumprod, accumulating(x, dtype), axis))


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """`cumsum` along an axis. `include_initial` puts a 0 first."""
    return _standard_scan(
        reductions.cumsum, accumulating(x, dtype), axis, 0 if include_initial else None
    )


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """`cumprod` along an axis. `include_initial` puts a 1 first."""
    initial = 1 if include_initial else None
    return _standard_scan(reductions.cumprod, accumulating(x, dtype), axis, initial)


def diff(
    x: Any,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: Any = None,
    append: Any = None,
    **misspelt: Never,
) -> Tensor:
    """Each element less the one before it, `n` times over. The ends can be extended first."""
    if misspelt:
        refuse_keywords(misspelt)
    if n < 0:
        raise ValueError(f"diff: n is {n}. Choose 0 or more.")
    x = asarray(x)
    axis = one_axis("diff", axis, x.shape)
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = promote_operands("diff", *(part for part in (prepend, x, append) if part is not None))
    x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    skipped = [slice(None)] * axis
    for _ in range(n):
        later, earlier = x[*skipped, 1:], x[*skipped, :-1]
        x = later != earlier if x.dtype == bool_ else later - earlier
    return x
