"""The geometry of ONNX's sliding windows, over any number of axes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from nbtensor.arrays.creation import full
from nbtensor.arrays.selecting import take_along_axis
from nbtensor.arrays.shaping import moveaxis, stack
from nbtensor.core.tensor import Tensor
from nbtensor.graph.op import Op
from nbtensor.graph.sizes import Shape, Size, Symbol
from nbtensor.io.onnx.importing.indexing import padded
from nbtensor.io.onnx.importing.rules import (
    ALL,
    Ints,
    Maybe,
    Site,
    cast,
    chosen,
    counting,
    rounds,
    rule,
)
from nbtensor.io.onnx.importing.sizes import Undecided, is_negative
from nbtensor.ops.arithmetic import add
from nbtensor.ops.convolution import conv2d, conv_transpose2d
from nbtensor.ops.indexing import in_range, scatter
from nbtensor.ops.logic import where
from nbtensor.ops.normalisation import by_channel
from nbtensor.ops.pooling import avg_pool2d, max_pool2d
from nbtensor.ops.slicing import put


class Slide(NamedTuple):
    """How a window slides along one axis."""

    kernel: int = 1
    stride: int = 1
    padding: tuple[Size, Size] = (0, 0)
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def stops(self, size: Size) -> Size:
        return (size + sum(self.padding) - self.span) // self.stride + 1

    def seen_by(self, place: int, stops: Size) -> slice:
        """The elements of the padded axis that one place in the window passes over."""
        first = place * self.dilation
        return slice(first, first + (stops - 1) * self.stride + 1, self.stride)

    def rounded_up(self) -> "Slide":
        """With room at the end for a last stop that hangs over, unless it sees only padding."""
        before, after = self.padding
        return self._replace(padding=(before, max(after, min(after + self.stride, self.span) - 1)))


def halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """Padding shared between the ends of an axis."""
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def slides(
    size: Shape,
    kernel: Sequence[int],
    *,
    strides: Ints = None,
    pads: Ints = None,
    dilations: Ints = None,
    auto_pad: str = "NOTSET",
) -> list[Slide]:
    """One `Slide` for each axis of an image of `size`."""
    chosen("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    rank = len(size)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    if not rank or {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ValueError(
            f"kernel {list(kernel)}, strides {strides}, dilations {dilations} and pads {pads} do "
            f"not fit an image of size {size}"
        )
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("kernel, strides and dilations start at 1, and pads at 0")
    found = list(map(Slide, kernel, strides, zip(pads, pads[rank:], strict=False), dilations))
    if auto_pad.startswith("SAME"):
        return [_same(slide, n, auto_pad) for slide, n in zip(found, size, strict=True)]
    return found


def _same(slide: Slide, size: Size, auto_pad: str) -> Slide:
    total = (size - 1) // slide.stride * slide.stride + slide.span - size
    if slide.span == 1:
        return slide
    if isinstance(total, Symbol) and slide.span < slide.stride:
        raise Undecided(f"its padding depends on the size {size}")
    total = total if isinstance(total, Symbol) else max(total, 0)
    return slide._replace(padding=halves(total, auto_pad))


def settings(two: Sequence[Slide], *names: str) -> dict[str, Any]:
    """The settings of our own 2-D ops."""
    return {name: tuple(getattr(slide, name) for slide in two) for name in names or Slide._fields}


def places(window: Sequence[Slide]) -> Iterator[tuple[int, ...]]:
    """Every place in the window."""
    rounds(math.prod(slide.kernel for slide in window), "places in its window")
    return itertools.product(*(range(slide.kernel) for slide in window))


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


def _pooled(op: Op, x: Tensor, window: list[Slide]) -> Tensor:
    if len(window) == 1:  # the axis before it, whichever that is, is left as it is
        return op(x, **settings([Slide(), *window]))
    x = op(x, **settings(window[-2:]))
    for axis, slide in enumerate(window[:-2], x.ndim - len(window)):
        x = moveaxis(op(moveaxis(x, axis, -1), **settings([Slide(), slide])), -1, axis)
    return x


def _window(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **sliding: Any) -> list[Slide]:
    window = slides(x.shape[2:], kernel_shape, **sliding)
    rounding = ceil_mode and sliding.get("auto_pad", "NOTSET") == "NOTSET"
    return [slide.rounded_up() for slide in window] if rounding else window


def _places_of(largest: Tensor, x: Tensor, window: list[Slide], by_columns: int) -> Tensor:
    """Where in the flattened `x` each largest element is."""
    if by_columns:
        numbers = counting(x.size).reshape(*x.shape[:2], *x.shape[:1:-1])
        numbers = numbers.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    else:
        numbers = counting(x.size).reshape(x.shape)
    keys = [(..., *map(Slide.seen_by, window, at, largest.shape[2:])) for at in places(window)]
    borders = [slide.padding for slide in window]
    x, numbers = padded(x, borders), padded(numbers, borders, -1)
    values, numbers = (stack([each[key] for key in keys]) for each in (x, numbers))
    winners = ((values == largest) | (values != values)) & (numbers >= 0)
    return take_along_axis(numbers, where(winners, 1, 0).argmax(0, keepdims=True), 0)[0]


@rule("MaxPool")
def _max_pool(at: Site, x: Tensor, *, storage_order: int = 0, **sliding: Any) -> Any:
    window = _window(x, **sliding)
    largest = cast(_pooled(max_pool2d, x, window), x.dtype)
    return largest if at.outputs == 1 else (largest, _places_of(largest, x, window, storage_order))


@rule("AveragePool")
def _average_pool(at: Site, x: Tensor, *, count_include_pad: int = 0, **sliding: Any) -> Tensor:
    window = _window(x, **sliding)
    counted: list[Any] = [(0, 0)] * len(window)
    if count_include_pad:  # but never the room that `ceil_mode` adds
        sliding["ceil_mode"] = 0
        counted = [slide.padding for slide in _window(x, **sliding)]
    means = _pooled(avg_pool2d, x, window)
    if counted == [slide.padding for slide in window]:
        return means
    rest = [
        slide._replace(padding=(slide.padding[0] - before, slide.padding[1] - after))
        for slide, (before, after) in zip(window, counted, strict=True)
    ]
    ones = full(
        (1, *(n + sum(pair) for n, pair in zip(x.shape[2:], counted, strict=True))), 1, x.dtype
    )
    return means / _pooled(avg_pool2d, ones, rest)


@rule("LpPool")
def _lp_pool(at: Site, x: Tensor, *, p: int = 2, **sliding: Any) -> Tensor:
    window = _window(x, **sliding)
    count = math.prod(slide.kernel for slide in window)
    return (_pooled(avg_pool2d, abs(x) ** p, window) * count) ** (1 / p)


@rule("GlobalAveragePool")
def _global_average_pool(at: Site, x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@rule("GlobalMaxPool")
def _global_max_pool(at: Site, x: Tensor) -> Tensor:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@rule("GlobalLpPool")
def _global_lp_pool(at: Site, x: Tensor, *, p: int = 2) -> Tensor:
    return (abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


@rule("MaxUnpool")
def _max_unpool(
    at: Site, x: Tensor, indices: Tensor, shape: Maybe = None, **sliding: Any
) -> Tensor:
    axes = zip(x.shape[2:], _window(x, **sliding), strict=True)
    size = [(n - 1) * slide.stride + slide.span - sum(slide.padding) for n, slide in axes]
    whole = [*x.shape[:2], *size] if shape is None else at.sizes(shape)
    count = math.prod(whole)
    if indices.shape != x.shape:
        raise ValueError(f"the values have shape {x.shape}, but the indices {indices.shape}")
    return scatter(full(count, 0, x.dtype), x, in_range(indices, axis=0, size=count)).reshape(whole)
