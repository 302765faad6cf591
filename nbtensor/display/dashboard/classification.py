"""Predictions of classes: a confusion matrix, and the samples that the model gets most wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import panel, pictures
from nbtensor.display.dashboard.axes import ChartAxis
from nbtensor.display.dashboard.chart import Chart
from nbtensor.training.evaluation.class_predictions import ClassPredictions

MOST_CELLS = 50  # along a side; further classes share cells
_MOST_WITH_COUNTS = 14
_SHADES = 8

STRIP_HEIGHT = 84
MOST_MISTAKES = 10
_SIDE = 48


@dataclass(frozen=True, eq=False)
class Confusion:
    counts: NDArray[Any]  # by actual class, then by predicted class
    classes: int
    per_cell: int  # how many classes share a row or a column
    right: float  # the share of all samples
    undecided: int  # samples with NaN for a score: they count as wrong, and are in no cell
    threshold: float | None  # if each output is a yes or a no

    def score(self) -> str:
        """For a panel's heading: the share that is right, or how many samples have a NaN."""
        if self.undecided:
            return html.alarm_badge(f"{self.undecided:,} NaN")
        return panel.figure(numbers.percent(self.right), "right")


def tally(predictions: ClassPredictions) -> Confusion:
    classes, decided = predictions.classes, predictions.predicted >= 0
    actual, predicted = predictions.actual[decided], predictions.predicted[decided]
    per_cell = -(-classes // MOST_CELLS)
    side = -(-classes // per_cell)
    cells = actual // per_cell * side + predicted // per_cell
    counts = np.bincount(cells, minlength=side * side).reshape(side, side)
    undecided = len(decided) - len(actual)
    return Confusion(counts, classes, per_cell, predictions.right, undecided, predictions.threshold)


def matrix_thumbnail(confusion: Confusion) -> str:
    counts = confusion.counts
    shades = np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(1))
    repeat = max(1, 48 // len(counts))  # browsers blur what they enlarge
    hues = 1 - np.eye(len(counts), dtype=np.int64)
    hues, shades = (part.repeat(repeat, 0).repeat(repeat, 1) for part in (hues, shades))
    png = pictures.shaded_png(hues, shades)
    return pictures.thumbnail(png, f"{numbers.percent(confusion.right)} right")


def matrix_panel(confusion: Confusion, source: str, names: Sequence[str] = ()) -> str:
    right = numbers.percent(confusion.right)
    caption = "actual class down, predicted across"
    if confusion.threshold is not None:
        caption += f"; 1 is an output over {confusion.threshold:g}"
    if confusion.per_cell > 1:
        caption += f"; {confusion.per_cell} classes a cell"
    return (
        panel.heading("Confusion", source, confusion.score())
        + _matrix(confusion, names).markup(
            f"Confusion matrix of {confusion.classes} classes, {right} right"
        )
        + f'<div style="height:16px;text-align:center;{panel.CLIPPED}" title="{caption}">'
        f"{html.note(caption)}</div>"
    )


def _matrix(confusion: Confusion, names: Sequence[str]) -> Chart:
    counts, side = confusion.counts, len(confusion.counts)
    with_counts = side <= _MOST_WITH_COUNTS
    every = 1 if with_counts else 5 if side <= 30 else 10
    names, places = names if confusion.per_cell == 1 else (), range(0, side, every)
    room = max(36 // len(places), 2)  # characters under a column
    chart = Chart(
        ChartAxis(
            -0.5,
            side - 0.5,
            tuple((i, name_of(i * confusion.per_cell, names, room)) for i in places),
        ),
        ChartAxis(
            0.5 - side, 0.5, tuple((-i, name_of(i * confusion.per_cell, names, 12)) for i in places)
        ),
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


@dataclass(frozen=True)
class Misclassified:
    sample: int  # its place in the sample
    actual: int
    predicted: int
    confidence: float


def worst_mistakes(predictions: ClassPredictions) -> tuple[list[Misclassified], int]:
    """The few whose own class got the least probability, and how many there are in all."""
    actual, predicted, chances = (
        predictions.actual,
        predictions.predicted,
        predictions.probabilities,
    )
    wrong = np.flatnonzero((predicted != actual) & (predicted >= 0))
    first = wrong[np.argsort(chances[wrong, actual[wrong]], kind="stable")[:MOST_MISTAKES]].tolist()
    found = [
        Misclassified(
            int(predictions.places[i]),
            int(actual[i]),
            int(predicted[i]),
            float(chances[i, predicted[i]]),
        )
        for i in first
    ]
    return found, len(wrong)


def channels_last(inputs: NDArray[Any]) -> NDArray[Any]:
    """Images as (n, height, width) or (n, height, width, 3). A flat square is folded."""
    shape = inputs.shape[1:]
    if len(shape) == 3 and shape[0] in (1, 3):
        inputs = np.moveaxis(inputs, 1, -1)
    elif len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        inputs = inputs.reshape(len(inputs), math.isqrt(shape[0]), -1)
    return inputs[..., 0] if inputs.ndim == 4 and inputs.shape[-1] == 1 else inputs


def as_bytes(images: NDArray[Any], ends: tuple[float, float] | None = None) -> NDArray[Any]:
    """Black and white are the `ends`, by default the least and the greatest value."""
    values = np.nan_to_num(images.astype(np.float32), posinf=0, neginf=0)
    low, high = ends or (float(values.min()), float(values.max()))
    return ((values.clip(low, high) - low) * (255 / (high - low or 1))).round().astype(np.uint8)


def as_images(inputs: NDArray[Any]) -> NDArray[Any] | None:
    """Bytes of shape (n, height, width) or (n, height, width, 3), if the inputs are images."""
    images = channels_last(inputs)
    if images.ndim < 3 or images.shape[3:] not in ((), (3,)) or min(images.shape[1:3]) < 6:
        return None
    first = np.nan_to_num(images[:64].astype(np.float32), posinf=0, neginf=0)
    if inputs.ndim < 4 and not _neighbours_agree(first):  # a table, or a sequence
        return None
    return as_bytes(images)


def name_of(label: int, names: Sequence[str], most: int = 60) -> str:
    """A class's name, cut to so many characters, or its number if it has none."""
    name = names[label] if label < len(names) else str(label)
    return name if len(name) <= most or label >= len(names) else f"{name[: most - 1]}…"


def mistakes_panel(
    found: list[Misclassified],
    count: int,
    rows: NDArray[Any],
    images: NDArray[Any] | None,
    names: Sequence[str] = (),
    undecided: int = 0,
) -> str:
    """`rows` has the number of each sample in the user's data. `undecided` ones have a NaN."""
    note = f"of {count:,}; actual → predicted" if found else ""
    alarm = html.alarm_badge(f"{undecided:,} NaN") if undecided else ""
    heading = panel.heading("Worst mistakes", note, alarm)
    if not found:
        words = "None among these rows."
        if undecided:
            have = "has" if undecided == 1 else "have"
            words = f"{numbers.count(undecided, 'row')} {have} NaN for a prediction."
        return heading + panel.message(words, STRIP_HEIGHT)
    tiles = []
    for mistake in found:
        row = int(rows[mistake.sample])
        pair = mistake.actual, mistake.predicted
        words = f"row {row}: class {name_of(pair[0], names)}, predicted {name_of(pair[1], names)}"
        arrow = html.escape("→".join(name_of(label, names, 10) for label in pair))
        if images is None:
            picture = (
                f'<div style="height:{_SIDE - 16}px;padding:8px 0;border-radius:4px;'
                f'background:{palette.BADGE}">{html.note("row")}<div>{row}</div></div>'
            )
        else:
            png = pictures.sample_png(images[mistake.sample], _SIDE)
            style = f"width:{_SIDE}px;height:{_SIDE}px;border-radius:4px;margin:0 auto"
            picture = html.png_image(png, _SIDE, _SIDE, words, style)
        tiles.append(
            f'<div title="{html.escape(words)}" style="min-width:{_SIDE}px;height:{STRIP_HEIGHT}px;'
            f'text-align:center;{html.MONO};font-size:11px">{picture}'
            '<div style="margin-top:3px">'
            f"<b>{arrow}</b></div>"
            f"{html.note(numbers.percent(mistake.confidence))}</div>"
        )
    return heading + (
        f'<div style="display:flex;flex-wrap:wrap;gap:8px;height:{STRIP_HEIGHT}px;overflow:hidden;'
        f'white-space:nowrap">{"".join(tiles)}</div>'
    )


def _neighbours_agree(images: NDArray[Any]) -> bool:
    """Whether pixels vary together with those beside and below them."""
    centred = images - images.mean(axis=0)
    power = float((centred**2).mean())
    below, beside = centred[:, 1:] * centred[:, :-1], centred[:, :, 1:] * centred[:, :, :-1]
    return bool(min(below.mean(), beside.mean()) > 0.2 * power)
