"""Convolution, as a matrix product of the weights with every stop of a sliding window.

Three arrays take part: the input, the weight and the output. Each op here gives one of them from
the other two, so the gradients of each op are the other two ops, to any order.

All take the settings `stride`, `padding`, `dilation` and `groups`.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import float16
from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.graph.op import LARGE, Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.precision import factors
from nbtensor.graph.sizes import Shape
from nbtensor.ops.batching import aligned, all_mapped, merged, swapped
from nbtensor.ops.kernels import LONGEST_CHAIN, WIDER, product
from nbtensor.ops.movement import reshape
from nbtensor.ops.pooling import unfold
from nbtensor.ops.reductions import sum_
from nbtensor.ops.windows import NO_PADDING, Window, onnx_padded

# The windows are copied out a band of rows at a time: on a CPU, few enough to stay in its cache.
_CPU_BAND, _GPU_BAND = 2**17, 2**26


def _bands(xp: ArrayModule, view: Array, weight: Shape) -> Iterator[slice]:
    """Each band goes through the whole weight, so one that is smaller would save no traffic."""
    rows, size = view.shape[3], max(_CPU_BAND if xp is np else _GPU_BAND, math.prod(weight))
    step = max(1, size * rows // max(view.size, 1))
    return (slice(row, row + step) for row in range(0, max(rows, 1), step))


def _matrices(array: Array, groups: int, row_axes: int = 1) -> Array:
    """One matrix for each group. The first `row_axes` axes make its rows."""
    rows, columns = math.prod(array.shape[:row_axes]), math.prod(array.shape[row_axes:])
    return array.reshape(groups, rows // groups, columns)


def _batch_last(x: Array) -> Array:
    return x.transpose(1, 2, 3, 0)


def _batch_first(xp: ArrayModule, images: Array, bias: Array | None) -> Array:
    out = xp.ascontiguousarray(images.transpose(3, 0, 1, 2))
    if bias is not None:
        out += bias[:, None, None]
    return out


class Convolution(Op):
    kind = Kind.CONVOLUTION
    floating = True
    reads = ((1,), (0,), ())
    fresh_shares = (0, 1)
    complex_rule = "analytic"
    heavy_from = LARGE // 2

    def check_ranks(self, x: Spec, weight: Spec, groups: int) -> None:
        if len(x.shape) != 4 or len(weight.shape) != 4 or weight.shape[0] % groups:
            raise ShapeError(
                f"{self}: got an input of shape {x.shape} and a weight of shape {weight.shape}. "
                f"Both need 4 axes, and groups={groups} must divide the weight's first."
            )

    def batch(
        self, mapped: Mapped, x: Value, weight: Value, *bias: Value, groups: int, **sliding: Any
    ) -> Value:
        if mapped[1]:  # each row becomes a group of channels, with weights of its own
            x, count = all_mapped(mapped[:2], (x, weight))[0], weight.shape[0]
            out = self(merged(swapped(x), 1), merged(weight), groups=count * groups, **sliding)
            batch, channels, *size = out.shape
            out = swapped(reshape(out, shape=(batch, count, channels // count, *size)))
        elif mapped[0]:  # the rows make one larger batch
            out = self(merged(x), weight, groups=groups, **sliding)
            out = reshape(out, shape=(*x.shape[:2], *out.shape[1:]))
        else:
            out = self(x, weight, groups=groups, **sliding)
        if not bias:
            return out
        out, shift = aligned((any(mapped[:2]), mapped[2]), (out, bias[0][..., None, None]))
        return out + shift


def check_channels(name: str, x: Any, bias: Any, inputs: int, outputs: int) -> None:
    if x.shape[1] != inputs:
        last = len(x.shape) - 1
        hint = "give the layer as many in_channels"
        if x.shape[last] == inputs:
            hint = f"x.transpose{(0, last, *range(1, last))} moves them there"
        raise ShapeError(
            f"{name}: the weight takes {inputs} channels, but the input has {x.shape[1]}: its "
            f"shape is {x.shape}. Channels come right after the batch axis; {hint}.",
            mismatch=ShapeMismatch("channels", name, (x.shape,), inputs),
        )
    if bias is not None and bias.shape != (outputs,):
        raise ShapeError(
            f"{name}: the bias has shape {bias.shape}. Pass ({outputs},), one for each output "
            "channel."
        )


class Conv2d(Convolution):
    """(batch, inputs, height, width) -> (batch, outputs, *stops). The bias may be left out.

    The weight has shape (outputs, inputs / groups, *kernel).
    """

    def infer(
        self, x: Spec, weight: Spec, bias: Spec | None = None, *, groups: int, **sliding: Any
    ) -> Spec:
        self.check_ranks(x, weight, groups)
        check_channels(self.name, x, bias, weight.shape[1] * groups, weight.shape[0])
        stops = Window(weight.shape[2:], **sliding).checked_stops(self, x.shape[2:])
        return Spec((x.shape[0], weight.shape[0], *stops), x.dtype)

    def compute(
        self,
        xp: ArrayModule,
        x: Array,
        weight: Array,
        bias: Array = None,
        *,
        groups: int,
        **sliding: Any,
    ) -> Array:
        window, (x, weight) = Window(weight.shape[2:], **sliding), factors(x, weight)
        view = window.view(xp, window.padded(xp, _batch_last(x)))
        filters = _matrices(weight, groups)
        out = xp.empty((weight.shape[0], *view.shape[3:]), x.dtype)
        for band in _bands(xp, view, weight.shape):
            part = out[:, band]
            part[...] = (filters @ _matrices(view[:, :, :, band], groups, 3)).reshape(part.shape)
        return _batch_first(xp, out, bias)

    def vjp(
        self, wrt: int, g: Value, out: Value, x: Value, weight: Value, *bias: Value, **settings: Any
    ) -> Value:
        if wrt == 0:
            return conv_transpose2d(g, weight, size=x.shape[2:], **settings)
        if wrt == 1:
            return conv2d_weight(x, g, kernel=weight.shape[2:], **settings)
        return sum_(g, axes=(0, 2, 3), keepdims=False)

    def onnx(
        self, builder: Builder, x: Value, weight: Value, *bias: Value, groups: int, **sliding: Any
    ) -> Value:
        window = Window(weight.shape[2:], **sliding)
        return builder.Conv(x, weight, *bias, group=groups, **window.onnx_attributes())


class ConvTranspose2d(Convolution):
    """`conv2d` backwards: each element spreads the weight over its window of an image of `size`."""

    def infer(
        self,
        x: Spec,
        weight: Spec,
        bias: Spec | None = None,
        *,
        size: Shape,
        groups: int,
        **sliding: Any,
    ) -> Spec:
        self.check_ranks(x, weight, groups)
        check_channels(self.name, x, bias, weight.shape[0], weight.shape[1] * groups)
        return Spec((x.shape[0], weight.shape[1] * groups, *size), x.dtype)

    def compute(
        self,
        xp: ArrayModule,
        x: Array,
        weight: Array,
        bias: Array = None,
        *,
        size: Shape,
        groups: int,
        **sliding: Any,
    ) -> Array:
        window, (x, weight) = Window(weight.shape[2:], **sliding), factors(x, weight)
        canvas = window.canvas(xp, (weight.shape[1] * groups, *size, x.shape[0]), x.dtype)
        view, images = window.view(xp, canvas), xp.ascontiguousarray(_batch_last(x))
        filters = _matrices(weight, groups).transpose(0, 2, 1)
        for band in _bands(xp, view, weight.shape):
            part = view[:, :, :, band]
            window.add(part, (filters @ _matrices(images[:, band], groups)).reshape(part.shape))
        return _batch_first(xp, window.inside(canvas), bias)

    def vjp(
        self,
        wrt: int,
        g: Value,
        out: Value,
        x: Value,
        weight: Value,
        *bias: Value,
        size: Shape,
        **settings: Any,
    ) -> Value:
        if wrt == 0:
            return conv2d(g, weight, **settings)
        if wrt == 1:
            return conv2d_weight(g, x, kernel=weight.shape[2:], **settings)
        return sum_(g, axes=(0, 2, 3), keepdims=False)

    def onnx(
        self,
        builder: Builder,
        x: Value,
        weight: Value,
        *bias: Value,
        size: Shape,
        groups: int,
        **sliding: Any,
    ) -> Value:
        window = Window(weight.shape[2:], **sliding)
        reach = window.covered(x.shape[2:])
        extra = [
            n + sum(pads) - far for n, pads, far in zip(size, window.padding, reach, strict=True)
        ]
        if all(
            isinstance(n, int) and 0 <= n < stride
            for n, stride in zip(extra, window.stride, strict=True)
        ):
            return builder.ConvTranspose(
                x, weight, *bias, group=groups, output_padding=extra, **window.onnx_attributes()
            )
        like = Spec((*builder.out.shape[:2], *reach), x.dtype)
        bare = window._replace(padding=NO_PADDING).onnx_attributes()
        spread = builder.ConvTranspose(x, weight, group=groups, like=like, **bare)
        border = [
            (-before, n - after) for (before, after), n in zip(window.padding, extra, strict=True)
        ]
        out = onnx_padded(builder, spread, border)
        return out + bias[0][:, None, None] if bias else out


class Conv2dWeight(Convolution):
    """The gradient of `conv2d`'s weight, from its input `x` and its result's gradient `y`."""

    def infer(self, x: Spec, y: Spec, *, kernel: Shape, groups: int, **sliding: Any) -> Spec:
        return Spec((y.shape[1], x.shape[1] // groups, *kernel), x.dtype)

    def compute(
        self, xp: ArrayModule, x: Array, y: Array, *, kernel: Shape, groups: int, **sliding: Any
    ) -> Array:
        window, (x, y) = Window(kernel, **sliding), factors(x, y)
        view = window.view(xp, window.padded(xp, _batch_last(x)))
        images = xp.ascontiguousarray(_batch_last(y))
        shape = (y.shape[1], x.shape[1] // groups, *kernel)

        def part(band: slice) -> Array:
            windows = _matrices(view[:, :, :, band], groups, 3)
            return product(xp, _matrices(images[:, band], groups), windows.transpose(0, 2, 1))

        first, *rest = _bands(xp, view, shape)
        rounds = x.dtype == float16 or len(rest) >= LONGEST_CHAIN
        total = part(first).astype(WIDER.get(x.dtype, x.dtype) if rounds else x.dtype, copy=False)
        for band in rest:
            total += part(band)
        return total.astype(x.dtype, copy=False).reshape(shape)

    def vjp(
        self, wrt: int, g: Value, out: Value, x: Value, y: Value, *, kernel: Shape, **settings: Any
    ) -> Value:
        if wrt == 0:
            return conv_transpose2d(y, g, size=x.shape[2:], **settings)
        return conv2d(x, g, **settings)

    def batch(self, mapped: Mapped, *inputs: Value, groups: int, **window: Any) -> Value:
        x, y = all_mapped(mapped, inputs)
        count, _, outputs = y.shape[:3]
        out = self(merged(swapped(x), 1), merged(swapped(y), 1), groups=count * groups, **window)
        return reshape(out, shape=(count, outputs, *out.shape[1:]))

    def onnx(self, builder: Builder, x: Value, y: Value, *, groups: int, **window: Any) -> Value:
        stops = y.shape[0] * y.shape[2] * y.shape[3]
        seen = unfold(x, **window).transpose(2, 0, 1, 3, 4)
        seen = seen.reshape(groups, seen.shape[0] // groups * seen.shape[1], stops)
        given = y.transpose(1, 0, 2, 3).reshape(groups, y.shape[1] // groups, stops)
        return (given @ seen.transpose(0, 2, 1)).reshape(builder.out.shape)


conv2d = Conv2d("conv2d")
conv_transpose2d = ConvTranspose2d("conv_transpose2d")
conv2d_weight = Conv2dWeight("conv2d_weight")
