"""Blocks that prepare a picture. Sizes are (width, height), or one number for both.

`Normalize` and the rotations take (channels, height, width), as `ToTensor` gives it. All others
take (height, width, channels). `interpolation` is 0 nearest, 1 bilinear, 2 bicubic, 3 area or
4 Lanczos.
"""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

from nbtensor.mx.gluon.block import Block, HybridBlock
from nbtensor.mx.gluon.data.dataset import takes_batches
from nbtensor.mx.gluon.nn import Lambda, Sequential
from nbtensor.mx.image import geometry, operators
from nbtensor.mx.image.operators import Numbers
from nbtensor.mx.loading import numpy_rng, python_rng

__all__ = [
    "Cast",
    "CenterCrop",
    "Compose",
    "CropResize",
    "Normalize",
    "RandomApply",
    "RandomBrightness",
    "RandomColorJitter",
    "RandomContrast",
    "RandomFlipLeftRight",
    "RandomFlipTopBottom",
    "RandomHue",
    "RandomLighting",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSaturation",
    "Resize",
    "Rotate",
    "ToTensor",
]

Size = int | Sequence[int]


def _untouched(block: Block) -> bool:
    """Whether no subclass and no hook could tell one call for a batch from one for each sample."""
    own = type(block).__module__ == __name__
    return own and not block._forward_hooks


class Compose(Sequential):
    """Blocks or functions, one after the other."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        super().__init__()
        for step in transforms:
            if not callable(step):
                raise TypeError(f"Compose got {step!r}. Pass a list of blocks or functions.")
            self.add(step if isinstance(step, Block) else Lambda(step))

    def _takes_batches(self) -> bool:
        return _untouched(self) and all(takes_batches(self[place]) for place in range(len(self)))


class RandomApply(Sequential):
    """Apply the block `transforms` with probability `p`."""

    def __init__(self, transforms: Callable[[Any], Any], p: float = 0.5) -> None:
        super().__init__()
        self.transforms, self.p = transforms, p

    def forward(self, x: Any) -> Any:
        return self.transforms(x) if python_rng().random() < self.p else x


class _Operator(HybridBlock):
    """An image operator with its settings."""

    def __init__(self, operator: Callable[..., Any], *settings: Any) -> None:
        super().__init__()
        self._operator, self._settings = operator, settings

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self._operator(x, *self._settings)


class _BatchOperator(_Operator):
    """One with no random numbers, which a loader may call once for a whole batch."""

    def _takes_batches(self) -> bool:
        return _untouched(self)


def _cast(x: Any, dtype: Any) -> Any:
    return x.astype(dtype)


class Cast(_BatchOperator):
    """Convert to `dtype`."""

    def __init__(self, dtype: Any = "float32") -> None:
        super().__init__(_cast, dtype)


class ToTensor(_BatchOperator):
    """Put the channels first and divide by 255, whatever the dtype. The result is float32."""

    def __init__(self) -> None:
        super().__init__(operators.to_tensor)


class Normalize(_BatchOperator):
    """(x - mean) / std, with one number for all channels or for each."""

    def __init__(self, mean: Numbers = 0.0, std: Numbers = 1.0) -> None:
        super().__init__(operators.normalize, mean, std)


class Resize(_BatchOperator):
    """Scale to `size`. With `keep_ratio`, one number is the length of the shorter side."""

    def __init__(self, size: Size, keep_ratio: bool = False, interpolation: int = 1) -> None:
        super().__init__(operators.resize, size, keep_ratio, interpolation)


def _crop_resize(x: Any, box: tuple[int, int, int, int], size: Size | None, interp: int) -> Any:
    window = operators.crop(x, *box)
    return operators.resize(window, size, interp=interp) if size else window


class CropResize(_BatchOperator):
    """The window whose top left corner is at (x, y), scaled to `size` if that is given."""

    def __init__(
        self,
        x: int,
        y: int,
        width: int,
        height: int,
        size: Size | None = None,
        interpolation: int | None = None,
    ) -> None:
        interp = 1 if interpolation is None else interpolation
        super().__init__(_crop_resize, (x, y, width, height), size, interp)


def _pair(size: Any) -> Any:
    return (size, size) if isinstance(size, Real) else size


class CenterCrop(Block):
    """The middle window of `size`. A picture that is too small is enlarged."""

    def __init__(self, size: Size, interpolation: int = 1) -> None:
        super().__init__()
        self._size, self._interpolation = _pair(size), interpolation

    def forward(self, x: Any) -> Any:
        return geometry.center_crop(x, self._size, self._interpolation)[0]


class RandomResizedCrop(Block):
    """A window of random size and shape, scaled to `size`.

    Args:
        size: Of the result.
        scale: The least and the greatest share of the picture that the window covers.
        ratio: The least and the greatest width / height of the window.
        interpolation: How to resize.
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: int = 1,
    ) -> None:
        super().__init__()
        self._settings = _pair(size), scale, ratio, interpolation

    def forward(self, x: Any) -> Any:
        return geometry.random_size_crop(x, *self._settings)[0]


