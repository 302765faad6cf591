"""Ops that combine the elements along some axes: reductions and matrix products."""

import math
from typing import Any

import numpy as np

from nbtensor.arrays import reductions, shaping, statistics
from nbtensor.arrays.creation import full
from nbtensor.arrays.einsum import einsum
from nbtensor.arrays.rearranging import flip
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import DType, float64
from nbtensor.graph.shapes import some_axes
from nbtensor.io.onnx.importing.indexing import padded
from nbtensor.io.onnx.importing.rules import (
    Ints,
    Maybe,
    NodeContext,
    Rule,
    cast,
    counting,
    lined_up,
    rule,
)
from nbtensor.io.onnx.importing.shapes import reshaped
from nbtensor.ops.activations import log_softmax, softmax
from nbtensor.ops.functions import log
from nbtensor.ops.linalg import det
from nbtensor.ops.matmul import linear
from nbtensor.ops.reductions import cumprod, cumsum, reduced
from nbtensor.ops.statistics import norm


def _total(x: Tensor, axes: Any, *, keepdims: bool) -> Tensor:
    return reductions.sum(x, axes, dtype=x.dtype, keepdims=keepdims)


def _floats(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else cast(x, float64)


_REDUCTIONS: dict[str, Rule] = {
    "ReduceSum": _total,
    "ReduceMax": reductions.max,
    "ReduceMin": reductions.min,
    "ReduceProd": lambda x, axes, **keep: statistics.prod(x, axes, dtype=x.dtype, **keep),
    "ReduceMean": lambda x, axes, **keep: reductions.mean(_floats(x), axes, **keep),
    "ReduceL1": lambda x, axes, **keep: _total(abs(x), axes, **keep),
    "ReduceL2": lambda x, axes, **keep: norm(_floats(x), axes=axes, **keep),
    "ReduceSumSquare": lambda x, axes, **keep: _total(x * x, axes, **keep),
    "ReduceLogSum": lambda x, axes, **keep: log(_total(_floats(x), axes, **keep)),
    "ReduceLogSumExp": lambda x, axes, **keep: statistics.logsumexp(_floats(x), axes, **keep),
}


def _ends(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind in "ui":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)


@rule(*_REDUCTIONS)
def _reduce(
    at: NodeContext,
    x: Tensor,
    given: Maybe = None,
    *,
    axes: Ints = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    named = axes if given is None else [] if given.shape == (0,) else at.numbers(given)
    which = tuple(
        sorted(some_axes(at.op, named or (() if noop_with_empty_axes else None), x.shape))
    )
    if at.op in ("ReduceMax", "ReduceMin") and any(x.shape[axis] == 0 for axis in which):
        nothing = _ends(x.dtype)[at.op == "ReduceMin"]
        return full(reduced(x.shape, which, bool(keepdims)), nothing, x.dtype)
    return cast(_REDUCTIONS[at.op](x, which, keepdims=bool(keepdims)), x.dtype)


@rule("ArgMax", "ArgMin")
def _place_of_extreme(
    at: NodeContext, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    find: Any = reductions.argmax if at.op == "ArgMax" else reductions.argmin
    if select_last_index:
        return x.shape[at.axis(axis, x)] - 1 - find(flip(x, axis), axis, keepdims=bool(keepdims))
    return find(x, axis, keepdims=bool(keepdims))


@rule("CumSum", "CumProd")
def _running(
    at: NodeContext, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    along = at.axis(at.number(axis), x)
    x = shaping.moveaxis(flip(x, along) if reverse else x, along, -1)
    if exclusive:
        x = padded(x, [(1, 0)], 0 if at.op == "CumSum" else 1)[..., :-1]
    x = shaping.moveaxis(cumsum(x) if at.op == "CumSum" else cumprod(x), -1, along)
    return flip(x, along) if reverse else x


def _hardmax(x: Tensor, *, axis: int) -> Tensor:
    places = lined_up(counting(x.shape[axis]), axis, x.ndim)
    return cast(places == reductions.argmax(x, axis, keepdims=True), x.dtype)


_SHARES: dict[str, Rule] = {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax}


@rule(*_SHARES)
def _shares(at: NodeContext, x: Tensor, *, axis: int | None = None) -> Tensor:
    if at.opset >= 13:
        return _SHARES[at.op](x, axis=at.axis(-1 if axis is None else axis, x))
    # Before that, all the axes from `axis` on counted as one.
    axis = at.axis(1 if axis is None else axis, x)
    merged = reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return reshaped(_SHARES[at.op](merged, axis=axis), x.shape)


_MOST_OPERANDS = 32


@rule("MatMul")
def _matmul(at: NodeContext, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@rule("Gemm")
def _gemm(
    at: NodeContext,
    a: Tensor,
    b: Tensor,
    c: Maybe = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ValueError(f"its second input has shape {b.shape}, but must be a matrix")
    a, c = a.mT if transA and a.ndim > 1 else a, c if beta else None
    if transB and alpha == beta == 1 and c is not None and c.shape == b.shape[:1]:
        return linear(a, b, c)
    out: Tensor = linear(a, b) if transB else a @ b
    out = out if alpha == 1 else alpha * out
    return cast(out if c is None else out + (c if beta == 1 else beta * c), a.dtype)


@rule("Einsum")
def _einsum(at: NodeContext, *operands: Tensor, equation: str) -> Tensor:
    if len(operands) > _MOST_OPERANDS:
        raise ValueError(f"it has {len(operands):,} operands, and the limit is {_MOST_OPERANDS}")
    return einsum(equation, *operands)


@rule("Det")
def _det(at: NodeContext, x: Tensor) -> Tensor:
    return det(x)
