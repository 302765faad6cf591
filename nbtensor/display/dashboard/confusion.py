"""Predictions of classes, as a confusion matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import panel
from nbtensor.display.dashboard.axes import Axis
from nbtensor.display.dashboard.chart import Chart

MOST_CELLS = 50  # along a side; further classes share cells
_MOST_WITH_COUNTS = 14
_SHADES = 8


@dataclass(frozen=True, eq=False)
class Confusion:
    counts: NDArray[Any]  # by actual class, then by predicted class
    classes: int
    per_cell: int  # how many classes share a row or a column
    right: float  # the share of all samples
    undecided: int  # samples with NaN for a score: they count as wrong, and are in no cell
    threshold: float | None  # for a model with one output


def suits(targets: NDArray[Any], outputs: NDArray[Any]) -> bool:
    """Whether the targets are class numbers, one-hot rows or yes and no for these outputs."""
    classes = _scores_per_sample(outputs)
    if classes > 1 and targets.shape == outputs.shape:
        return bool(np.isin(targets, (0, 1)).all() and (targets.sum(axis=-1) == 1).all())
    if targets.size * classes != outputs.size:
        return False
    return bool(np.isin(targets, np.arange(max(classes, 2))).all())


def tally(targets: NDArray[Any], outputs: NDArray[Any]) -> Confusion:
    classes = _scores_per_sample(outputs)
    scores = outputs.reshape(-1, classes)
    threshold = None
    if classes == 1:
        # Scores that never leave 0 to 1 are taken for probabilities, and others for logits.
        threshold = 0.0 if ((scores < 0) | (scores > 1)).any() else 0.5
        actual, predicted, classes = targets.ravel(), scores[:, 0] > threshold, 2
    else:
        one_hot = targets.shape == outputs.shape
        actual = (targets.argmax(axis=-1) if one_hot else targets).ravel()
        predicted = scores.argmax(axis=1)
    decided = ~np.isnan(scores).any(axis=1)
    actual, predicted = actual[decided].astype(int), predicted[decided].astype(int)

    per_cell = -(-classes // MOST_CELLS)
    side = -(-classes // per_cell)
    cells = actual // per_cell * side + predicted // per_cell
    counts = np.bincount(cells, minlength=side * side).reshape(side, side)
    right = int((actual == predicted).sum()) / len(scores)
    return Confusion(counts, classes, per_cell, right, len(scores) - len(actual), threshold)


def matrix_panel(targets: NDArray[Any], outputs: NDArray[Any], source: str) -> str:
    confusion = tally(targets, outputs)
    right = numbers.percent(confusion.right)
    aside = panel.figure(right, "right")
    if confusion.undecided:
        aside = html.alarm_badge(f"{confusion.undecided:,} NaN")
    caption = "actual class down, predicted across"
    if confusion.threshold is not None:
        caption += f"; 1 is an output over {confusion.threshold:g}"
    if confusion.per_cell > 1:
        caption += f"; {confusion.per_cell} classes a cell"
    return (
        panel.heading("Confusion", source, aside)
        + _matrix(confusion).markup(
            f"Confusion matrix of {confusion.classes} classes, {right} right"
        )
        + f'<div style="height:16px;text-align:center;{panel.CLIPPED}" title="{caption}">'
        f"{html.note(caption)}</div>"
    )


def _matrix(confusion: Confusion) -> Chart:
    counts, side = confusion.counts, len(confusion.counts)
    with_counts = side <= _MOST_WITH_COUNTS
    every = 1 if with_counts else 5 if side <= 30 else 10
    names = [(i, str(i * confusion.per_cell)) for i in range(0, side, every)]
    chart = Chart(
        Axis(-0.5, side - 0.5, tuple(names)),
        Axis(0.5 - side, 0.5, tuple((-i, name) for i, name in names)),
        panel.CHART_HEIGHT - 16,
        left=12,
    )
    chart.frame(grid=False)
    rows, columns = np.divmod(np.arange(counts.size).reshape(counts.shape), side)
    # Shading by the share of a row keeps a rare class as readable as a common one.
    shades = np.ceil(_SHADES * np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(1)))
    if with_counts:
        half_x, half_y = 0.5 - side / 400, 0.5 - side / 220  # gaps of a pixel or two
    else:
        half_x = half_y = 0.5
        chart.boxes(-0.5, 0.5, side - 0.5, 0.5 - side, palette.ZERO)
    for colour, part in ((palette.NEGATIVE, rows == columns), (palette.POSITIVE, rows != columns)):
        for shade in np.unique(shades[part if with_counts else part & (counts > 0)]):
            chosen = part & (shades == shade)
            x, y = columns[chosen], -rows[chosen]
            fill = palette.tint(shade + bool(shade), _SHADES + 1, colour)
            chart.boxes(x - half_x, y - half_y, x + half_x, y + half_y, fill)
    if with_counts:
        tops = chart.down(-np.arange(side))
        for row, column in np.argwhere(counts).tolist():
            chart.label(str(counts[row, column]), column, tops[row], "on")
    return chart


def _scores_per_sample(outputs: NDArray[Any]) -> int:
    return int(outputs.shape[-1]) if outputs.ndim > 1 else 1
