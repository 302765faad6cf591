"""A run's history as a matplotlib figure, for reports and papers."""

from collections.abc import Sequence
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import palette
from nbtensor.training.run import Run

_BUCKETS = 250
_MOST_MARKERS = 40
_LABEL_WIDTH = 0.13  # of the axis
_LOG_RATIO = 30


def run_figure(run: Run, names: Sequence[str], log: bool | None) -> Any:
    """One chart for each name, side by side."""
    known = list(dict.fromkeys(name.removeprefix("val_") for name in [*run.history]))
    known = known or ["loss"]  # a step of the user's own has yet to name any
    if unknown := [name for name in names if name.removeprefix("val_") not in known]:
        raise ValueError(f"run.plot: the history has no {unknown[0]!r}. Choose from {known}.")
    shown = list(dict.fromkeys(name.removeprefix("val_") for name in names)) or known
    across = min(len(shown), 3)
    down = -(-len(shown) // across)
    figure = _figure_class()(figsize=(2.2 + 3.8 * across, 3.2 * down), layout="constrained")
    for place, name in enumerate(shown, 1):
        axes = figure.add_subplot(down, across, place, sharex=next(iter(figure.axes), None))
        values = [
            _curve(axes, run, key, label, colour)
            for key, label, colour in (
                (name, "training", palette.LOSS),
                (f"val_{name}", "validation", palette.NEGATIVE),
            )
            if key in run.history
        ]
        if "loss" in name and (
            _spans_decades(np.concatenate([[], *values])) if log is None else log
        ):
            axes.set_yscale("log")
        _marks(axes, run, labelled=place == 1)
        axes.set_xlabel("step")
        axes.set_ylabel(name, parse_math=False)
        axes.locator_params("x", integer=True, nbins=6)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color=palette.DIVIDER)
        axes.legend(frameon=False)
    return figure


@cache
def _figure_class() -> Any:
    from matplotlib.figure import Figure

    class RunFigure(Figure):
        """pyplot does not know it, so it shows once, and is freed like any other object."""

        def _repr_png_(self) -> bytes:
            self.savefig(picture := BytesIO(), format="png")
            return picture.getvalue()

    return RunFigure


def _curve(axes: Any, run: Run, name: str, label: str, colour: str) -> NDArray[Any]:
    """Draw it, and return its finite values."""
    values = np.array(run.history[name], np.float64)
    steps = np.array(run.steps_of(name)[: len(values)])
    finite = np.isfinite(values)
    if not finite.all():
        first = steps[~finite][0]
        axes.axvline(first, color=palette.ALARM, lw=1, label=f"{label} not finite at {first:,}")
    steps, values = steps[finite], values[finite]
    if len(values) <= _BUCKETS:
        marker = "o" if len(values) <= _MOST_MARKERS else None
        axes.plot(steps, values, color=colour, label=label, lw=1.4, marker=marker, markersize=3)
        return values
    # The line is each bucket's mean and the band its range, so that a spike stays in sight.
    starts = np.linspace(0, len(values), _BUCKETS, endpoint=False).astype(np.int64)
    counts = np.diff(starts, append=len(values))
    middles, means = (np.add.reduceat(x, starts) / counts for x in (steps, values))
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    axes.fill_between(middles, low, high, color=colour, alpha=0.25, lw=0)
    axes.plot(middles, means, color=colour, label=label, lw=1.4)
    return values


def _spans_decades(values: NDArray[Any]) -> bool:
    return bool(values.size and 0 < values.min() <= values.max() / _LOG_RATIO)


def _marks(axes: Any, run: Run, *, labelled: bool) -> None:
    """New learning rates, the step at which it resumed, and the best evaluation."""
    marks = {step: f"lr {value:.3g}" for step, name, value in run.changes if name == "lr"}
    for at, word in ((run.resumed_at, "resumed"), (run.best_step, "best")):
        if at is not None:
            marks[at] = ", ".join(filter(None, [word, marks.get(at)]))
    taken = np.inf  # the step of the nearest label; of two that would touch, the later one wins
    for step, words in sorted(marks.items(), reverse=True):
        axes.axvline(step, color=palette.GREY, lw=0.8, ls=":")
        if labelled and taken - step >= _LABEL_WIDTH * run.steps:
            taken = step
            place = {"xycoords": axes.get_xaxis_transform(), "ha": "center", "va": "bottom"}
            axes.annotate(words, (step, 1), color=palette.GREY, fontsize=8, **place)