class Rotate(Block):
    """Turn anticlockwise. The arguments are those of `mx.image.imrotate`."""

    def __init__(
        self, rotation_degrees: Any, zoom_in: bool = False, zoom_out: bool = False
    ) -> None:
        super().__init__()
        self._settings = rotation_degrees, zoom_in, zoom_out

    def forward(self, x: Any) -> Any:
        return geometry.imrotate(x, *self._settings)


class RandomRotation(Block):
    """With probability `rotate_with_proba`, turn by an angle between the two `angle_limits`."""

    def __init__(
        self,
        angle_limits: Sequence[float],
        zoom_in: bool = False,
        zoom_out: bool = False,
        rotate_with_proba: float = 1.0,
    ) -> None:
        super().__init__()
        if len(angle_limits) != 2 or angle_limits[0] >= angle_limits[1]:
            raise ValueError(f"angle_limits is {angle_limits}. Give (lower, higher) in degrees.")
        if not 0 <= rotate_with_proba <= 1:
            raise ValueError(f"rotate_with_proba is {rotate_with_proba}. Give one from 0 to 1.")
        self._settings, self._p = (angle_limits, zoom_in, zoom_out), rotate_with_proba

    def forward(self, x: Any) -> Any:
        turn = numpy_rng().random() < self._p
        return geometry.random_rotate(x, *self._settings) if turn else x


class RandomFlipLeftRight(_Operator):
    """Mirror left to right, half of the time."""

    def __init__(self) -> None:
        super().__init__(operators.random_flip_left_right)


class RandomFlipTopBottom(_Operator):
    """Mirror top to bottom, half of the time."""

    def __init__(self) -> None:
        super().__init__(operators.random_flip_top_bottom)


def _around_one(most: float) -> tuple[float, float]:
    return max(1 - most, 0), 1 + most


class RandomBrightness(_Operator):
    """Scale the pixels by a factor within `brightness` of 1."""

    def __init__(self, brightness: float) -> None:
        super().__init__(operators.random_brightness, *_around_one(brightness))


class RandomContrast(_Operator):
    """Scale the distance from the mean gray by a factor within `contrast` of 1."""

    def __init__(self, contrast: float) -> None:
        super().__init__(operators.random_contrast, *_around_one(contrast))


class RandomSaturation(_Operator):
    """Scale each pixel's distance from gray by a factor within `saturation` of 1."""

    def __init__(self, saturation: float) -> None:
        super().__init__(operators.random_saturation, *_around_one(saturation))


class RandomHue(_Operator):
    """Turn the colour wheel by at most `hue` full turns either way."""

    def __init__(self, hue: float) -> None:
        super().__init__(operators.random_hue, *_around_one(hue))


class RandomColorJitter(_Operator):
    """Change these four in random order, each by at most so much either way."""

    def __init__(
        self, brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0
    ) -> None:
        super().__init__(operators.random_color_jitter, brightness, contrast, saturation, hue)


class RandomLighting(_Operator):
    """Add ImageNet's principal colours, with normal strengths whose deviation is `alpha`."""

    def __init__(self, alpha: float) -> None:
        super().__init__(operators.random_lighting, alpha)
