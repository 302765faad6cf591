"""Resizing and grid sampling: where ONNX puts each new pixel, for `nn` to read it there."""

import math
from functools import reduce
from typing import Any

from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float64
from nbtensor.graph.sizes import Size
from nbtensor.io.onnx.importing.folding import as_constant
from nbtensor.io.onnx.importing.rules import (
    Ints,
    Maybe,
    NodeContext,
    cast,
    chosen,
    counting,
    lined_up,
    rounds,
    rule,
)
from nbtensor.nn.resampling import (
    LINEAR,
    blend,
    clamped,
    cubic_filter,
    filter_taps,
    grid_sample,
    normalised,
    scaled_size,
)
from nbtensor.ops.logic import bitwise_and, where
from nbtensor.ops.piecewise import ceil, floor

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
    return scaled_size(size, scale)


@rule("Resize", "Upsample")
def _resize(
    at: NodeContext,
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
            x = blend(x, axis, at.folder.folded(clamped(rounding(place), size)))
            continue
        kernel = LINEAR if mode == "linear" else cubic_filter(cubic_coeff_a)
        stretch = max(1 / at.number(scale), 1) if antialias else 1
        rounds(math.ceil(kernel.radius * stretch), "pixels to each side")
        pixels, weights = filter_taps(place, kernel, stretch)
        if exclude_outside or antialias:
            weights = normalised(
                weights, (pixels >= 0) & (pixels < size) if exclude_outside else None
            )
        taps = (clamped(pixels, size), cast(weights, x.dtype))
        x = blend(x, axis, *map(at.folder.folded, taps))
    if insides:
        x = where(reduce(bitwise_and, insides), x, as_constant(extrapolation_value, x.dtype))
    return cast(x, dtype)


@rule("GridSample")
def _grid_sample(
    at: NodeContext,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode = chosen("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    chosen("padding_mode", padding_mode, "zeros", "border", "reflection")
    rounds((4 if mode == "cubic" else 2) ** (x.ndim - 2), "pixels around each point")
    mode = mode if mode == "nearest" else f"bi{mode}"
    return cast(grid_sample(x, grid, mode, padding_mode, bool(align_corners)), x.dtype)
