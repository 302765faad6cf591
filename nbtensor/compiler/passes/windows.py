"""Convolution and pooling as statements. A sliding window is just another affine access."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from nbtensor.compiler.ir import CACHE, Access, Dims, Slide, affine
from nbtensor.compiler.passes.statements import Writer, filled, fresh, ramp
from nbtensor.compiler.passes.winograd import best_tiling
from nbtensor.graph.dtypes import bool_, float32
from nbtensor.graph.sizes import Shape
from nbtensor.ops.windows import Window

_ALL = slice(None)
_FEW_CHANNELS = 4  # as of an image. Nothing is laid out along them.
_STOPS_IN_A_PART = 1024  # of a weight's gradient, unless the cache holds fewer
_FEWEST_STOPS = 256
_STOPS_IN_TILES = 4096  # Winograd's kernel has blocks of its own, and takes longer to finish


def _slid(canvas: Access, window: Window, stops: Dims) -> Access:
    """(..., height, width) -> (..., *stops, *kernel)"""
    lead = len(canvas.shape) - 2
    shape = (*canvas.shape[:lead], *stops, *window.kernel)
    counters = [affine(lead + 4, {axis: 1}) for axis in range(lead)]
    for axis, (stride, dilation) in enumerate(
        zip(window.stride, window.dilation, strict=True), lead
    ):
        counters.append(affine(lead + 4, {axis: stride, axis + 2: dilation}))
    return canvas.through(shape, counters)


def _frame(shape: Dims, padding: Any) -> tuple[Dims, list[slice]]:
    """The shape of padded images, and the key that picks them out again."""
    sizes = (size + sum(pad) for size, pad in zip(shape[-2:], padding, strict=True))
    inside = [slice(pad[0], pad[0] + size) for size, pad in zip(shape[-2:], padding, strict=True)]
    return (*shape[:-2], *sizes), [_ALL] * (len(shape) - 2) + inside


def _windows(writer: Writer, x: Access, window: Window, fill: float = 0) -> Access:
    canvas = writer.padded(x, *_frame(x.shape, window.padding), fill)
    return _slid(canvas, window, window.stops(x.shape[-2:]))


def _grouped(writer: Writer, x: Access, axis: int, groups: int) -> Access:
    shape = x.shape
    return writer.reshape(x, (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]))


def _filling(writer: Writer, channels: int) -> float:
    """The share of the vectors' lanes that so many would use."""
    return channels / (writer.lanes * math.ceil(channels / writer.lanes))


