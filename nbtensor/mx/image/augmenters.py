"""Augmenters: the functions of `mx.image` as objects with their settings, for `ImageIter`."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.image import colors, geometry
from nbtensor.mx.image.geometry import Size
from nbtensor.mx.loading import like, numpy_rng, python_rng

_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])
_FROM_YIQ = np.array([[1, 0.956, 0.621], [1, -0.272, -0.647], [1, -1.107, 1.705]])
_GRAY = np.array([0.21, 0.72, 0.07])
_IMAGENET_MEAN, _IMAGENET_STD = (123.68, 116.28, 103.53), (58.395, 57.12, 57.375)


def _as_array_like(src: Any, values: Any) -> Any:
    return like(src, np.array(values, np.float32))


def _mixed(src: Any, matrix: Any) -> Any:
    """Each pixel's channels, multiplied by a matrix."""
    return _as_array_like(src, src.asnumpy() @ matrix.T)


class Augmenter:
    """A function of one picture. A subclass passes on its settings, which `dumps()` writes."""

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = {
            name: np.asarray(value).tolist() if isinstance(value, BaseArray | np.ndarray) else value
            for name, value in kwargs.items()
        }

    def dumps(self) -> Any:
        """The name and the settings, as JSON."""
        return json.dumps([type(self).__name__.lower(), self._kwargs])

    def __call__(self, src: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(src).")


class SequentialAug(Augmenter):
    """Several augmenters, one after the other."""

    def __init__(self, ts: Sequence[Augmenter]) -> None:
        super().__init__()
        self.ts = ts

    def dumps(self) -> Any:
        return [type(self).__name__.lower(), [step.dumps() for step in self.ts]]

    def _steps(self) -> Sequence[Augmenter]:
        return self.ts

    def __call__(self, src: Any) -> Any:
        for step in self._steps():
            src = step(src)
        return src


class RandomOrderAug(SequentialAug):
    """Several augmenters, in a new order each time."""

    def _steps(self) -> Sequence[Augmenter]:
        steps = list(self.ts)
        python_rng().shuffle(steps)
        return steps


class _Sized(Augmenter):
    def __init__(self, size: Any, interp: int = 2) -> None:
        super().__init__(size=size, interp=interp)
        self.size, self.interp = size, interp


class ResizeAug(_Sized):
    """`resize_short`."""

    def __call__(self, src: Any) -> Any:
        return geometry.resize_short(src, self.size, self.interp)


class ForceResizeAug(_Sized):
    """Scale to (width, height), whatever the proportions."""

    def __call__(self, src: Any) -> Any:
        return geometry.scaled(src, self.size, self.interp)


class RandomCropAug(_Sized):
    """`random_crop`."""

    def __call__(self, src: Any) -> Any:
        return geometry.random_crop(src, self.size, self.interp)[0]


class CenterCropAug(_Sized):
    """`center_crop`."""

    def __call__(self, src: Any) -> Any:
        return geometry.center_crop(src, self.size, self.interp)[0]


class RandomSizedCropAug(Augmenter):
    """`random_size_crop`."""

    def __init__(
        self, size: Size, area: Any, ratio: Any, interp: int = 2, *, min_area: float | None = None
    ) -> None:
        super().__init__(size=size, area=area, ratio=ratio, interp=interp)
        self.size, self.ratio, self.interp = size, ratio, interp
        self.area = area if min_area is None else min_area

    def __call__(self, src: Any) -> Any:
        return geometry.random_size_crop(src, self.size, self.area, self.ratio, self.interp)[0]


def _stretch(src: Any, gray: Any, most: float) -> Any:
    """Move the pixels, in place, away from `gray` or towards it by a random factor."""
    factor = 1 + python_rng().uniform(-most, most)
    src *= factor
    src += _as_array_like(src, (1 - factor) * gray)
    return src


class BrightnessJitterAug(Augmenter):
    """Scale the pixels, in place, by a factor within `brightness` of 1."""

    def __init__(self, brightness: float) -> None:
        super().__init__(brightness=brightness)
        self.brightness = brightness

    def __call__(self, src: Any) -> Any:
        src *= 1 + python_rng().uniform(-self.brightness, self.brightness)
        return src


class ContrastJitterAug(Augmenter):
    """Scale the distance from the mean gray, in place, by a factor within `contrast` of 1."""

    def __init__(self, contrast: float) -> None:
        super().__init__(contrast=contrast)
        self.contrast = contrast

    def __call__(self, src: Any) -> Any:
        gray = (src.asnumpy() * colors.LUMA).sum(-1).mean(keepdims=True)
        return _stretch(src, gray, self.contrast)


class SaturationJitterAug(Augmenter):
    """Scale each pixel's distance from gray, in place, by a factor within `saturation` of 1."""

    def __init__(self, saturation: float) -> None:
        super().__init__(saturation=saturation)
        self.saturation = saturation

    def __call__(self, src: Any) -> Any:
        gray = (src.asnumpy() * colors.LUMA).sum(-1, keepdims=True)
        return _stretch(src, gray, self.saturation)


class HueJitterAug(Augmenter):
    """Turn the colours by at most `hue` half turns either way."""

    def __init__(self, hue: float) -> None:
        super().__init__(hue=hue)
        self.hue = hue

    def __call__(self, src: Any) -> Any:
        angle = math.pi * python_rng().uniform(-self.hue, self.hue)
        cos, sin = math.cos(angle), math.sin(angle)
        return _mixed(
            src, _FROM_YIQ @ np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ _TO_YIQ
        )


class ColorJitterAug(RandomOrderAug):
    """The jitters of brightness, contrast and saturation, in random order."""

    def __init__(self, brightness: float, contrast: float, saturation: float) -> None:
        kinds = BrightnessJitterAug, ContrastJitterAug, SaturationJitterAug
        amounts = zip(kinds, (brightness, contrast, saturation), strict=True)
        super().__init__([kind(amount) for kind, amount in amounts if amount > 0])


class LightingAug(Augmenter):
    """Add the columns of `eigvec`, in place, with strengths of `eigval` times normal noise."""

    def __init__(self, alphastd: float, eigval: Any, eigvec: Any) -> None:
        super().__init__(alphastd=alphastd, eigval=eigval, eigvec=eigvec)
        self.alphastd, self.eigval, self.eigvec = alphastd, eigval, eigvec

    def __call__(self, src: Any) -> Any:
        strengths = numpy_rng().normal(0, self.alphastd, 3) * np.asarray(self.eigval)
        src += _as_array_like(src, np.asarray(self.eigvec) @ strengths)
        return src


class ColorNormalizeAug(Augmenter):
    """`color_normalize`."""

    def __init__(self, mean: Any, std: Any) -> None:
        super().__init__(mean=mean, std=std)
        self.mean, self.std = mean, std

    def __call__(self, src: Any) -> Any:
        mean, std = (
            None if part is None else _as_array_like(src, part) for part in (self.mean, self.std)
        )
        return geometry.color_normalize(src, mean, std)


class _Sometimes(Augmenter):
    def __init__(self, p: float) -> None:
        super().__init__(p=p)
        self.p = p


class RandomGrayAug(_Sometimes):
    """Make all three channels gray, with probability `p`."""

    def __call__(self, src: Any) -> Any:
        return _mixed(src, np.tile(_GRAY, (3, 1))) if python_rng().random() < self.p else src


class HorizontalFlipAug(_Sometimes):
    """Mirror left to right, with probability `p`."""

    def __call__(self, src: Any) -> Any:
        return like(src, src.asnumpy()[:, ::-1]) if python_rng().random() < self.p else src


class CastAug(Augmenter):
    """Convert to the dtype `typ`."""

    def __init__(self, typ: Any = "float32") -> None:
        super().__init__(type=typ)
        self.typ = typ

    def __call__(self, src: Any) -> Any:
        return src.astype(self.typ)


def CreateAugmenter(
    data_shape: Sequence[int],
    resize: int = 0,
    rand_crop: bool = False,
    rand_resize: bool = False,
    rand_mirror: bool = False,
    mean: Any = None,
    std: Any = None,
    brightness: float = 0,
    contrast: float = 0,
    saturation: float = 0,
    hue: float = 0,
    pca_noise: float = 0,
    rand_gray: float = 0,
    inter_method: int = 2,
) -> list[Augmenter]:
    """The usual list: resize, crop, mirror, cast to float32, jitter and normalise.

    Args:
        data_shape: (channels, height, width) of the result.
        resize: The length of the shorter side before cropping; 0 leaves it.
        rand_crop: Crop anywhere, not in the middle.
        rand_resize: Also vary the window's size. It needs `rand_crop`.
        mean: One number for each channel, or True for ImageNet's. `std` is alike.
    """
    if rand_resize and not rand_crop:
        raise AssertionError("CreateAugmenter: rand_resize=True needs rand_crop=True.")
    size = data_shape[2], data_shape[1]
    crop: Augmenter = (RandomCropAug if rand_crop else CenterCropAug)(size, inter_method)
    if rand_resize:
        crop = RandomSizedCropAug(size, 0.08, (3 / 4, 4 / 3), inter_method)
    mean = np.array(_IMAGENET_MEAN, np.float32) if mean is True else mean
    std = np.array(_IMAGENET_STD, np.float32) if std is True else std
    steps: list[tuple[Any, Augmenter]] = [
        (resize > 0, ResizeAug(resize, inter_method)),
        (True, crop),
        (rand_mirror, HorizontalFlipAug(0.5)),
        (True, CastAug()),
        (brightness or contrast or saturation, ColorJitterAug(brightness, contrast, saturation)),
        (hue, HueJitterAug(hue)),
        (pca_noise > 0, LightingAug(pca_noise, colors.SPREADS, colors.COMPONENTS)),
        (rand_gray > 0, RandomGrayAug(rand_gray)),
        (mean is not None or std is not None, ColorNormalizeAug(mean, std)),
    ]
    return [step for wanted, step in steps if wanted]
