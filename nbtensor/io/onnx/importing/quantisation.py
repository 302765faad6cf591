"""Ops on quantised numbers: small integers that stand for (integer - zero) * scale."""

from typing import Any

import numpy as np

from nbtensor.arrays.selecting import take
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import DType, float32, float64, int32, uint8
from nbtensor.io.onnx.importing.rules import (
    Maybe,
    NodeContext,
    cast,
    counting,
    dtype_of,
    lined_up,
    rule,
)
from nbtensor.io.onnx.importing.windows import conv
from nbtensor.ops.normalisation import by_channel
from nbtensor.ops.piecewise import clip, round_


def _fitted(at: NodeContext, values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zeros for the whole of `x`, for each slice along `axis`, or for each block."""
    if block_size:
        return take(values, counting(x.shape[at.axis(axis, x)]) // block_size, axis)
    if values.size == 1:
        return values.reshape(()) if values.shape else values
    return lined_up(values, at.axis(axis, x), x.ndim) if values.ndim == 1 else values


def _rounded(x: Tensor, zero: Any, dtype: DType) -> Tensor:
    if dtype.kind not in "ui":
        raise ValueError(f"it quantises to {dtype}")
    whole = round_(x, decimals=0)
    whole = (cast(whole, float32) if whole.itemsize < 4 else whole) + zero
    return cast(clip(whole, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _centred(at: NodeContext, x: Tensor, zero: Maybe, axis: int) -> Tensor:
    """The integers less their zero. In float64, sums of their products are exact, and quick."""
    x = cast(x, float64)
    return x if zero is None else x - _fitted(at, zero, x, axis)


@rule("QuantizeLinear")
def _quantise(
    at: NodeContext,
    x: Tensor,
    scale: Tensor,
    zero: Maybe = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero is not None else dtype_of(output_dtype) if output_dtype else uint8
    exact = dtype_of(precision) if precision else scale.dtype
    steps = cast(x, exact) / cast(_fitted(at, scale, x, axis, block_size), exact)
    return _rounded(steps, 0 if zero is None else _fitted(at, zero, x, axis, block_size), dtype)


@rule("DequantizeLinear")
def _dequantise(
    at: NodeContext,
    x: Tensor,
    scale: Tensor,
    zero: Maybe = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = cast(x, float32)
    steps = steps if zero is None else steps - _fitted(at, zero, x, axis, block_size)
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    return cast(steps * _fitted(at, scale, x, axis, block_size), dtype)


@rule("MatMulInteger")
def _matmul(
    at: NodeContext, a: Tensor, b: Tensor, a_zero: Maybe = None, b_zero: Maybe = None
) -> Tensor:
    return cast(_centred(at, a, a_zero, -2) @ _centred(at, b, b_zero, -1), int32)


@rule("ConvInteger")
def _conv(
    at: NodeContext,
    x: Tensor,
    w: Tensor,
    x_zero: Maybe = None,
    w_zero: Maybe = None,
    **sliding: Any,
) -> Tensor:
    return cast(conv(at, _centred(at, x, x_zero, 1), _centred(at, w, w_zero, 0), **sliding), int32)


@rule("QLinearMatMul")
def _quantised_matmul(at: NodeContext, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    a_scale, b_scale = cast(a_scale, float32), cast(b_scale, float32)
    step = _fitted(at, a_scale, a, -2) * _fitted(at, b_scale, b, -1) / scale
    return _rounded(cast(_matmul(at, a, b, a_zero, b_zero), float64) * step, zero, zero.dtype)


@rule("QLinearConv")
def _quantised_conv(at: NodeContext, *inputs: Tensor, **sliding: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = _conv(at, x, w, x_zero, w_zero, **sliding)
    total = total + by_channel(bias[0], total) if bias else total
    step = x_scale * _fitted(at, w_scale, total, 1) / scale
    return _rounded(cast(total, float64) * step, zero, zero.dtype)
