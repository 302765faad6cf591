"""Reading a signal, an image or a volume between its pixels: resizing it, or sampling it on a grid.

A place is counted in pixels, with the centre of the first at 0. `filter_taps` finds the pixels
around each place and how much each counts, and `blend` adds them up along one axis. PyTorch's
functions below stand on those two, as do MXNet's and ONNX's.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache, reduce
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from nbtensor.arrays.creation import asarray, ones
from nbtensor.arrays.rearranging import broadcast_arrays, pad, repeat
from nbtensor.arrays.shaping import moveaxis, stack
from nbtensor.core.modes import MODE, is_building
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float32, float64, int64
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.layers import AS_ONE_OP
from nbtensor.graph.op import Builder, Value
from nbtensor.graph.shapes import as_shape
from nbtensor.graph.sizes import Shape, Size, Symbol, same_size
from nbtensor.nn.inputs import AXIS_NAMES, Sizes, as_tensor_like, choice, downcast, sizes, upcast
from nbtensor.nn.module import Configured
from nbtensor.nn.pooling import adaptive_pool
from nbtensor.ops.arithmetic import minimum, multiply
from nbtensor.ops.functions import sin
from nbtensor.ops.indexing import gather
from nbtensor.ops.logic import astype, where
from nbtensor.ops.piecewise import floor, round_
from nbtensor.ops.pooling import avg_pool2d
from nbtensor.ops.sources import positions

Scales = float | Sequence[float]  # one for all axes, or one for each


class Filter(NamedTuple):
    """How much a pixel counts at each distance from a place. Works on arrays and on tensors."""

    radius: int
    weight: Callable[[Value], Value]


def _cubic(a: float, d: Value) -> Value:
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return where(d <= 1, near, where(d < 2, far, 0))


def _sinc(d: Value) -> Value:
    return where(d == 0, 1, sin(math.pi * d) / where(d == 0, 1, math.pi * d))


def cubic_filter(a: float) -> Filter:
    """That of Keys. PyTorch and OpenCV take a = -0.75, and Pillow -0.5."""
    return Filter(2, lambda d: _cubic(a, d))


def lanczos_filter(radius: int) -> Filter:
    return Filter(radius, lambda d: where(d < radius, _sinc(d) * _sinc(d / radius), 0))


LINEAR = Filter(1, lambda d: where(d <= 1, 1 - d, 0))
CUBIC = cubic_filter(-0.75)


def filter_taps(places: Value, kernel: Filter, stretch: float = 1) -> tuple[Value, Value]:
    """The pixels around each place, and their weights: (taps, *places.shape), both in floats.

    Against aliasing, a filter is stretched as many times as the image shrinks.
    """
    reach = math.ceil(kernel.radius * stretch)
    offsets = positions(places, shape=(2 * reach, *[1] * places.ndim)) - (reach - 1)
    offsets, before = astype(offsets, dtype=places.dtype), floor(places)
    # Not abs(): a place right on a pixel must still have the slope towards the next one.
    distance = (offsets - (places - before)) * astype(where(offsets > 0, 1, -1), dtype=places.dtype)
    return before + offsets, kernel.weight(distance if stretch == 1 else distance / stretch)


def normalised(weights: Value, kept: Value = None) -> Value:
    """The weights of the taps that are `kept`, by default all, scaled to add up to 1."""
    weights = weights if kept is None else where(kept, weights, 0)
    total = weights.sum(0)
    return weights / where(total == 0, 1, total)


def clamped(pixels: Value, size: Size) -> Value:
    """Pixels as indices into an axis of `size`. Beyond its ends, the edge repeats."""
    return astype(where(pixels > 0, minimum(pixels, size - 1), 0), dtype=int64)


def blend(x: Tensor, axis: int, indices: Any, weights: Any = None) -> Tensor:
    """Along `axis`, the pixels at `indices`; or with `weights`, the weighted sums of their taps."""
    rows = moveaxis(x, axis, 0).copy()  # so that each index picks one run of memory
    seen: Tensor = gather(rows, asarray(indices, device=x.device))
    if weights is not None:
        weights = asarray(weights, x.dtype, device=x.device)
        seen = (seen * weights.reshape(*weights.shape, *[1] * (x.ndim - 1))).sum(0)
    return moveaxis(seen, 0, axis)


def scaled_size(size: Size, scale: float) -> Size:
    """size * scale, rounded down. For a free size, the scale is taken for the nearest fraction."""
    if isinstance(size, Symbol):
        ratio = Fraction(scale).limit_denominator(10_000)
        return size * ratio.numerator // ratio.denominator
    return int(size * scale)


def exported_as(out: Tensor, rule: Callable[..., Value], *inputs: Tensor) -> Tensor:
    """`out`, with a note for ONNX export of the one op that gives it. Runtimes have float32's."""
    trace = MODE.get().trace
    if is_building() and all(x.dtype == float32 for x in inputs):
        sources = tuple(trace.stand_in(x)._node() for x in inputs)  # type: ignore[union-attr]
        if out._data is None and out._node() not in sources:
            AS_ONE_OP[out._node()] = rule, sources
    return out