def _channel_letter(writer: Writer, x: Access, y: Dims, groups: int, taps: int) -> str | None:
    """The letter of the channels along which a CPU's vectors should run, from `x` to shape `y`.

    With the channels last, a few rows of one image are all that the cache has to hold. That pays
    if the arrays are large, and the channels fill most of a vector.
    """

    def fills(count: int) -> bool:
        return _filling(writer, count) >= 0.6 or count > writer.lanes

    inputs, outputs = x.shape[1] // groups, y[1] // groups
    size = math.prod(x.shape) + math.prod(y) + y[1] * inputs * taps
    if not writer.lanes or size * x.dtype.itemsize <= CACHE:
        return None
    if outputs == 1:
        return "g" if fills(groups) else None
    # Groups that fill half a vector take short ones, so that the layers around keep their layout.
    if groups > 1 and min(inputs, outputs) >= max(writer.lanes // 2, _FEW_CHANNELS):
        return "o"
    return "o" if fills(outputs) and (fills(inputs) or inputs <= _FEW_CHANNELS) else None


def _contract(writer: Writer, formula: str, a: Access, b: Access, channels: str | None) -> Access:
    """A sum of products, written as for `einsum`."""
    left, right, out = formula.replace("->", ",").split(",")
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    letters = [*out, *(letter for letter in sizes if letter not in out)]
    shape = tuple(sizes[letter] for letter in letters)
    looped = [x.placed(shape, list(map(letters.index, own))) for x, own in ((a, left), (b, right))]
    return writer.fold("add", looped, len(out), out.index(channels) if channels else None)


def _biased(writer: Writer, images: Access, bias: Access | None) -> Access:
    if bias is None:
        return images
    return writer.map("add", images.shape, images.dtype, [images, bias.placed(images.shape, [1])])


def conv2d(
    writer: Writer,
    shape: Dims,
    x: Access,
    weight: Access,
    bias: Access | None = None,
    *,
    groups: int,
    **sliding: Any,
) -> Access:
    seen = _windows(writer, x, Window((weight.shape[2], weight.shape[3]), **sliding))
    seen, weight = _grouped(writer, seen, 1, groups), _grouped(writer, weight, 0, groups)
    channels = _channel_letter(writer, x, shape, groups, math.prod(weight.shape[3:]))
    out = _contract(writer, "ngihwyx,goiyx->ngohw", seen, weight, channels)
    return _biased(writer, writer.reshape(out, shape), bias)


def conv2d_weight(
    writer: Writer, shape: Dims, x: Access, y: Access, *, groups: int, **window: Any
) -> Access:
    seen = _grouped(writer, _windows(writer, x, Window(**window)), 1, groups)
    channels = _channel_letter(writer, x, y.shape, groups, math.prod(shape[2:]))
    given = _grouped(writer, y, 1, groups)
    if channels is None:
        return writer.reshape(_contract(writer, "ngihwyx,ngohw->goiyx", seen, given, None), shape)
    # Each part of the images is summed by itself, while it is in the cache, and on any thread.
    bytes_each = (x.shape[1] * math.prod(window["stride"]) + y.shape[1]) * x.dtype.itemsize
    stops = min(_STOPS_IN_A_PART, max(CACHE // bytes_each, _FEWEST_STOPS, math.prod(shape[1:])))
    slides = map(Slide, y.shape[2:], shape[2:], window["stride"], window["dilation"])
    moving, count = (
        [s for s in slides if s.length > 1],
        max(_STOPS_IN_TILES // math.prod(y.shape[2:]), 1),
    )
    count = min(count, y.shape[0])
    if x.dtype == float32 and best_tiling(
        moving, count, shape[1], shape[0] // groups, writer.lanes
    ):
        stops = _STOPS_IN_TILES
    elif channels == "o" and _filling(writer, shape[1]) > _filling(writer, shape[0] // groups):
        channels = "i"  # both operands have their channels last, so either will do
    totals = []
    for images, rows in _parts(y.shape[0], y.shape[2], y.shape[3], stops):
        a, b = (_cut(each, images, rows) for each in (seen, given))
        parts = _contract(writer, "pqngihwyx,pqngohw->pqgoiyx", a, b, channels)
        totals.append(writer.fold("add", [parts.along([2, 3, 4, 5, 6, 0, 1])], 5))
    total = reduce(lambda a, b: writer.map("add", a.shape, a.dtype, [a, b]), totals)
    return writer.reshape(total, shape)


def _parts(batch: int, height: int, width: int, stops: int) -> list[tuple[range, range]]:
    """Images and rows in parts of about so many stops. The step of a range is a part's length."""

    def runs(size: int, most: int) -> list[range]:
        most = min(max(most, 1), size)
        length = next((n for n in range(most, most // 2, -1) if size % n == 0), most)
        whole = size - size % length
        return [range(0, whole, length)] + [range(whole, size, size - whole or 1)] * (whole < size)

    return list(product(runs(batch, stops // (height * width)), runs(height, stops // width)))


def _cut(x: Access, images: range, rows: range) -> Access:
    """(batch, groups, channels, height, ...) -> (parts of the batch, parts of the height, ...)"""
    shape = (len(images), len(rows), images.step, *x.shape[1:3], rows.step, *x.shape[4:])
    counters = [affine(len(shape), {axis + 2: 1}) for axis in range(len(x.shape))]
    counters[0] = affine(len(shape), {0: images.step, 2: 1}, images.start)
    counters[3] = affine(len(shape), {1: rows.step, 5: 1}, rows.start)
    return x.through(shape, counters)


class _Phase(NamedTuple):
    """Along one axis, the outputs of a transposed convolution that meet the same weights."""

    outputs: range
    taps: range  # those weights
    first: int  # the input that the first output gets through the first tap
    back: int  # how much earlier the input of each further tap is

    @property
    def lowest(self) -> int:
        return self.first - self.back * (len(self.taps) - 1)


def _phases(size: int, kernel: int, stride: int, padding: int, dilation: int) -> Iterator[_Phase]:
    common = math.gcd(stride, dilation)
    for start in range(min(stride, size)):
        tap = next(
            (k for k in range(kernel) if (start + padding - k * dilation) % stride == 0), kernel
        )
        first = (start + padding - tap * dilation) // stride
        taps = range(tap, kernel, stride // common)
        yield _Phase(range(start, size, stride), taps, first, dilation // common)


def conv_transpose2d(
    writer: Writer,
    shape: Dims,
    x: Access,
    weight: Access,
    bias: Access | None = None,
    *,
    size: Dims,
    groups: int,
    stride: Shape,
    padding: Any,
    dilation: Shape,
) -> Access:
    """With a stride, every stride-th output makes up a smaller convolution that has none."""
    axes = zip(size, weight.shape[2:], stride, (pad[0] for pad in padding), dilation, strict=True)
    phases = [list(_phases(*axis)) for axis in axes]
    margins = [
        (
            max([0, *(-p.lowest for p in along if p.taps)]),
            max([0, *(p.first + len(p.outputs) - count for p in along if p.taps)]),
        )
        for along, count in zip(phases, x.shape[2:], strict=True)
    ]
    canvas = _grouped(writer, writer.padded(x, *_frame(x.shape, margins), 0), 1, groups)
    channels = _channel_letter(writer, x, shape, groups, math.prod(weight.shape[2:]))
    weight, out = _grouped(writer, weight, 0, groups), fresh(shape, x.dtype)
    for pair in product(*phases):
        stops, taps = [len(p.outputs) for p in pair], [len(p.taps) for p in pair]
        part = filled((*shape[:2], *stops), x.dtype, 0)
        if all(taps):
            counters = [affine(7, {axis: 1}) for axis in range(3)]
            for axis, (p, margin) in enumerate(zip(pair, margins, strict=True), 3):
                counters.append(affine(7, {axis: 1, axis + 2: -p.back}, p.first + margin[0]))
            seen = canvas.through((*canvas.shape[:3], *stops, *taps), counters)
            chosen = weight.sliced([_ALL] * 3 + [_as_slice(p.taps) for p in pair])
            part = writer.reshape(
                _contract(writer, "ngihwyx,gioyx->ngohw", seen, chosen, channels), part.shape
            )
        part = _biased(writer, part, bias)
        if part.shape == shape:
            return part
        place = out.sliced([_ALL, _ALL, *(_as_slice(p.outputs) for p in pair)])
        if writer.lanes:  # group by group, as the product runs, so that the two share a kernel
            place, part = (_grouped(writer, each, 1, groups) for each in (place, part))
        writer.paste(place, part)
    return out


def _as_slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop, numbers.step)


def _places_first(seen: Access) -> Access:
    rank = len(seen.shape)
    return seen.along([rank - 2, rank - 1, *range(rank - 2)])


def max_pool2d(writer: Writer, shape: Dims, x: Access, **window: Any) -> Access:
    return writer.fold("maximum", [_windows(writer, x, Window(**window), -math.inf)], len(shape))


def avg_pool2d(writer: Writer, shape: Dims, x: Access, **window: Any) -> Access:
    total = writer.fold("add", [_windows(writer, x, Window(**window))], len(shape))
    count = filled((), x.dtype, math.prod(window["kernel"]))
    return writer.map("divide", shape, x.dtype, [total, count])


def unfold(writer: Writer, shape: Dims, x: Access, **window: Any) -> Access:
    return writer.reshape(_places_first(_windows(writer, x, Window(**window))), shape)


def max_pool2d_winners(
    writer: Writer, shape: Dims, x: Access, largest: Access, **window: Any
) -> Access:
    seen = _windows(writer, x, Window(**window), -math.inf)
    full, lead, dtype = seen.shape, range(len(largest.shape)), np.min_scalar_type(shape[0])
    hit = writer.map("equal", full, bool_, [seen, largest.placed(full, lead)])
    hit = writer.map("bitwise_or", full, bool_, [hit, writer.map("isnan", full, bool_, [seen])])
    places = ramp(window["kernel"], dtype)
    hits = writer.map("where", full, dtype, [hit, places, filled((), dtype, shape[0])])
    first = writer.fold("minimum", [hits], len(lead))
    winners = writer.map("equal", full, bool_, [places, first.placed(full, lead)])
    return writer.reshape(_places_first(winners), shape)


def fold(writer: Writer, shape: Dims, places: Access, *, size: Dims, **settings: Any) -> Access:
    window, stops = Window(**settings), places.shape[-2:]
    framed, inside = _frame(shape, window.padding)
    canvas = fresh(framed, places.dtype)
    view = _places_first(_slid(canvas, window, stops))
    values = writer.reshape(places, view.shape)
    overlap = any(step < span for step, span in zip(window.stride, window.span, strict=True))
    if overlap or math.prod(view.shape) < math.prod(framed):
        writer.paste(canvas, filled((), places.dtype, 0))
    if not overlap:
        writer.paste(view, values)
    for place in product(*map(range, window.kernel)) if overlap else ():
        key = [*place, *[_ALL] * len(shape)]
        part = view.sliced(key)
        writer.paste(part, writer.map("add", part.shape, part.dtype, [part, values.sliced(key)]))
    return canvas.sliced(inside)


WINDOW_RULES: dict[str, Callable[..., Access]] = {
    "conv2d": conv2d,
    "conv2d_weight": conv2d_weight,
    "conv_transpose2d": conv_transpose2d,
    "max_pool2d": max_pool2d,
    "max_pool2d_winners": max_pool2d_winners,
    "avg_pool2d": avg_pool2d,
    "unfold": unfold,
    "fold": fold,
}
