"""Totals, statistics and products. The arguments are in MXNet's order, not always NumPy's."""

from typing import Any

import numpy

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.shapes import one_axis, some_axes
from nbtensor.mx.base import dtype_of
from nbtensor.mx.lifting import lift, lift_table
from nbtensor.mx.np.multiarray import on_host
from nbtensor.mx.operators import gradients
from nbtensor.mx.operators.operands import in_floats

FUNCTIONS = lift_table(
    all=lambda a, axis=None, keepdims=False, out=None: nbt.all(a, axis, keepdims=keepdims),
    any=lambda a, axis=None, keepdims=False, out=None: nbt.any(a, axis, keepdims=keepdims),
    argmax=lambda a, axis=None, out=None: nbt.argmax(a, axis),
    argmin=lambda a, axis=None, out=None: nbt.argmin(a, axis),
    diff=lambda a, n=1, axis=-1, prepend=None, append=None: nbt.diff(a, n, axis, prepend, append),
    dot=lambda a, b, out=None: nbt.dot(a, b),
    matmul=lambda a, b, out=None: nbt.matmul(a, b),
    tensordot=lambda a, b, axes=2: nbt.tensordot(a, b, axes),
    outer=lambda a, b: nbt.outer(nbt.ravel(a), nbt.ravel(b)),
    vdot=lambda a, b: nbt.dot(nbt.ravel(a), nbt.ravel(b)),
    trace=lambda a, offset=0, axis1=0, axis2=1, out=None: nbt.trace(
        a, offset, axis1, axis2, a.dtype
    ),
)


def _in(dtype: Any, a: Any) -> Tensor:
    """`a` in the dtype of its total: its own, unless one is given or it holds booleans."""
    x = nbt.asarray(a)
    own = nbt.int64 if x.dtype.kind == "b" else x.dtype
    return x.astype(own if dtype is None else dtype_of(dtype), copy=False)


@lift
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


@lift
def prod(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Tensor:
    """The product."""
    x = _in(dtype, a)
    return nbt.prod(x, axis, dtype=x.dtype, keepdims=keepdims)


@lift
def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """The running total; of the flattened array if `axis` is None."""
    x = _in(dtype, a)
    return nbt.cumsum(x, axis, x.dtype)


@lift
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
    return lift(spread, rule.__name__)


std, var = _spread(nbt.std, "The standard deviation."), _spread(nbt.var, "The variance.")


@lift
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


@lift
def max(a: Tensor, axis: Any = None, keepdims: bool = False, out: Any = None) -> Any:
    """The largest element. Every one of a tie gets the whole gradient."""
    a = nbt.asarray(a)
    return gradients.max_(a, axes=some_axes("max", axis, a.shape), keepdims=bool(keepdims))


@lift
def min(a: Tensor, axis: Any = None, keepdims: bool = False, out: Any = None) -> Any:
    """The smallest element. Every one of a tie gets the whole gradient."""
    a = nbt.asarray(a)
    return gradients.min_(a, axes=some_axes("min", axis, a.shape), keepdims=bool(keepdims))


@lift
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
    return lift(ranked, name)


quantile, percentile = _ranked("quantile", "the share `q`"), _ranked("percentile", "`q` per cent")


@lift
def inner(a: Tensor, b: Tensor) -> Tensor:
    """The sum of products over the last axis of each."""
    return nbt.tensordot(a, b, ([-1], [-1])) if a.ndim and b.ndim else a * b


@lift
def einsum(subscripts: str, *operands: Tensor, optimize: Any = False, out: Any = None) -> Tensor:
    """A sum of products in Einstein's notation, such as "ij,jk->ik"."""
    return nbt.einsum(subscripts, *operands)


@lift
def polyval(p: Any, x: Any) -> Tensor:
    """The polynomial with the coefficients `p`, highest power first, at `x`."""
    value = nbt.zeros_like(nbt.asarray(x))
    for coefficient in p:
        value = value * x + coefficient
    return value
