"""Pooling: one value for each stop of a sliding window, channel by channel.

All ops here take the settings `kernel`, `stride`, `padding` and `dilation`.
"""

import math
from itertools import product
from typing import Any

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import bool_
from nbtensor.graph.op import LARGE, OUT, Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.sizes import Shape, symbols_in
from nbtensor.ops.activations import masked
from nbtensor.ops.batching import TakesStacks, all_mapped, swapped
from nbtensor.ops.logic import isnan
from nbtensor.ops.movement import broadcast_to, concat, reshape
from nbtensor.ops.reductions import argmax, divided, max_, mean
from nbtensor.ops.sources import positions
from nbtensor.ops.windows import NO_PADDING, Window, onnx_padded


def _unfolded(xp: ArrayModule, x: Array, window: Window, fill: float) -> Array:
    planes = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:], 1)
    view = window.view(xp, window.padded(xp, planes, fill))[..., 0]
    places = view.transpose(1, 2, 0, 3, 4).copy()
    return places.reshape(math.prod(window.kernel), *x.shape[:-2], *view.shape[3:])


def _onnx_unfolded(builder: Builder, x: Value, window: Window, fill: float) -> Value:
    canvas, stops = onnx_padded(builder, x, window.padding, fill), window.stops(x.shape[-2:])
    rows, columns = (
        [slice(i * gap, i * gap + (count - 1) * stride + 1, stride) for i in range(length)]
        for length, gap, count, stride in zip(
            window.kernel, window.dilation, stops, window.stride, strict=True
        )
    )
    return concat(
        *(canvas[None, ..., row, column] for row, column in product(rows, columns)), axis=0
    )


def _tiles_reduced(reduction: Op, x: Value, window: Window) -> Value:
    """ONNX's kernels have fixed sizes. Only adaptive pooling gives free ones, which tile `x`."""
    (rows, columns), (height, width) = window.stops(x.shape[-2:]), window.kernel
    tiles = reshape(x, shape=(*x.shape[:-2], rows, height, columns, width))
    return reduction(tiles, axes=(x.ndim - 1, x.ndim + 1), keepdims=False)


def _onnx_pooled(
    builder: Builder, name: str, x: Value, window: Window, fill: float, **more: int
) -> Value:
    if symbols_in(window.kernel):
        return _tiles_reduced(max_ if name == "MaxPool" else mean, x, window)
    if any(max(pads) >= length for pads, length in zip(window.padding, window.kernel, strict=True)):
        # Runtimes refuse padding that is as wide as the kernel.
        x, window = (
            onnx_padded(builder, x, window.padding, fill),
            window._replace(padding=NO_PADDING),
        )
    images = x if x.ndim == 4 else reshape(x, shape=(math.prod(x.shape[:-2]), 1, *x.shape[-2:]))
    like = Spec((*images.shape[:2], *builder.out.shape[-2:]), x.dtype)
    pooled = builder.call(name, images, like=like, **window.onnx_attributes(), **more)
    return reshape(pooled, shape=builder.out.shape)


class Pooling(TakesStacks):
    """(..., height, width) -> (..., *stops)"""

    kind = Kind.CONVOLUTION
    floating = True

    def infer(self, x: Spec, **window: Any) -> Spec:
        return Spec((*x.shape[:-2], *Window(**window).checked_stops(self, x.shape[-2:])), x.dtype)


class Unfold(Pooling):
    """What each place in the window sees: (..., height, width) -> (places, ..., *stops)."""

    def infer(self, x: Spec, **window: Any) -> Spec:
        return Spec((math.prod(window["kernel"]), *super().infer(x, **window).shape), x.dtype)

    def compute(self, xp: ArrayModule, x: Array, **window: Any) -> Array:
        return _unfolded(xp, x, Window(**window), 0)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, **window: Any) -> Value:
        return fold(g, size=x.shape[-2:], **window)

    def batch(self, mapped: Mapped, x: Value, **window: Any) -> Value:
        return swapped(unfold(x, **window))

    def onnx(self, builder: Builder, x: Value, **window: Any) -> Value:
        return _onnx_unfolded(builder, x, Window(**window), 0)


