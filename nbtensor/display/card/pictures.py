"""The wordless pictures of a large array: heat map, line and histogram."""

import itertools

import numpy as np

from nbtensor.display import html, palette
from nbtensor.display.card.blocks import Line, Map
from nbtensor.display.card.distribution import Histogram
from nbtensor.display.card.sources import Array

_SHADES = 24  # for each sign; few shades keep the file small
_DEEPEST = 0.8
_BAR_HEIGHT = 6


def share(value: float, low: float, high: float) -> float:
    """How far `value` lies from `low` towards `high`, with no overflow near the largest floats."""
    unit = max(abs(low), abs(high))
    return 0.5 if low == high else (value / unit - low / unit) / (high / unit - low / unit)


def hues(colour: str | None) -> tuple[str, str]:
    """The colours of negative and of positive values."""
    return colour or palette.NEGATIVE, colour or palette.POSITIVE


def full_depth(values: Array) -> float:
    """The size at which colours are deepest. A few huge values must not bleach all the others."""
    sizes = np.abs(values[values != 0])
    if sizes.size == 0:
        return 1.0
    place = sizes.size - 1 - min(sizes.size - 1, max(1, sizes.size // 500))
    most, largest = float(np.partition(sizes, place)[place]), float(sizes.max())
    return largest if largest / 2 <= most else most


def map_png(blocks: Map, cell: tuple[int, int], colour: str | None) -> bytes:
    """The heat map at `cell` pixels a block. Browsers blur what they enlarge, so we enlarge it."""
    from PIL import Image

    shades = [(palette.GREY, 0.13), (palette.ALARM, 1.0), (palette.GREY, 0.0)]
    for hue in hues(colour):
        shades += [(hue, 0.04 + (_DEEPEST - 0.04) * i / (_SHADES - 1)) for i in range(_SHADES)]
    full = full_depth(blocks.means)
    with np.errstate(under="ignore"):
        depth = np.rint(np.minimum(np.abs(blocks.means), full) / full * (_SHADES - 1))
    cases = [blocks.bad, blocks.empty, blocks.means == 0, blocks.means < 0]
    chosen = np.select(cases, [1, 2, 0, 3 + depth], 3 + _SHADES + depth)
    image = Image.fromarray(chosen.astype(np.uint8).repeat(cell[0], 0).repeat(cell[1], 1))
    image.putpalette([channel for hue, _ in shades for channel in palette.channels(hue)])
    alphas = bytes(round(255 * alpha) for _, alpha in shades)
    return html.png_bytes(image, 3, transparency=alphas)  # a higher level takes thrice as long


def line_svg(
    line: Line, low: float, high: float, width: int, height: int, colour: str | None
) -> str:
    """The band between each run's lowest and highest value, broken where none is finite."""

    def x(i: int) -> float:
        return (i + 0.5) / len(line.lows) * width

    def y(value: float) -> float:
        return 4 + (height - 8) * (1 - share(value, low, high))

    lows, highs = line.lows.tolist(), line.highs.tolist()
    band = ""
    for is_gap, stretch in itertools.groupby(range(len(lows)), lambda i: np.isnan(lows[i])):
        if not is_gap:
            runs = list(stretch)
            points = [(i, highs[i]) for i in runs] + [(i, lows[i]) for i in reversed(runs)]
            band += "M" + " ".join(f"{x(i):.1f} {y(value):.1f}" for i, value in points) + "z"
    zero = y(0) if low < 0 < high else (height if low >= 0 else 0)
    negative, positive = hues(colour)
    rules = "".join(f"M{x(int(i)):.1f} 0v{height}" for i in np.flatnonzero(line.bad))
    return _svg(
        width,
        height,
        f'<linearGradient id="sign" gradientUnits="userSpaceOnUse" x2="0" y2="{height}">'
        f'<stop offset="{zero / height:.3f}" stop-color="{positive}"/>'
        f'<stop offset="{zero / height:.3f}" stop-color="{negative}"/></linearGradient>'
        + (f'<path d="M0 {zero:.1f}h{width}" stroke="{palette.BORDER}"/>' if low < 0 < high else "")
        + f'<path d="{band}" fill="url(#sign)" fill-opacity=".5" stroke="url(#sign)" '
        'stroke-width="1.5" stroke-linejoin="round" stroke-linecap="round"/>'
        f'<path d="{rules}" stroke="{palette.ALARM}" stroke-width="1.5"/>',
    )


def histogram_svg(
    histogram: Histogram,
    deepest: float | None,
    width: int,
    height: int,
    colour: str | None,
) -> str:
    """The bars, over the scale of a map whose colours are full at `deepest`."""
    counts, low, high = histogram.counts, histogram.low, histogram.high
    negative, positive = hues(colour)
    floor = height - (0 if deepest is None else _BAR_HEIGHT + 2)
    pitch = width / len(counts)
    zero = share(0, low, high)
    bars = {negative: "", positive: ""}
    for i, count in enumerate(counts.tolist()):
        if count:
            tall = max(1.0, floor * count / int(counts.max()))
            hue = negative if (i + 0.5) / len(counts) < zero else positive
            bars[hue] += f"M{i * pitch:.1f} {floor}v{-tall:.1f}h{pitch - 1:.1f}V{floor}z"
    body = "".join(f'<path d="{d}" fill="{hue}" opacity=".85"/>' for hue, d in bars.items())
    if deepest is not None:
        ends = [share(value, low, high) * width for value in (-deepest, deepest)]
        stops = [(0, negative, _DEEPEST), (0.5, negative, 0.04)]
        stops += [(0.5, positive, 0.04), (1, positive, _DEEPEST)]
        body += (
            '<linearGradient id="scale" gradientUnits="userSpaceOnUse" '
            f'x1="{ends[0]:.2f}" x2="{ends[1]:.2f}">'
            + "".join(
                f'<stop offset="{o}" stop-color="{c}" stop-opacity="{a}"/>' for o, c, a in stops
            )
            + f'</linearGradient><rect y="{floor + 2}" width="{width}" height="{_BAR_HEIGHT}" '
            'fill="url(#scale)"/>'
        )
    return _svg(width, height, body)


def spark_svg(histogram: Histogram, height: int) -> str:
    """The outline of a histogram, small enough to stand in a line of text."""
    counts = histogram.counts
    zero = round(min(1, max(0, share(0, histogram.low, histogram.high))) * len(counts))
    tops = (height - np.ceil(counts / max(1, counts.max()) * height)).astype(int).tolist()
    body = ""
    for hue, first, last in zip(hues(None), (0, zero), (zero, len(counts)), strict=True):
        if first < last:
            outline = "".join(f"V{top}h1" for top in tops[first:last])
            body += f'<path d="M{first} {height}{outline}V{height}z" fill="{hue}"/>'
    return _svg(len(counts), height, body)


def _svg(width: int, height: int, body: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'preserveAspectRatio="none">{body}</svg>'
    )
