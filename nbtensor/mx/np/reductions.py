"""Totals and statistics. The order of the arguments is MXNet's, which is not always NumPy's."""

from typing import Any

import numpy

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.shapes import one_axis, some_axes
from nbtensor.mx.base import dtype_of
from nbtensor.mx.np.calls import adapted, on_host
from nbtensor.mx.operators import gradients
from nbtensor.mx.operators.operands import in_floats


def _in(dtype: Any, a: Any) -> Tensor:
    """`a` in the dtype of its total: its own, unless one is given or it holds booleans."""
    x = nbt.asarray(a)
    own = nbt.int64 if x.dtype.kind == "b" else x.dtype
    return x.astype(own if dtype is None else dtype_of(dtype), copy=False)


@adapted
def sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    initial: float | None = None,
    out: Any = None,
) -> Tensor:
    """The total, along these axes or of everything."""
    x = _in(dtype, a)
    total = nbt.sum(x, axis, keepdims=keepdims)
    return (total if initial is None else total + initial).astype(x.dtype, copy=False)


@adapted
def prod(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Tensor:
    """The product."""
    x = _in(dtype, a)
    return nbt.prod(x, axis, dtype=x.dtype, keepdims=keepdims)


@adapted
def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """The running total; of the flattened array if `axis` is None."""
    x = _in(dtype, a)
    return nbt.cumsum(x, axis, x.dtype)


@adapted
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Tensor:
    """The average. That of integers is float32."""
    if dtype is None:
        return nbt.mean(a, axis, keepdims=keepdims)
    return in_floats(lambda x: nbt.mean(x, axis, keepdims=keepdims), _in(dtype, a))


def _spread(rule: Any, doc: str) -> Any:
    def spread(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: int = 0,
        keepdims: bool = False,
    ) -> Tensor:
        return in_floats(lambda x: rule(x, axis, ddof=ddof, keepdims=keepdims), _in(dtype, a))

    spread.__doc__ = doc
    return adapted(spread, rule.__name__)


std, var = _spread(nbt.std, "The standard deviation."), _spread(nbt.var, "The variance.")


@adapted
def average(
    a: Tensor, axis: Any = None, weights: Any = None, returned: bool = False, out: Any = None
) -> Any:
    """The weighted average, and with `returned` the total weight too."""
    weights = nbt.ones_like(a) if weights is None else nbt.asarray(weights)
    if weights.shape != a.shape:
        if not isinstance(axis, int | numpy.integer) or weights.shape != (
            a.shape[one_axis("average", int(axis), a.shape)],
        ):
            raise nbt.ShapeError(
                f"the weights have shape {weights.shape}. Pass {a.shape}, or an axis and one "
                "weight for each place along it."
            )
        weights = weights.reshape(-1, *[1] * (a.ndim - 1 - axis % a.ndim))
    total = nbt.broadcast_to(weights, a.shape).sum(axis)
    result = ((a * weights).sum(axis) / total).astype(a.dtype, copy=False)
    return [result, total.astype(a.dtype, copy=False)] if returned else result


@adapted
def max(a: Tensor, axis: Any = None, keepdims: bool = False, out: Any = None) -> Any:
    """The largest element. Every one of a tie gets the whole gradient."""
    a = nbt.asarray(a)
    return gradients.max_(a, axes=some_axes("max", axis, a.shape), keepdims=bool(keepdims))


@adapted
def min(a: Tensor, axis: Any = None, keepdims: bool = False, out: Any = None) -> Any:
    """The smallest element. Every one of a tie gets the whole gradient."""
    a = nbt.asarray(a)
    return gradients.min_(a, axes=some_axes("min", axis, a.shape), keepdims=bool(keepdims))


@adapted
def all(a: Tensor, axis: Any = None, keepdims: bool = False, out: Any = None) -> Tensor:
    """Whether no element is zero."""
    return nbt.all(a, axis, keepdims=keepdims)


@adapted
def any(a: Tensor, axis: Any = None, keepdims: bool = False, out: Any = None) -> Tensor:
    """Whether some element is not zero."""
    return nbt.any(a, axis, keepdims=keepdims)


@adapted
def argmax(a: Tensor, axis: int | None = None, out: Any = None) -> Tensor:
    """The int64 index of the largest element."""
    return nbt.argmax(a, axis)


@adapted
def argmin(a: Tensor, axis: int | None = None, out: Any = None) -> Tensor:
    """The int64 index of the smallest element."""
    return nbt.argmin(a, axis)


@adapted
def diff(a: Tensor, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """The differences between neighbours, taken `n` times."""
    return nbt.diff(a, n, axis, prepend, append)


@adapted
def ediff1d(ary: Tensor, to_end: Any = None, to_begin: Any = None) -> Tensor:
    """The differences in the flattened array, between two optional ends."""
    parts = (to_begin, nbt.diff(nbt.ravel(ary)), to_end)
    return nbt.concat(
        [nbt.asarray(x, ary.dtype, device=ary.device) for x in parts if x is not None], None
    )


def _ranked(name: str, doc: str) -> Any:
    def ranked(
        a: Tensor,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: Any = None,
        interpolation: str = "linear",
        keepdims: bool = False,
    ) -> Tensor:
        found = getattr(numpy, name)(
            a.numpy(),
            numpy.asarray(on_host(q), float),
            axis,
            method=interpolation,
            keepdims=keepdims,
        )
        return nbt.tensor(found, a.dtype if a.dtype.kind == "f" else nbt.float32, device=a.device)

    ranked.__doc__ = f"The value below which {doc} of the elements lie. It has no gradient."
    return adapted(ranked, name)


quantile, percentile = _ranked("quantile", "the share `q`"), _ranked("percentile", "`q` per cent")