class Fold(Op):
    """`unfold` backwards: each value is added where it came from, in an image of `size`."""

    kind = Kind.CONVOLUTION

    def infer(self, places: Spec, *, size: Shape, **window: Any) -> Spec:
        return Spec((*places.shape[1:-2], *size), places.dtype)

    def compute(self, xp: ArrayModule, places: Array, *, size: Shape, **settings: Any) -> Array:
        window, leading = Window(**settings), places.shape[1:-2]
        canvas = window.canvas(xp, (math.prod(leading), *size, 1), places.dtype)
        values = places.reshape(*window.kernel, math.prod(leading), *places.shape[-2:], 1)
        window.add(window.view(xp, canvas), values.transpose(2, 0, 1, 3, 4, 5))
        return xp.ascontiguousarray(window.inside(canvas)).reshape(*leading, *size)

    def vjp(
        self, wrt: int, g: Value, out: Value, places: Value, *, size: Shape, **window: Any
    ) -> Value:
        return unfold(g, **window)

    def batch(self, mapped: Mapped, places: Value, **settings: Any) -> Value:
        return fold(swapped(places), **settings)

    def onnx(self, builder: Builder, places: Value, *, size: Shape, **settings: Any) -> Value:
        window, planes = Window(**settings), math.prod(places.shape[1:-2])
        columns = reshape(places, shape=(places.shape[0], planes, math.prod(places.shape[-2:])))
        attributes, like = window.onnx_attributes(), Spec((planes, 1, *size), places.dtype)
        kernel = attributes.pop("kernel_shape")
        images = builder.Col2Im(columns.transpose(1, 0, 2), size, kernel, like=like, **attributes)
        return reshape(images, shape=builder.out.shape)


class AveragePool(Pooling):
    """The mean of each window. Padding counts as zeros."""

    heavy_from = LARGE

    def compute(self, xp: ArrayModule, x: Array, **window: Any) -> Array:
        return mean.compute(xp, _unfolded(xp, x, Window(**window), 0), axes=(0,), keepdims=False)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, **window: Any) -> Value:
        places = math.prod(window["kernel"])
        shares = broadcast_to(divided(g, places), shape=(places, *g.shape))
        return fold(shares, size=x.shape[-2:], **window)

    def onnx(self, builder: Builder, x: Value, **window: Any) -> Value:
        return _onnx_pooled(builder, "AveragePool", x, Window(**window), 0, count_include_pad=1)


class MaxPool(Pooling):
    """The largest element of each window. NaN wins, and the first of equals takes the gradient."""

    reads = ((0, OUT),)
    heavy_from = LARGE

    def compute(self, xp: ArrayModule, x: Array, **window: Any) -> Array:
        return _unfolded(xp, x, Window(**window), -math.inf).max(0)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, **window: Any) -> Value:
        return fold(masked(max_pool2d_winners(x, out, **window), g), size=x.shape[-2:], **window)

    def onnx(self, builder: Builder, x: Value, **window: Any) -> Value:
        return _onnx_pooled(builder, "MaxPool", x, Window(**window), -math.inf)


class Winners(Op):
    """Which place in each window gave `max_pool2d` its result: (places, ..., *stops)."""

    kind = Kind.CONVOLUTION

    def infer(self, x: Spec, largest: Spec, **window: Any) -> Spec:
        return Spec((math.prod(window["kernel"]), *largest.shape), bool_)

    def compute(self, xp: ArrayModule, x: Array, largest: Array, **window: Any) -> Array:
        places = _unfolded(xp, x, Window(**window), -math.inf)
        # Earlier places rank higher. This is many times faster than argmax along a short axis.
        count = places.shape[0]
        ranks = xp.arange(count, 0, -1).astype(np.min_scalar_type(count))
        ranks = ((places == largest) | xp.isnan(places)) * ranks.reshape(-1, *[1] * largest.ndim)
        return ranks == ranks.max(0)

    def batch(self, mapped: Mapped, *inputs: Value, **window: Any) -> Value:
        return swapped(self(*all_mapped(mapped, inputs), **window))

    def onnx(self, builder: Builder, x: Value, largest: Value, **window: Any) -> Value:
        places = _onnx_unfolded(builder, x, Window(**window), -math.inf)
        first = argmax((places == largest) | isnan(places), axes=(0,), keepdims=True)
        return positions(x, shape=(places.shape[0], *[1] * largest.ndim)) == first


unfold = Unfold("unfold")
fold = Fold("fold")
avg_pool2d = AveragePool("avg_pool2d")
max_pool2d = MaxPool("max_pool2d")
max_pool2d_winners = Winners("max_pool2d_winners")
