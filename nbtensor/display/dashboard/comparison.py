"""Several runs on the same charts. A run that blows up leaves its chart, and flattens no other."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import axes, curves, panel
from nbtensor.display.dashboard.chart import Chart
from nbtensor.display.dashboard.header import duration, top_row
from nbtensor.display.dashboard.pictures import HUES
from nbtensor.display.dashboard.series import Points, Series
from nbtensor.display.dashboard.state import (
    VALIDATION,
    DashboardState,
    ViewOptions,
    is_share,
    latest_text,
)

MOST_RUNS = len(HUES)
_MOST_CHARTS = 6
# A stroke in the chart, and the border that stands for it in the table.
_STROKES = (("", "solid"), ("6 4", "dashed"), ("0.1 4", "dotted"))

_HEADROOM = 1.5  # over the other runs, so that one is seen to climb out
_MOST_BANDS = 4  # more would hide the lines
_CROWD_POINTS = 40
_crowd_points: WeakKeyDictionary[Series, Points] = WeakKeyDictionary()


def pieces(states: Mapping[str, DashboardState], view: ViewOptions) -> list[str]:
    names = list(dict.fromkeys(name for state in states.values() for name in state.series))
    names.sort(key=lambda name: (name.removeprefix(VALIDATION) != "loss", name != "loss"))
    shown, rest = names[:_MOST_CHARTS], names[_MOST_CHARTS:]
    badges = [html.badge(numbers.count(len(states), "run"))]
    left_out = [html.note(f"not drawn: {', '.join(rest[:20])}")] if rest else []
    lines = [
        RunLine(label, state, HUES[number], _STROKES[number % len(_STROKES)][0])
        for number, (label, state) in enumerate(states.items())
    ]
    last = max(state.steps for state in states.values())
    with np.errstate(all="ignore"):
        charts = [overlay_chart(n, lines, view, last_step=last, main=n == shown[0]) for n in shown]
    cells = [panel.cell(chart, "1 1 380px") for chart in charts]
    table = panel.row(panel.cell(_table(states, shown)))
    return panel.card([top_row("Comparison", badges, left_out), panel.row(*cells), table])


def _table(states: Mapping[str, DashboardState], names: list[str]) -> str:
    lines = [_line("", [html.note(word) for word in ("steps", "time", *names)])]
    for number, (label, state) in enumerate(states.items()):
        name = panel.line_mark(HUES[number], _STROKES[number % len(_STROKES)][1])
        name += f" <b>{html.escape(label)}</b> "
        if state.status in ("diverged", "failed"):
            name += html.alarm_badge(state.status)
        elif state.status != "finished":
            name += html.badge(state.status)
        values = [
            latest_text(n, state.series[n]) if n in state.series else numbers.MISSING for n in names
        ]
        facts = [numbers.count(state.steps), " ".join(duration(state.seconds)), *values]
        lines.append(_line(name, [html.code(fact) for fact in facts]))
    return "".join(lines)


def _line(name: str, values: list[str]) -> str:
    cells = "".join(
        f'<span style="flex:0 1 92px;text-align:right;{panel.CLIPPED}">{value}</span>'
        for value in values
    )
    return (
        '<div style="display:flex;gap:8px;height:22px;line-height:22px">'
        f'<span style="flex:1 1 160px;{panel.CLIPPED}">{name}</span>{cells}</div>'
    )


class RunLine(NamedTuple):
    label: str
    state: DashboardState
    colour: str
    dash: str = ""
    width: float = 2


def overlay_chart(
    name: str,
    lines: Sequence[RunLine],
    view: ViewOptions,
    *,
    last_step: int,
    main: bool,
    crowd: Sequence[DashboardState] = (),
    keys: Sequence[str] = (),
) -> str:
    """A heading and a chart. The `crowd` is drawn in grey, behind the lines."""
    runs = [(line, s) for line in lines if (s := line.state.within(name, view.zoom)) and s.count]
    rest = [s for state in crowd if (s := state.within(name, view.zoom)) and s.count]
    every = [series for _, series in runs] + rest
    fitted, wild = _without_blow_ups(name, every)
    y = curves.value_axis(name, fitted, 6, view.log if main or _is_loss(name) else None)
    first, last = view.zoom or (0, last_step)
    chart = Chart(axes.steps(last, 5, first), y, panel.CHART_HEIGHT, left=34, right=16)
    chart.frame()

    def stroke(series: Series, points: Points, colour: str, width: float, dash: str = "") -> None:
        values = points.smoothed(view.smoothing, log=y.log)
        steps = points.step
        if series in wild:
            steps, values = _inside(chart, steps, values)
        chart.line(steps, values, colour, width, dash)
        if len(points.step) == 1 and y.low <= points.mean[0] <= y.high:
            chart.dots(points.step, points.mean, colour, 2 * width + 1)

    grey = palette.translucent(palette.GREY, min(0.5, max(0.22, 2 / math.sqrt(len(rest) + 1))))
    for series in rest:
        stroke(series, _few_points(series), grey, 1)
    notes = [curves.HoverCurve(line.label, line.colour, s, s.points()) for line, s in runs]
    for _, colour, series, points in notes if len(every) <= _MOST_BANDS else ():
        if series.thinned and series not in wild:
            chart.band(points.step, points.low, points.high, palette.translucent(colour, 0.12))
    for (line, series), note in reversed(list(zip(runs, notes, strict=True))):
        stroke(series, note.points, line.colour, line.width, line.dash)

    keys = list(keys)
    if bad := [series.first_bad for series in every if series.first_bad]:
        chart.dots([step for step, _ in bad], y.high, palette.ALARM, 6)
        step, value = bad[0]
        words = f"{numbers.number(value)} at step {step:,}" if len(bad) == 1 else "NaN or inf"
        keys.append(panel.key(panel.dot_mark(palette.ALARM), words))
    if off := sum(series.high > y.high or series.low < y.low for series in wild):
        arrow = "↑" if any(series.high > y.high for series in wild) else "↓"
        keys.append(panel.key(arrow, f"{off:,} off the scale"))
    if main:
        heading = curves.view_heading(view, name, fitted, y, keys)
    else:
        heading = panel.heading(curves.title(name), curves.scale_note(fitted, y), *keys)
    data = curves.hover_data(name, notes) if view.live else {}
    return heading + chart.markup(f"{name} of {numbers.count(len(every), 'run')}", **data)


def _is_loss(name: str) -> bool:
    return name.rpartition("_")[2] in ("loss", "mse", "rmse", "mae", "error")


def _without_blow_ups(name: str, every: list[Series]) -> tuple[list[Series], set[Series]]:
    """The series that the axis is to fit, and those that blew up, which are cut short there."""
    known = [series for series in every if series.low <= series.high]
    sound = [series for series in known if math.isfinite(series.last)]
    if not sound or all(is_share(name, series.low, series.high) for series in known):
        return every, set()
    # Most runs may have blown up, so the measure of a loss is the run that ends lowest.
    if _is_loss(name) and (size := _start(min(sound, key=lambda series: series.last))) > 0:
        wild = {series for series in known if _blew_up(series, size)}
    else:
        size = sorted(map(_size, sound))[(len(sound) - 1) // 2]
        wild = {series for series in known if _size(series) > 1000 * size > 0}
    tame = [series for series in known if series not in wild]
    if not (wild and tame):
        return every, set()
    low, high = min(series.low for series in tame), max(series.high for series in tame)
    floor, ceiling = min(low * _HEADROOM, 0), high + (_HEADROOM - 1) * (high - low)
    for series in wild:
        buckets = series.buckets.copy()
        outside = (buckets["low"] > ceiling) | (buckets["high"] < floor)
        buckets["low"] = np.where(outside, np.inf, np.maximum(buckets["low"], floor))
        buckets["high"] = np.where(outside, -np.inf, np.minimum(buckets["high"], ceiling))
        tame.append(replace(series, buckets=buckets))
    return tame, wild


def _blew_up(series: Series, size: float) -> bool:
    """A loss that merely starts higher than `size` has not."""
    if series.first_bad or series.high > 3 * _start(series):
        return series.high > 3 * size
    return series.high > 1e4 * size


def _start(series: Series) -> float:
    highs = series.buckets["high"]
    return float(highs[np.isfinite(highs).argmax()])


def _size(series: Series) -> float:
    return max(abs(series.low), abs(series.high))


def _inside(
    chart: Chart, steps: NDArray[Any], values: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A line that breaks off at the edge. It would otherwise run along it, as if level."""
    outside = (values > chart.y.high) | (values < chart.y.low)
    # Each point is taken twice, so that two in a row can have a gap between them.
    gap = outside & np.append(outside[1:], True)
    lone = gap & np.insert(outside[:-1], 0, True, axis=0)
    pairs = np.column_stack([np.where(lone, np.nan, values), np.where(gap, np.nan, values)])
    return np.repeat(steps, 2), pairs.ravel()


def _few_points(series: Series) -> Points:
    """Hundreds of lines must be calm to be read, and short to be sent."""
    if (points := _crowd_points.get(series)) is None:
        points = series.points()
        if (count := len(points.step)) > _CROWD_POINTS:
            # The first and the last stay as they are, so that the line keeps its length.
            edges = np.r_[0, np.linspace(1, count - 1, _CROWD_POINTS - 1).astype(int), count]
            step, mean = (
                np.add.reduceat(column, edges[:-1]) / np.diff(edges)
                for column in (points.step, points.mean)
            )
            points = Points(step, mean, mean, mean, np.isnan(mean))
        _crowd_points[series] = points
    return points
