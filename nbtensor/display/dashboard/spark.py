"""A chart in a table's cell. It has so few points that plain Python draws it faster than NumPy."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from nbtensor.display import html, palette
from nbtensor.display.dashboard.chart import INK, STYLE

Places = Sequence[float]  # from 0 to 1, from the left or from the bottom. A NaN leaves a gap

_SIDE = 200  # of the drawing, which is stretched to fit; whole numbers are then fine enough
_INSET_X, _INSET_Y = 3, 22


class Spark:
    def __init__(self, x: Places, height: int) -> None:
        self._x, self._height = [_across(place) for place in x], height
        self._paths: list[str] = []

    def ground(self) -> None:
        path = f"M{_across(0)} {_down(0)}H{_across(1)}V{_down(1)}H{_across(0)}z"
        self._paths.append(f'<path d="{path}" fill="{palette.ZERO}"/>')

    def line(self, y: Places, colour: str, width: float, dash: str = "") -> None:
        # `h0` makes a dot of a point that stands alone between gaps.
        path = "".join(f"M{' '.join(run)}h0" for run in self._runs(y))
        self._stroke(path, colour, width, dash)

    def band(self, low: Places, high: Places, colour: str) -> None:
        """Both have their gaps at the same places."""
        runs = zip(self._runs(low), self._runs(high), strict=True)
        path = "".join(f"M{' '.join([*there, *reversed(back)])}z" for there, back in runs)
        self._paths.append(f'<path d="{path}" fill="{colour}" stroke="{colour}"/>')

    def bars(self, heights: Iterable[float], colour: str) -> None:
        half, base = round(0.4 * _SIDE / len(self._x)), _down(0)
        path = "".join(
            f"M{x - half} {base}V{_down(y)}h{2 * half}V{base}z"
            for x, y in zip(self._x, heights, strict=True)
            if y
        )
        self._paths.append(f'<path d="{path}" fill="{colour}"/>' if path else "")

    def baseline(self) -> None:
        self._stroke(f"M{_across(0)} {_down(0)}H{_across(1)}", palette.BORDER, 1)

    def cursor(self, x: float) -> None:
        self._stroke(f"M{_across(x)} {_down(1)}V{_down(0)}", INK, 1, "2 3")

    def markup(self, alt_text: str) -> str:
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_SIDE} {_SIDE}" '
            f'preserveAspectRatio="none">{STYLE}{"".join(self._paths)}</svg>'
        )
        style = f"width:100%;height:{self._height}px"
        return html.svg_image(svg, 400, self._height, alt_text, style)

    def _runs(self, y: Places) -> list[list[str]]:
        points = [f"{a} {_down(b)}" if b == b else "" for a, b in zip(self._x, y, strict=True)]
        return [list(run) for is_known, run in groupby(points, bool) if is_known]

    def _stroke(self, path: str, colour: str, width: float, dash: str = "") -> None:
        dashes = f' stroke-dasharray="{dash}"' if dash else ""
        self._paths.append(
            f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{width:g}"{dashes}/>'
        )


def _across(place: float) -> int:
    return round(_INSET_X + place * (_SIDE - 2 * _INSET_X))


def _down(place: float) -> int:
    return round(_SIDE - _INSET_Y - place * (_SIDE - 2 * _INSET_Y))
