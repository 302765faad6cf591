"""The size of the gradient along a loop, in which a vanishing or an exploding one can be seen."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.explorer import wording
from nbtensor.display.explorer.content import Describer
from nbtensor.display.explorer.hierarchy import Part, Role
from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.scene import Graphic, Rect, Scene, Text
from nbtensor.display.explorer.steps import Cursor, turn_items

WIDTH, HEIGHT = 560, 122
AREA = Rect(52, 30, WIDTH - 64, 66)  # of the curve; the slider runs along its lower edge
TITLE = "Gradient size through the loop"

_COLUMNS = 250
_STEADY = 10  # a change by less than this factor is no trend


@dataclass(frozen=True)
class Trend:
    name: str
    shape: tuple[object, ...]
    norms: list[float | None]  # for each turn, if known
    flows: bool

    @cached_property
    def verdict(self) -> str:
        known = [(t, norm) for t, norm in enumerate(self.norms) if norm is not None]
        if len(known) < 2:
            if self.flows:
                return "These gradients were freed. Record with record(keep=True) to see them."
            return "No gradient passes through this loop."
        bad = [t for t, norm in known if not math.isfinite(norm)]
        if bad:
            return f"The gradient is not finite at t = {bad[-1]}" + " and before." * (len(bad) > 1)
        alive = [(t, norm) for t, norm in known if norm]
        if not alive:
            return "The gradient is zero at every step."
        (first, early), late = alive[0], alive[-1][1]
        if first > known[0][0]:
            return f"The gradient vanishes: it is exactly zero from t = {first - 1} back."
        powers = abs(math.log10(late) - math.log10(early))
        if powers < math.log10(_STEADY):
            return f"The gradient keeps its size on its way back to t = {first}."
        factor = f"{float(f'{10**powers:.2g}'):,.0f}" if powers < 6 else f"1e{powers:.0f}"
        change = "shrinks" if early < late else "grows"
        return f"The gradient {change} about {factor} times on its way back to t = {first}."

    def scene(self, turn: int) -> Scene:
        marker, x = Graphic(), self._across(turn)
        if (y := self._down(self.norms[turn])) is not None:
            marker.path(f"M{x:.1f} {y:.1f}V{AREA.bottom}", stroke=palette.GREY)
            marker.circle(x, y, 3, palette.GRADIENT)
        marker.circle(x, AREA.bottom, 6, "#FFFFFF", "#4A505A")
        last, y = len(self.norms) - 1, AREA.bottom + 9
        left = min(max(x - 25, 0), WIDTH - 37)
        marker.words.append(Text(str(turn), Rect(left, y, 50, 14), 11, bold=True))
        if x > AREA.x + 56:
            marker.words.append(Text("t = 0", Rect(AREA.x, y, 50, 14), 10, "left", muted=True))
        if x < AREA.right - 56:
            end = Rect(AREA.right - 50, y, 50, 14)
            marker.words.append(Text(str(last), end, 10, "right", muted=True))
        return Scene(WIDTH, HEIGHT, [self._plot, marker])

    def facts(self, turn: int) -> str:
        """HTML for the side of the plot."""
        norm = self.norms[turn]
        rows = {
            "shape": numbers.shape(self.shape),
            "gradient size": numbers.MISSING if norm is None else numbers.number(norm),
        }
        lines = "".join(
            '<div style="display:flex;justify-content:space-between;margin-top:5px">'
            f"{html.note(label)}{html.code(text)}</div>"
            for label, text in rows.items()
        )
        return (
            f'<div style="font-weight:bold">{html.code(self.name)} at {html.code(f"t = {turn}")}'
            f'</div>{lines}<div style="margin-top:8px">{html.escape(self.verdict)}</div>'
        )

    @cached_property
    def _powers(self) -> tuple[int, int]:
        sizes = [math.log10(norm) for norm in self.norms if norm and math.isfinite(norm)] or [0]
        low = math.floor(min(sizes) - 0.01)
        return low, max(math.ceil(max(sizes)), low + 2)

    def _across(self, turn: float) -> float:
        return AREA.x + AREA.width * turn / max(1, len(self.norms) - 1)

    def _down(self, norm: float | None) -> float | None:
        if norm is None or not math.isfinite(norm):
            return None
        low, high = self._powers
        return AREA.bottom - (AREA.height * (math.log10(norm) - low) / (high - low) if norm else 0)

    @cached_property
    def _plot(self) -> Graphic:
        graphic, (low, high) = Graphic(), self._powers
        graphic.words.append(Text(TITLE, Rect(0, 2, 300, 16), 12, "left", bold=True, sans=True))
        known = any(norm is not None for norm in self.norms)
        for power in range(high, low, -math.ceil((high - low) / 3)) if known else ():
            y = round(AREA.bottom - AREA.height * (power - low) / (high - low)) + 0.5
            graphic.path(f"M{AREA.x} {y}H{AREA.right}", stroke=palette.DIVIDER)
            text = f"{10.0**power:g}" if abs(power) < 3 else f"1e{numbers.integer(power)}"
            graphic.words.append(
                Text(text, Rect(0, y - 7, AREA.x - 6, 14), 10, "right", muted=True)
            )
        points, bad = self._points()
        if points:
            line = "L".join(f"{x:.1f} {y:.1f}" for x, y in points)
            under = f"M{line}V{AREA.bottom}H{points[0][0]:.1f}z"
            graphic.path(under, palette.translucent(palette.GRADIENT, 0.13))
            graphic.path(f"M{line}", stroke=palette.GRADIENT, width=1.6)
        if bad:
            band = Rect(bad[0], AREA.y, max(2, bad[-1] - bad[0]), AREA.height)
            graphic.rect(band, 0, palette.ALARM_FILL)
            words = Rect(min(band.x + 4, WIDTH - 80), AREA.y, 80, 16)
            graphic.words.append(Text("NaN or inf", words, 11, "left", bold=True))
        graphic.rect(Rect(AREA.x, AREA.bottom - 1.5, AREA.width, 3), 1.5, palette.BORDER)
        return graphic

    def _points(self) -> tuple[list[tuple[float, float]], list[float]]:
        """The curve, with each column's highest and lowest point; and where it has no value."""
        points, bad = [], []
        for turns in np.array_split(range(len(self.norms)), min(_COLUMNS, len(self.norms))):
            known = {t: norm for t in turns.tolist() if (norm := self.norms[t]) is not None}
            finite = sorted((norm, t) for t, norm in known.items() if math.isfinite(norm))
            bad += [self._across(t) for t, norm in known.items() if not math.isfinite(norm)]
            for t in sorted({t for _, t in (*finite[:1], *finite[-1:])}):
                points.append((self._across(t), self._down(known[t]) or 0.0))
        return points, bad


def trend_of(part: Part, cursor: Cursor, describer: Describer) -> Trend | None:
    """Of a loop or a recurrence; None if it did not run in these turns of the loops round it."""
    outer = cursor.turns(part)
    if part.role is Role.LOOP:
        if outer not in part.spans:
            return None
        items = turn_items(part, outer)
        last = next((item for item in reversed(items) if item), None)
        if last is None:
            return None
        name = describer.title(part, part.spans[outer])
        name = wording.name(last) or (wording.word(last) if name == "loop" else name)
        return Trend(name, last.shape, [_norm(item) for item in items], last.flows)
    if (item := part.items.get(outer)) is None:
        return None
    steps = item.through_time
    norms = [steps[t].norm if steps else None for t in range(item.steps)]
    return Trend(f"{item.op} gates", item.inputs[0].shape[1:], norms, item.flows)


def _norm(item: Item | None) -> float | None:
    return item.gradient.norm if item and item.gradient else None
