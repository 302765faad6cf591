"""Convolution and pooling: ONNX's settings, as `nn`'s windows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from nbtensor.arrays.creation import full
from nbtensor.arrays.selecting import take_along_axis
from nbtensor.arrays.shaping import stack
from nbtensor.core.tensor import Tensor
from nbtensor.graph.sizes import Shape, Size, Symbol
from nbtensor.io.onnx.importing.indexing import padded
from nbtensor.io.onnx.importing.rules import (
    Ints,
    Maybe,
    NodeContext,
    cast,
    chosen,
    counting,
    rounds,
    rule,
)
from nbtensor.io.onnx.importing.sizes import Undecided
from nbtensor.nn.convolution import convolve, convolve_transposed
from nbtensor.nn.pooling import avg_pool, max_pool, sum_pool, with_ceil_mode
from nbtensor.ops.indexing import in_range, scatter
from nbtensor.ops.logic import where
from nbtensor.ops.windows import Window

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """Padding shared between the ends of an axis."""
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def _same(size: Size, stride: int, span: int, auto_pad: str) -> tuple[Size, Size]:
    total = 0 if span == 1 else (size - 1) // stride * stride + span - size
    if isinstance(total, Symbol) and span < stride:
        raise Undecided(f"its padding depends on the size {size}")
    return _halves(total if isinstance(total, Symbol) else max(total, 0), auto_pad)


def _window(
    size: Shape,
    kernel_shape: Sequence[int],
    *,
    strides: Ints = None,
    pads: Ints = None,
    dilations: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    """The window over an image of `size`."""
    chosen("auto_pad", auto_pad, *_AUTO_PADS)
    rank, kernel = len(size), tuple(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    if not rank or {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ValueError(
            f"kernel {list(kernel)}, strides {strides}, dilations {dilations} and pads {pads} do "
            f"not fit an image of size {size}"
        )
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("kernel, strides and dilations start at 1, and pads at 0")
    padding = tuple(zip(pads, pads[rank:], strict=False))
    window = Window(kernel, tuple(strides), padding, tuple(dilations))
    if auto_pad.startswith("SAME"):
        axes = zip(size, strides, window.span, strict=True)
        return window._replace(padding=tuple(_same(*axis, auto_pad) for axis in axes))
    return with_ceil_mode(window, size) if ceil_mode and auto_pad == "NOTSET" else window


@rule("Conv")
def conv(
    at: NodeContext,
    x: Tensor,
    weight: Tensor,
    bias: Maybe = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **sliding: Any,
) -> Tensor:
    return convolve(x, weight, bias, _window(x.shape[2:], weight.shape[2:], **sliding), group)


@rule("ConvTranspose")
def _conv_transpose(
    at: NodeContext,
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
    chosen("auto_pad", auto_pad, *_AUTO_PADS)
    size = x.shape[2:]
    window, extra = _window(size, weight.shape[2:], **sliding), output_padding or [0] * len(size)
    if min(extra) < 0:
        raise ValueError(f"output_padding is {extra}, but starts at 0")
    if output_shape or auto_pad.startswith("SAME"):
        same = [n * stride for n, stride in zip(size, window.stride, strict=True)]
        wanted = output_shape[-len(size) :] if output_shape else same
        axes = zip(window.covered(size), extra, wanted, strict=True)
        spare = [whole + more - n for whole, more, n in axes]
        if any(isinstance(n, Symbol) for n in spare):
            raise Undecided(f"its padding depends on the size {size}")
        window = window._replace(padding=tuple(_halves(max(n, 0), auto_pad) for n in spare))
        extra = [more + max(-n, 0) for more, n in zip(extra, spare, strict=True)]
    return convolve_transposed(x, weight, bias, window, group, tuple(extra))


def _places_of(largest: Tensor, x: Tensor, window: Window, by_columns: int) -> Tensor:
    """Where in the flattened `x` each largest element is."""
    if by_columns:
        numbers = counting(x.size).reshape(*x.shape[:2], *x.shape[:1:-1])
        numbers = numbers.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    else:
        numbers = counting(x.size).reshape(x.shape)
    rounds(math.prod(window.kernel), "places in its window")
    passes = [  # along each axis, what each place in the window passes over
        [slice(i * gap, i * gap + (stops - 1) * stride + 1, stride) for i in range(length)]
        for length, stride, _, gap, stops in zip(*window, largest.shape[2:], strict=True)
    ]
    keys = [(..., *key) for key in itertools.product(*passes)]
    x, numbers = padded(x, window.padding), padded(numbers, window.padding, -1)
    values, numbers = (stack([each[key] for key in keys]) for each in (x, numbers))
    winners = ((values == largest) | (values != values)) & (numbers >= 0)
    return take_along_axis(numbers, where(winners, 1, 0).argmax(0, keepdims=True), 0)[0]


@rule("MaxPool")
def _max_pool(at: NodeContext, x: Tensor, *, storage_order: int = 0, **sliding: Any) -> Any:
    window = _window(x.shape[2:], **sliding)
    largest = cast(max_pool(x, window), x.dtype)
    return largest if at.outputs == 1 else (largest, _places_of(largest, x, window, storage_order))


@rule("AveragePool")
def _average_pool(
    at: NodeContext, x: Tensor, *, count_include_pad: int = 0, **sliding: Any
) -> Tensor:
    window = _window(x.shape[2:], **sliding)
    sliding["ceil_mode"] = 0  # the room that it adds never counts
    asked = _window(x.shape[2:], **sliding)
    return avg_pool(x, window, asked.padding if count_include_pad else None)


@rule("LpPool")
def _lp_pool(at: NodeContext, x: Tensor, *, p: int = 2, **sliding: Any) -> Tensor:
    window = _window(x.shape[2:], **sliding)
    return sum_pool(abs(x) ** p, window) ** (1 / p)


@rule("GlobalAveragePool")
def _global_average_pool(at: NodeContext, x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@rule("GlobalMaxPool")
def _global_max_pool(at: NodeContext, x: Tensor) -> Tensor:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@rule("GlobalLpPool")
def _global_lp_pool(at: NodeContext, x: Tensor, *, p: int = 2) -> Tensor:
    return (abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


@rule("MaxUnpool")
def _max_unpool(
    at: NodeContext, x: Tensor, indices: Tensor, shape: Maybe = None, **sliding: Any
) -> Tensor:
    window = _window(x.shape[2:], **sliding)
    axes = zip(window.covered(x.shape[2:]), window.padding, strict=True)
    size = [n - sum(cut) for n, cut in axes]
    whole = [*x.shape[:2], *size] if shape is None else at.sizes(shape)
    count = math.prod(whole)
    if indices.shape != x.shape:
        raise ValueError(f"the values have shape {x.shape}, but the indices {indices.shape}")
    return scatter(full(count, 0, x.dtype), x, in_range(indices, axis=0, size=count)).reshape(whole)
