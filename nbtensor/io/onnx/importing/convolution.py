"""Convolutions. Ours are 2-D: one axis gets a second of size 1, and further axes join the batch."""

import math
from functools import reduce
from typing import Any

from nbtensor.arrays.creation import full
from nbtensor.arrays.shaping import moveaxis
from nbtensor.core.tensor import Tensor
from nbtensor.graph.sizes import Shape, Symbol
from nbtensor.io.onnx.importing.indexing import padded
from nbtensor.io.onnx.importing.rules import ALL, Ints, Maybe, Site, chosen, rule
from nbtensor.io.onnx.importing.sizes import Undecided, is_negative
from nbtensor.io.onnx.importing.windows import Slide, halves, places, settings, slides
from nbtensor.ops.arithmetic import add
from nbtensor.ops.convolution import conv2d, conv_transpose2d
from nbtensor.ops.normalisation import by_channel
from nbtensor.ops.slicing import put

_SLIDING = ("stride", "padding", "dilation")


def _as_images(x: Tensor) -> Tensor:
    """(batch, channels, *outer, height, width) -> (batch * outer, channels, height, width)"""
    x = moveaxis(x, 1, -3)
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


def _from_images(images: Tensor, batch: Any, outer: Shape) -> Tensor:
    return moveaxis(images.reshape(batch, *outer, *images.shape[1:]), -3, 1)


def _biased(x: Tensor, bias: Maybe) -> Tensor:
    return x if bias is None else x + by_channel(bias, x)


def _convolved(x: Tensor, weight: Tensor, bias: Maybe, window: list[Slide], groups: int) -> Tensor:
    if len(window) == 1:
        return _convolved(x[:, :, None], weight[:, :, None], bias, [Slide(), *window], groups)[
            :, :, 0
        ]
    outer, attrs = window[:-2], {"groups": groups, **settings(window[-2:], *_SLIDING)}
    if not outer:
        return conv2d(x, weight, *([] if bias is None else [bias]), **attrs)
    stops = tuple(map(Slide.stops, outer, x.shape[2:]))
    x = padded(x, [*(slide.padding for slide in outer), (0, 0), (0, 0)])
    terms = []
    for place in places(outer):
        seen = x[:, :, *map(Slide.seen_by, outer, place, stops)]
        terms.append(conv2d(_as_images(seen), weight[:, :, *place], **attrs))
    return _biased(_from_images(reduce(add, terms), x.shape[0], stops), bias)


@rule("Conv")
def conv(
    at: Site,
    x: Tensor,
    weight: Tensor,
    bias: Maybe = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **sliding: Any,
) -> Tensor:
    return _convolved(x, weight, bias, slides(x.shape[2:], weight.shape[2:], **sliding), group)


def _spread(
    x: Tensor, weight: Tensor, bias: Maybe, window: list[Slide], size: Shape, groups: int
) -> Tensor:
    if len(window) == 1:
        x, weight = x[:, :, None], weight[:, :, None]
        return _spread(x, weight, bias, [Slide(), *window], (1, *size), groups)[:, :, 0]
    outer = window[:-2]
    attrs = {"groups": groups, "size": size[-2:], **settings(window[-2:], *_SLIDING)}
    if not outer:
        return conv_transpose2d(x, weight, *([] if bias is None else [bias]), **attrs)
    stops, images = x.shape[2:-2], _as_images(x)
    room = [n + sum(slide.padding) for n, slide in zip(size, outer, strict=False)]
    canvas = full((x.shape[0], weight.shape[1] * groups, *room, *size[-2:]), 0, x.dtype)
    terms = []
    for place in places(outer):
        spread = conv_transpose2d(images, weight[:, :, *place], **attrs)
        key = (ALL, ALL, *map(Slide.seen_by, outer, place, stops), ALL, ALL)
        terms.append(put(canvas, _from_images(spread, x.shape[0], stops), key=key))
    inside = [slice(s.padding[0], s.padding[0] + n) for n, s in zip(size, outer, strict=False)]
    return _biased(reduce(add, terms)[:, :, *inside], bias)


@rule("ConvTranspose")
def _conv_transpose(
    at: Site,
    x: Tensor,
    weight: Tensor,
    bias: Maybe = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints = None,
    output_shape: Ints = None,
    **sliding: Any,
) -> Tensor:
    chosen("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    window, size, margins = [], [], []
    for axis, slide in enumerate(slides(x.shape[2:], weight.shape[2:], **sliding)):
        stops, extra = x.shape[2 + axis], output_padding[axis] if output_padding else 0
        whole = (stops - 1) * slide.stride + slide.span + extra
        before, after = slide.padding
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis + 2 - x.ndim] if output_shape else stops * slide.stride
            spare = whole - wanted
            if isinstance(spare, Symbol):
                raise Undecided(f"its padding depends on the size {stops}")
            before, after = (0, spare) if is_negative(spare) else halves(spare, auto_pad)
        # Beyond the last stop there is only the bias. Our op leaves less than a stride of that.
        beyond = extra - after
        margin = beyond if isinstance(beyond, int) and beyond >= slide.stride else 0
        window.append(slide._replace(padding=(before, 0 if is_negative(-beyond) else -beyond)))
        size.append(whole - before - after - margin)
        margins.append((0, margin))
    if any(isinstance(n, int) and n < 1 for n in size):
        raise ValueError(f"its pads leave an image of size {tuple(size)}")
    if all(margin == 0 for _, margin in margins):
        return _spread(x, weight, bias, window, tuple(size), group)
    return _biased(padded(_spread(x, weight, None, window, tuple(size), group), margins), bias)