# Resizing

_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # where in a new pixel its old one is looked for
_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
_FILTERS = dict.fromkeys(_LINEAR.values(), LINEAR) | {"bicubic": CUBIC}
_ANTIALIASED = {"bilinear": LINEAR, "bicubic": cubic_filter(-0.5), "lanczos": lanczos_filter(3)}
_MODES = (*_NEAREST, *_FILTERS, "lanczos", "area")


def _taps(
    pixels: Value, old: Size, step: Any, mode: str, align_corners: bool, antialias: bool
) -> tuple[Value, Value]:
    """The indices and weights for the new `pixels` of an axis, which lie `step` old ones apart."""
    if mode in _NEAREST:  # in float32, as PyTorch's rounding decides which pixel is taken
        return clamped(floor(astype(pixels + _NEAREST[mode], dtype=float32) * step), old), None
    places = pixels * step if align_corners and not antialias else (pixels + 0.5) * step - 0.5
    if not antialias:
        near, weights = filter_taps(places, _FILTERS[mode])
        return clamped(near, old), weights
    near, weights = filter_taps(places, _ANTIALIASED[mode], max(step, 1))
    return clamped(near, old), normalised(weights, (near >= 0) & (near < old))


@lru_cache(maxsize=256)
def resizing_taps(
    old: int, new: int, scale: float | None, mode: str, align: bool, antialias: bool
) -> tuple[Any, Any]:
    """With no free size, the taps are worked out once, and enter a graph as constants."""
    if align:  # there is one gap fewer between the corners than there are pixels
        step = (old - 1) / (new - 1) if new > 1 else 0.0
    else:
        step = old / new if scale is None else 1 / scale
    return _taps(np.arange(new, dtype=float64), old, step, mode, align, antialias)


def _resize_axis(
    x: Tensor, axis: int, new: Size, scale: float | None, mode: str, align: bool, antialias: bool
) -> Tensor:
    old = x.shape[axis]
    # In these modes PyTorch leaves an axis alone if a scale such as 1.05 does not change its size.
    if same_size(old, new) and (scale in (None, 1) or antialias or mode in _LINEAR.values()):
        return x
    if mode in _NEAREST and scale is not None and scale % 1 == 0:
        return repeat(x, int(scale), axis)  # the same pixels, with a far quicker gradient
    if isinstance(old, int) and isinstance(new, int):
        return blend(x, axis, *resizing_taps(old, new, scale, mode, align, antialias))
    step: Any = None if scale is None or align else 1 / scale
    if step is None:
        if antialias:
            raise ShapeError(
                f"interpolate: antialias needs to know how far size {old} shrinks to {new}. Pass "
                "scale_factor, or give that axis a fixed size."
            )
        before, after = (asarray(n - align, float64, device=x.device) for n in (old, new))
        step = where(after > 0, before / where(after > 0, after, 1), 0).astype(
            float32 if mode in _NEAREST else float64
        )
    pixels = positions(x, shape=(new,)).astype(float64)
    return blend(x, axis, *_taps(pixels, old, step, mode, align, antialias))


