"""A large array in HTML: its heat map, line or images, with a histogram and statistics."""

import itertools
import math

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.card.blocks import Envelope, HeatMap
from nbtensor.display.card.digits import DigitWriter, grid
from nbtensor.display.card.images import Images, Montage, montage_of
from nbtensor.display.card.sources import Array
from nbtensor.display.card.statistics import Histogram, Statistics
from nbtensor.display.card.summary import Closeup, Overview
from nbtensor.display.card.tables import index_text, statistics_rows, strip, table

_SHADES = 24  # for each sign; few shades keep the file small
_DEEPEST = 0.8
_BAR_HEIGHT = 6

_MAP, _COMPACT_MAP = 256, 160
_THINNEST_MAP = 96
_LARGEST_BLOCK = 10
_LINE, _COMPACT_LINE = (320, 150), (300, 80)
_HISTOGRAM = 180, 52
_MOST_RINGS = 8
_CLOSEUP = 365  # the room for its grid in a narrow window, or beside a line
_LOW_MONTAGE = 160  # under this, a column of statistics would leave the card half empty
_AXIS = f"{html.MONO};font-size:10px;opacity:{palette.MUTED};white-space:nowrap"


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


def map_png(blocks: HeatMap, cell: tuple[int, int], colour: str | None) -> bytes:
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
    line: Envelope, low: float, high: float, width: int, height: int, colour: str | None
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


def overview_html(summary: Overview, colour: str | None, *, compact: bool) -> str:
    """The picture, then the first bad value, the histogram and the statistics.

    A `compact` overview takes half a cell, which leaves room for the gradient's.
    """
    found = summary.statistics
    if found.low == found.high and found.finite == found.size and summary.kind != "c":
        return _constant(summary, colour)
    deepest = None
    if isinstance(summary.picture, HeatMap):
        deepest = full_depth(summary.picture.means)
        picture = _map(summary, summary.picture, colour, _COMPACT_MAP if compact else _MAP)
    elif isinstance(summary.picture, Images):
        montage = montage_of(summary.picture)
        picture = _images(summary.picture, montage)
    else:
        picture = _line(summary, summary.picture, colour, _COMPACT_LINE if compact else _LINE)
    rows = statistics_rows(found, summary.kind, is_gradient=bool(colour), locate=summary.index)
    bars = []
    if summary.histogram:
        bars.append(histogram_html(summary.histogram, found, colour, deepest))
    closeup = [_closeup(summary, summary.closeup, colour)] if summary.closeup else []
    remark = [html.note(text)] if (text := _explain(summary)) else []
    if isinstance(summary.picture, Images):
        widest = max(360, round(montage.width) + 20)
        if montage.height < _LOW_MONTAGE:
            return html.row(_stack(widest, picture, *remark, strip(rows)), *bars)
        return html.row(_stack(widest, picture, *remark), _stack(200, table(rows), *bars))
    if not compact:
        details = _stack(
            520 if isinstance(summary.picture, HeatMap) else 390,
            *closeup,
            html.row(*bars, table(rows), gap=24),
            *remark,
        )
        return html.row(picture, details, gap=24)
    if isinstance(summary.picture, HeatMap):
        return _stack(400, html.row(picture, _stack(200, *bars, table(rows))), *closeup, *remark)
    return _stack(400, picture, html.row(*bars, table(rows)), *closeup, *remark)


def alarm_text(found: Statistics) -> str:
    """`1 NaN`, `2 NaN, 1 inf`, or nothing."""
    counts = {"NaN": found.nans, "inf": found.infinities}
    return ", ".join(f"{numbers.count(n)} {name}" for name, n in counts.items() if n)


def _stack(widest: int, *blocks: str) -> str:
    return (
        '<div style="display:flex;flex-direction:column;gap:10px;min-width:0;'
        f'max-width:{widest}px">{"".join(blocks)}</div>'
    )


def _constant(summary: Overview, colour: str | None) -> str:
    """A picture of equal values would be one flat colour, so say it in words."""
    found = summary.statistics
    value = np.array([[found.low]], bool if summary.kind == "b" else None)
    words = html.note("every value read is" if summary.sampled else "every value is")
    cell = grid(value, DigitWriter(value, colour, found.largest), None, None)
    return html.row(words, cell, gap=6, align="center")


