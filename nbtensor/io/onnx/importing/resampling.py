"""Reading an image between its pixels: resizing it, or sampling it on a grid."""

import itertools
import math
from fractions import Fraction
from functools import reduce
from typing import Any

from nbtensor.arrays.selecting import take
from nbtensor.arrays.shaping import moveaxis
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float64, int64
from nbtensor.graph.sizes import Size, Symbol
from nbtensor.io.onnx.importing.folding import as_constant
from nbtensor.io.onnx.importing.indexing import continued
from nbtensor.io.onnx.importing.rules import (
    Ints,
    Maybe,
    Site,
    cast,
    chosen,
    counting,
    lined_up,
    rounds,
    rule,
)
from nbtensor.ops.arithmetic import add, maximum, minimum, multiply
from nbtensor.ops.logic import bitwise_and, where
from nbtensor.ops.piecewise import ceil, floor, round_

_NEAREST: dict[str, Any] = {
    "round_prefer_floor": lambda place: ceil(place - 0.5),
    "round_prefer_ceil": lambda place: floor(place + 0.5),
    "floor": floor,
    "ceil": ceil,
}
_MAPPINGS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
_REACH = {"linear": 1, "cubic": 2}  # in pixels, to each side


def _weights(distance: Tensor, mode: str, a: float) -> Tensor:
    """How much a pixel at that distance counts. The cubic is that of Keys."""
    d = abs(distance)
    if mode == "linear":
        return maximum(1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return where(d <= 1, near, where(d < 2, far, 0))


def _sources(old: Size, new: Size, scale: Any, mapping: str, region: Any) -> Tensor:
    """Where along the old axis each new pixel lies."""
    place = cast(counting(new), float64)
    before, after = as_constant(old, float64), as_constant(new, float64)
    if mapping == "asymmetric":
        return place / scale
    if mapping == "tf_half_pixel_for_nn":
        return (place + 0.5) / scale
    if mapping == "align_corners":
        return place * (before - 1) / where(after > 1, after - 1, 1)
    if mapping == "tf_crop_and_resize":
        share = where(after > 1, place / where(after > 1, after - 1, 1), 0.5)
        return (region[0] + share * (region[1] - region[0])) * (before - 1)
    centred = (place + 0.5) / scale - 0.5
    if mapping == "half_pixel_symmetric":
        return centred + before / 2 * (1 - after / (before * scale))
    return where(after > 1, centred, 0) if mapping == "pytorch_half_pixel" else centred


def _new_sizes(old: list[Size], wanted: list[Any], policy: str) -> tuple[list[Size], list[Any]]:
    """The sizes, and the scales that lead to them."""
    pairs = list(zip(old, wanted, strict=True))
    if (
        chosen("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
        != "stretch"
    ):
        scale = (min if policy == "not_larger" else max)(int(b) / int(a) for a, b in pairs)
        return [int(scale * int(size) + 0.5) for size in old], [scale] * len(old)
    scales = [
        1 if a == b
        else b / a if isinstance(a, int) and isinstance(b, int)
        else as_constant(b, float64) / as_constant(a, float64)
        for a, b in pairs
    ]  # fmt: skip
    return wanted, scales


def _scaled(size: Size, scale: float) -> Size:
    if not 0 < scale < math.inf:
        raise ValueError(f"a scale is {scale}")
    # The file has rounded a scale such as 1/3 to a float32.
    ratio = Fraction(scale).limit_denominator(10_000)
    return (
        size * ratio.numerator // ratio.denominator
        if isinstance(size, Symbol)
        else int(size * scale)
    )


@rule("Resize", "Upsample")
def _resize(
    at: Site,
    x: Tensor,
    *given: Maybe,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints = None,
    keep_aspect_ratio_policy: str = "stretch",
    scales: Any = None,
) -> Tensor:
    chosen("mode", mode, "nearest", "linear", "cubic")
    mapping = chosen("coordinate_transformation_mode", coordinate_transformation_mode, *_MAPPINGS)
    rounding = _NEAREST[chosen("nearest_mode", nearest_mode, *_NEAREST)]
    inputs = [None if each is None or each.size == 0 else each for each in (*given, *[None] * 3)]
    if first_form := at.op == "Upsample" or at.opset < 11:
        roi, scales, sizes, mapping = None, scales or inputs[0], None, "asymmetric"
    else:
        roi, scales, sizes = inputs[:3]
    which = list(range(x.ndim)) if axes is None else [at.axis(axis, x) for axis in axes]
    old = [x.shape[axis] for axis in which]
    if sizes is not None:
        new, factors = _new_sizes(old, at.sizes(sizes), keep_aspect_ratio_policy)
    elif scales is not None:
        factors = at.numbers(scales)
        new = [_scaled(size, scale) for size, scale in zip(old, factors, strict=True)]
    else:
        raise ValueError("it has neither scales nor sizes")
    cropping, dtype = mapping == "tf_crop_and_resize", x.dtype
    x = x if mode == "nearest" or dtype.kind == "f" else cast(x, float64)
    insides = []
    for i, (axis, size, scale) in enumerate(zip(which, old, factors, strict=True)):
        if not isinstance(scale, Tensor) and scale == 1 and not cropping:
            continue
        region = None if roi is None else cast(roi, float64)[i :: len(which)]
        place = _sources(size, new[i], scale, mapping, (0, 1) if region is None else region)
        if cropping:
            insides.append(lined_up((place >= 0) & (place <= size - 1), axis, x.ndim))
        if mode == "nearest":
            if first_form:
                rounding = ceil if scale < 1 else floor
            x = take(
                x, at.folder.folded(continued(cast(rounding(place), int64), size, "edge")), axis
            )
            continue
        # Against aliasing, the filter widens as the image shrinks.
        narrowing = min(at.number(scale), 1) if antialias else 1
        reach = len(rounds(math.ceil(_REACH[mode] / narrowing), "pixels to each side"))
        pixels = floor(place)[:, None] + (counting(2 * reach) - (reach - 1))
        weights = _weights((pixels - place[:, None]) * narrowing, mode, cubic_coeff_a)
        if exclude_outside:
            weights = where((pixels >= 0) & (pixels < size), weights, 0)
        if exclude_outside or antialias:
            total = weights.sum(1, keepdims=True)
            weights = weights / where(total == 0, 1, total)
        weights = cast(weights, x.dtype).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        seen = take(x, at.folder.folded(continued(cast(pixels, int64), size, "edge")), axis)
        x = (seen * at.folder.folded(weights)).sum(axis + 1)
    if insides:
        x = where(reduce(bitwise_and, insides), x, as_constant(extrapolation_value, x.dtype))
    return cast(x, dtype)


def _reflected(place: Tensor, size: Size, align_corners: int) -> Tensor:
    low, length = (0.0, size - 1) if align_corners else (-0.5, size)
    return place * 0 if length == 0 else length - abs((place - low) % (2 * length) - length) + low


@rule("GridSample")
def _grid_sample(
    at: Site,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode = chosen("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    chosen("padding_mode", padding_mode, "zeros", "border", "reflection")
    if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2:
        raise ValueError(f"a grid of shape {grid.shape} does not fit shape {x.shape}")
    reach = _REACH.get(mode, 1)
    rounds((2 * reach) ** (x.ndim - 2), "pixels around each point")
    neighbours = []  # along each axis: their indices and weights
    for axis, size in enumerate(x.shape[2:]):
        share = (grid[..., x.ndim - 3 - axis] + 1) / 2
        place = share * (size - 1) if align_corners else share * size - 0.5
        if mode != "cubic" and padding_mode != "zeros":
            place = _reflected(place, size, align_corners) if padding_mode != "border" else place
            place = minimum(maximum(place, 0), size - 1)
        near = [floor(place) + step for step in range(1 - reach, reach + 1)]
        found = []
        for pixel in [round_(place, decimals=0)] if mode == "nearest" else near:
            weight = place * 0 + 1 if mode == "nearest" else _weights(pixel - place, mode, -0.75)
            if padding_mode == "zeros":
                weight = where((pixel >= 0) & (pixel < size), weight, 0)
            elif padding_mode == "reflection":
                pixel = _reflected(pixel, size, align_corners)
            found.append((continued(cast(pixel, int64), size, "edge"), weight))
        neighbours.append(found)
    images, samples = moveaxis(x, 1, -1), lined_up(counting(x.shape[0]), 0, x.ndim - 1)
    terms = []
    for corner in itertools.product(*neighbours):
        indices, weights = zip(*corner, strict=True)
        terms.append(images[samples, *indices] * reduce(multiply, weights)[..., None])
    return cast(moveaxis(reduce(add, terms), -1, 1), x.dtype)
