"""Pooling. A largest or a mean can be taken axis by axis, so our 2-D ops serve for any number."""

import math
from typing import Any

from nbtensor.arrays.creation import full
from nbtensor.arrays.selecting import take_along_axis
from nbtensor.arrays.shaping import moveaxis, stack
from nbtensor.core.tensor import Tensor
from nbtensor.graph.op import Op
from nbtensor.io.onnx.importing.indexing import padded
from nbtensor.io.onnx.importing.rules import Maybe, Site, cast, counting, rule
from nbtensor.io.onnx.importing.windows import Slide, places, settings, slides
from nbtensor.ops.indexing import in_range, scatter
from nbtensor.ops.logic import where
from nbtensor.ops.pooling import avg_pool2d, max_pool2d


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
