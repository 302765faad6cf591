"""Arrays that look like images: telling them from others, and drawing the first few."""

from dataclasses import dataclass

import numpy as np

from nbtensor.display import html
from nbtensor.display.card.sources import Array, ArraySource, Index
from nbtensor.display.card.statistics import Statistics

_SMALLEST_SIDE = 8
_MOST_IMAGES = 64
_MOST_PIXELS = 52_000  # one byte each, before compression
_LARGEST_TILE = 224
_ORDER = "batch", "height", "width", "channel"

_PALETTE_SAMPLE = 3000
_MONTAGE = 544, 224  # the room that the images are enlarged to fill
_COLUMNS = 1, 2, 4, 8, 12, 16
_GAP = 4
_CLEAR = 255  # the palette's entry for the gaps between images


@dataclass(frozen=True)
class Images:
    axes: tuple[str, ...]  # what each axis was taken for
    total: int
    step: int  # between the pixels that were kept
    scale: tuple[float, float]  # the values of black and of white
    pixels: Array  # (images, height, width, channels) of uint8
    has_alpha: bool  # whether a fourth channel was blended in


def find_images(source: ArraySource, found: Statistics) -> Images | None:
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


def _scale(source: ArraySource, found: Statistics) -> tuple[float, float]:
    """The usual range of a picture if the values fill much of it, and otherwise their own."""
    white = 255 if source.kind == "u" else 1
    usual = found.low >= 0 and white / 2 <= found.high <= white
    return (0, white) if usual else (found.low, found.high)


@dataclass(frozen=True)
class Montage:
    png: bytes
    width: float
    height: float
    columns: int
    rows: int


def montage_of(images: Images) -> Montage:
    """The images in rows, enlarged here because a browser would blur them."""
    from PIL import Image

    count, height, width, channels = images.pixels.shape
    zoom, columns = _arrange(count, height, width)
    tall, wide = height * zoom + _GAP, width * zoom + _GAP
    rows = -(-count // columns)
    indexed, colours = _index_colours(images.pixels.reshape(-1, width, channels))
    montage = np.full((rows * tall, columns * wide), _CLEAR, np.uint8)
    for i, picture in enumerate(indexed.reshape(count, height, width)):
        top, left = i // columns * tall, i % columns * wide
        enlarged = picture.repeat(zoom, 0).repeat(zoom, 1)
        montage[top : top + tall - _GAP, left : left + wide - _GAP] = enlarged
    image = Image.fromarray(montage)
    image.putpalette(colours)
    png = html.png_bytes(image, 4, transparency=_CLEAR)
    return Montage(png, image.width / 2, image.height / 2, columns, rows)


def _arrange(count: int, height: int, width: int) -> tuple[int, int]:
    """The largest zoom that fits, and its columns. The file has two pixels to the screen's one."""
    room_across, room_down = (2 * side for side in _MONTAGE)
    choices = []
    for columns in {min(count, n) for n in _COLUMNS}:
        across = (room_across // columns - _GAP) // width
        down = (room_down // -(-count // columns) - _GAP) // height
        if across >= 2:
            choices.append((max(2, min(across, down)), columns))
    return max(choices)


def _index_colours(pixels: Array) -> tuple[Array, bytes]:
    """Each pixel's entry in a palette that leaves `_CLEAR` unused, and that palette."""
    from PIL import Image

    if pixels.shape[-1] == 1:
        greys = np.array([*range(_CLEAR - 1), 255, 0], np.uint8)
        return np.minimum(pixels[..., 0], _CLEAR - 1), greys.repeat(3).tobytes()
    flat = pixels.reshape(1, -1, 3)
    few = flat[:, :: flat.shape[1] // _PALETTE_SAMPLE | 1]  # choosing colours is the slow part
    chosen = Image.fromarray(np.ascontiguousarray(few)).quantize(_CLEAR)
    colours = bytes(chosen.getpalette() or [])[: 3 * _CLEAR]
    colours += colours[:3] * (256 - len(colours) // 3)  # spare entries repeat the first
    chosen.putpalette(colours)
    image = Image.fromarray(np.ascontiguousarray(pixels))
    indexed = np.asarray(image.quantize(palette=chosen, dither=Image.Dither.NONE))
    return np.where(indexed == _CLEAR, 0, indexed), colours
