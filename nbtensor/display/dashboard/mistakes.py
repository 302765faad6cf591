"""The samples that the model gets most wrong: as pictures, where they are images."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import panel, pictures
from nbtensor.training.evaluation.class_predictions import Verdicts

HEIGHT = 84
MOST = 10
_SIDE = 48


@dataclass(frozen=True)
class Mistake:
    sample: int  # its place in the sample
    actual: int
    predicted: int
    confidence: float


def worst(verdicts: Verdicts) -> tuple[list[Mistake], int]:
    """The few whose own class got the least probability, and how many there are in all."""
    actual, predicted, chances = verdicts.actual, verdicts.predicted, verdicts.chances
    wrong = np.flatnonzero((predicted != actual) & (predicted >= 0))
    first = wrong[np.argsort(chances[wrong, actual[wrong]], kind="stable")[:MOST]].tolist()
    found = [
        Mistake(
            int(verdicts.places[i]),
            int(actual[i]),
            int(predicted[i]),
            float(chances[i, predicted[i]]),
        )
        for i in first
    ]
    return found, len(wrong)


def as_images(inputs: NDArray[Any]) -> NDArray[Any] | None:
    """Bytes of shape (n, height, width) or (n, height, width, 3), if the inputs are images."""
    shape = inputs.shape[1:]
    if len(shape) == 3 and shape[0] in (1, 3):
        inputs = np.moveaxis(inputs, 1, -1)
    elif len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        inputs = inputs.reshape(len(inputs), math.isqrt(shape[0]), -1)
    if inputs.ndim == 4 and inputs.shape[-1] == 1:
        inputs = inputs[..., 0]
    if inputs.ndim < 3 or inputs.shape[3:] not in ((), (3,)) or min(inputs.shape[1:3]) < 6:
        return None
    values = np.nan_to_num(inputs.astype(np.float32), posinf=0, neginf=0)
    if len(shape) < 3 and not _neighbours_agree(values[:64]):  # a table, or a sequence
        return None
    low, high = float(values.min()), float(values.max())
    return ((values - low) * (255 / (high - low or 1))).round().astype(np.uint8)


def mistakes_panel(
    found: list[Mistake], count: int, rows: NDArray[Any], images: NDArray[Any] | None
) -> str:
    """`rows` has the number of each sample in the user's data."""
    note = f"of {count:,}; actual → predicted" if found else ""
    heading = panel.heading("Worst mistakes", note)
    if not found:
        return heading + panel.message("None among these rows.", HEIGHT)
    tiles = []
    for mistake in found:
        row = int(rows[mistake.sample])
        words = f"row {row}: class {mistake.actual}, predicted {mistake.predicted}"
        if images is None:
            face = (
                f'<div style="height:{_SIDE - 16}px;padding:8px 0;border-radius:4px;'
                f'background:{palette.BADGE}">{html.note("row")}<div>{row}</div></div>'
            )
        else:
            png = pictures.sample_png(images[mistake.sample], _SIDE)
            style = f"width:{_SIDE}px;height:{_SIDE}px;border-radius:4px;margin:0 auto"
            face = html.png_image(png, _SIDE, _SIDE, words, style)
        tiles.append(
            f'<div title="{words}" style="min-width:{_SIDE}px;height:{HEIGHT}px;text-align:center;'
            f'{html.MONO};font-size:11px">{face}<div style="margin-top:3px">'
            f"<b>{mistake.actual}→{mistake.predicted}</b></div>"
            f"{html.note(numbers.percent(mistake.confidence))}</div>"
        )
    return heading + (
        f'<div style="display:flex;flex-wrap:wrap;gap:8px;height:{HEIGHT}px;overflow:hidden;'
        f'white-space:nowrap">{"".join(tiles)}</div>'
    )


def _neighbours_agree(images: NDArray[Any]) -> bool:
    """Whether pixels vary together with those beside and below them."""
    centred = images - images.mean(axis=0)
    power = float((centred**2).mean())
    below, beside = centred[:, 1:] * centred[:, :-1], centred[:, :, 1:] * centred[:, :, :-1]
    return bool(min(below.mean(), beside.mean()) > 0.2 * power)
