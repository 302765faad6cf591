"""Normalising layers."""

import math
from typing import Any

from nbtensor.arrays.creation import full
from nbtensor.arrays.shaping import broadcast_to
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float16, float32
from nbtensor.io.onnx.importing.rules import Maybe, Site, cast, chosen, rule
from nbtensor.ops.functions import sqrt
from nbtensor.ops.logic import where
from nbtensor.ops.normalisation import batch_norm, by_channel, layer_norm
from nbtensor.ops.pooling import avg_pool2d
from nbtensor.ops.statistics import norm


def _roomy(x: Tensor) -> Tensor:
    """`x` in a dtype that its squares do not overflow."""
    return cast(x, float32) if x.dtype == float16 else x


def _moments(x: Tensor, axes: Any, keepdims: bool = True) -> tuple[Tensor, Tensor]:
    centred = x - x.mean(axes, keepdims=True)
    return x.mean(axes, keepdims=keepdims), (centred * centred).mean(axes, keepdims=keepdims)


def _standardised(x: Tensor, axes: Any, eps: float) -> Tensor:
    wide = _roomy(x)
    centred = wide - wide.mean(axes, keepdims=True)
    return cast(centred / sqrt((centred * centred).mean(axes, keepdims=True) + eps), x.dtype)


@rule("BatchNormalization")
def _batch_norm(
    at: Site,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    chosen("spatial", spatial, 1)
    if not training_mode and at.outputs == 1:
        return cast(batch_norm(x, centre, variance, scale, bias, eps=epsilon), x.dtype)
    own = _moments(_roomy(x), (0, *range(2, x.ndim)), keepdims=False)
    running = [
        cast(old * momentum + new * (1 - momentum), old.dtype)
        for old, new in zip((centre, variance), own, strict=True)
    ]
    return cast(batch_norm(x, *own, scale, bias, eps=epsilon), x.dtype), *running, *own


@rule("LayerNormalization")
def _layer_norm(
    at: Site,
    x: Tensor,
    scale: Tensor,
    bias: Maybe = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    axis = at.axis(axis, x)
    axes, shape = tuple(range(axis, x.ndim)), x.shape[axis:]
    bias = full(shape, 0, scale.dtype) if bias is None else bias
    if max(scale.ndim, bias.ndim) > len(shape):
        out = _standardised(x, axes, epsilon) * scale + bias
    else:
        scale, bias = (v if v.shape == shape else broadcast_to(v, shape) for v in (scale, bias))
        out = cast(layer_norm(_roomy(x), scale, bias, eps=epsilon), x.dtype)
    if at.outputs == 1:
        return out
    centre, variance = _moments(cast(x, float32), axes)
    return out, centre, 1 / sqrt(variance + epsilon)


@rule("RMSNormalization")
def _rms_norm(
    at: Site,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    wide, axes = _roomy(x), tuple(range(at.axis(axis, x), x.ndim))
    return cast(wide / sqrt((wide * wide).mean(axes, keepdims=True) + epsilon), scale.dtype) * scale


@rule("InstanceNormalization")
def _instance_norm(
    at: Site, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    standard = _standardised(x, tuple(range(2, x.ndim)), epsilon)
    return standard * by_channel(scale, x) + by_channel(bias, x)


@rule("GroupNormalization")
def _group_norm(
    at: Site,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups * math.prod(x.shape[2:]))
    standard = _standardised(groups, 2, epsilon)
    if scale.shape == x.shape[1:2]:  # before opset 21, there was one for each group
        standard = standard.reshape(x.shape)
    return (standard * by_channel(scale, standard) + by_channel(bias, standard)).reshape(x.shape)


@rule("LpNormalization")
def _lp_norm(at: Site, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    axes = (at.axis(axis, x),)
    if chosen("p", p, 1, 2) == 1:
        length = abs(x).sum(axes, keepdims=True)
    else:
        length = norm(x, axes=axes, keepdims=True)
    return x / where(length == 0, 1, length)


@rule("LRN")
def _local_response_norm(
    at: Site, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = (_roomy(x) ** 2).reshape(*x.shape[:2], math.prod(x.shape[2:]))
    padding = (((size - 1) // 2, size // 2), (0, 0))
    nearby = avg_pool2d(squares, kernel=(size, 1), stride=(1, 1), padding=padding, dilation=(1, 1))
    return cast(x / (bias + alpha * nearby.reshape(x.shape)) ** beta, x.dtype)
