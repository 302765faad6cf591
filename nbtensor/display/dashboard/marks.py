"""The changes that were made to a run, as dashed lines on a chart with labels beside them."""

from collections.abc import Sequence
from typing import NamedTuple

from nbtensor.display import numbers
from nbtensor.display.dashboard.chart import Chart
from nbtensor.display.dashboard.state import DashboardState
from nbtensor.training.run import Change

_LINES = 4  # of labels, under one another
_TOP, _LINE_HEIGHT = 4, 12  # pixels
_LETTER, _MARGIN, _OVERHANG = 6.1, 10, 40  # pixels
_MOST_LABELS = 16
_ORDER = {
    "checkpoint": 0,
    "lr": 1,
    "early_stop": 2,
    "stop": 2,
    "pace": 3,
}  # which get a label first


class Mark(NamedTuple):
    step: int
    name: str
    text: str


class Label(NamedTuple):
    """`start` and `end` are shares of the chart's width. `line` counts from the top."""

    mark: Mark
    side: str
    start: float
    end: float
    line: int = 0


def of(state: DashboardState) -> list[Mark]:
    """In the order in which they happened."""
    rate, found = state.first_lr, []
    if (step := state.resumed_at) is not None:
        found.append(Mark(step, "checkpoint", f"resumed at {step:,}"))
    for change in state.changes:
        found.append(Mark(change.step, change.name, _text(change, rate)))
        rate = change.value if change.name == "lr" else rate
    return sorted(found, key=lambda mark: mark.step)


def draw(chart: Chart, marks: Sequence[Mark], width: int | None) -> None:
    """Label as many as fit in a chart that is at least `width` pixels wide; with None, none.

    The rest are named under the pointer.
    """
    x = chart.x
    if not (shown := [mark for mark in marks if x.low <= mark.step <= x.high]):
        return
    labels = _chosen(chart, shown, width) if width else []
    for mark, side, _, _, line in labels:
        chart.label(mark.text, mark.step, _TOP + _LINE_HEIGHT * (line + 0.5), side)
    strokes = []
    for step in {round(400 * (m.step - x.low) / (x.high - x.low)): m.step for m in shown}.values():
        at, top = (step - x.low) / (x.high - x.low), 0
        in_the_way = (one for one in labels if one.start < at < one.end and one.mark.step != step)
        for line in sorted({label.line for label in in_the_way}):
            if line and top < _TOP + _LINE_HEIGHT * line:
                strokes.append((step, top, _TOP + _LINE_HEIGHT * line))
            top = _TOP + _LINE_HEIGHT * (line + 1)
        strokes.append((step, top, chart.floor))
    chart.dashes(*zip(*strokes, strict=True))


def _chosen(chart: Chart, marks: list[Mark], width: int) -> list[Label]:
    wanted = sorted(range(len(marks)), key=lambda i: (_ORDER.get(marks[i].name, len(_ORDER)), -i))
    kept: dict[int, Label] = {}
    for number in wanted[:_MOST_LABELS]:
        tried = kept | {number: _beside(chart, marks[number], width)}
        if all(label.line < _LINES for label in _stacked(tried)):
            kept = tried
    return _stacked(kept)


def _beside(chart: Chart, mark: Mark, width: int) -> Label:
    at, length = float(chart.x.place(mark.step)), (_MARGIN + _LETTER * len(mark.text)) / width
    if at + length <= 1 + _OVERHANG / width or at < 0.5:
        return Label(mark, "after", at, at + length)
    return Label(mark, "before", at - length, at)


def _stacked(labels: dict[int, Label]) -> list[Label]:
    """Each goes under the earlier ones that it would touch, so that they read in order."""
    placed: list[Label] = []
    for _, label in sorted(labels.items()):
        above = [one.line for one in placed if one.start < label.end and label.start < one.end]
        placed.append(label._replace(line=max(above, default=-1) + 1))
    return placed


def _text(change: Change, rate: float | None) -> str:
    name, value = change.name, change.value
    if name == "lr" and value is not None:
        return "lr " + " → ".join(numbers.setting(one) for one in (rate, value) if one is not None)
    if name == "pace":
        return f"pace {value:g} s" if value else "full speed"
    if name == "early_stop":
        return "early stop" if value is None else f"early stop, best at {value:,.0f}"
    return name if value in (None, 1) else f"{name} {value:g}"
