"""Preparing images: (height, width), (channels, height, width), or a batch of the latter.

Each function takes a NumPy array or a tensor and returns a new one of the same kind.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec

import numpy as np
from numpy.typing import NDArray

from nbtensor.core.tensor import Tensor, wrap
from nbtensor.data.randomness import rng
from nbtensor.graph.devices import move
from nbtensor.graph.errors import DTypeError, ShapeError
from nbtensor.nn.inputs import Sizes, sizes

P = ParamSpec("P")
ImageArray = NDArray[Any]

_CHANNELS = (1, 3, 4)
_METHODS = ("nearest", "bilinear", "bicubic")


def _on_images(
    function: Callable[Concatenate[ImageArray, P], ImageArray],
) -> Callable[Concatenate[Any, P], Any]:
    name = function.__name__

    @wraps(function)
    def checked(images: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        on_gpu = isinstance(images, Tensor) and images.device.kind != "cpu"
        array = images.numpy() if on_gpu else np.asarray(images)
        if array.dtype.kind not in "buif":
            raise DTypeError(f"{name} got {array.dtype} values. Pass an array of real numbers.")
        shape = array.shape
        if not 2 <= array.ndim <= 4 or not all(shape[-2:]):
            raise ShapeError(
                f"{name} got shape {shape}. Pass (height, width), (channels, height, width) or "
                "(batch, channels, height, width)."
            )
        if array.ndim > 2 and shape[-1] in _CHANNELS and shape[-3] > max(_CHANNELS):
            raise ShapeError(
                f"{name} got shape {shape}, which seems to have its channels last. Put them before "
                "height and width, with np.moveaxis(images, -1, -3)."
            )
        result = function(array, *args, **kwargs)
        return wrap(move(result, images.device)) if isinstance(images, Tensor) else result

    return checked


@_on_images
def resize(
    images: ImageArray,
    size: Sizes,
    *,
    method: Literal["nearest", "bilinear", "bicubic"] = "bilinear",
) -> ImageArray:
    """Scale to `size`: (height, width), or one number for both. Shrinking is antialiased."""
    from PIL import Image  # the pixels of `nn.interpolate(antialias=True)`, in half the time

    height, width = sizes("resize", "size", size, 2)
    if method not in _METHODS:
        raise ValueError(f"resize: method is {method!r}. Choose from {list(_METHODS)}.")

    if method == "nearest":  # picking the pixels ourselves keeps any dtype exact
        down, across = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(images.shape[-2:], (height, width), strict=True)
        )
        return images.take(down, -2).take(across, -1)
    result = np.empty((*images.shape[:-2], height, width), np.float32)
    for place in np.ndindex(images.shape[:-2]):
        plane = Image.fromarray(images[place].astype(np.float32))
        result[place] = np.asarray(plane.resize((width, height), Image.Resampling[method.upper()]))
    if images.dtype.kind != "f":
        low, high = (0, 1) if images.dtype.kind == "b" else _range(images.dtype)
        result = np.rint(result).clip(low, high)  # bicubic overshoots
    return result.astype(images.dtype, copy=False)


def _range(dtype: Any) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


@_on_images
def crop(
    images: ImageArray, size: Sizes, *, top: int | None = None, left: int | None = None
) -> ImageArray:
    """Cut out a window of `size`, from the centre unless `top` or `left` says where it starts."""
    height, width, spare_down, spare_across = _window("crop", images, size)
    top = spare_down // 2 if top is None else top
    left = spare_across // 2 if left is None else left
    if not (0 <= top <= spare_down and 0 <= left <= spare_across):
        raise ShapeError(
            f"crop: a window of {(height, width)} at top={top}, left={left} leaves images of "
            f"{images.shape[-2:]}. Keep top in 0 to {spare_down} and left in 0 to {spare_across}."
        )
    return images[..., top : top + height, left : left + width].copy()


@_on_images
def random_crop(
    images: ImageArray, size: Sizes, *, padding: Sizes = 0, fill: float = 0
) -> ImageArray:
    """Add `padding` pixels of `fill` on each side, then cut a random window out of each image."""
    batch = _as_batch("random_crop", images)
    down, across = sizes("random_crop", "padding", padding, 2, least=0)
    batch = np.pad(batch, [(0, 0), (0, 0), (down, down), (across, across)], constant_values=fill)
    height, width, *spare = _window("random_crop", batch, size)
    tops, lefts = rng().integers(0, spare, (len(batch), 2), endpoint=True).T
    windows = np.lib.stride_tricks.sliding_window_view(batch, (height, width), axis=(2, 3))
    return windows[np.arange(len(batch)), :, tops, lefts].reshape(*images.shape[:-2], height, width)


def _window(name: str, images: ImageArray, size: Sizes) -> tuple[int, int, int, int]:
    """The window's height and width, and how far it can move down and across."""
    height, width = sizes(name, "size", size, 2)
    if height > images.shape[-2] or width > images.shape[-1]:
        raise ShapeError(
            f"{name}: a window of {(height, width)} does not fit in images of "
            f"{images.shape[-2:]}. Resize or pad them first."
        )
    return height, width, images.shape[-2] - height, images.shape[-1] - width


@_on_images
def flip(images: ImageArray, *, vertical: bool = False) -> ImageArray:
    """Mirror left to right, or top to bottom."""
    return np.flip(images, -2 if vertical else -1).copy()


@_on_images
def random_flip(images: ImageArray, p: float = 0.5, *, vertical: bool = False) -> ImageArray:
    """Mirror each image with probability `p`."""
    if not 0 <= p <= 1:
        raise ValueError(f"random_flip: p is {p}. Give a probability from 0 to 1.")
    batch = _as_batch("random_flip", images).copy()
    chosen = rng().random(len(batch)) < p
    batch[chosen] = np.flip(batch[chosen], -2 if vertical else -1)
    return batch.reshape(images.shape)


def _as_batch(name: str, images: ImageArray) -> ImageArray:
    if images.ndim == 3 and len(images) > max(_CHANNELS):
        raise ShapeError(
            f"{name} cannot tell whether shape {images.shape} is many images or many channels. "
            "Pass images[:, None] for a batch, or images[None] for one image."
        )
    return images[(None,) * (4 - images.ndim)]


@_on_images
def normalize(
    images: ImageArray, mean: float | Sequence[float] = 0.0, std: float | Sequence[float] = 1.0
) -> ImageArray:
    """(images - mean) / std, with one number for all or for each channel.

    uint8 pixels are first brought from 0..255 to 0..1. Integers give float32.
    """
    values = images if images.dtype.kind == "f" else images.astype(np.float32)
    if images.dtype == np.uint8:
        values /= 255
    channels = images.shape[-3] if images.ndim > 2 else 1
    centre, spread = (np.asarray(x, values.dtype).reshape(-1, 1, 1) for x in (mean, std))
    if not {len(centre), len(spread)} <= {1, channels}:
        raise ShapeError(
            f"normalize: shape {images.shape} has {channels} channels, but mean has {len(centre)} "
            f"values and std has {len(spread)}. Give one number, or one for each channel."
        )
    if not (spread > 0).all():
        raise ValueError(f"normalize: std is {std}. It must be above 0.")
    return ((values - centre) / spread).reshape(images.shape)
