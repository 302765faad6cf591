"""`nd.image`: operators on one picture, (height, width, channels). Some take a batch too.

`to_tensor`, `normalize` and `crop` have gradients. The others work on the values alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.tensor import Tensor
from nbtensor.data.randomness import rng
from nbtensor.graph.dtypes import float32
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import MXNetError
from nbtensor.mx.image import colors
from nbtensor.mx.image.resizing import Pixels, resized
from nbtensor.mx.loading import delivered, like

__all__ = [
    "adjust_lighting",
    "crop",
    "flip_left_right",
    "flip_top_bottom",
    "normalize",
    "random_brightness",
    "random_color_jitter",
    "random_contrast",
    "random_flip_left_right",
    "random_flip_top_bottom",
    "random_hue",
    "random_lighting",
    "random_saturation",
    "resize",
    "to_tensor",
]

Numbers = float | Sequence[float]
Change = tuple[Callable[[Pixels, Any], Pixels], Any]  # a function of `colors`, and how much


def picture(data: Any, call: str, *, batch: bool = False) -> Tensor:
    """The tensor of an array that has the axes of a picture, or if allowed of a batch of them."""
    if not isinstance(data, BaseArray):
        raise AssertionError(
            f"{call} takes an MXNet array, not a {type(data).__name__}. Convert it with "
            "nd.array(picture, dtype=picture.dtype)."
        )
    if data.ndim != 3 and not (batch and data.ndim == 4):
        more = ", or a batch of those" if batch else ""
        raise MXNetError(
            f"{call} got shape {data.shape}. Pass one picture with three axes{more}. A gray "
            "picture has one channel."
        )
    return data._tensor


def whole(call: str, **numbers: Any) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer):
            raise MXNetError(f"{call}: {name} is {number!r}. Pass a whole number.")


def _result(data: BaseArray, tensor: Tensor, out: Any) -> Any:
    return delivered(data._wrap(tensor, data._ctx._of_results), out)


def to_tensor(data: Any, out: Any = None, name: Any = None) -> Any:
    """Put the channels first and divide by 255, whatever the dtype. The result is float32."""
    pixels = picture(data, "to_tensor", batch=True)
    axes = (2, 0, 1) if pixels.ndim == 3 else (0, 3, 1, 2)
    return _result(data, pixels.transpose(axes).copy().astype(float32, copy=False) / 255, out)


def normalize(
    data: Any, mean: Numbers = 0.0, std: Numbers = 1.0, out: Any = None, name: Any = None
) -> Any:
    """(data - mean) / std, for pictures that have their channels first.

    Args:
        data: (channels, height, width), or a batch of those.
        mean: One number, or one for each channel.
        std: The same.
    """
    pixels = picture(data, "normalize", batch=True)
    centre, spread = (np.array(part, np.float32).reshape(-1, 1, 1) for part in (mean, std))
    channels = pixels.shape[-3]
    if channels not in (1, 3) or not {len(centre), len(spread)} <= {1, channels}:
        raise MXNetError(
            f"normalize got shape {pixels.shape}, {len(centre)} means and {len(spread)} stds. It "
            "needs 1 or 3 channels before height and width, as ToTensor leaves them, and one "
            "number for all channels or for each."
        )
    device = pixels.device
    scaled = (pixels - asarray(centre, device=device)) / asarray(spread, device=device)
    return _result(data, scaled.astype(pixels.dtype, copy=False), out)


def crop(
    data: Any, x: int, y: int, width: int, height: int, out: Any = None, name: Any = None
) -> Any:
    """The window whose top left corner is at (x, y)."""
    pixels = picture(data, "crop", batch=True)
    whole("crop", x=x, y=y, width=width, height=height)
    full_height, full_width = pixels.shape[-3:-1]
    if not (0 <= x < x + width <= full_width and 0 <= y < y + height <= full_height):
        raise MXNetError(
            f"crop: a window of {width} x {height} at x={x}, y={y} does not lie in a picture of "
            f"{full_width} x {full_height}. Sizes are width first."
        )
    return _result(data, pixels[..., y : y + height, x : x + width, :].copy(), out)


def resize(
    data: Any,
    size: int | Sequence[int],
    keep_ratio: bool = False,
    interp: int = 1,
    out: Any = None,
    name: Any = None,
) -> Any:
    """Scale a picture or a batch.

    Args:
        data: (height, width, channels), or a batch of those.
        size: (width, height), or one number for both.
        keep_ratio: Take one number as the length of the shorter side.
        interp: 0 nearest, 1 bilinear, 2 bicubic, 3 area or 4 Lanczos.
    """
    pixels = picture(data, "resize", batch=True).numpy()
    sizes = tuple(size) if isinstance(size, Sequence) else (size,)
    if len(sizes) not in (1, 2):
        raise MXNetError(f"resize: size is {size}. Pass one number, or (width, height).")
    width, height = sizes[0], sizes[-1]
    whole("resize", width=width, height=height)
    if keep_ratio and len(sizes) == 1 and (short := min(pixels.shape[-3:-1])):
        height, width = (length * width // short for length in pixels.shape[-3:-1])
    return delivered(like(data, resized(pixels, width, height, interp)), out)


def _pixels(data: Any, call: str) -> Pixels:
    """The values. Reading them ends an attempt to compile, so it comes before any random draw."""
    pixels = picture(data, call).numpy()
    if pixels.shape[-1] not in (1, 3):
        raise MXNetError(
            f"{call} got shape {pixels.shape}. It needs (height, width, 1 or 3 channels), so use "
            "it before ToTensor."
        )
    return pixels


def _flipped(call: str, data: Any, axis: int, out: Any, *, at_random: bool = False) -> Any:
    pixels = _pixels(data, call)
    keep = at_random and rng().random() < 0.5
    return delivered(like(data, pixels if keep else np.flip(pixels, axis)), out)


def flip_left_right(data: Any, out: Any = None, name: Any = None) -> Any:
    """Mirror left to right."""
    return _flipped("flip_left_right", data, 1, out)


def flip_top_bottom(data: Any, out: Any = None, name: Any = None) -> Any:
    """Mirror top to bottom."""
    return _flipped("flip_top_bottom", data, 0, out)


def random_flip_left_right(data: Any, out: Any = None, name: Any = None) -> Any:
    """Mirror left to right, half of the time."""
    return _flipped("random_flip_left_right", data, 1, out, at_random=True)


def random_flip_top_bottom(data: Any, out: Any = None, name: Any = None) -> Any:
    """Mirror top to bottom, half of the time."""
    return _flipped("random_flip_top_bottom", data, 0, out, at_random=True)


def _recolored(data: Any, pixels: Pixels, changes: Sequence[Change], out: Any) -> Any:
    for change, amount in changes:
        values = change(pixels.astype(np.float32), amount)
        pixels = (values.clip(0, 255) if pixels.dtype == np.uint8 else values).astype(pixels.dtype)
    return delivered(like(data, pixels), out)


def _by_factor(change: Callable[[Pixels, Any], Pixels], summary: str) -> Callable[..., Any]:
    call = f"random_{change.__name__}"

    def operator(
        data: Any, min_factor: float, max_factor: float, out: Any = None, name: Any = None
    ) -> Any:
        if min(min_factor, max_factor) < 0:
            raise MXNetError(f"{call}: the factors {min_factor} and {max_factor} must be from 0.")
        pixels = _pixels(data, call)
        factor = min_factor + (max_factor - min_factor) * rng().random()
        return _recolored(data, pixels, [(change, factor)], out)

    operator.__name__ = operator.__qualname__ = call
    operator.__doc__ = f"{summary} by a factor drawn between `min_factor` and `max_factor`."
    return operator


random_brightness = _by_factor(colors.brightness, "Scale the pixels")
random_contrast = _by_factor(colors.contrast, "Scale the distance from the mean gray")
random_saturation = _by_factor(colors.saturation, "Scale each pixel's distance from gray")
random_hue = _by_factor(colors.hue, "Turn the colour wheel, on which 1 is a full turn,")


def random_color_jitter(
    data: Any,
    brightness: float,
    contrast: float,
    saturation: float,
    hue: float,
    out: Any = None,
    name: Any = None,
) -> Any:
    """Change these four in random order, each by at most so much either way."""
    pixels, draw = _pixels(data, "random_color_jitter"), rng()
    limits = [
        (colors.brightness, 1, brightness),
        (colors.contrast, 1, contrast),
        (colors.saturation, 1, saturation),
        (colors.hue, 0, hue),
    ]
    changes = [
        (change, centre + draw.uniform(-most, most))
        for change, centre, most in (limits[place] for place in draw.permutation(4))
        if most > 0
    ]
    return _recolored(data, pixels, changes, out)


def adjust_lighting(data: Any, alpha: Sequence[float], out: Any = None, name: Any = None) -> Any:
    """Add the three principal components of ImageNet's colours, with the strengths `alpha`."""
    if np.shape(alpha) != (3,):
        raise MXNetError(f"adjust_lighting: alpha is {alpha}. Pass three numbers.")
    return _recolored(data, _pixels(data, "adjust_lighting"), [(colors.lighting, alpha)], out)


def random_lighting(data: Any, alpha_std: float = 0.05, out: Any = None, name: Any = None) -> Any:
    """`adjust_lighting` with normally distributed strengths."""
    pixels = _pixels(data, "random_lighting")
    alpha = alpha_std * rng().normal(size=3)
    return _recolored(data, pixels, [(colors.lighting, alpha)], out)
