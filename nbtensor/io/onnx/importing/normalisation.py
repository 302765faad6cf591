"""Normalising layers."""

from typing import Any

from nbtensor.arrays.creation import full
from nbtensor.arrays.rearranging import repeat
from nbtensor.arrays.shaping import broadcast_to
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float32
from nbtensor.io.onnx.importing.rules import Maybe, NodeContext, cast, chosen, rule
from nbtensor.nn.inputs import upcast
from nbtensor.nn.normalisation import group_norm, layer_norm, local_response_norm, moments, rms_norm
from nbtensor.ops.functions import sqrt
from nbtensor.ops.logic import where
from nbtensor.ops.normalisation import batch_norm
from nbtensor.ops.statistics import norm


@rule("BatchNormalization")
def _batch_norm(
    at: NodeContext,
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
    own = moments(upcast(x), (0, *range(2, x.ndim)))
    running = [
        cast(old * momentum + new * (1 - momentum), old.dtype)
        for old, new in zip((centre, variance), own, strict=True)
    ]
    return cast(batch_norm(x, *own, scale, bias, eps=epsilon), x.dtype), *running, *own


@rule("LayerNormalization")
def _layer_norm(
    at: NodeContext,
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
        out = layer_norm(x, shape, eps=epsilon) * scale + bias
    else:
        scale, bias = (v if v.shape == shape else broadcast_to(v, shape) for v in (scale, bias))
        out = cast(layer_norm(x, shape, scale, bias, epsilon), x.dtype)
    if at.outputs == 1:
        return out
    centre, variance = moments(cast(x, float32), axes, keepdims=True)
    return out, centre, 1 / sqrt(variance + epsilon)


@rule("RMSNormalization")
def _rms_norm(
    at: NodeContext,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return cast(rms_norm(x, x.shape[at.axis(axis, x) :], eps=epsilon), scale.dtype) * scale


@rule("InstanceNormalization")
def _instance_norm(
    at: NodeContext, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return group_norm(x, scale.shape[0], scale, bias, epsilon)


@rule("GroupNormalization")
def _group_norm(
    at: NodeContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if scale.shape == (num_groups,):  # before opset 21, there was one for each group
        scale, bias = (repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return group_norm(x, num_groups, scale, bias, epsilon)


@rule("LpNormalization")
def _lp_norm(at: NodeContext, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    axes = (at.axis(axis, x),)
    if chosen("p", p, 1, 2) == 1:
        length = abs(x).sum(axes, keepdims=True)
    else:
        length = norm(x, axes=axes, keepdims=True)
    return x / where(length == 0, 1, length)


@rule("LRN")
def _local_response_norm(
    at: NodeContext,
    x: Tensor,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Tensor:
    if size < 1:
        raise ValueError(f"a size of {size} makes no sense")
    if size % 2:
        return local_response_norm(x, size, alpha, beta, bias)
    # Of an even number of channels, ONNX takes one more after each, and PyTorch one more before.
    return local_response_norm(x[:, ::-1], size, alpha, beta, bias)[:, ::-1]
