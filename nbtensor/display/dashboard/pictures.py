"""The dashboard's small PNG files: shaded maps, samples, and the user's own drawings."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, palette

THUMBNAIL_HEIGHT = 38
# Of classes and of runs. None is red, which means an alarm.
HUES = (
    *(palette.NEGATIVE, palette.POSITIVE, "#12A37F", "#9A6BF0", "#8C6D4F"),
    *("#E57BC4", "#7F8C9A", "#A6B526", "#1FBECF", "#3F5FD0"),
)
_SHADES = 12
_COLOURS = [palette.ALARM, *(hue for hue in HUES for _ in range(_SHADES))]
_CHANNELS = [channel for colour in _COLOURS for channel in palette.channels(colour)]
_LARGEST_FILE = 60_000  # bytes


def shaded_png(hues: NDArray[Any], depths: NDArray[Any], least: float = 0.03) -> bytes:
    """Each pixel has a number among `HUES` and a depth from 0 to 1. A NaN depth is an alarm."""
    from PIL import Image

    index = 1 + hues * _SHADES + np.rint(depths.clip(0, 1) * (_SHADES - 1))
    pixels = np.where(np.isnan(index), 0, index).astype(np.uint8)
    used = int(pixels.max()) + 1
    alphas = [0.3, *np.linspace(least, 0.6, _SHADES).tolist() * len(HUES)][:used]
    image = Image.fromarray(pixels)
    image.putpalette(_CHANNELS[: 3 * used])
    return html.png_bytes(image, 2, transparency=bytes(round(255 * alpha) for alpha in alphas))


def signed_png(values: NDArray[Any], largest: float) -> bytes:
    """Blue below zero and orange above."""
    return shaded_png(values > 0, np.abs(values) / (largest or 1))


def sample_png(pixels: NDArray[Any], side: int) -> bytes:
    """One sample, as bytes of shape (height, width) or (height, width, 3), near `side` high."""
    from PIL import Image

    image = Image.fromarray(pixels)
    if (times := side // max(image.size)) > 1:  # browsers blur what they enlarge
        image = image.resize((image.width * times, image.height * times), Image.Resampling.NEAREST)
    image.thumbnail((side, side))
    return html.png_bytes(image, 2)


def compact(png: bytes) -> bytes:
    """A picture with so few colours and pixels that the saved notebook stays small."""
    from PIL import Image

    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.thumbnail((840, 424))
    while len(png := _in_few_colours(image, 96)) > _LARGEST_FILE:
        image.thumbnail((image.width * 3 // 4, image.height * 3 // 4))
    return png


def shrunk(png: bytes) -> bytes:
    from PIL import Image

    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.thumbnail((120, 60))
    return _in_few_colours(image, 16)


def thumbnail(png: bytes, alt_text: str) -> str:
    style = f"width:100%;height:{THUMBNAIL_HEIGHT}px;border-radius:3px"
    return html.png_image(png, 80, THUMBNAIL_HEIGHT, alt_text, style)


def fitted(png: bytes, height: int) -> str:
    """A picture in the middle of a box of this height, in its own proportions."""
    wide, high = (int.from_bytes(png[at : at + 4]) for at in (16, 20))
    width = round(height * wide / high)
    style = f"width:{width}px;height:auto;max-width:100%;border-radius:4px"
    return (
        f'<div style="display:flex;align-items:center;justify-content:center;height:{height}px">'
        f"{html.png_image(png, width, height, 'Your drawing of the predictions', style)}</div>"
    )


def _in_few_colours(image: Any, colours: int) -> bytes:
    from PIL import Image

    return html.png_bytes(image.quantize(colours, Image.Quantize.FASTOCTREE), 6)
