"""What convolution and pooling share: their arguments, and seeing any input as a batch of images.

A signal is an image of one row, so the layers for one axis use the ops for two.
"""

import operator
from collections.abc import Sequence
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError

Sizes = int | Sequence[int]  # one for all axes, or one for each


def sizes(layer: str, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """A setting as one whole number for each of `rank` axes."""
    try:
        each = tuple(map(operator.index, value if isinstance(value, Sequence) else [value] * rank))
    except TypeError:
        each = ()
    if len(each) != rank or min(each) < least:
        raise ValueError(
            f"{layer}: {name} is {value!r}. Pass a whole number from {least} up, or {rank} of them."
        )
    return each


def pair(layer: str, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, int]:
    """A setting as (down, across). A signal's one row gets the least value, which does nothing."""
    down, across = (least, *sizes(layer, name, value, rank, least))[-2:]
    return down, across


def checked(layer: str, x: Any, rank: int) -> Tensor:
    """`x`, which must have channels and `rank` axes after them, and may have a batch axis."""
    tensor = asarray(x)
    if tensor.ndim not in (rank + 1, rank + 2):
        axes = "height, width" if rank == 2 else "length"
        raise ShapeError(
            f"{layer} takes shape (batch, channels, {axes}) or (channels, {axes}), but its input "
            f"has shape {tensor.shape}. Reshape it; x[:, None] adds one channel to a batch."
        )
    return tensor


def as_images(x: Tensor, rank: int) -> Tensor:
    """-> (batch, channels, height, width)"""
    x = x[None] if x.ndim == rank + 1 else x
    return x[:, :, None] if rank == 1 else x


def like_input(images: Tensor, x: Tensor, rank: int) -> Tensor:
    """Drop the axes that `as_images` added to `x`."""
    images = images[:, :, 0] if rank == 1 else images
    return images[0] if x.ndim == rank + 1 else images
