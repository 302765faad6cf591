"""Small pictures of arrays, and the bits of HTML that the model view's panes share."""

import json
from typing import Any

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard.pictures import HUES
from nbtensor.display.explorer.model.reading import Array

CLIPPED = "overflow:hidden;text-overflow:ellipsis;white-space:nowrap;min-width:0"
WRAPS = "flex-wrap:wrap;gap:4px"

_LEVELS = 15  # of each sign
_BINS = 41
_MOST_READ = 2**18  # values, for a histogram or a scale


def sets(**changes: object) -> str:
    """The attribute that makes a click change the view's state."""
    return f' data-set="{html.escape(json.dumps(changes))}"'


def line(*parts: str, style: str = "", attributes: str = "") -> str:
    return (
        f'<div style="display:flex;align-items:center;gap:6px;{style}"{attributes}>'
        f"{''.join(parts)}</div>"
    )


def words(text: str, style: str = "") -> str:
    """One line, which ends in … if there is no room, and is then whole under the pointer."""
    text = html.escape(text)
    return f'<span style="{CLIPPED};{style}" title="{text}">{text}</span>'


def aside(text: str) -> str:
    return words(text, f"margin-left:auto;font-size:11px;opacity:{palette.MUTED}")


def caption(name: str, text: str, controls: str = "") -> str:
    bold = f'<b style="white-space:nowrap">{html.escape(name)}</b>'
    buttons = line(controls, style="flex:none;gap:4px") if controls else ""
    note = words(text, f"margin-right:auto;font-size:11px;opacity:{palette.MUTED}")
    return line(bold, note, buttons, style="margin-bottom:4px")


def choice(text: str, is_on: bool, /, **changes: object) -> str:
    look = f"border:1px solid {palette.GREY if is_on else palette.DIVIDER}"
    return (
        f'<span style="padding:1px 6px;border-radius:5px;white-space:nowrap;{look}"'
        f"{sets(**changes)}>{html.escape(text)}</span>"
    )


def thinned(array: Array) -> Array:
    """All the values in a row, or a seeded sample of very many."""
    if array.size <= _MOST_READ:
        return array.reshape(-1).astype(np.float64)
    places = np.random.default_rng(0).integers(array.size, size=_MOST_READ)
    found: Array = array[np.unravel_index(places, array.shape)].astype(np.float64)
    return found


def depth_of(array: Array) -> float:
    """The size at which colours are full. A few outliers must not wash out the rest."""
    sizes = np.abs(thinned(array))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.99)) if sizes.size else 1.0


def as_grid(array: Array) -> Array:
    """Two axes: the last, and all the others together."""
    array = array.squeeze()
    return array.reshape(-1, array.shape[-1]) if array.ndim else array.reshape(1, 1)


def heat(grid: Array, depth: float, width: int, height: int, colour: str = "") -> str:
    """A grid in the colours of its signs, or in one `colour`. Exact zero is grey."""
    from PIL import Image

    shares = np.nan_to_num(
        np.clip(_fitted(peaks(grid, width, height), width, height) / depth, -1, 1)
    )
    levels = np.sign(shares) * np.ceil(np.abs(shares) * _LEVELS) + _LEVELS
    image = Image.fromarray(levels.astype(np.uint8))
    hues = [colour or palette.NEGATIVE] * _LEVELS + [palette.GREY]
    hues += [colour or palette.POSITIVE] * _LEVELS
    image.putpalette([part for hue in hues for part in palette.channels(hue)])
    alphas = bytes(max(0, 16 * abs(n) - 4) or 16 for n in range(-_LEVELS, _LEVELS + 1))
    return _image(html.png_bytes(image, 6, transparency=alphas), width, height, "values")


