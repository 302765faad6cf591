"""Predictions of real values: a curve for one input, otherwise predicted against actual."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import axes, panel, pictures
from nbtensor.display.dashboard.axes import ChartAxis
from nbtensor.display.dashboard.chart import INK, Chart
from nbtensor.display.dashboard.series import LARGEST

MOST_POINTS = 1000
_MOST_BARS = 120
_RESIDUAL_HEIGHT = 54
_TARGET = palette.translucent(palette.GREY, 0.32)
_TARGET_DOT = palette.translucent(palette.GREY, 0.5)
_DOT = palette.translucent(palette.LOSS, 0.65)


def curve_panel(
    inputs: NDArray[Any], targets: NDArray[Any], outputs: NDArray[Any], source: str
) -> str:
    """The model over the target, and under them their difference."""
    order = np.argsort(inputs.ravel(), kind="stable")
    x, target, model = (_floats(values)[order] for values in (inputs, targets, outputs))
    drawn = _spread(len(x), MOST_POINTS // 2)
    across = axes.linear(*_extent(x), 6).named("x = ")
    up = axes.linear(*_extent(target, model), 5, margin=0.04)
    chart = Chart(replace(across, ticks=()), up, panel.CHART_HEIGHT - _RESIDUAL_HEIGHT - 16)
    chart.frame()
    if _is_smooth(target):
        chart.line(x[drawn], target[drawn], _TARGET, 6)
        target_mark = panel.band_mark(_TARGET)
    else:
        chart.dots(x[drawn], target[drawn], _TARGET_DOT, 4)
        target_mark = panel.dot_mark(_TARGET_DOT)
    chart.line(x[drawn], model[drawn], INK, 1.75)

    heading = panel.heading(
        "Prediction",
        source,
        _alarm(int(np.isnan(model).sum())) or panel.key(panel.line_mark(), "model"),
        panel.key(target_mark, "target"),
    )
    picture = chart.markup("The model's curve over the target")
    return heading + picture + _residuals(across, x, model - target, chart.left)


def curve_thumbnail(inputs: NDArray[Any], targets: NDArray[Any], outputs: NDArray[Any]) -> str:
    order = np.argsort(inputs.ravel(), kind="stable")
    drawn = order[_spread(inputs.size, 60)]
    x, target, model = (_floats(values.ravel()[drawn]) for values in (inputs, targets, outputs))
    chart = _small_chart(x, target)
    if _is_smooth(_floats(targets)[order]):
        chart.line(x, target, _TARGET, 3.5)
    else:
        chart.dots(x, target, _TARGET, 3)
    chart.line(x, model, INK, 1.25)
    return chart.markup("The model's curve")


@dataclass(frozen=True, eq=False)
class Pairs:
    """Some targets with the model's values for them, and facts about all."""

    target: NDArray[Any]
    model: NDArray[Any]
    count: int
    bad: int
    error: float
    extent: tuple[float, float]

    def score(self) -> str:
        """For a panel's heading: the mean error, or how many of the model's values are bad."""
        return _alarm(self.bad) or panel.figure(numbers.number(self.error), "mean error")


def pair_up(targets: NDArray[Any], outputs: NDArray[Any]) -> Pairs:
    target, model = _floats(targets), _floats(outputs)
    drawn, bad = _spread(len(target)), int(np.isnan(model).sum())
    error = float(np.abs(model - target).mean())
    return Pairs(target[drawn], model[drawn], len(target), bad, error, _extent(target, model))


def scatter_thumbnail(pairs: Pairs) -> str:
    chart, drawn = _small_chart(pairs.target, pairs.target), _spread(len(pairs.target), 70)
    chart.dots(pairs.target[drawn], pairs.model[drawn], _DOT, 2.5)
    return chart.markup("Predicted against actual")


def scatter_panel(pairs: Pairs, source: str) -> str:
    """A perfect model puts every dot on the diagonal."""
    drawn = len(pairs.target)
    both = axes.linear(*pairs.extent, 5, margin=0.04)
    chart = Chart(both, both, panel.CHART_HEIGHT)
    chart.frame()
    chart.line([both.low, both.high], [both.low, both.high], _TARGET_DOT, 1)
    chart.dots(pairs.target, pairs.model, _DOT, 4.5 if drawn <= 300 else 3)
    muted = f"{html.SANS};font-size:11px;opacity:{palette.MUTED}"
    chart.label("↑ predicted", both.low, 12, "after", muted)
    chart.label("actual →", both.high, chart.floor - 15, "before", muted)
    if drawn < pairs.count:
        source += f", {drawn:,} values drawn"
    error = numbers.number(pairs.error)
    picture = chart.markup(f"Predicted against actual values, with a mean error of {error}")
    return panel.heading("Prediction", source, pairs.score()) + picture


def _small_chart(x: NDArray[Any], y: NDArray[Any]) -> Chart:
    across, up = (replace(axes.linear(*_extent(v), 2, margin=0.04), ticks=()) for v in (x, y))
    return Chart(across, up, pictures.THUMBNAIL_HEIGHT, left=0)


def _residuals(across: ChartAxis, x: NDArray[Any], residual: NDArray[Any], left: int) -> str:
    largest = float(np.fmax.reduce(np.abs(residual), initial=0))
    reach = max(largest, 1 / LARGEST)
    chart = Chart(across, ChartAxis(-reach, reach, ((0, "0"),)), _RESIDUAL_HEIGHT, left=left)
    chart.frame()
    known = ~np.isnan(x + residual)
    bars = min(len(x), _MOST_BARS)
    index = np.rint(across.place(x[known]) * (bars - 1)).astype(int)
    centres = np.linspace(across.low, across.high, bars)
    half = 0.4 * (across.high - across.low) / max(bars, 40)
    for extreme, colour in ((np.maximum, palette.POSITIVE), (np.minimum, palette.NEGATIVE)):
        heights = np.zeros(bars)
        extreme.at(heights, index, residual[known])
        at = centres[heights != 0]
        chart.boxes(at - half, 0, at + half, heights[heights != 0], colour)
    within = numbers.number(largest) if known.any() else numbers.MISSING
    caption = f"model {numbers.MINUS} target, within ±{within}"
    return (
        f'<div style="height:16px;text-align:center;margin-left:{left}px;{panel.CLIPPED}">'
        f"{html.note(caption)}</div>{chart.markup(caption)}"
    )


def _floats(values: NDArray[Any]) -> NDArray[Any]:
    """Flat, with NaN for all that is not finite."""
    flat = values.astype(np.float64).ravel()
    return np.where(np.isfinite(flat), flat.clip(-LARGEST, LARGEST), np.nan)


def _extent(*arrays: NDArray[Any]) -> tuple[float, float]:
    values = np.concatenate(arrays)
    low, high = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
    return float(low), float(high)


def _spread(n: int, most: int = MOST_POINTS) -> NDArray[Any]:
    return np.linspace(0, n - 1, min(n, most)).astype(int)


def _is_smooth(target: NDArray[Any]) -> bool:
    """Whether the targets trace a curve. Joining noisy ones would draw a scribble."""
    return len(target) >= 12 and bool(np.abs(np.diff(target, 2)).mean() <= 0.02 * np.ptp(target))


def _alarm(bad: int) -> str:
    return html.alarm_badge(f"{bad:,} NaN or inf") if bad else ""
