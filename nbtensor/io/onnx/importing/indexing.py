"""Slicing, padding, gathering and scattering."""

from typing import Any

from nbtensor.arrays import shaping
from nbtensor.arrays.creation import full
from nbtensor.arrays.reductions import topk
from nbtensor.arrays.selecting import take
from nbtensor.arrays.statistics import prod
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import int64
from nbtensor.graph.sizes import Size, Symbol
from nbtensor.io.onnx.importing.rules import (
    Ints,
    Maybe,
    NodeContext,
    cast,
    chosen,
    counting,
    lined_up,
    only,
    part,
    rule,
)
from nbtensor.io.onnx.importing.shapes import reshaped
from nbtensor.io.onnx.importing.sizes import is_negative
from nbtensor.nn.recurrent import reverse_steps
from nbtensor.ops.arithmetic import maximum, minimum
from nbtensor.ops.indexing import (
    along,
    embedding,
    gather,
    in_range,
    scatter,
    scatter_add,
    segment_max,
    segment_min,
)
from nbtensor.ops.logic import where
from nbtensor.ops.slicing import put

_FAR = 10**9  # exporters write "to the end" as some huge number


def _from_start(bound: Size, size: Size, low: Size, high: Size) -> Size:
    """A bound counted from the start. Where free sizes hide it, it is taken to be in range."""
    if isinstance(bound, int) and abs(bound) >= _FAR and isinstance(size, Symbol):
        return high if bound > 0 else low
    bound = bound + size if is_negative(bound) else bound
    if isinstance(bound - low, int) and bound - low < 0:
        return low
    return high if isinstance(bound - high, int) and bound - high > 0 else bound


def _from_end(bound: Size, size: Size) -> Size:
    back = bound - size
    return back if isinstance(size, Symbol) and isinstance(back, int) and back < 0 else bound


def _sliced(x: Tensor, axis: int, start: Size, end: Size, step: int) -> Tensor:
    size = x.shape[axis]
    if step == 0:
        raise ValueError("a step is 0")
    if step > 0:
        start, end = (_from_start(bound, size, 0, size) for bound in (start, end))
    else:
        start, end = _from_start(start, size, 0, size - 1), _from_start(end, size, -1, size - 1)
        x = part(x, axis, slice(None, None, -1))
        start, end, step = size - 1 - start, size - 1 - end, -step
    if (start, end, step) == (0, size, 1):
        return x
    # Written as -3, a bound stops at the start of a short axis. As n - 3, it would wrap round.
    first, last = (_from_end(bound, size) for bound in (start, end))
    return part(x, axis, slice(first, last, None if step == 1 else step))


@rule("Slice")
def _slice(at: NodeContext, x: Tensor, *given: Maybe, **once: list[int]) -> Tensor:
    starts, ends, axes, steps = (*given, None, None)[:4] if given else (
        once["starts"], once["ends"], once.get("axes"), None
    )  # fmt: skip
    firsts, lasts = at.sizes(starts), at.sizes(ends)
    which = range(len(firsts)) if axes is None else at.numbers(axes)
    strides = [1] * len(firsts) if steps is None else at.numbers(steps)
    for axis, start, end, step in zip(which, firsts, lasts, strides, strict=True):
        x = _sliced(x, at.axis(axis, x), start, end, step)
    return x


def padded(x: Tensor, widths: Any, value: Any = 0) -> Tensor:
    """`x` with a constant border. `widths` has (before, after) for each of the last axes."""
    widths = [*[(0, 0)] * (x.ndim - len(widths)), *widths]
    if all(tuple(pair) == (0, 0) for pair in widths):
        return x
    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    key = [slice(first, first + size) for size, (first, _) in zip(x.shape, widths, strict=True)]
    return put(full(shape, value, x.dtype), x, key=tuple(key))


def _continued(places: Tensor, size: Size, mode: str) -> Tensor:
    """Where to read along an axis of `size` for places that may lie beyond its ends."""
    if mode == "edge" or size == 1:
        return minimum(maximum(places, 0), size - 1)
    if mode == "wrap":
        return places % size
    return (size - 1) - abs(places % (2 * size - 2) - (size - 1))


@rule("Pad")
def _pad(
    at: NodeContext,
    x: Tensor,
    given: Maybe = None,
    fill: Maybe = None,
    axes: Maybe = None,
    *,
    mode: str = "constant",
    pads: Ints = None,
    value: float = 0.0,
) -> Tensor:
    chosen("mode", mode, "constant", "edge", "reflect", "wrap")
    amounts = at.sizes(pads if given is None else given)
    which = range(x.ndim) if axes is None else [at.axis(axis, x) for axis in at.numbers(axes)]
    if len(amounts) != 2 * len(which):
        raise ValueError(f"{len(which)} axes take {2 * len(which)} pads, but got {amounts}")
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(which, amounts, amounts[len(which) :], strict=False):
        # A negative pad crops, and what it cannot take from `x` it takes from the other border.
        if is_negative(before):
            rest = _sliced(x, axis, -before, _FAR, 1)
            x, before, after = rest, 0, after + before + x.shape[axis] - rest.shape[axis]
        if is_negative(after):
            rest = _sliced(x, axis, 0, after, 1)
            x, before, after = rest, before + after + x.shape[axis] - rest.shape[axis], 0
        if is_negative(before):
            raise ValueError(f"the pads {amounts} crop more than there is")
        widths[axis] = (before, after)
    if mode == "constant":
        return padded(x, widths, value if fill is None else reshaped(fill, ()))
    for axis, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            places = _continued(
                counting(before + x.shape[axis] + after) - before, x.shape[axis], mode
            )
            x = take(x, at.folder.folded(places), axis)
    return x


