"""Bringing values to mean 0 and variance 1, then scaling by a weight and shifting by a bias."""

import math
from collections.abc import Iterable

from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.graph.op import LARGE, OUT, Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.ops.functions import sqrt
from nbtensor.ops.movement import reshape
from nbtensor.ops.reductions import Axes, divided, mean, reduced, sum_


def _standardised(x: Value, axes: Axes, eps: float) -> tuple[Value, Value]:
    """`x` at mean 0 and variance 1 along `axes`, and the factor that took it there."""
    centred = x - mean(x, axes=axes, keepdims=True)
    factor = 1 / sqrt(mean(centred * centred, axes=axes, keepdims=True) + eps)
    return centred * factor, factor


class LayerNorm(Op):
    """Each sample is normalised by itself, along the last axes: those that the weight has."""

    kind = Kind.REDUCTION
    floating = True
    reads = ((0, 1), (0,), ())
    heavy_from = LARGE

    def infer(self, x: Spec, weight: Spec, bias: Spec, *, eps: float) -> Spec:
        if x.shape[-len(weight.shape) :] != weight.shape or bias.shape != weight.shape:
            raise ShapeError(
                f"layer_norm: the input has shape {x.shape}, the weight {weight.shape} and the "
                f"bias {bias.shape}. The input's shape must end with that of both.",
                mismatch=ShapeMismatch("ending", "layer_norm", (x.shape, weight.shape)),
            )
        return Spec(x.shape, x.dtype)

    def define(self, x: Value, weight: Value, bias: Value, *, eps: float) -> Value:
        axes = tuple(range(x.ndim - weight.ndim, x.ndim))
        return _standardised(x, axes, eps)[0] * weight + bias

    def vjp(
        self, wrt: int, g: Value, out: Value, x: Value, weight: Value, bias: Value, *, eps: float
    ) -> Value:
        if wrt == 2:
            return g
        axes = tuple(range(x.ndim - weight.ndim, x.ndim))
        z, factor = _standardised(x, axes, eps)
        if wrt == 1:
            return g * z
        # Shifting or stretching a sample changes nothing, so those two directions are taken out.
        g = g * weight
        shift, stretch = (mean(each, axes=axes, keepdims=True) for each in (g, g * z))
        return (g - shift - z * stretch) * factor

    def batch(self, mapped: Mapped, *inputs: Value, eps: float) -> Value:
        return NotImplemented if any(mapped[1:]) else layer_norm(*inputs, eps=eps)

    def onnx(self, builder: Builder, x: Value, weight: Value, bias: Value, *, eps: float) -> Value:
        return builder.LayerNormalization(x, weight, bias, axis=x.ndim - weight.ndim, epsilon=eps)


def by_channel(values: Value, x: Value) -> Value:
    """One value for each channel, lined up with axis 1 of `x`."""
    return reshape(values, shape=(*values.shape, *[1] * (x.ndim - 2)))


def check_features(name: str, x: Value, channelwise: Iterable[Value]) -> None:
    """Each of `channelwise` must have one value for each channel of `x`."""
    for values in channelwise:
        if len(x.shape) < 2 or values.shape != x.shape[1:2]:
            raise ShapeError(
                f"{name}: the input has shape {x.shape}, but the weights or statistics have shape "
                f"{values.shape}. Pass (batch, channels, ...), and give the layer as many features "
                "as there are channels.",
                mismatch=ShapeMismatch("features", name, (x.shape, values.shape)),
            )


class Moments(Op):
    """The mean and the biased variance along `axes`, which keep a size of 1."""

    kind = Kind.REDUCTION
    floating = True
    reads = ((0, OUT),)
    heavy_from = LARGE // 2

    def infer(self, x: Spec, *, axes: Axes) -> list[Spec]:
        return [Spec(reduced(x.shape, axes, keepdims=True), x.dtype)] * 2

    def define(self, x: Value, *, axes: Axes) -> Value:
        centre = mean(x, axes=axes, keepdims=True)
        centred = x - centre
        return centre, mean(centred * centred, axes=axes, keepdims=True)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axes: Axes) -> Value:
        # The variance does not move with the mean, as the deviations from it add up to 0.
        shift, stretch = (divided(each, math.prod(x.shape[axis] for axis in axes)) for each in g)
        return shift + 2 * stretch * (x - out[0])

    def batch(self, mapped: Mapped, x: Value, *, axes: Axes) -> Value:
        return moments(x, axes=tuple(axis + 1 for axis in axes))


class BatchNorm(Op):
    """(x - centre) / sqrt(variance + eps) * weight + bias, with one of each for a channel.

    In training, the centre and the variance are those of `x`, and gradients flow through them too.
    """

    kind = Kind.ELEMENTWISE
    floating = True
    reads = ((2, 3), (2, 3), (0, 1, 2, 3), (0, 1, 2), ())
    heavy_from = LARGE // 2

    def infer(self, x: Spec, *channelwise: Spec, eps: float) -> Spec:
        check_features(self.name, x, channelwise)
        return Spec(x.shape, x.dtype)

    def define(
        self, x: Value, centre: Value, variance: Value, weight: Value, bias: Value, *, eps: float
    ) -> Value:
        scale = weight / sqrt(variance + eps)
        return (x - by_channel(centre, x)) * by_channel(scale, x) + by_channel(bias, x)

    def vjp(self, wrt: int, g: Value, out: Value, *inputs: Value, eps: float) -> Value:
        x, centre, variance, weight, _ = inputs

        def total(values: Value) -> Value:
            return sum_(values, axes=(0, *range(2, x.ndim)), keepdims=False)

        if wrt == 4:
            return total(g)
        factor = 1 / sqrt(variance + eps)
        if wrt == 0:
            return g * by_channel(weight * factor, x)
        if wrt == 1:
            return -total(g) * weight * factor
        of_weight = total(g * (x - by_channel(centre, x))) * factor
        return of_weight if wrt == 3 else -0.5 * of_weight * weight * factor * factor

    def batch(self, mapped: Mapped, *inputs: Value, eps: float) -> Value:
        return NotImplemented

    def onnx(self, builder: Builder, x: Value, *channelwise: Value, eps: float) -> Value:
        centre, variance, weight, bias = channelwise
        return builder.BatchNormalization(x, weight, bias, centre, variance, epsilon=eps)


layer_norm = LayerNorm("layer_norm")
moments = Moments("moments")
batch_norm = BatchNorm("batch_norm")