def _map(summary: Overview, blocks: HeatMap, colour: str | None, side: int) -> str:
    square = min(_LARGEST_BLOCK, side // max(blocks.means.shape))
    tall, wide = (max(square, min(_THINNEST_MAP // n, 24)) for n in blocks.means.shape)
    height, width = blocks.means.shape[0] * tall, blocks.means.shape[1] * wide
    png = map_png(blocks, (2 * tall, 2 * wide), colour)

    def centre(block: tuple[int, int]) -> tuple[float, float]:
        return (block[1] + 0.5) * wide, (block[0] + 0.5) * tall

    marks = [_ring(*centre(block)) for block in np.argwhere(blocks.bad)[:_MOST_RINGS].tolist()]
    found = summary.statistics
    if summary.closeup and not found.bad:
        assert summary.histogram and summary.histogram.outlier_at is not None
        x, y = centre(blocks.block_of(summary.histogram.outlier_at))
        marks.append(_ring(x, y, colour="") + _word("outlier", x, y, width, height, gap=11))
    elif found.low < found.high and summary.kind in "fc":
        low, high = (centre(blocks.block_of(at)) for at in (found.low_at, found.high_at))
        marks.append(_mark("max", *high, width, height))
        if abs(low[0] - high[0]) > 64 or abs(low[1] - high[1]) > 14:  # else the words collide
            marks.append(_mark("min", *low, width, height))
    rows = math.prod(summary.shape[: blocks.split])
    columns = math.prod(summary.shape[blocks.split :])
    image = html.png_image(png, width, height, "heat map of the array", "max-width:none")
    return _with_axes(image + "".join(marks), _ticks(rows, height), _ticks(columns, width))


def _line(summary: Overview, line: Envelope, colour: str | None, size: tuple[int, int]) -> str:
    found = summary.statistics
    low, high = (found.low, found.high) if found.finite else (0, 0)
    svg = line_svg(line, low, high, *size, colour)
    image = html.svg_image(svg, *size, "the values in order", f"height:{size[1]}px;max-width:100%")
    ends = (numbers.number(high), numbers.number(low)) if found.finite else ("", "")
    return _with_axes(image, ends, _ticks(math.prod(summary.shape), size[0]))


def _images(images: Images, montage: Montage) -> str:
    shrinking = "max-width:100%;height:auto"
    image = html.png_image(montage.png, montage.width, montage.height, "the images", shrinking)
    if images.total == 1:
        return image
    starts = "".join(f"<span>{row * montage.columns}</span>" for row in range(montage.rows))
    return (
        '<div style="display:flex;gap:5px"><div style="display:flex;'
        f'flex-direction:column;justify-content:space-around;text-align:right;{_AXIS}">{starts}'
        f'</div><div style="min-width:0">{image}</div></div>'
    )


def _ticks(size: int, length: int) -> tuple[str, ...]:
    """The first index, the last, and the middle one if it has room and falls in the middle."""
    middle = (str(size // 2),) if length >= 200 and size >= 50 else ()
    return "0", *middle, str(size - 1)


def _with_axes(picture: str, down: tuple[str, ...], across: tuple[str, ...]) -> str:
    sides = ["left", "center", "right"] if len(across) == 3 else ["left", "right"]
    top = "".join(
        f'<span style="flex-grow:1;width:0;min-width:{len(text) * 7}px;text-align:{side}">'
        f"{text}</span>"
        for text, side in zip(across, sides, strict=True)
    )
    left = "".join(f"<span>{text}</span>" for text in down)
    return (
        '<div style="display:grid;grid-template-columns:auto auto;gap:0 5px">'
        f'<span></span><div style="display:flex;{_AXIS}">{top}</div><div style="display:flex;'
        f'flex-direction:column;justify-content:space-between;text-align:right;{_AXIS}">{left}</div>'
        f'<div style="position:relative;border:1px solid {palette.BORDER}">{picture}</div></div>'
    )


def _ring(x: float, y: float, colour: str = palette.ALARM) -> str:
    return (
        f'<span style="position:absolute;left:{x - 8:g}px;top:{y - 8:g}px;width:12px;height:12px;'
        f'border:{f"2px solid {colour}".strip()};border-radius:8px"></span>'
    )


def _mark(word: str, x: float, y: float, width: int, height: int) -> str:
    """A small circle in the colour of the text, and a word."""
    return (
        f'<span style="position:absolute;left:{x - 3.5:g}px;top:{y - 3.5:g}px;width:5px;height:5px;'
        f'border:1px solid;border-radius:4px"></span>{_word(word, x, y, width, height, gap=7)}'
    )


def _word(word: str, x: float, y: float, width: int, height: int, *, gap: int) -> str:
    """`word` beside a point, on the side that has room."""
    side = f"left:{x + gap:g}px" if x < width / 2 else f"right:{width - x + gap:g}px"
    return (
        f'<span style="position:absolute;{side};top:{max(0, min(y - 8, height - 16)):g}px;'
        f'font-size:11px">{word}</span>'
    )


def histogram_html(
    bars: Histogram, found: Statistics, colour: str | None = None, deepest: float | None = None
) -> str:
    """The bars with their caption and axis, over the scale of a map that is full at `deepest`."""
    low, high = bars.low, bars.high
    svg = histogram_svg(bars, deepest, *_HISTOGRAM, colour)
    left_out = ["zeros"] if bars.without_zeros else []
    if low > found.low or high < found.high:
        left_out.append("outliers")
    caption = f"without {' or '.join(left_out)}" if left_out else "distribution"
    caption += " (sampled)" if bars.sampled else ""
    zero = share(0, low, high) * _HISTOGRAM[0]
    middle = ""
    if 56 < zero < _HISTOGRAM[0] - 56:
        middle = f'<span style="position:absolute;left:{zero - 3:.0f}px">0</span>'
    return (
        f'<div style="width:{_HISTOGRAM[0]}px">{html.note(caption)}'
        f"{html.svg_image(svg, *_HISTOGRAM, 'histogram')}"
        f'<div style="position:relative;display:flex;justify-content:space-between;'
        f'width:{_HISTOGRAM[0]}px;{_AXIS}"><span>{numbers.number(low)}</span>{middle}'
        f"<span>{numbers.number(high)}</span></div></div>"
    )


def _closeup(summary: Overview, closeup: Closeup, colour: str | None) -> str:
    found, bars = summary.statistics, summary.histogram
    values = closeup.values.reshape(-1, closeup.values.shape[-1])
    rows = range(closeup.corner[0], closeup.corner[0] + len(values))
    columns = range(closeup.corner[-1], closeup.corner[-1] + values.shape[1])
    usual = max(abs(bars.low), abs(bars.high)) if bars else found.largest
    writer = DigitWriter(values, colour, usual, pad=4)
    labels = rows if closeup.values.ndim == 2 else None
    room = _CLOSEUP - (6 * len(str(rows[-1])) + 6 if labels else 0)
    column = max(writer.width(values), 6.1 * len(str(columns[-1])) + 10)
    count = max(1, min(len(columns), int(room // column)))
    first = max(0, min(columns.index(closeup.index[-1]) - count // 2, len(columns) - count))
    kept = slice(first, first + count)
    if found.bad:
        border = palette.ALARM
        what = f"<b>{alarm_text(found)}</b>{' at' if found.bad == 1 else ', the first at'}"
    else:
        border = palette.GREY
        value = found.low if bars and bars.outlier_at == found.low_at else found.high
        what = f"<b>Outlier {numbers.number(value)}</b> at"
    return (
        f'<div style="padding:8px 10px;border:1px solid {border};border-radius:6px">'
        f"{what} {html.code(index_text(closeup.index))}"
        f"{grid(values[:, kept], writer, labels, columns[kept], fill=True)}</div>"
    )


def _explain(summary: Overview) -> str:
    """What the picture's layout and marks stand for, where that is not plain."""
    picture, sentences = summary.picture, []
    read = " sampled" if summary.sampled else ""
    if summary.kind == "c":
        sentences.append("Drawn by size, |z|.")
    if summary.statistics.masked:
        sentences.append("Masked values are left out.")
    if isinstance(picture, Images):
        shown, (black, white) = len(picture.pixels), map(numbers.number, picture.scale)
        if shown < picture.total:
            sentences.append(f"The first {shown} of {picture.total:,} images.")
        sentences.append(
            f"Read as {' × '.join(picture.axes)}; black is {black} and white is {white}."
        )
        if picture.has_alpha:
            sentences.append("The fourth channel is opacity, over white.")
        if picture.step > 1:
            sentences.append(f"Shown at 1/{picture.step} size.")
    elif isinstance(picture, Envelope):
        if picture.run > 1:
            sentences.append(f"The band spans each run of {picture.run:,}{read} values.")
    else:
        if len(summary.shape) > 2:
            down, across = _axes(0, picture.split), _axes(picture.split, len(summary.shape))
            sentences.append(f"Down: {down}. Across: {across}.")
        if picture.block != (1, 1):
            tall, wide = picture.block
            sentences.append(f"Each point of the map is the mean of {tall} × {wide}{read} values.")
    return " ".join(sentences)


def _axes(start: int, stop: int) -> str:
    return f"axis {start}" if stop - start == 1 else f"axes {start} to {stop - 1}"