def _check_settings(
    name: str, size: Any, scale_factor: Any, mode: str, align_corners: Any, recompute: Any
) -> None:
    choice(name, "mode", mode, _MODES)
    if mode not in _FILTERS and (
        align_corners or (align_corners is not None and mode != "lanczos")
    ):
        raise ValueError(
            f"{name}: align_corners is {align_corners}, but mode {mode!r} has no use for it. Leave "
            f"it out, or choose a mode from {list(_FILTERS)}."
        )
    if (size is None) == (scale_factor is None):
        raise ValueError(
            f"{name}: size is {size} and scale_factor is {scale_factor}. Pass exactly one of them."
        )
    if recompute and size is not None:
        raise ValueError(f"{name}: recompute_scale_factor needs scale_factor, but got size {size}.")


def _new_size(old: Shape, size: Any, scale_factor: Any) -> tuple[Shape, Sequence[float | None]]:
    """The size to give, and each axis's scale if it was asked for by that."""
    rank = len(old)
    if size is not None:
        each = tuple(size) if isinstance(size, Sequence) else (size,) * rank
        if len(each) != rank or not any(isinstance(n, Symbol) for n in each):
            each = sizes("interpolate", "size", size, rank)
        return each, [None] * rank
    scales = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * rank
    if len(scales) != rank or not all(
        isinstance(s, Real) and 0 < float(s) < math.inf for s in scales
    ):
        raise ValueError(
            f"interpolate: scale_factor is {scale_factor!r}. Pass a number above 0, or {rank} of "
            f"them for the size {old}."
        )
    scales = [float(scale) for scale in scales]
    new = tuple(map(scaled_size, old, scales))
    if any(same_size(n, 0) for n in new):
        raise ShapeError(
            f"interpolate: scale_factor {scale_factor} takes size {old} to {new}. Raise it."
        )
    return new, scales


