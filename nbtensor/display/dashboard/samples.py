"""Rows of pictures and text: an autoencoder's reconstructions, and what a loop logs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import html, palette
from nbtensor.display.dashboard import classification, panel, pictures

MOST_SAMPLES = 12
MOST_CHARACTERS = 2000
_SIDE, _HEIGHT = 48, 84
_COLUMNS = 8


@dataclass(frozen=True, eq=False)
class Logged:
    """The first few of a batch of `count` images, or of texts."""

    samples: NDArray[Any] | Sequence[str]
    count: int

    @cached_property
    def markup(self) -> str:
        if isinstance(self.samples, np.ndarray):
            return _strip(classification.as_bytes(self.samples), "Image", _HEIGHT)
        rule = f"border-bottom:1px solid {palette.DIVIDER};" * (len(self.samples) > 1)
        texts = "".join(f'<div style="{rule}">{html.escape(text)}</div>' for text in self.samples)
        return (
            f'<div style="height:{_HEIGHT}px;overflow-y:auto;white-space:pre-wrap;{html.MONO};'
            f'font-size:11px">{texts}</div>'
        )


def logged_panel(name: str, step: int, logged: Logged, slider: str) -> str:
    note = f"at step {step:,}"
    if isinstance(logged.samples, np.ndarray):  # how many fit depends on the width
        note += f", from a batch of {logged.count:,}"
    elif logged.count > len(logged.samples):
        note += f", the first {len(logged.samples)} of {logged.count:,}"
    # The slider goes at the right, where a longer note does not move it under the hand.
    return panel.heading(name, note, slider) + logged.markup


def is_reconstruction(inputs: NDArray[Any], targets: NDArray[Any], outputs: NDArray[Any]) -> bool:
    """Whether the targets are images, and are the inputs or those without their noise."""
    if not inputs.size == targets.size == outputs.size or inputs.dtype.kind != "f":
        return False
    first = inputs[:64].ravel(), targets[:64].ravel()
    if classification.as_images(targets[:64]) is None or not (first[0].std() and first[1].std()):
        return False
    is_mask = not (first[1] % 1).any()
    return np.array_equal(*first) or (not is_mask and bool(np.corrcoef(*first)[0, 1] > 0.3))


def reconstructions(
    inputs: NDArray[Any], targets: NDArray[Any], outputs: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    """A few of each, as bytes on the targets' scale."""
    rows = {"input": inputs, "target": targets, "output": outputs}
    if np.array_equal(inputs.ravel(), targets.ravel()):
        del rows["target"]
    chosen = np.linspace(0, len(targets) - 1, min(len(targets), _COLUMNS)).astype(int)
    ends = float(targets.min()), float(targets.max())
    return {
        name: classification.as_bytes(
            classification.channels_last(values.reshape(targets.shape)[chosen]), ends
        )
        for name, values in rows.items()
    }


def reconstruction_panel(rows: dict[str, NDArray[Any]], source: str, score: str) -> str:
    side = min((panel.CHART_HEIGHT - 18) // len(rows) - 20, 64)
    strips = "".join(
        f'<div style="height:18px;padding-top:2px">{html.note(name)}</div>'
        + _strip(images, name.title(), side)
        for name, images in rows.items()
    )
    return (
        panel.heading("Reconstructions", "", score)
        + f'<div style="height:{panel.CHART_HEIGHT}px">{strips}'
        f'<div style="margin-top:2px;{panel.CLIPPED}">{html.note(source)}</div></div>'
    )


def reconstruction_thumbnail(rows: dict[str, NDArray[Any]]) -> str:
    png = pictures.sample_png(np.hstack(list(rows["output"][:2])), 2 * _SIDE)
    return pictures.fitted(png, pictures.THUMBNAIL_HEIGHT)


def _strip(images: NDArray[Any], noun: str, side: int) -> str:
    """As many as fit on one line."""
    high, wide = (round(side * size / max(images.shape[1:3])) or 1 for size in images.shape[1:3])
    style = f"width:{wide}px;height:{high}px;margin-bottom:{side - high}px;border-radius:4px"
    tiles = "".join(
        html.png_image(pictures.sample_png(image, side), wide, high, f"{noun} {number}", style)
        for number, image in enumerate(images)
    )
    return (
        f'<div style="display:flex;flex-wrap:wrap;gap:6px;height:{side}px;overflow:hidden">'
        f"{tiles}</div>"
    )