@rule("Gather")
def _gather(at: NodeContext, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = at.axis(axis, x)
    if not indices.shape and at.folder.peek(indices) is not None:
        return part(x, axis, only(at.sizes(indices)))
    if axis == 0 and x.ndim == 2 and x._node() in at.folder.initial:
        return embedding(x, in_range(indices, axis=0, size=x.shape[0]), padding=None)
    return take(x, indices, axis)


def _along_axis(at: NodeContext, x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    axis = at.axis(axis, x)
    if indices.ndim != x.ndim:
        raise ValueError(f"indices of shape {indices.shape} need as many axes as {x.shape} has")
    for other, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis and is_negative(size - count):
            raise ValueError(f"indices of shape {indices.shape} reach beyond shape {x.shape}")
    return along(in_range(indices, axis=axis, size=x.shape[axis]), axis, indices.shape)


def _by_last_axis(x: Tensor, indices: Tensor, first: int = 0) -> list[Tensor]:
    """One tensor of indices for each axis of `x` from `first` on that `indices` addresses."""
    if not 0 < indices.shape[-1] <= x.ndim - first:
        raise ValueError(f"indices of shape {indices.shape} do not address shape {x.shape}")
    return [
        in_range(indices[..., i], axis=first + i, size=x.shape[first + i])
        for i in range(indices.shape[-1])
    ]


@rule("GatherElements")
def _gather_elements(at: NodeContext, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return gather(x, *_along_axis(at, x, indices, axis))


@rule("GatherND")
def _gather_nd(at: NodeContext, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    sizes = x.shape[:batch_dims]
    batches = [lined_up(counting(n), axis, indices.ndim - 1) for axis, n in enumerate(sizes)]
    return gather(x, *batches, *_by_last_axis(x, indices, batch_dims))


def _scattered(x: Tensor, places: list[Tensor], updates: Tensor, reduction: str) -> Tensor:
    chosen("reduction", reduction, "none", "add", "mean", "mul", "max", "min")
    if updates.shape != (wanted := gather.infer(x, *places).shape):  # type: ignore[arg-type]
        raise ValueError(f"the updates have shape {updates.shape}, but the indices pick {wanted}")
    if reduction == "none":
        return scatter(x, updates, *places)
    if reduction == "add":
        return x + scatter_add(updates, *places, shape=x.shape)
    if reduction == "mean":
        total = x + scatter_add(updates, *places, shape=x.shape)
        count = 1 + scatter_add(full(updates.shape, 1), *places, shape=x.shape)
        return cast(total / count if x.dtype.kind == "f" else total // count, x.dtype)
    # Each element is grouped with the updates that land on it.
    own = counting(x.size)
    groups = shaping.concat([own, gather(own.reshape(x.shape), *places).reshape(updates.size)])
    values = shaping.concat([x.reshape(x.size), updates.reshape(updates.size)])
    if reduction == "mul":
        return prod(where(groups == own[:, None], values, 1), 1, dtype=x.dtype).reshape(x.shape)
    extreme = segment_max if reduction == "max" else segment_min
    return extreme(values, groups, shape=(x.size,)).reshape(x.shape)


@rule("Scatter", "ScatterElements")
def _scatter_elements(
    at: NodeContext,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    return _scattered(x, _along_axis(at, x, indices, axis), updates, reduction)


@rule("ScatterND")
def _scatter_nd(
    at: NodeContext, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    return _scattered(x, _by_last_axis(x, indices), updates, reduction)


@rule("OneHot")
def _one_hot(
    at: NodeContext, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    count = only(at.sizes(cast(depth, int64)))
    indices = shaping.expand_dims(cast(indices, int64), axis)
    classes = lined_up(counting(count), at.axis(axis, indices), indices.ndim)
    return where(where(indices < 0, indices + count, indices) == classes, values[1], values[0])


@rule("TopK")
def _top_k(
    at: NodeContext,
    x: Tensor,
    count: Maybe = None,
    *,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
    k: int | None = None,
) -> tuple[Tensor, Tensor]:
    wanted = only(at.sizes(k if count is None else count))
    if largest:
        return topk(x, wanted, axis)
    # Flipping the bits reverses the order of integers, with no overflow.
    values, places = topk(-x if x.dtype.kind == "f" else ~x, wanted, axis)
    return -values if x.dtype.kind == "f" else ~values, places


@rule("ReverseSequence")
def _reverse_sequence(
    at: NodeContext, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    axes = chosen("(time_axis, batch_axis)", (time_axis, batch_axis), (0, 1), (1, 0))
    backwards = reverse_steps(shaping.moveaxis(x, axes, (0, 1)), cast(lengths, int64))
    return shaping.moveaxis(backwards, (0, 1), axes)
