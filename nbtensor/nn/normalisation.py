"""Layers that bring values to mean 0 and variance 1, then learn a scale and a shift."""

import math
from typing import Any, ClassVar

from nbtensor.arrays.creation import asarray, full, ones, zeros
from nbtensor.core.modes import is_training, pause
from nbtensor.core.tensor import Tensor, apply
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import int64
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import as_shape
from nbtensor.graph.sizes import Shape, same_size
from nbtensor.nn.inputs import Sizes, as_tensor_like, downcast, fixed_number, upcast
from nbtensor.nn.module import Configured
from nbtensor.nn.parameter import Parameter
from nbtensor.ops import normalisation
from nbtensor.ops.normalisation import by_channel


def _affine(weight: Any, bias: Any, shape: Shape, x: Tensor) -> list[Any]:
    """The weight and the bias. One that is missing changes nothing."""
    return [
        full(shape, neutral, x.dtype, device=x.device) if given is None else given
        for given, neutral in ((weight, 1), (bias, 0))
    ]


def layer_norm(
    x: Any, normalized_shape: Sizes, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each sample along its last axes, whose shape is `normalized_shape`."""
    x, shape = as_tensor_like(x, weight), as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape or getattr(weight, "shape", shape) != shape:
        raise ShapeError(
            f"layer_norm: normalized_shape is {shape}, but the input has shape {x.shape}. The "
            "input's shape must end with it, and a weight must have it."
        )
    wide = upcast(x)
    operands = (wide, *_affine(weight, bias, shape, wide))
    return downcast(apply(normalisation.layer_norm, operands, {"eps": fixed_number("eps", eps)}), x)


def group_norm(
    x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels of each sample: (batch, channels, ...)."""
    x = as_tensor_like(x, weight)
    weight, bias = (None if each is None else as_tensor_like(each, x) for each in (weight, bias))
    shapes = {each.shape for each in (weight, bias) if each is not None}
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups or shapes - {x.shape[1:2]}:
        raise ShapeError(
            f"group_norm: got shape {x.shape} and {num_groups} groups. Pass (batch, channels, ...) "
            "with channels that split evenly into the groups, and as many as the layer has."
        )
    size = math.prod(x.shape[1:]) // num_groups
    out = layer_norm(x.reshape(x.shape[0], num_groups, size), size, eps=eps).reshape(x.shape)
    if weight is not None:
        out = out * by_channel(weight, x)
    return out if bias is None else out + by_channel(bias, x)


def batch_norm(
    x: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Any = None,
    bias: Any = None,
    training: bool | None = None,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of (batch, channels, ...) over all the other axes.

    In training mode it uses the batch's own statistics, and moves the running ones `momentum` of
    the way towards them. Otherwise it uses the running ones, if there are any.
    """
    x = as_tensor_like(x, weight, running_mean)
    wide = upcast(x)
    affine, attrs = _affine(weight, bias, x.shape[1:2], wide), {"eps": fixed_number("eps", eps)}
    running = [each for each in (running_mean, running_var) if each is not None]
    checked: list[Any] = [x, *map(asarray, (*running, *affine))]
    normalisation.batch_norm.infer(*checked, eps=eps)  # before the running statistics change
    training = is_training() if training is None else training
    if len(running) == 2 and not training:
        return downcast(apply(normalisation.batch_norm, (wide, *running, *affine), attrs), x)

    axes = (0, *range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if same_size(count, 0) or same_size(count, 1):
        raise ShapeError(
            f"batch_norm: a batch of shape {x.shape} has {count} value a channel, too few for a "
            "variance. Use larger batches and drop a last batch of one, or use LayerNorm."
        )
    mean = wide.mean(axes)
    centred = wide - by_channel(mean, x)
    variance = (centred * centred).mean(axes)
    with pause():  # first, so that in a static graph the result depends on these updates
        if running_mean is not None:
            running_mean += momentum * (mean - running_mean)
        if running_var is not None:
            unbiased = variance * count / (count - 1)
            running_var += momentum * (unbiased - running_var)
    return downcast(apply(normalisation.batch_norm, (wide, mean, variance, *affine), attrs), x)


class LayerNorm(Configured):
    """Normalises each sample along its last axes: (..., *normalized_shape)."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = Parameter(ones(shape, dtype, device=device)) if elementwise_affine else None
        shifts = elementwise_affine and bias
        self.bias = Parameter(zeros(shape, dtype, device=device)) if shifts else None

    def forward(self, x: Any) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(Configured):
    """Normalises each group of channels of each sample: (batch, num_channels, ...)."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_groups} groups must divide {num_channels} channels.")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.weight = Parameter(ones(num_channels, dtype, device=device)) if affine else None
        self.bias = Parameter(zeros(num_channels, dtype, device=device)) if affine else None

    def forward(self, x: Any) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(Configured):
    ranks: ClassVar[tuple[int, ...]]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"{type(self).__name__}: momentum is {momentum}. Choose 0 to 1.")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        zero, one = (make(num_features, dtype, device=device) for make in (zeros, ones))
        self.weight = Parameter(one) if affine else None
        self.bias = Parameter(zero) if affine else None
        count = zeros((), int64, device=device)
        starts = {"running_mean": zero, "running_var": one, "num_batches_tracked": count}
        for name, start in starts.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, x: Any) -> Tensor:
        x = as_tensor_like(x, self.weight, self.running_mean)
        if x.ndim not in self.ranks:
            raise ShapeError(
                f"{type(self).__name__} takes {' or '.join(map(str, self.ranks))} axes, batch and "
                f"channels first, but its input has shape {x.shape}. Images need BatchNorm2d, and "
                "rows or signals BatchNorm1d."
            )
        seen = self.num_batches_tracked
        momentum: Any = self.momentum
        if momentum is None:  # every batch so far counts equally
            momentum = 0.0 if seen is None else 1 / (seen + 1).astype(upcast(x).dtype)
        running = (self.running_mean, self.running_var)
        out = batch_norm(x, *running, self.weight, self.bias, self.training, momentum, self.eps)
        if self.training and seen is not None:
            with pause():
                seen += 1
        return out


class BatchNorm1d(_BatchNorm):
    """Normalises each feature over the batch: (batch, num_features), or with a length after."""

    ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel over batch and image: (batch, num_features, height, width)."""

    ranks = (4,)
