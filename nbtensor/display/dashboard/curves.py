"""The charts of the loss and each metric, with the changes that were made to the run."""

import base64
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtensor.display import numbers, palette
from nbtensor.display.dashboard import axes, controls, marks, panel
from nbtensor.display.dashboard.axes import ChartAxis
from nbtensor.display.dashboard.chart import INK, Chart
from nbtensor.display.dashboard.series import Points, Series
from nbtensor.display.dashboard.state import DashboardState, ViewOptions, is_share, latest_text

_LOG_FROM = 30  # the ratio of greatest to least at which a linear scale hides the later values
_MOST_DIAMONDS = 40
_BAND = palette.translucent(palette.POSITIVE, 0.22)
_GREY_BAND = palette.translucent(palette.GREY, 0.22)
_FAINT = palette.translucent(palette.POSITIVE, 0.45)
_BOLD = "font-size:11px;font-weight:bold"

_NARROW, _WIDE = 180, 290  # the least pixels of the large chart, with and without metrics beside it
_MOST_CHANGES = 50
_LABEL_SHARE = 0.25  # of a chart's width, that the latest value takes at most


def main_panel(
    state: DashboardState,
    view: ViewOptions,
    name: str,
    height: int = panel.CHART_HEIGHT,
    *,
    narrow: bool = False,
) -> str:
    """The large chart, with a legend and the controls of the view."""
    training, validation = state.pair(name, view.zoom)
    shown = _present(training, validation)
    trial = state.trial if name == "loss" else None
    y = value_axis(name, [*shown, trial.loss] if trial else shown, 6, view.log)
    keys = []
    if trial:
        keys.append(panel.key(panel.line_mark(kind="dotted"), "trial"))
    if training:
        word = "smoothed" if view.smoothing else "training"
        keys.append(panel.key(panel.line_mark(palette.LOSS), word))
    if validation:
        keys.append(panel.key(_validation_mark(validation), "validation"))
    if training and training.thinned:
        words = "min to max" if view.live else f"min to max of {training.width:,} steps"
        keys.append(panel.key(panel.band_mark(_BAND), words))
    width = None if height < panel.CHART_HEIGHT else _NARROW if narrow else _WIDE
    chart = _chart(state, view, name, step_axis(state, view, 6), y, height, width)
    return view_heading(view, name, shown, y, keys) + chart


def small_panel(
    state: DashboardState, view: ViewOptions, name: str, height: int, step_labels: int
) -> str:
    """A metric's chart. It shares the legend of the large one."""
    training, validation = state.pair(name, view.zoom)
    shown = _present(training, validation)
    y = value_axis(name, shown, 3 if height < 100 else 5)
    notes = ["" if training else "validation", scale_note(shown, y)]
    heading = panel.heading(title(name), ", ".join(filter(None, notes)))
    return heading + _chart(state, view, name, step_axis(state, view, step_labels), y, height)


def spark_panel(state: DashboardState, view: ViewOptions, name: str, height: int) -> str:
    """A metric in little room: no steps under it, and its latest value in the heading."""
    training, validation = state.pair(name, view.zoom)
    y = value_axis(name, _present(training, validation), 3)
    latest = [
        panel.figure(latest_text(name, series), unit)
        for series, unit in ((training, ""), (validation, "val"))
        if series
    ]
    x = step_axis(state, view, 3)
    heading = panel.heading(title(name), "log" if y.log else "", *latest)
    return heading + _chart(state, view, name, ChartAxis(x.low, x.high), y, height)


def view_heading(
    view: ViewOptions, name: str, series: list[Series], y: ChartAxis, keys: list[str]
) -> str:
    """The heading of a main chart. Where they can work, it has the controls of scale and zoom."""
    note = scale_note(series, y)
    if not (view.live and view.heard):
        return panel.heading(title(name), note, *keys)
    reset = controls.toggle("reset zoom", "zoom", None, on=False)
    tools = [
        controls.toggle("log", "log", not y.log, on=y.log, hint="Log scale"),
        controls.slider(
            "smoothing", "Smoothing", view.smoothing, 0, 1, 0.05, width=56, word="smooth"
        ),
        reset if view.zoom or view.in_file else "",
    ]
    return panel.heading(title(name), note.partition(", ")[2], *keys, tools=controls.group(*tools))


def step_axis(state: DashboardState, view: ViewOptions, most: int) -> ChartAxis:
    if view.zoom:
        return axes.steps(view.zoom[1], most, view.zoom[0])
    return axes.steps(state.horizon, most)


def value_axis(name: str, series: list[Series], most: int, log: bool | None = None) -> ChartAxis:
    """An axis over every finite value. By default it is logarithmic if they range widely."""
    low = min((one.low for one in series), default=math.inf)
    high = max((one.high for one in series), default=-math.inf)
    least = min((one.least_positive for one in series), default=math.inf)
    share = is_share(name, low, high)
    if log is None:
        log = not share and low >= 0 and high >= _LOG_FROM * least
    if log and least <= high:
        return axes.logarithmic(least, high, most)
    return axes.shares(low, high, most) if share else axes.linear(low, high, most, margin=0.05)


def scale_note(series: list[Series], y: ChartAxis) -> str:
    """The scale, and what it cannot show."""
    if not y.log:
        return ""
    low = min(one.low for one in series)
    return "log scale" if low > 0 else f"log scale, {'≤ ' * (low < 0)}0 at the bottom"