def photo(image: Array, side: int, saliency: Array | None = None) -> str:
    """(channels, height, width) over its own range. With `saliency`, grey under violet."""
    from PIL import Image

    scale = side / max(image.shape[1:])
    height, width = (max(1, round(n * scale)) for n in image.shape[1:])
    pixels = np.stack([_fitted(plane, width, height) for plane in image], -1)
    pixels = 255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1) * np.ones(3)
    if saliency is not None:
        coarse = Image.fromarray(
            ((saliency - saliency.min()) / (np.ptp(saliency) or 1)).astype(np.float32)
        )
        smooth = coarse.resize(pixels.shape[1::-1], Image.Resampling.BICUBIC)
        share = 0.75 * np.clip(np.asarray(smooth), 0, 1)[..., None] ** 2
        grey = 60 + 0.75 * pixels.mean(-1, keepdims=True)
        pixels = grey * (1 - share) + share * palette.channels(palette.GRADIENT)
    few = Image.fromarray(np.nan_to_num(pixels).astype(np.uint8)).quantize(128)
    return _image(html.png_bytes(few, 6), width, height, "the input")


def classes(grid: Array, width: int, height: int) -> str:
    """A grid of class numbers, each in its own hue."""
    from PIL import Image

    image = Image.fromarray((_fitted(grid, width, height) % len(HUES)).astype(np.uint8))
    image.putpalette([part for colour in HUES for part in palette.channels(colour)])
    return _image(html.png_bytes(image, 6), width, height, "the top class of each pixel")


def hue_of(label: int) -> str:
    return HUES[label % len(HUES)]


def histogram(array: Array, colour: str = "") -> str:
    """Bars on both sides of zero, with exact zeros counted apart."""
    is_finite = np.isfinite(array)
    kept = is_finite & (array != 0)  # before sampling, which would miss a few among many zeros
    finite, nonzero = np.count_nonzero(is_finite), np.count_nonzero(kept)
    others = thinned(array if nonzero == array.size else array[kept])
    end = float(np.quantile(np.abs(others), 0.999)) if others.size else 1.0
    counts, _ = np.histogram(np.clip(others / end, -1, 1), _BINS - 1, (-1, 1))
    bars = []
    for i, count in enumerate(counts):
        hue = colour or (palette.NEGATIVE if 2 * i < len(counts) else palette.POSITIVE)
        if tall := count and max(1, round(40 * count / counts.max())):
            bars.append(f'<path d="M{4 * i} 40v-{tall}h3v{tall}z" fill="{hue}" opacity=".8"/>')
    ends = (html.note(numbers.number(x)) for x in (-end, 0, end))
    shares = {"are 0": finite - nonzero, "not finite": array.size - finite}
    notes = [f"{numbers.percent(n / array.size)} {what}" for what, n in shares.items() if n]
    notes += ["bars from a sample"] * int(others.size < nonzero)
    return (
        drawing("".join(bars), 160, 40, "histogram")
        + line(*ends, style="justify-content:space-between;width:160px")
        + html.note(", ".join(notes))
    )


def drawing(shapes: str, width: int, height: int, alt_text: str, style: str = "") -> str:
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">{shapes}</svg>'
    return html.svg_image(svg, width, height, alt_text, f"max-width:none;{style}")


def peaks(grid: Array, width: int, height: int) -> Array:
    """Of each block that shares a pixel, the value farthest from 0. Thinning loses a diagonal."""
    for axis, room in enumerate((height, width)):
        if (size := grid.shape[axis]) > room:
            starts = np.arange(room) * size // room
            high, low = (f.reduceat(grid, starts, axis, np.float64) for f in (np.fmax, np.fmin))
            grid = np.where(high >= -low, high, low)
    return grid


def _fitted(grid: Array, width: int, height: int) -> Array:
    """Enlarged by whole numbers, since a browser would blur it; or thinned out."""
    for axis, room in enumerate((height, width)):
        size: Any = grid.shape[axis]
        if size > room:
            grid = grid.take(np.arange(room) * size // room, axis)
        else:
            grid = grid.repeat(-(-room // size), axis)
    return grid.astype(np.float64)


def _image(png: bytes, width: int, height: int, alt_text: str) -> str:
    style = f"flex:none;border-radius:3px;width:{width}px;height:{height}px"
    return html.png_image(png, width, height, alt_text, style)
