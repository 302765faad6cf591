"""Resizing as OpenCV does it, since MXNet's pictures went through OpenCV.

The filters are `nn`'s, but the places and the sums are rounded in OpenCV's way. `nn.interpolate`
would give old weights pixels that differ in the last bit from those that they were trained on.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.mx.base import MXNetError
from nbtensor.nn.resampling import CUBIC, LINEAR, lanczos_filter, normalised

Pixels = NDArray[Any]  # (..., height, width, channels)
Taps = tuple[NDArray[np.intp], NDArray[np.float32]]  # source pixels and weights: (taps, new size)

NEAREST, BILINEAR, BICUBIC, AREA, LANCZOS = range(5)
_ONE = 2048  # what a weight of 1 is when 8-bit pictures are resized in integers


def resized(pixels: Pixels, width: int, height: int, method: int) -> Pixels:
    """A picture, or a batch of them, at another size."""
    if method not in range(5):
        raise MXNetError(
            f"The interpolation is {method!r}. Choose 0 (nearest), 1 (bilinear), 2 (bicubic), "
            "3 (area) or 4 (Lanczos)."
        )
    old_height, old_width = pixels.shape[-3:-1]
    if min(width, height, old_width, old_height) < 1:
        raise MXNetError(
            f"A picture of {old_width} x {old_height} cannot be resized to {width} x {height}. "
            "Each width and height must be at least 1."
        )
    if (old_height, old_width) == (height, width):
        return pixels.copy()
    if method == NEAREST:
        return pixels.take(_nearest(old_height, height), -3).take(_nearest(old_width, width), -2)
    if pixels.dtype.kind != "f" and pixels.dtype != np.uint8:
        raise MXNetError(
            f"{pixels.dtype} pixels cannot be interpolated. Convert them to uint8 or float32, or "
            "pass interp=0."
        )
    if old_height == 2 * height and old_width == 2 * width and method in (BILINEAR, AREA):
        return _halved(pixels)
    if method == AREA and old_height >= height and old_width >= width:
        down, across = _covered(old_height, height), _covered(old_width, width)
    else:
        down, across = _taps(old_height, height, method), _taps(old_width, width, method)
        if pixels.dtype == np.uint8:
            return _in_integers(pixels, down, across)
    values = pixels.astype(np.promote_types(pixels.dtype, np.float32), copy=False)
    values = _blend(_blend(values, *across, axis=-2), *down, axis=-3)
    return (np.rint(values) if pixels.dtype == np.uint8 else values).astype(pixels.dtype)


def _blend(values: Pixels, places: Any, weights: Any, axis: int) -> Pixels:
    weights = weights.reshape(*weights.shape, *(1,) * (-1 - axis))
    total = values.take(places[0], axis) * weights[0]
    for place, weight in zip(places[1:], weights[1:], strict=True):
        total += values.take(place, axis) * weight
    return total


def _halved(pixels: Pixels) -> Pixels:
    wide = pixels.astype(np.int16) if pixels.dtype == np.uint8 else pixels
    rows = wide[..., ::2, :, :] + wide[..., 1::2, :, :]
    total = rows[..., ::2, :] + rows[..., 1::2, :]
    return ((total + 2) >> 2).astype(np.uint8) if pixels.dtype == np.uint8 else total / 4


def _in_integers(pixels: Pixels, down: Taps, across: Taps) -> Pixels:
    """OpenCV rounds its weights to 11 bits, and that decides the last bit of many pixels."""
    rows, row_weights = down[0], np.rint(down[1] * _ONE).astype(np.int32)
    wide = _blend(pixels, across[0], np.rint(across[1] * _ONE).astype(np.int32), axis=-2)
    if len(rows) == 2:
        wide >>= 4
        upper, lower = (
            wide.take(place, -3) * weight[:, None, None] >> 16
            for place, weight in zip(rows, row_weights, strict=True)
        )
        return ((upper + lower + 2) >> 2).astype(np.uint8)
    total = _blend(wide, rows, row_weights.astype(np.int64), axis=-3)
    return ((total + _ONE**2 // 2) // _ONE**2).clip(0, 255).astype(np.uint8)


def _nearest(old: int, new: int) -> NDArray[np.intp]:
    return np.minimum((np.arange(new) * (1 / (new / old))).astype(np.intp), old - 1)


@lru_cache(maxsize=256)
def _taps(old: int, new: int, method: int) -> Taps:
    """The neighbours of each new pixel's centre. Beyond the edge, the edge repeats."""
    step, numbers = 1 / (new / old), np.arange(new)
    if method == AREA:  # when enlarging, only a pixel that straddles two old ones is a blend
        before = np.floor(numbers * step)
        share = (numbers + 1 - (before + 1) * (new / old)).astype(np.float32).clip(0) % 1
    else:
        centre = ((numbers + 0.5) * step - 0.5).astype(np.float32)
        before = np.floor(centre)
        share = centre - before
    kernel = {BICUBIC: CUBIC, LANCZOS: lanczos_filter(4)}.get(method, LINEAR)
    offsets = np.arange(1 - kernel.radius, 1 + kernel.radius)[:, None]
    weights = kernel.weight(np.abs(offsets - share))
    weights = normalised(weights) if method == LANCZOS else weights
    return (before.astype(np.intp) + offsets).clip(0, old - 1), weights.astype(np.float32)


@lru_cache(maxsize=256)
def _covered(old: int, new: int) -> Taps:
    """The old pixels under each new one, weighted by how much of it they fill."""
    step = old / new
    start = np.arange(new) * step
    places = start.astype(np.intp) + np.arange(int(np.ceil(step)) + 1)[:, None]
    overlap = np.minimum(places + 1, start + step) - np.maximum(places, start)
    return places.clip(0, old - 1), (overlap.clip(0) / step).astype(np.float32)
