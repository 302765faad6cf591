"""Arrays that look like images: telling them from others, and a contact sheet of the first few."""

import io
from dataclasses import dataclass

import numpy as np

from nbtensor.display.card.reading import Array
from nbtensor.display.card.statistics import Statistics

_SMALLEST_SIDE = 8
_MOST_IMAGES = 64
_MOST_PIXELS = 52_000  # one byte each, before compression
_SHEET_WIDTH = 600
_LARGEST_TILE = 224
_CLEAR = 255  # the palette's entry for the gaps between images


@dataclass(frozen=True)
class Images:
    axes: str  # how the array was read, in words
    total: int
    step: int  # between the pixels that were kept
    scale: tuple[float, float]  # the values of black and of white
    pixels: Array  # (images, height, width, channels) of uint8


def find_images(array: Array, found: Statistics) -> Images | None:
    """The first images of `array`, if its shape and values suggest that it holds any."""
    if array.dtype.kind == "c" or found.finite < found.size or found.low == found.high:
        return None  # a heat map shows where a NaN is
    reading = _as_batch(array, signed=found.low < 0)
    if reading is None:
        return None
    batch, axes = reading
    total, height, width, _ = batch.shape
    if min(height, width) < _SMALLEST_SIDE or max(height, width) > 4 * min(height, width):
        return None
    largest = _LARGEST_TILE if total == 1 else 112 if total <= 4 else 56
    step = -(-max(height, width) // largest)
    kept = batch[:, ::step, ::step]
    count = min(_MOST_IMAGES, _MOST_PIXELS // (kept.shape[1] * kept.shape[2]))
    black, white = _scale(array, found)
    unit = float(max(abs(black), abs(white)))  # so that no difference overflows
    shares = (kept[:count].astype(np.float64) / unit - black / unit) / (white / unit - black / unit)
    pixels = np.rint(255 * np.clip(np.nan_to_num(shares), 0, 1)).astype(np.uint8)
    return Images(axes, total, step, (black, white), pixels)


def _as_batch(array: Array, *, signed: bool) -> tuple[Array, str] | None:
    shape = array.shape
    if array.ndim == 4 and shape[1] in (1, 3):
        return array.transpose(0, 2, 3, 1), "batch × channel × height × width"
    if array.ndim == 4 and shape[3] in (1, 3):
        return array, "batch × height × width × channel"
    if array.ndim != 3 or signed:  # three axes of signed values are more often activations
        return None
    if shape[2] in (1, 3):
        return array[None], "height × width × channel"
    if shape[0] in (1, 3):
        return array.transpose(1, 2, 0)[None], "channel × height × width"
    return (array[..., None], "batch × height × width") if shape[1] == shape[2] else None


def _scale(array: Array, found: Statistics) -> tuple[float, float]:
    """The usual range of a picture if the values fill much of it, and otherwise their own."""
    white = 255 if array.dtype == np.uint8 else 1
    usual = found.low >= 0 and white / 2 <= found.high <= white
    return (0, white) if usual else (found.low, found.high)


@dataclass(frozen=True)
class Sheet:
    png: bytes
    width: float
    height: float
    columns: int
    rows: int


def contact_sheet(images: Images) -> Sheet:
    """The images in rows, enlarged here because a browser would blur them."""
    from PIL import Image

    count, height, width, channels = images.pixels.shape
    tile = 128 if count == 1 else 64 if count <= 8 else 32
    zoom = max(
        2, -(-2 * tile // max(height, width))
    )  # the sheet has two pixels to the screen's one
    tall, wide = height * zoom + 4, width * zoom + 4
    columns = min(count, max(n for n in (1, 2, 4, 8, 12, 16) if n * wide <= 2 * _SHEET_WIDTH))
    rows = -(-count // columns)
    strip = np.ascontiguousarray(images.pixels.reshape(-1, width, channels))
    indexed = Image.fromarray(strip[..., 0] if channels == 1 else strip).quantize(_CLEAR)
    sheet = np.full((rows * tall, columns * wide), _CLEAR, np.uint8)
    for i, picture in enumerate(np.asarray(indexed).reshape(count, height, width)):
        top, left = i // columns * tall, i % columns * wide
        enlarged = picture.repeat(zoom, 0).repeat(zoom, 1)
        sheet[top : top + tall - 4, left : left + wide - 4] = enlarged
    image = Image.fromarray(sheet)
    image.putpalette(bytes(indexed.getpalette() or []).ljust(3 * 256, b"\0"))
    file = io.BytesIO()
    image.save(file, "png", transparency=_CLEAR)
    return Sheet(file.getvalue(), image.width / 2, image.height / 2, columns, rows)
