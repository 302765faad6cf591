"""Arrays that look like images: telling them from others, and reading the first few."""

from dataclasses import dataclass

import numpy as np

from nbtensor.display.card.sources import Array, Index, Source
from nbtensor.display.card.statistics import Statistics

_SMALLEST_SIDE = 8
_MOST_IMAGES = 64
_MOST_PIXELS = 52_000  # one byte each, before compression
_LARGEST_TILE = 224
_ORDER = "batch", "height", "width", "channel"


@dataclass(frozen=True)
class Images:
    axes: tuple[str, ...]  # what each axis was taken for
    total: int
    step: int  # between the pixels that were kept
    scale: tuple[float, float]  # the values of black and of white
    pixels: Array  # (images, height, width, channels) of uint8
    has_alpha: bool  # whether a fourth channel was blended in


def find_images(source: Source, found: Statistics) -> Images | None:
    """The first images of `source`, if its shape and values suggest that it holds any."""
    if source.kind == "c" or found.finite < found.size or found.low == found.high:
        return None
    axes = _read_axes(source.shape, signed=found.low < 0)
    if axes is None:
        return None
    sizes = dict(zip(axes, source.shape, strict=True))
    total, height, width = sizes.get("batch", 1), sizes["height"], sizes["width"]
    if min(height, width) < _SMALLEST_SIDE or max(height, width) > 4 * min(height, width):
        return None
    largest = _LARGEST_TILE if total == 1 else 112 if total <= 4 else 56
    step = -(-max(height, width) // largest)
    count = min(_MOST_IMAGES, _MOST_PIXELS // (-(-height // step) * -(-width // step)))
    cuts = {"batch": slice(count), "channel": slice(None)}
    kept = source[tuple(cuts.get(axis, slice(None, None, step)) for axis in axes)].fetch()
    present = [*axes, *(axis for axis in _ORDER if axis not in axes)]
    kept = np.asarray(kept, np.float64).reshape(kept.shape + (1,) * (4 - kept.ndim))
    kept = kept.transpose([present.index(axis) for axis in _ORDER])
    black, white = _scale(source, found)
    unit = float(max(abs(black), abs(white)))  # so that no difference overflows
    shares = (kept / unit - black / unit) / (white / unit - black / unit)
    shares = np.clip(np.nan_to_num(shares), 0, 1)
    if has_alpha := shares.shape[-1] == 4:
        alpha = shares[..., 3:]
        if white not in (1, 255) or (alpha == 1).mean() < 0.5:  # more likely four features
            return None
        shares = 1 - alpha * (1 - shares[..., :3])
    pixels = np.rint(255 * shares).astype(np.uint8)
    return Images(axes, total, step, (black, white), pixels, has_alpha)


def _read_axes(shape: Index, *, signed: bool) -> tuple[str, ...] | None:
    if len(shape) == 4 and shape[1] in (1, 3):
        return "batch", "channel", "height", "width"
    if len(shape) == 4 and shape[3] in ((1, 3) if signed else (1, 3, 4)):
        return _ORDER
    if len(shape) != 3 or signed:  # three axes of signed values are more often activations
        return None
    if shape[2] in (1, 3, 4):
        return "height", "width", "channel"
    if shape[0] in (1, 3):
        return "channel", "height", "width"
    return ("batch", "height", "width") if shape[1] == shape[2] else None


def _scale(source: Source, found: Statistics) -> tuple[float, float]:
    """The usual range of a picture if the values fill much of it, and otherwise their own."""
    white = 255 if source.kind == "u" else 1
    usual = found.low >= 0 and white / 2 <= found.high <= white
    return (0, white) if usual else (found.low, found.high)
