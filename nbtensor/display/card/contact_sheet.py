"""The first few images of an array, side by side in one small PNG file."""

from dataclasses import dataclass

import numpy as np

from nbtensor.display import html
from nbtensor.display.card.images import Images
from nbtensor.display.card.sources import Array

_PALETTE_SAMPLE = 3000
_SHEET = 544, 224  # the room that the images are enlarged to fill
_COLUMNS = 1, 2, 4, 8, 12, 16
_GAP = 4
_CLEAR = 255  # the palette's entry for the gaps between images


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
    zoom, columns = _arrange(count, height, width)
    tall, wide = height * zoom + _GAP, width * zoom + _GAP
    rows = -(-count // columns)
    indexed, colours = _index_colours(images.pixels.reshape(-1, width, channels))
    sheet = np.full((rows * tall, columns * wide), _CLEAR, np.uint8)
    for i, picture in enumerate(indexed.reshape(count, height, width)):
        top, left = i // columns * tall, i % columns * wide
        enlarged = picture.repeat(zoom, 0).repeat(zoom, 1)
        sheet[top : top + tall - _GAP, left : left + wide - _GAP] = enlarged
    image = Image.fromarray(sheet)
    image.putpalette(colours)
    png = html.png_bytes(image, 4, transparency=_CLEAR)
    return Sheet(png, image.width / 2, image.height / 2, columns, rows)


def _arrange(count: int, height: int, width: int) -> tuple[int, int]:
    """The largest zoom that fits, and its columns. The sheet has two pixels to the screen's one."""
    room_across, room_down = (2 * side for side in _SHEET)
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