def interpolate(
    x: Any,
    size: Sizes | None = None,
    scale_factor: Scales | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the one, two or three axes that follow (batch, channels).

    Args:
        x: The signals, images or volumes. Modes that blend pixels turn integers into float32.
        size: The new size.
        scale_factor: Or how many times the old size it is, rounded down.
        mode: "nearest", "nearest-exact" or "area"; "linear" for signals; "bilinear", "bicubic" or
            "lanczos" for images; "trilinear" for volumes.
        align_corners: Line up the centres of the corner pixels, and not their outer corners.
        recompute_scale_factor: Place the pixels by the rounded size, and not by `scale_factor`.
        antialias: When shrinking an image, blend all the pixels that a new one covers, as Pillow
            does. "lanczos" needs it.
    """
    x = asarray(x)
    rank = x.ndim - 2
    _check_settings("interpolate", size, scale_factor, mode, align_corners, recompute_scale_factor)
    if rank not in _LINEAR or any(same_size(n, 0) for n in x.shape[2:]):
        raise ShapeError(
            f"interpolate: got shape {x.shape}. Pass (batch, channels, ...) with 1 to 3 more axes, "
            "none of them empty; x[None] adds a batch axis."
        )
    blending = [_LINEAR[rank], *(["bicubic", "lanczos"] if rank == 2 else [])]
    if mode not in (*_NEAREST, "area", *blending):
        raise ShapeError(
            f"interpolate: mode {mode!r} does not fit shape {x.shape}, which is (batch, channels, "
            f"{AXIS_NAMES[rank]}). Choose {_LINEAR[rank]!r}, or give the input other axes."
        )
    if (antialias and mode not in _ANTIALIASED) or (mode == "lanczos" and not antialias):
        raise ValueError(
            f"interpolate: antialias is {antialias} and mode is {mode!r}. It works with "
            f"{list(_ANTIALIASED)}, and 'lanczos' needs it."
        )
    new, scales = _new_size(x.shape[2:], size, scale_factor)
    if mode == "area":
        return adaptive_pool(avg_pool2d, x, new)
    out = x if mode in _NEAREST else upcast(x)
    for i in reversed(range(rank)):
        scale = None if recompute_scale_factor else scales[i]
        out = _resize_axis(out, 2 + i, new[i], scale, mode, bool(align_corners), bool(antialias))
    if out is x:
        return x.copy()
    out, scales = downcast(out, x), [None] * rank if recompute_scale_factor else scales
    if antialias or not is_building():
        return out
    rule = _onnx_resize(x.shape[2:], new, scales, mode, bool(align_corners))
    return out if rule is None else exported_as(out, rule, x)


def _onnx_resize(
    old: Shape, new: Shape, scales: Sequence[float | None], mode: str, align: bool
) -> Callable[..., Value] | None:
    """The rule that writes ONNX's Resize. None where a runtime might round to other pixels."""
    axes = list(zip(old, new, scales, strict=True))
    if mode in _NEAREST:
        if not all(_repeats(*axis, mode) for axis in axes):
            return None
        settings = {"mode": "nearest", "nearest_mode": "floor"}
        mapping = "asymmetric"
    else:
        settings = {"mode": "cubic" if mode == "bicubic" else "linear"}
        mapping = "align_corners" if align else "half_pixel"
    settings["coordinate_transformation_mode"] = mapping
    # A scale places the pixels as the new size does, if it gives that size with no rounding.
    if align or all(scale is None or _is_exact(a, b, scale) for a, b, scale in axes):
        return lambda builder, x: builder.Resize(x, None, None, (*x.shape[:2], *new), **settings)
    if any(float(np.float32(s)) != s or (s != 1 and same_size(a, b)) for a, b, s in axes):
        return None
    factors = np.array([1, 1, *scales], float32)
    return lambda builder, x: builder.Resize(
        x, None, builder.constant(factors, factors.shape, float32), **settings
    )


def _is_exact(old: Size, new: Size, scale: float) -> bool:
    top, bottom = scale.as_integer_ratio()
    return same_size(old * top, new * bottom)


def _repeats(old: Size, new: Size, scale: float | None, mode: str) -> bool:
    """Whether the nearest pixels are each old one, a whole number of times."""
    if scale is not None or same_size(old, new):
        return scale is None or scale % 1 == 0
    if not isinstance(old, int) or not isinstance(new, int) or new % old:
        return False
    taken, _ = resizing_taps(old, new, None, mode, False, False)
    return np.array_equal(taken, np.arange(new) // (new // old))


class Upsample(Configured):
    """Resizes the axes that follow (batch, channels). See `interpolate`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Scales | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        _check_settings("Upsample", size, scale_factor, mode, align_corners, recompute_scale_factor)
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Any) -> Tensor:
        settings = (self.mode, self.align_corners, self.recompute_scale_factor)
        return interpolate(x, self.size, self.scale_factor, *settings)


# Sampling on a grid

_SAMPLING = {"bilinear": LINEAR, "nearest": None, "bicubic": CUBIC}


def _reflected(places: Tensor, size: Size, align_corners: bool) -> Tensor:
    low, length = (0.0, size - 1) if align_corners else (-0.5, size)
    if same_size(length, 0):
        return places * 0
    return length - abs((places - low) % (2 * length) - length) + low


def _grid_taps(
    coordinates: Tensor, size: Size, kernel: Filter | None, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """The indices and weights along one axis. With "zeros", they count in a border of one pixel."""
    share = (coordinates + 1) / 2
    places = share * (size - 1) if align_corners else share * size - 0.5
    if kernel is not CUBIC and padding_mode != "zeros":  # a cubic moves its taps instead
        places = places if padding_mode == "border" else _reflected(places, size, align_corners)
        places = where(places <= 0, 0, where(places >= size - 1, size - 1, places))
    if kernel is None:  # the weight is 1, and gives the grid its gradient of 0
        pixels, weights = round_(places, decimals=0)[None], where(places < places, places, 1)[None]
    else:
        pixels, weights = filter_taps(places, kernel)
    if padding_mode == "zeros":
        return clamped(pixels + 1, size + 2), weights
    if padding_mode == "reflection" and kernel is CUBIC:
        pixels = _reflected(pixels, size, align_corners)
    return clamped(pixels, size), weights


def grid_sample(
    x: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read images or volumes at the points of a grid: -> (batch, channels, *new size).

    Args:
        x: (batch, channels, height, width), or with a depth before the height.
        grid: (batch, *new size, 2 or 3). A point is (x, y) or (x, y, z), so the last axis comes
            first. Each runs from -1 to 1 across the input.
        mode: "bilinear", "nearest" or "bicubic".
        padding_mode: What lies outside: "zeros", the "border" pixels, or a "reflection".
        align_corners: -1 and 1 are the centres of the corner pixels, and not their outer corners.
    """
    choice("grid_sample", "mode", mode, _SAMPLING)
    choice("grid_sample", "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    x = as_tensor_like(x, grid)
    grid, rank = as_tensor_like(grid, x), x.ndim - 2
    fits = rank > 0 and grid.ndim == x.ndim
    fits = fits and same_size((grid.shape[0], grid.shape[-1]), (x.shape[0], rank))
    if not fits or any(same_size(n, 0) for n in x.shape[2:]):
        raise ShapeError(
            f"grid_sample: a grid of shape {grid.shape} does not fit an input of shape {x.shape}. "
            "Pass (batch, channels, height, width) with pixels in it, and a grid (batch, new "
            "height, new width, 2). Volumes have a depth too, and 3 numbers to a point."
        )
    points, source = upcast(grid), moveaxis(upcast(x), 1, -1)
    if padding_mode == "zeros":
        source = pad(source, [(0, 0), *[(1, 1)] * rank, (0, 0)])
    indices, weights = [], []
    for axis, size in enumerate(x.shape[2:]):
        coordinates = points[..., rank - 1 - axis]
        near, weight = _grid_taps(
            coordinates, size, _SAMPLING[mode], padding_mode, bool(align_corners)
        )
        # Each axis's taps get an axis of their own, so that they broadcast to every corner.
        key = (slice(None), *[None] * (rank - 1 - axis))
        indices.append(near[key])
        weights.append(weight[key])
    corners = gather(source, positions(x, shape=(x.shape[0], *[1] * rank)), *indices)
    out = (corners * reduce(multiply, weights)[..., None]).sum(tuple(range(rank)))
    out = downcast(moveaxis(out, -1, 1), x)
    if rank != 2 and (rank != 3 or mode == "bicubic"):  # ONNX Runtime has no kernel for these
        return out
    settings = {"mode": mode.removeprefix("bi"), "padding_mode": padding_mode}

    def rule(builder: Builder, x: Tensor, grid: Tensor) -> Value:
        return builder.GridSample(x, grid, align_corners=int(bool(align_corners)), **settings)

    return exported_as(out, rule, x, grid)


def affine_grid(theta: Any, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` moves, turns and stretches each image by a matrix.

    Args:
        theta: (batch, 2, 3), or (batch, 3, 4) for volumes. It takes a point (x, y, 1) of the result
            to the point of the input that is read there.
        size: The shape of the result of `grid_sample`: (batch, channels, height, width), or with a
            depth.
        align_corners: As it will be passed to `grid_sample`.
    """
    theta, shape = asarray(theta), as_shape(size)
    rank, wide = len(shape) - 2, upcast(theta)
    if rank not in (2, 3) or not same_size(theta.shape, (shape[0], rank, rank + 1)):
        raise ShapeError(
            f"affine_grid: theta has shape {theta.shape} and size is {shape}. Pass (batch, 2, 3) "
            "with (batch, channels, height, width), or (batch, 3, 4) with a depth too."
        )
    lines = []
    for later, n in enumerate(reversed(shape[2:])):
        doubled = 2 * positions(wide, shape=(n, *[1] * later)).astype(wide.dtype) - (n - 1)
        length = asarray(n - bool(align_corners), wide.dtype, device=wide.device)
        lines.append(doubled / where(length > 0, length, 1))
    points = stack(broadcast_arrays(*lines, ones((), wide.dtype, device=wide.device)), -1)
    moved = points.reshape(math.prod(shape[2:]), rank + 1) @ wide.mT
    return downcast(moved.reshape(shape[0], *shape[2:], rank), theta)
