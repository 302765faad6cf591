"""Predictions of real values: a curve for one input, otherwise predicted against actual."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import axes, panel
from nbtensor.display.dashboard.axes import Axis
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
    drawn = _spread(len(x))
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
        _alarm(model) or panel.key(panel.line_mark(), "model"),
        panel.key(target_mark, "target"),
    )
    picture = chart.markup("The model's curve over the target")
    return heading + picture + _residuals(across, x, model - target, chart.left)


def scatter_panel(targets: NDArray[Any], outputs: NDArray[Any], source: str) -> str:
    """A perfect model puts every dot on the diagonal."""
    target, model = _floats(targets), _floats(outputs)
    drawn = _spread(len(target))
    both = axes.linear(*_extent(target, model), 5, margin=0.04)
    chart = Chart(both, both, panel.CHART_HEIGHT)
    chart.frame()
    chart.line([both.low, both.high], [both.low, both.high], _TARGET_DOT, 1)
    chart.dots(target[drawn], model[drawn], _DOT, 4.5 if len(drawn) <= 300 else 3)
    muted = f"{html.SANS};font-size:11px;opacity:{palette.MUTED}"
    chart.label("↑ predicted", both.low, 12, "after", muted)
    chart.label("actual →", both.high, chart.floor - 15, "before", muted)
    if len(drawn) < len(target):
        source += f", {len(drawn):,} values drawn"
    error = numbers.number(float(np.abs(model - target).mean()))
    aside = _alarm(model) or panel.figure(error, "mean error")
    picture = chart.markup(f"Predicted against actual values, with a mean error of {error}")
    return panel.heading("Prediction", source, aside) + picture


def _residuals(across: Axis, x: NDArray[Any], residual: NDArray[Any], left: int) -> str:
    largest = float(np.fmax.reduce(np.abs(residual), initial=0))
    reach = max(largest, 1 / LARGEST)
    chart = Chart(across, Axis(-reach, reach, ((0, "0"),)), _RESIDUAL_HEIGHT, left=left)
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


def _spread(n: int) -> NDArray[Any]:
    return np.linspace(0, n - 1, min(n, MOST_POINTS)).astype(int)


def _is_smooth(target: NDArray[Any]) -> bool:
    """Whether the targets trace a curve. Joining noisy ones would draw a scribble."""
    return len(target) >= 12 and bool(np.abs(np.diff(target, 2)).mean() <= 0.02 * np.ptp(target))


def _alarm(model: NDArray[Any]) -> str:
    bad = int(np.isnan(model).sum())
    return html.alarm_badge(f"{bad:,} NaN or inf") if bad else ""
