"""Operators that bring values to a standard size."""

import math
from typing import Any

import nbtensor as nbt
from nbtensor.core.modes import is_recording, is_training, pause
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import one_axis
from nbtensor.mx.operators.operands import one_of
from nbtensor.mx.operators.table import operator
from nbtensor.nn.inputs import downcast, upcast
from nbtensor.nn.normalisation import group_norm, layer_norm, local_response_norm, moments
from nbtensor.ops.normalisation import batch_norm


@operator("BatchNorm", "contrib.SyncBatchNorm")
def BatchNorm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    ndev: int = 1,
    key: str = "",
) -> Any:
    """Normalise each channel along `axis`, then scale by `gamma` and shift by `beta`.

    In training mode it uses the batch's mean and biased variance. If it is recorded too, the moving
    ones keep a share `momentum` of their old values. `fix_gamma` takes gamma for 1.
    """
    axis = one_axis("BatchNorm", axis, data.shape)
    x = upcast(
        data
        if axis == 1
        else nbt.moveaxis(data[None] if data.ndim == 1 else data, axis + (data.ndim == 1), 1)
    )
    operands: Any = x, moving_mean, moving_var, gamma, beta
    batch_norm.infer(*operands, eps=eps)  # before anything changes
    mean, variance = moving_mean, moving_var
    if is_training() and not use_global_stats:
        mean, variance = moments(x, (0, *range(2, x.ndim)))
        if is_recording():  # MXNet moves them in the backward pass, so never without a record
            with pause():
                moving_mean += (1 - momentum) * (mean - moving_mean)
                moving_var += (1 - momentum) * (variance - moving_var)
    scale = 0 * gamma + 1 if fix_gamma else gamma  # gamma still gets a gradient: zero
    out = downcast(batch_norm(x, mean, variance, scale, beta, eps=float(eps)), data)
    if axis != 1:
        out = out[0] if data.ndim == 1 else nbt.moveaxis(out, 1, axis)
    return [out, mean, 1 / nbt.sqrt(variance + eps)] if output_mean_var else out


def _with_statistics(out: Tensor, x: Tensor, axis: int, keepdims: bool, eps: float) -> list[Tensor]:
    mean, variance = moments(x, (axis,), keepdims)
    return [out, mean, nbt.sqrt(variance + eps)]


@operator()
def LayerNorm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    axis: int = -1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Any:
    """Normalise each line along `axis`, then scale by `gamma` and shift by `beta`."""
    axis, last = one_axis("LayerNorm", axis, data.shape), data.ndim - 1
    out = layer_norm(nbt.moveaxis(data, axis, last), data.shape[axis], gamma, beta, eps)
    out = nbt.moveaxis(out, last, axis)
    return _with_statistics(out, data, axis, True, eps) if output_mean_var else out


@operator()
def InstanceNorm(data: Tensor, gamma: Tensor, beta: Tensor, eps: float = 1e-3) -> Tensor:
    """Normalise each channel of each sample: (batch, channels, ...)."""
    if data.ndim < 3:
        raise ShapeError(f"got shape {data.shape}. Pass (batch, channels, ...).")
    return group_norm(data, data.shape[1], gamma, beta, eps)


@operator()
def GroupNorm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    num_groups: int = 1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Any:
    """Normalise each group of channels of each sample. `gamma` and `beta` have one for a group."""
    groups = group_norm(data, num_groups, eps=eps).reshape(data.shape[0], num_groups, -1)
    out = (groups * gamma[:, None] + beta[:, None]).reshape(data.shape)
    if not output_mean_var:
        return out
    return _with_statistics(out, data.reshape(groups.shape), 2, False, eps)


@operator()
def L2Normalization(data: Tensor, eps: float = 1e-10, mode: str = "instance") -> Tensor:
    """Scale to length 1: each "instance", each place over its "channel"s, or each "spatial" map."""
    axes = {"instance": range(1, data.ndim), "channel": (1,), "spatial": range(2, data.ndim)}
    one_of("mode", mode, *axes)
    return data / nbt.sqrt((data * data).sum(tuple(axes[mode]), keepdims=True) + eps)


@operator()
def LRN(
    data: Tensor, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2, nsize: int = 0
) -> Tensor:
    """Damp each element by the squares in the `nsize` channels around it, as AlexNet did."""
    if nsize < 1 or nsize % 2 == 0:
        raise ValueError(f"nsize is {nsize}. Pass an odd number of channels.")
    return local_response_norm(data, nsize, alpha, beta, knorm)


@operator("contrib.div_sqrt_dim")
def div_sqrt_dim(data: Tensor) -> Tensor:
    """Divided by the square root of the size of the last axis."""
    return data / math.sqrt(data.shape[-1])