def title(name: str) -> str:
    return name.capitalize() if name in ("loss", "accuracy") else name


def _chart(
    state: DashboardState,
    view: ViewOptions,
    name: str,
    x: ChartAxis,
    y: ChartAxis,
    height: int,
    width_for_labels: int | None = None,
) -> str:
    training, validation = state.pair(name, view.zoom)
    chart = Chart(x, y, height, left=34, right=52 if x.ticks else 0)
    if state.steps < x.high:
        chart.boxes(state.steps, y.low, x.high, y.high, palette.translucent(palette.GREY, 0.05))
    chart.frame()
    notes = []
    if training and training.count:
        points = training.points()
        if training.thinned:
            chart.band(points.step, points.low, points.high, _BAND)
        elif view.smoothing:
            chart.line(points.step, points.mean, _FAINT, 1)
        chart.line(points.step, points.smoothed(view.smoothing, log=y.log), palette.LOSS, 1.75)
        if math.isfinite(training.last):
            chart.dots(training.last_step, training.last, palette.LOSS, 5)
        notes.append(HoverCurve(name, palette.LOSS, training, points))
    if validation and validation.count:
        points = validation.points()
        if validation.thinned:
            chart.band(points.step, points.low, points.high, _GREY_BAND)
        sparse = validation.count <= _MOST_DIAMONDS
        if not (sparse and training):
            chart.line(points.step, points.mean, INK, 1.25)
        if sparse:
            chart.diamonds(points.step, points.mean, 4 if height > 100 else 3)
        notes.append(HoverCurve(f"val_{name}", "", validation, points))
    if state.trial and name == "loss":
        points = state.trial.loss.points()
        inside = np.where((x.low <= points.step) & (points.step <= x.high), points.step, np.nan)
        chart.line(inside, points.smoothed(view.smoothing, log=y.log), INK, 1.5, "1 4")
        notes.append(HoverCurve("trial", "", state.trial.loss, points))
    marks.draw(chart, marks.of(state), width_for_labels)
    if view.replay is not None and x.low <= view.replay <= x.high:
        chart.rules(view.replay, palette.NEGATIVE)
    mark_bad_values(chart, _present(training, validation))
    if x.ticks:
        _label_latest(chart, name, marks.of(state), training, validation)
    latest = ", ".join(
        f"{kind} {latest_text(name, series)}"
        for kind, series in (("training", training), ("validation", validation))
        if series
    )
    data = hover_data(name, notes, marks.of(state)) if view.live else {}
    if view.in_file:
        data["scale"] = "log" if y.log else "linear"
    return chart.markup(f"{name} up to step {state.steps:,}: {latest or 'no values yet'}", **data)


def mark_bad_values(chart: Chart, series: list[Series]) -> None:
    firsts = [one.first_bad for one in series if one.first_bad]
    if not firsts:
        return
    steps = np.concatenate([points.step[points.bad] for points in map(Series.points, series)])
    chart.rules(steps, palette.ALARM, length=5)
    step, value = min(firsts)
    chart.rules(step, palette.ALARM)
    side = "after" if chart.x.place(step) < 0.6 else "before"
    text = f"{numbers.number(value)} at step {step:,}"
    chart.label(text, step, chart.floor - 16, side, f"{_BOLD};color:{palette.ALARM}")


def _label_latest(
    chart: Chart, name: str, changes: Sequence[marks.Mark], *pair: Series | None
) -> None:
    """Write each curve's latest value at its end, and keep the two apart."""
    labels = []
    for series, colour in zip(pair, (f";color:{palette.LOSS}", ""), strict=True):
        if series and math.isfinite(series.last):
            labels.append((float(chart.down(series.last)), latest_text(name, series), colour))
    labels.sort()
    tops = [top for top, _, _ in labels]
    if len(tops) == 2 and tops[1] - tops[0] < 13:
        middle = min(max(sum(tops) / 2, 11), chart.floor - 13)
        tops = [middle - 6.5, middle + 6.5]
    end = max((series.last_step for series in _present(*pair)), default=0)
    for change in changes:  # whose line would run through the words
        if (
            end
            < change.step
            <= min(end + _LABEL_SHARE * (chart.x.high - chart.x.low), chart.x.high)
        ):
            end = change.step
    for top, (_, text, colour) in zip(tops, labels, strict=True):
        chart.label(text, end, top, "after", _BOLD + colour)


def _validation_mark(series: Series) -> str:
    return panel.DIAMOND_MARK if series.count <= _MOST_DIAMONDS else panel.line_mark()


def _present(*series: Series | None) -> list[Series]:
    return [one for one in series if one]


class HoverCurve(NamedTuple):
    label: str
    colour: str
    series: Series
    points: Points


def hover_data(
    name: str, curves: list[HoverCurve], changes: Sequence[marks.Mark] = ()
) -> dict[str, str]:
    """Rows of (step, mean, low, high, bad) travel as bytes: JSON is slow, and has no NaN."""
    entries = []
    for label, colour, series, points in curves:
        table = np.column_stack([points.step, points.mean, points.low, points.high, points.bad])
        rows = base64.b64encode(table.astype("<f8").tobytes()).decode()
        entries.append([label, colour, is_share(name, series.low, series.high), rows])
    notes = [[change.step, change.text] for change in changes[-_MOST_CHANGES:]]
    return {"curves": json.dumps(entries), "notes": json.dumps(notes)}
