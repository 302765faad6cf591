"""Changes of colour, on float32 pixels of shape (height, width, 1 or 3) that run from 0 to 255."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.mx.image.resizing import Pixels

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# The principal components of ImageNet's colours, one in each column, and their spreads.
COMPONENTS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)
SPREADS = np.array([55.46, 4.794, 1.148])


def brightness(pixels: Pixels, factor: float) -> Pixels:
    return pixels * factor


def contrast(pixels: Pixels, factor: float) -> Pixels:
    gray = pixels @ LUMA if pixels.shape[-1] == 3 else pixels
    return pixels * factor + (1 - factor) * gray.mean()


def saturation(pixels: Pixels, factor: float) -> Pixels:
    if pixels.shape[-1] == 1:
        return pixels
    # MXNet's operator takes only blue's share of the gray, and models were trained on that.
    return pixels * factor + (1 - factor) * (pixels[..., 2:] * LUMA[2])


def hue(pixels: Pixels, turns: float) -> Pixels:
    """Turn the colour wheel. Each pixel keeps its highest and its lowest value."""
    if pixels.shape[-1] == 1:
        return pixels
    red, green, blue = np.moveaxis(pixels, -1, 0)
    top = pixels.max(-1)
    span = top - pixels.min(-1)
    safe = np.where(span > 0, span, 1)
    sixths = np.select(
        [top == red, top == green], [(green - blue) / safe, (blue - red) / safe + 2],
        (red - green) / safe + 4,
    )  # fmt: skip
    place = (sixths[..., None] + 6 * turns + np.array([5, 3, 1], np.float32)) % 6
    return top[..., None] - span[..., None] * np.minimum(place, 4 - place).clip(0, 1)


def lighting(pixels: Pixels, strengths: Sequence[float] | Any) -> Pixels:
    if pixels.shape[-1] == 1:
        return pixels
    return pixels + (COMPONENTS @ (SPREADS * strengths)).astype(np.float32)
