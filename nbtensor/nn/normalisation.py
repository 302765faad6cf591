"""Layers that bring values to mean 0 and variance 1, then learn a scale and a shift."""

import math
from typing import Any, ClassVar

import numpy as np

from nbtensor.arrays.creation import asarray, full, ones, zeros
from nbtensor.arrays.fusing import fused
from nbtensor.core.modes import MODE, is_training, pause
from nbtensor.core.tensor import Tensor, apply
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import int64
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import as_shape
from nbtensor.graph.sizes import Shape, same_size
from nbtensor.nn.inputs import (
    Sizes,
    as_tensor_like,
    downcast,
    fixed_number,
    like_input,
    sizes,
    spatial_input,
    upcast,
    with_batch,
)
from nbtensor.nn.module import Configured
from nbtensor.nn.parameter import Parameter
from nbtensor.ops import normalisation
from nbtensor.ops.functions import sqrt
from nbtensor.ops.movement import broadcast_to
from nbtensor.ops.normalisation import by_channel
from nbtensor.ops.pooling import avg_pool2d
from nbtensor.ops.reductions import reduced
from nbtensor.ops.windows import Window


def _affine(weight: Any, bias: Any, shape: Shape, x: Tensor) -> list[Any]:
    """The weight and the bias. One that is missing changes nothing."""
    return [
        full(shape, neutral, x.dtype, device=x.device) if given is None else given
        for given, neutral in ((weight, 1), (bias, 0))
    ]


def _last_axes(name: str, x: Tensor, normalized_shape: Sizes, weight: Any) -> Shape:
    shape = as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape or getattr(weight, "shape", shape) != shape:
        raise ShapeError(
            f"{name}: normalized_shape is {shape}, but the input has shape {x.shape}. The "
            "input's shape must end with it, and a weight must have it."
        )
    return shape


