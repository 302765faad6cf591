"""The charts of a quantity against the step: the loss, and each metric."""

import math

import numpy as np

from nbtensor.display import numbers, palette
from nbtensor.display.dashboard import axes, panel
from nbtensor.display.dashboard.axes import Axis
from nbtensor.display.dashboard.board import Board, is_share, reading
from nbtensor.display.dashboard.chart import INK, Chart
from nbtensor.display.dashboard.series import Series

_LOG_FROM = 30  # the ratio of greatest to least at which a linear scale hides the later values
_MOST_DIAMONDS = 40
_BAND = palette.translucent(palette.POSITIVE, 0.22)
_GREY_BAND = palette.translucent(palette.GREY, 0.22)
_BOLD = "font-size:11px;font-weight:bold"


def main_panel(board: Board, name: str) -> str:
    """The large chart, with a legend."""
    training, validation = board.pair(name)
    y = value_axis(name, _present(training, validation), 6)
    keys = []
    if training:
        keys.append(panel.key(panel.line_mark(palette.LOSS), "training"))
    if validation:
        keys.append(panel.key(_validation_mark(validation), "validation"))
    if training and training.thinned:
        keys.append(panel.key(panel.band_mark(_BAND), f"min to max of {training.width:,} steps"))
    chart = _chart(board, name, axes.steps(_last_step(board), 6), y, panel.CHART_HEIGHT)
    return panel.heading(_title(name), _scale_note(board, name, y), *keys) + chart


def small_panel(board: Board, name: str, height: int, step_labels: int) -> str:
    """A metric's chart. It shares the legend of the large one."""
    training, validation = board.pair(name)
    y = value_axis(name, _present(training, validation), 3 if height < 100 else 5)
    x = axes.steps(_last_step(board), step_labels)
    notes = ["" if training else "validation", _scale_note(board, name, y)]
    heading = panel.heading(_title(name), ", ".join(filter(None, notes)))
    return heading + _chart(board, name, x, y, height)


def spark_panel(board: Board, name: str, height: int) -> str:
    """A metric in little room: no steps under it, and its latest value in the heading."""
    training, validation = board.pair(name)
    y = value_axis(name, _present(training, validation), 3)
    latest = [
        panel.figure(reading(name, series), unit)
        for series, unit in ((training, ""), (validation, "val"))
        if series
    ]
    heading = panel.heading(_title(name), "log" if y.log else "", *latest)
    return heading + _chart(board, name, Axis(0, max(_last_step(board), 1)), y, height)


def value_axis(name: str, series: list[Series], most: int) -> Axis:
    """An axis over every finite value: logarithmic if none is negative and they range widely."""
    low = min((one.low for one in series), default=math.inf)
    high = max((one.high for one in series), default=-math.inf)
    least = min((one.least_positive for one in series), default=math.inf)
    if is_share(name, low, high):
        return axes.shares(low, high, most)
    if low >= 0 and high >= _LOG_FROM * least:
        return axes.logarithmic(least, high, most)
    return axes.linear(low, high, most, margin=0.05)


def _chart(board: Board, name: str, x: Axis, y: Axis, height: int) -> str:
    training, validation = board.pair(name)
    chart = Chart(x, y, height, left=34, right=52 if x.ticks else 0)
    if board.steps < x.high:
        chart.boxes(board.steps, y.low, x.high, y.high, palette.translucent(palette.GREY, 0.05))
    chart.frame()
    if training and training.count:
        points = training.points()
        if training.thinned:
            chart.band(points.step, points.low, points.high, _BAND)
        chart.line(points.step, points.mean, palette.LOSS, 1.75)
        if math.isfinite(training.last):
            chart.dots(training.last_step, training.last, palette.LOSS, 5)
    if validation and validation.count:
        points = validation.points()
        if validation.thinned:
            chart.band(points.step, points.low, points.high, _GREY_BAND)
        sparse = validation.count <= _MOST_DIAMONDS
        if not (sparse and training):
            chart.line(points.step, points.mean, INK, 1.25)
        if sparse:
            chart.diamonds(points.step, points.mean, 4 if height > 100 else 3)
    _mark_bad_values(chart, _present(training, validation))
    if x.ticks:
        _label_latest(chart, board, name)
    latest = ", ".join(
        f"{kind} {reading(name, series)}"
        for kind, series in (("training", training), ("validation", validation))
        if series
    )
    return chart.markup(f"{name} up to step {board.steps:,}: {latest or 'no values yet'}")


def _mark_bad_values(chart: Chart, series: list[Series]) -> None:
    firsts = [one.first_bad for one in series if one.first_bad]
    if not firsts:
        return
    steps = np.concatenate([points.step[points.bad] for points in map(Series.points, series)])
    chart.rules(steps, palette.ALARM, length=5)
    step, value = min(firsts)
    chart.rules(step, palette.ALARM)
    side = "after" if chart.x.place(step) < 0.6 else "before"
    text = f"{numbers.number(value)} at step {step:,}"
    chart.label(text, step, 20, side, f"{_BOLD};color:{palette.ALARM}")


def _label_latest(chart: Chart, board: Board, name: str) -> None:
    """Write each curve's latest value at its end, and keep the two apart."""
    labels = []
    for series, colour in zip(board.pair(name), (f";color:{palette.LOSS}", ""), strict=True):
        if series and math.isfinite(series.last):
            labels.append((float(chart.down(series.last)), reading(name, series), colour))
    labels.sort()
    tops = [top for top, _, _ in labels]
    if len(tops) == 2 and tops[1] - tops[0] < 13:
        middle = min(max(sum(tops) / 2, 11), chart.floor - 13)
        tops = [middle - 6.5, middle + 6.5]
    for top, (_, text, colour) in zip(tops, labels, strict=True):
        chart.label(text, board.steps, top, "after", _BOLD + colour)


def _last_step(board: Board) -> int:
    if board.total_steps is not None and board.steps <= board.total_steps:
        return board.total_steps
    return axes.room_for(board.steps) if board.status == "running" else board.steps


def _scale_note(board: Board, name: str, y: Axis) -> str:
    if not y.log:
        return ""
    has_zero = any(series.low == 0 for series in _present(*board.pair(name)))
    return "log scale, 0 at the bottom" if has_zero else "log scale"


def _validation_mark(series: Series) -> str:
    return panel.DIAMOND_MARK if series.count <= _MOST_DIAMONDS else panel.line_mark()


def _title(name: str) -> str:
    return name.capitalize() if name in ("loss", "accuracy") else name


def _present(*series: Series | None) -> list[Series]:
    return [one for one in series if one]
