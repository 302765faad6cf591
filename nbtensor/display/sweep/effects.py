"""The ranking metric against each setting: a dot for each finished trial."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.cluster.sweeps import grid
from nbtensor.cluster.sweeps.results import Trial
from nbtensor.display import numbers, palette
from nbtensor.display.dashboard import axes, curves, panel
from nbtensor.display.dashboard.axes import ChartAxis
from nbtensor.display.dashboard.chart import Chart
from nbtensor.display.dashboard.series import Series
from nbtensor.display.sweep.state import SweepState

_MOST_PANELS = 4
_MOST_LEVELS = 6  # of a numeric setting, before it gets a true axis
_MOST_DOTS = 1000
_HEIGHT, _ROW, _LABELS = 88, 24, 16  # pixels: in all, for what is off the scale, and for x
_OFF_THE_SCALE = palette.translucent(palette.ALARM, 0.1)
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, and the same in every frame


def panels(state: SweepState, scored: list[Trial], colours: dict[int, str]) -> list[str]:
    results = state.results
    names, (metric, maximize) = results.varied[:_MOST_PANELS], results.goal()
    every = -(-len(scored) // _MOST_DOTS)
    trials = [t for rank, t in enumerate(scored) if t.number in colours or rank % every == 0]
    values = np.array([trial.metrics[metric] for trial in trials])
    limit = _largest_usual(values, maximize)
    usual, above, below = np.abs(values) <= limit, values > limit, values < -limit
    y = curves.value_axis(metric, [Series().extended(np.zeros(usual.sum()), values[usual])], 3)
    # What has blown up gets a row of its own. At the scale's edge it would pass for a good run.
    rows = [(usual, y, _HEIGHT - _ROW * (int(above.any()) + int(below.any())))]
    if above.any():
        rows.insert(0, (above, _row("≥", values[above].min()), _ROW))
    if below.any():
        rows.append((below, _row("≤", values[below].max()), _ROW))
    left = max(Chart(y, axis, _ROW, left=34).left for _, axis, _ in rows)
    cells = []
    for name in names:
        x, places = _places(state, name, trials, 120 // max(len(names), 2))
        markup = panel.heading(name, f"and {metric}")
        for chosen, axis, height in rows:
            last = chosen is rows[-1][0]
            chart = Chart(
                x if last else replace(x, ticks=()), axis, height + _LABELS * last, left=left
            )
            if axis is not y:
                chart.boxes(x.low, axis.low, x.high, axis.high, _OFF_THE_SCALE)
            chart.frame(grid=axis is y)
            heights = values if axis is y else np.zeros(len(values))
            chart.dots(places[chosen], heights[chosen], palette.translucent(palette.GREY, 0.6), 4.5)
            for at in reversed(np.flatnonzero(chosen)):
                if colour := colours.get(trials[at].number):
                    chart.dots(places[at], heights[at], colour, 7)
            markup += chart.markup(f"{metric} against {name}" + ", off the scale" * (axis is not y))
        cells.append(panel.cell(markup, "1 1 220px", "effect"))
    return cells


def _largest_usual(values: NDArray[Any], maximize: bool | None) -> float:
    """A value that is larger than this, either way, has blown up."""
    sizes = np.sort(np.abs(values[values != 0]))
    if not sizes.size:
        return 0
    middle = float(sizes[(len(sizes) - 1) // 2])
    # Most may have blown up. Where less is better, the best one tells.
    return 1000 * (
        min(middle, max(abs(values.min()), sizes[0], 1)) if maximize is False else middle
    )


def _row(sign: str, nearest: float) -> ChartAxis:
    return ChartAxis(-1, 1, ((0, sign + numbers.number(nearest)),))


def _places(
    state: SweepState, name: str, trials: list[Trial], room: int
) -> tuple[ChartAxis, NDArray[Any]]:
    """An axis over the whole grid, with `room` letters for its labels, and where trials lie."""
    levels = {
        words[name]: trial.config[name]
        for trial, words in zip(state.results.trials, state.words, strict=True)
        if name in words
    }
    if len(levels) > _MOST_LEVELS and all(map(_is_number, levels.values())):
        low, high = float(min(levels.values())), float(max(levels.values()))
        wide = low > 0 and high >= 30 * low
        x = axes.logarithmic(low, high, 4) if wide else axes.linear(low, high, 4, margin=0.05)
        return x, np.array([trial.config.get(name, math.nan) for trial in trials], np.float64)
    ordered = sorted(levels, key=lambda word: grid.order(levels[word]))
    labels = [_label(levels[word], word) for word in ordered]
    # A word can be cut short, but a number cannot: then only every so many are labelled.
    figures = [label for w, label in zip(ordered, labels, strict=True) if _is_number(levels[w])]
    stride = -(-len(labels) * (max([4, *map(len, figures)]) + 1) // room)
    letters = room * stride // len(labels) - 1
    ticks = tuple(
        (float(at), label if len(label) <= letters else label[: letters - 1] + "…")
        for at, label in list(enumerate(labels))[::stride]
    )
    index = {word: at for at, word in enumerate(ordered)}
    places = np.array([index.get(state.words[t.number].get(name, ""), math.nan) for t in trials])
    jitter = np.array([trial.number * _GOLDEN % 1 - 0.5 for trial in trials])
    return ChartAxis(-0.5, len(ordered) - 0.5, ticks), places + 0.4 * jitter


def _is_number(value: Any) -> bool:
    size: Any = abs(value) if isinstance(value, Real) else math.inf
    return bool(size < 1e300)


def _label(value: Any, word: str) -> str:
    return numbers.number(value) if _is_number(value) and 0 < abs(value) < 1e-3 else word