def moments(x: Tensor, axes: tuple[int, ...], keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The op `moments`, which always keeps its axes, with the usual choice."""
    mean, variance = normalisation.moments(x, axes=axes)
    shape = reduced(x.shape, axes, keepdims)
    return (mean, variance) if keepdims else (mean.reshape(shape), variance.reshape(shape))


def layer_norm(
    x: Any, normalized_shape: Sizes, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each sample along its last axes, whose shape is `normalized_shape`."""
    x = as_tensor_like(x, weight)
    shape, wide = _last_axes("layer_norm", x, normalized_shape, weight), upcast(x)
    operands = (wide, *_affine(weight, bias, shape, wide))
    return downcast(apply(normalisation.layer_norm, operands, {"eps": fixed_number("eps", eps)}), x)


def rms_norm(
    x: Any, normalized_shape: Sizes, weight: Any = None, eps: float | None = None
) -> Tensor:
    """Divide each sample by its root mean square along its last axes, `normalized_shape`.

    `eps` defaults to the precision of float32, or of float64 for an input of that dtype.
    """
    x = as_tensor_like(x, weight)
    weight = None if weight is None else as_tensor_like(weight, x)
    shape, wide = _last_axes("rms_norm", x, normalized_shape, weight), upcast(x)
    eps = float(np.finfo(wide.dtype).eps) if eps is None else fixed_number("eps", eps)
    out = wide / sqrt((wide * wide).mean(tuple(range(-len(shape), 0)), keepdims=True) + eps)
    return downcast(out if weight is None else out * weight, x)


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
    if x.ndim > 2 and not any(same_size(size, 0) for size in x.shape):
        return downcast(
            _by_groups(upcast(x), num_groups, weight, bias, fixed_number("eps", eps)), x
        )
    size = math.prod(x.shape[1:]) // num_groups
    out = layer_norm(x.reshape(x.shape[0], num_groups, size), size, eps=eps).reshape(x.shape)
    if weight is not None:
        out = out * by_channel(weight, x)
    return out if bias is None else out + by_channel(bias, x)


def _by_groups(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    """A group's statistics come from its channels', so `x` may lie in memory in any order."""
    means, variances = moments(x, tuple(range(2, x.ndim)), keepdims=True)
    shape, grouped = means.shape, (x.shape[0], groups, x.shape[1] // groups)
    means, variances = means.reshape(grouped), variances.reshape(grouped)
    centre = means.mean(2, keepdims=True)
    apart = means - centre
    factor = 1 / sqrt((variances + apart * apart).mean(2, keepdims=True) + eps)
    centre, scale = (broadcast_to(each, shape=grouped).reshape(shape) for each in (centre, factor))
    out = (x - centre) * (scale if weight is None else scale * by_channel(weight, x))
    return out if bias is None else out + by_channel(bias, x)


def instance_norm(
    x: Any,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample by itself: (batch, channels, ...).

    The running statistics, if there are any, move `momentum` of the way towards the samples' own.
    With `use_input_stats=False` they are used in place of those.
    """
    x = as_tensor_like(x, weight, running_mean)
    if x.ndim < 3:
        raise ShapeError(
            f"instance_norm: got shape {x.shape}. Pass (batch, channels, ...) with 3 axes or more."
        )
    _check_channels("instance_norm", x, running_mean, running_var, weight, bias)
    if not use_input_stats:
        if running_mean is None or running_var is None:
            raise ValueError(
                "instance_norm: use_input_stats is False. Pass running_mean and running_var too."
            )
        return batch_norm(x, running_mean, running_var, weight, bias, False, eps=eps)

    count = math.prod(x.shape[2:])
    if same_size(count, 0) or same_size(count, 1):
        raise ShapeError(
            f"instance_norm: each channel of shape {x.shape} has {count} value, too few for a "
            "variance. Use a larger input, or GroupNorm."
        )
    if (running_mean is not None or running_var is not None) and not same_size(x.shape[0], 0):
        with pause():
            mean, variance = moments(upcast(x), tuple(range(2, x.ndim)))
            _track(running_mean, running_var, mean.mean(0), variance.mean(0), count, momentum)
    return group_norm(x, x.shape[1], weight, bias, eps)


def _check_channels(name: str, x: Tensor, *channelwise: Any) -> None:
    given: list[Any] = [asarray(each) for each in channelwise if each is not None]
    normalisation.check_features(name, x, given)


def _track(
    running_mean: Any, running_var: Any, mean: Tensor, variance: Tensor, count: Any, momentum: Any
) -> None:
    """Move the running statistics towards those of `count` values."""
    operands = [running_mean, running_var, mean, variance, momentum]
    if MODE.get().plain and type(momentum) is float and _are_bare(running_mean, running_var, mean):
        running = running_mean._storage.opened(), running_var._storage.opened()
        _moved(*running, mean._data, variance._data, momentum, count=count)  # ten times as fast
        return
    with pause():
        if not isinstance(running_mean, Tensor) or fused(_moved, operands, 2, count=count) is None:
            _moved(*operands, count=count)


def _are_bare(running_mean: Any, running_var: Any, mean: Tensor) -> bool:
    """Whether NumPy may write to the running statistics with no more ado."""
    return type(mean._data) is np.ndarray and all(
        type(x) is Tensor
        and type(x._data) is np.ndarray
        and x.dtype == mean.dtype
        and not (x._step or x._storage.tracked or x._storage.shared)
        for x in (running_mean, running_var)
    )


def _moved(*operands: Any, count: Any) -> list[Tensor]:
    running_mean, running_var, mean, variance, momentum = operands
    if running_mean is not None:
        running_mean += momentum * (mean - running_mean)
    if running_var is not None:
        running_var += momentum * (variance * count / (count - 1) - running_var)
    return [running_mean, running_var]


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
    _check_channels("batch_norm", x, *running, *affine)  # before the running statistics change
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
    mean, variance = moments(wide, axes)
    # First, so that in a static graph the result depends on these updates.
    _track(running_mean, running_var, mean, variance, count, momentum)
    return downcast(apply(normalisation.batch_norm, (wide, mean, variance, *affine), attrs), x)


def local_response_norm(
    x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """x / (k + alpha * the mean square of the `size` channels around each) ** beta"""
    x = asarray(x)
    (size,) = sizes("local_response_norm", "size", size, 1)
    if x.ndim < 2:
        raise ShapeError(f"local_response_norm: got shape {x.shape}. Pass (batch, channels, ...).")
    wide, window = upcast(x), Window((size,), (1,), ((size // 2, (size - 1) // 2),), (1,))
    squares = (wide * wide).reshape(*x.shape[:2], math.prod(x.shape[2:]))
    nearby = avg_pool2d(squares, **window.as_column()._asdict()).reshape(x.shape)
    return downcast(wide / (k + alpha * nearby) ** beta, x)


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


class RMSNorm(Configured):
    """Divides each sample by its root mean square, and learns a scale: (..., *normalized_shape)."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = Parameter(ones(shape, dtype, device=device)) if elementwise_affine else None

    def forward(self, x: Any) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LocalResponseNorm(Configured):
    """Damps each element by the squares in the `size` channels around it, as AlexNet did."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        (self.size,) = sizes("LocalResponseNorm", "size", size, 1)
        self.alpha, self.beta, self.k = alpha, beta, k

    def forward(self, x: Any) -> Tensor:
        return local_response_norm(x, self.size, self.alpha, self.beta, self.k)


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


class _RunningNorm(Configured):
    """A weight, a bias and running statistics for each channel."""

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
        *,
        bias: bool = True,
    ) -> None:
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"{type(self).__name__}: momentum is {momentum}. Choose 0 to 1.")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        zero, one = (make(num_features, dtype, device=device) for make in (zeros, ones))
        self.weight = Parameter(one) if affine else None
        self.bias = Parameter(zero) if affine and bias else None
        count = zeros((), int64, device=device)
        starts = {"running_mean": zero, "running_var": one, "num_batches_tracked": count}
        for name, start in starts.items():
            self.register_buffer(name, start if track_running_stats else None)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        return text if self.affine else text.replace(", bias=False", "")  # that goes without saying


class _BatchNorm(_RunningNorm):
    ranks: ClassVar[tuple[int, ...]]

    def forward(self, x: Any) -> Tensor:
        x = as_tensor_like(x, self.weight, self.running_mean)
        if x.ndim not in self.ranks:
            raise ShapeError(
                f"{type(self).__name__} takes {' or '.join(map(str, self.ranks))} axes, batch and "
                f"channels first, but its input has shape {x.shape}. Images need BatchNorm2d, "
                "volumes BatchNorm3d, and rows or signals BatchNorm1d."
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


class BatchNorm3d(_BatchNorm):
    """Normalises each channel over the volumes: (batch, num_features, depth, height, width)."""

    ranks = (5,)


class _InstanceNorm(_RunningNorm):
    rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*settings, bias=bias)

    def forward(self, x: Any) -> Tensor:
        x = spatial_input(
            type(self).__name__, as_tensor_like(x, self.weight, self.running_mean), self.rank
        )
        held = (self.running_mean, self.running_var, self.weight, self.bias)
        own = self.training or not self.track_running_stats
        out = instance_norm(with_batch(x, self.rank), *held, own, self.momentum or 0.0, self.eps)
        return like_input(out, x)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each signal: (batch, num_features, length)."""

    rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each image: (batch, num_features, height, width)."""

    rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each volume: (batch, num_features, depth, height, width)."""

    rank = 3
