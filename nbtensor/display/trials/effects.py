"""The ranking metric against each setting: a dot for each finished trial."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.cluster.sweeps import grid
from nbtensor.cluster.sweeps.results import Trial
from nbtensor.display import numbers, palette
from nbtensor.display.dashboard import axes, curves, panel
from nbtensor.display.dashboard.axes import Axis
from nbtensor.display.dashboard.chart import Chart
from nbtensor.display.dashboard.series import Series
from nbtensor.display.trials.sheet import Sheet

_MOST_PANELS = 4
_MOST_LEVELS = 6  # of a numeric setting, before it gets a true axis
_MOST_DOTS = 1000
_HEIGHT = 104
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, and the same in every frame


def panels(sheet: Sheet, ranked: list[Trial], colours: dict[int, str]) -> list[str]:
    ledger = sheet.ledger
    names, metric = ledger.varied[:_MOST_PANELS], ledger.goal()[0]
    every = -(-len(ranked) // _MOST_DOTS)
    trials = [t for rank, t in enumerate(ranked) if t.number in colours or rank % every == 0]
    values = np.array([trial.metrics[metric] for trial in trials])
    # A value this far from the middle has blown up, and stays at the edge.
    middle = np.median(np.abs(values)) if trials else 0
    usual = values[np.abs(values) <= 1000 * middle] if middle else values
    y = curves.value_axis(metric, [Series().extended(np.zeros(len(usual)), usual)], 3)
    cells = []
    for name in names:
        x, places = _places(sheet, name, trials, 120 // max(len(names), 2))
        chart = Chart(x, y, _HEIGHT, left=34)
        chart.frame()
        if trials:
            chart.dots(places, values, palette.translucent(palette.GREY, 0.6), 4.5)
        for trial, place, value in reversed(list(zip(trials, places, values, strict=True))):
            if trial.number in colours:
                chart.dots(place, value, colours[trial.number], 7)
        markup = panel.heading(name, f"and {metric}") + chart.markup(f"{metric} against {name}")
        cells.append(panel.cell(markup, "1 1 220px", "effect"))
    return cells


def _places(sheet: Sheet, name: str, trials: list[Trial], room: int) -> tuple[Axis, NDArray[Any]]:
    """An axis over the whole grid, with `room` letters for its labels, and where trials lie."""
    levels = {
        words[name]: trial.config[name]
        for trial, words in zip(sheet.ledger.trials, sheet.words, strict=True)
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
    places = np.array([index.get(sheet.words[t.number].get(name, ""), math.nan) for t in trials])
    jitter = np.array([trial.number * _GOLDEN % 1 - 0.5 for trial in trials])
    return Axis(-0.5, len(ordered) - 0.5, ticks), places + 0.4 * jitter


def _is_number(value: Any) -> bool:
    size: Any = abs(value) if isinstance(value, Real) else math.inf
    return bool(size < 1e300)


def _label(value: Any, word: str) -> str:
    return numbers.number(value) if _is_number(value) and 0 < abs(value) < 1e-3 else word
