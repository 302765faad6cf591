"""A chart of fixed height and any width: marks in an SVG image, words in HTML over it."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nbtensor.display import html, palette
from nbtensor.display.dashboard.axes import ChartAxis

INK = "currentColor"

# An image cannot inherit the text colour, but it is told the page's colour scheme. Where it is told
# wrongly, each of these inks still reads on the other background.
STYLE = (
    "<style>svg{color:#4C515A}@media(prefers-color-scheme:dark){svg{color:#9298A2}}"
    "path{vector-effect:non-scaling-stroke;stroke-linejoin:round;stroke-linecap:round}</style>"
)
_WIDTH = 1000  # of the drawing, which is stretched to fit
_TALLEST = 256  # pixels, of most charts
_INSET_X, _INSET_Y = 14, 5  # so that a mark on the edge is whole
_AXIS_HEIGHT = 16
_DIGIT = 6  # pixels, in an axis label
_TICK = f"opacity:{palette.MUTED}"


class Chart:
    """Takes values along the axes `x` and `y`. Marks at a NaN are left out.

    `height` includes the labels of `x`, if it has any. `right` is room for labels past the end.
    """

    def __init__(
        self, x: ChartAxis, y: ChartAxis, height: int, *, left: int = 30, right: int = 0
    ) -> None:
        self.x, self.y, self.height, self.right = x, y, height, right
        self.left = max([left, *(_DIGIT * len(label) + 4 for _, label in y.ticks)])
        self.floor = height - (_AXIS_HEIGHT if x.ticks else 0)
        self._stretched: list[str] = []
        self._shapes: list[str] = []
        self._words: list[str] = []
        self._backdrop = ""

    def across(self, values: ArrayLike) -> NDArray[Any]:
        return _INSET_X + self.x.place(values) * (_WIDTH - 2 * _INSET_X)

    def down(self, values: ArrayLike) -> NDArray[Any]:
        """Pixels from the top."""
        return _INSET_Y + (1 - self.y.place(values)) * (self.floor - 2 * _INSET_Y)

    def frame(self, *, grid: bool = True) -> None:
        """Grid lines, the line under the chart, and the labels of both axes."""
        tops = self.down([value for value, _ in self.y.ticks]).round() + 0.5
        if grid:
            rules = "".join(f"M{_INSET_X} {top}H{_WIDTH - _INSET_X}" for top in tops)
            self._stroke(rules, palette.DIVIDER, 1)
        for top, (_, label) in zip(tops, self.y.ticks, strict=True):
            self._word(label, f"top:{top - 8:.0f}px;right:100%;margin-right:2px;{_TICK}")

        lefts = self.across([value for value, _ in self.x.ticks])
        if grid and self.x.ticks:
            base = self.floor - _INSET_Y + 0.5
            marks = "".join(f"M{left:.0f} {base}v3" for left in lefts)
            colour = palette.translucent(palette.GREY, 0.55)
            self._stroke(f"M{_INSET_X} {base}H{_WIDTH - _INSET_X}{marks}", colour, 1)
        for left, (_, label) in zip(lefts, self.x.ticks, strict=True):
            # The last label may not hang out of the panel.
            at_edge = left > 0.96 * _WIDTH and not self.right and len(label) > 2
            where = "right:0" if at_edge else _centred(left)
            self._word(label, f"top:{self.floor}px;{where};{_TICK}")

    def line(self, x: ArrayLike, y: ArrayLike, colour: str, width: float, dash: str = "") -> None:
        # `h0` makes a dot of a point that stands alone between gaps.
        parts = [f"M{_pairs(part)}h0" for part in _unbroken(self.across(x), self.down(y))]
        self._stroke("".join(parts), colour, width, _dashed(dash))

    def band(self, x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: str) -> None:
        parts = _unbroken(self.across(x), self.down(low), self.down(high))
        path = "".join(f"M{_pairs(part[:, :2])} {_pairs(part[::-1, ::2])}z" for part in parts)
        # The outline keeps a spike visible when it is narrower than a pixel.
        self._stretched.append(f'<path d="{path}" fill="{colour}" stroke="{colour}"/>')

    def dots(
        self, x: ArrayLike, y: ArrayLike, colour: str, size: float, *, square: bool = False
    ) -> None:
        points = _known(self.across(x), self.down(y))
        extra = ' style="stroke-linecap:square"' if square else ""
        self._stroke(_each("M%.0f %.1fh0", points), colour, size, extra)

    def backdrop(self, png: bytes, alt_text: str) -> None:
        """A picture behind the marks, over the whole range of both axes."""
        height, inset = self.floor - 2 * _INSET_Y, 100 * _INSET_X / _WIDTH
        style = (
            f"position:absolute;top:{_INSET_Y}px;left:{inset:g}%;width:{100 - 2 * inset:g}%;"
            f"height:{height}px;border-radius:3px"
        )
        self._backdrop = html.png_image(png, 400, height, alt_text, style)

    def diamonds(self, x: ArrayLike, y: ArrayLike, radius: float) -> None:
        points = _known(self.across(x) / 10, self.down(y))
        name, r = f"d{len(self._shapes)}", radius
        self._shapes.append(
            f'<defs><path id="{name}" d="M-{r} 0L0-{r} {r} 0 0 {r}z" fill="{INK}"/></defs>'
            + _each(f'<use href="#{name}" x="%.1f%%" y="%.1f"/>', points)
        )

    def boxes(
        self, x0: ArrayLike, y0: ArrayLike, x1: ArrayLike, y1: ArrayLike, colour: str
    ) -> None:
        left, top = self.across(x0), self.down(y0)
        corners = _known(left, top, self.across(x1), self.down(y1), left)
        path = _each("M%.1f %.1fH%.1fV%.1fH%.1fz", corners)
        self._stretched.append(f'<path d="{path}" fill="{colour}"/>')

    def rules(self, x: ArrayLike, colour: str, length: float | None = None) -> None:
        """Lines down from the top, all the way unless they have a `length`."""
        length = length or self.floor - 2 * _INSET_Y
        self._stroke(_each(f"M%.0f {_INSET_Y}v{length}", _known(self.across(x))), colour, 1.5)

    def dashes(self, x: ArrayLike, top: ArrayLike, bottom: ArrayLike) -> None:
        """Dashed lines from `top` to `bottom` pixels down."""
        ends = (np.clip(end, _INSET_Y, self.floor - _INSET_Y) for end in (top, bottom))
        self._stroke(
            _each("M%.0f %.0fV%.0f", _known(self.across(x), *ends)), INK, 1, _dashed("2 3")
        )

    def label(self, text: str, x: float, top: float, side: str, style: str = "") -> None:
        """Words "before", "after" or "on" `x`, with their middle `top` pixels down."""
        left = float(self.across(x))
        where = {
            "after": f"left:{left / 10:.1f}%;margin-left:8px",
            "before": f"right:{100 - left / 10:.1f}%;margin-right:6px",
            "on": _centred(left),
        }[side]
        self._word(text, f"top:{top - 8:.0f}px;{where};{style}".rstrip(";"))

    def markup(self, alt_text: str, **data: str) -> str:
        """`data` is for the script of a live view, which is also told where the axes lie."""
        if data:
            x, inset = self.x, _INSET_X / _WIDTH
            data["frame"] = f"{x.low} {x.high} {inset} {_INSET_Y} {self.floor - _INSET_Y}"
        attributes = "".join(f' data-{name}="{html.escape(text)}"' for name, text in data.items())
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="100%">{STYLE}'
            f'<svg viewBox="0 0 {_WIDTH} {self.floor}" preserveAspectRatio="none">'
            f"{''.join(self._stretched)}</svg>{''.join(self._shapes)}</svg>"
        )
        style = f"position:relative;width:100%;height:{self.floor}px"
        image = self._backdrop + html.svg_image(svg, 400, self.floor, alt_text, style)
        return (
            f'<div style="position:relative;height:{self.height}px;white-space:nowrap;{html.MONO};'
            f'font-size:10px;margin:0 {self.right}px 0 {self.left}px"{attributes}>'
            f"{image}{''.join(self._words)}</div>"
        )

    def _stroke(self, path: str, colour: str, width: float, extra: str = "") -> None:
        if path:
            self._stretched.append(
                f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{width:g}"{extra}/>'
            )

    def _word(self, text: str, style: str) -> None:
        self._words.append(f'<span style="position:absolute;{style}">{html.escape(text)}</span>')


def _dashed(dash: str) -> str:
    return f' stroke-dasharray="{dash}"' if dash else ""


def _centred(left: float) -> str:
    # The sanitizer drops `transform`, so the words are centred in a box wider than they are.
    return f"left:{left / 10:.1f}%;width:240px;margin-left:-120px;text-align:center"


def _known(*columns: NDArray[Any]) -> NDArray[Any]:
    rows = np.empty((np.broadcast(*columns).size, len(columns)))
    for place, column in enumerate(columns):
        rows[:, place] = column
    return rows[~np.isnan(rows).any(axis=1)]


def _unbroken(*columns: NDArray[Any]) -> list[NDArray[Any]]:
    """The stretches of rows between those that hold a NaN."""
    rows = np.column_stack(columns)
    if len(rows) and not np.isnan(rows).any():
        return [rows]
    known = np.concatenate([[False], ~np.isnan(rows).any(axis=1), [False]])
    return [rows[start:stop] for start, stop in np.flatnonzero(np.diff(known)).reshape(-1, 2)]


def _each(template: str, rows: NDArray[Any]) -> str:
    return template * len(rows) % tuple(rows.ravel().tolist())


def _pairs(rows: NDArray[Any]) -> str:
    """Looking numbers up is several times as quick as formatting them, and curves have many."""
    places = np.rint(rows * (1, 10)).astype(np.intp) + np.array([0, _WIDTH + 1])
    if rows.min() < 0 or places.max() >= len(texts := _coordinates()):
        return _each("%.0f %.1f ", rows).rstrip()
    return " ".join(texts[places.ravel()].tolist())


@cache
def _coordinates() -> NDArray[Any]:
    """Every x, and then every y to a tenth of a pixel."""
    tenths = (f"{y}.{tenth}" for y in range(_TALLEST) for tenth in range(10))
    return np.array([*map(str, range(_WIDTH + 1)), *tenths], object)
