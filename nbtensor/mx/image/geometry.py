"""Resizing, cropping, padding and turning one picture. Sizes are (width, height).

`interp` is 0 nearest, 1 bilinear, 2 bicubic, 3 area or 4 Lanczos. Except in `imresize` it may also
be 9, to choose by the change of size, or 10, to choose at random.
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from nbtensor.mx.base import MXNetError
from nbtensor.mx.image import resizing
from nbtensor.mx.image.operators import picture, whole
from nbtensor.mx.image.resizing import Pixels
from nbtensor.mx.loading import delivered, like, numpy_rng, python_rng
from nbtensor.nn.resampling import LINEAR, clamped, filter_taps

Size = Sequence[int]
Cropped = tuple[Any, tuple[int, int, int, int]]  # the picture, and its (x, y, width, height)

_BORDERS: tuple[Any, ...] = ("constant", "edge", "symmetric", "wrap", "reflect")
_ATTEMPTS = 10


def imresize(src: Any, w: int, h: int, interp: int = 1, out: Any = None) -> Any:
    """The picture at width `w` and height `h`."""
    pixels = picture(src, "imresize").numpy()
    whole("imresize", w=w, h=h)
    return delivered(like(src, resizing.resized(pixels, w, h, interp)), out)


def scaled(src: Any, size: Size, interp: int) -> Any:
    """`imresize`, which also knows the methods 9 and 10."""
    if interp == 9:
        trend = np.sign(np.subtract(size, _size(src))).sum()
        interp = {2: resizing.BICUBIC, -2: resizing.AREA}.get(trend, resizing.BILINEAR)
    elif interp == 10:
        interp = python_rng().randint(0, 4)
    elif interp not in range(5):
        raise ValueError(f"interp is {interp!r}. Choose from 0 to 4, 9 and 10.")
    return imresize(src, size[0], size[1], interp)


def _size(src: Any) -> tuple[int, int]:
    if len(src.shape) != 3:
        raise ValueError(f"A picture is (height, width, channels), but this is {src.shape}.")
    return src.shape[1], src.shape[0]


def resize_short(src: Any, size: int, interp: int = 2) -> Any:
    """Scale the picture so that its shorter side is `size` long."""
    old = _size(src)
    return scaled(src, [length * size // min(old) for length in old], interp)


def scale_down(src_size: Size, size: Size) -> tuple[int, int]:
    """`size`, shrunk in proportion as far as is needed to fit in `src_size`."""
    sides: list[float] = list(size)
    for side in (1, 0):
        if sides[side] > src_size[side]:
            sides[1 - side] = sides[1 - side] * src_size[side] / sides[side]
            sides[side] = src_size[side]
    return int(sides[0]), int(sides[1])


def fixed_crop(
    src: Any, x0: int, y0: int, w: int, h: int, size: Size | None = None, interp: int = 2
) -> Any:
    """The window of `w` by `h` at (x0, y0), scaled to `size` if that is given."""
    window = src[y0 : y0 + h, x0 : x0 + w]
    return window if size is None or tuple(size) == (w, h) else scaled(window, size, interp)


def _placed(src: Any, window: Size, size: Size, interp: int, *, centred: bool) -> Cropped:
    spare = [full - part for full, part in zip(_size(src), window, strict=True)]
    x, y = (room // 2 if centred else python_rng().randint(0, room) for room in spare)
    box = x, y, window[0], window[1]
    return fixed_crop(src, *box, size, interp), box


def center_crop(src: Any, size: Size, interp: int = 2) -> Cropped:
    """The middle window of `size`, and where it was. A picture that is too small is enlarged."""
    return _placed(src, scale_down(_size(src), size), size, interp, centred=True)


def random_crop(src: Any, size: Size, interp: int = 2) -> Cropped:
    """A random window of `size`, and where it was. A picture that is too small is enlarged."""
    return _placed(src, scale_down(_size(src), size), size, interp, centred=False)


def random_size_crop(
    src: Any,
    size: Size,
    area: Any,
    ratio: Sequence[float],
    interp: int = 2,
    *,
    min_area: float | None = None,
) -> Cropped:
    """A window of random size and shape, scaled to `size`, and where it was.

    Args:
        src: The picture.
        size: (width, height) of the result.
        area: The least and the greatest share of the picture, or only the least.
        ratio: The least and the greatest width / height.
        interp: How to resize.
        min_area: An older name of `area`.
    """
    width, height = _size(src)
    area = area if min_area is None else min_area
    shares = (area, 1.0) if isinstance(area, Real) else area
    for _ in range(_ATTEMPTS):
        pixels = python_rng().uniform(*shares) * (width * height)
        shape = math.exp(python_rng().uniform(*map(math.log, ratio)))
        window = round(math.sqrt(pixels * shape)), round(math.sqrt(pixels / shape))
        if 0 < window[0] <= width and 0 < window[1] <= height:
            return _placed(src, window, size, interp, centred=False)
    return center_crop(src, size, interp)


def color_normalize(src: Any, mean: Any, std: Any = None) -> Any:
    """Subtract `mean` and divide by `std`, in place. Either may be None."""
    if mean is not None:
        src -= mean
    if std is not None:
        src /= std
    return src


def copyMakeBorder(
    src: Any,
    top: int,
    bot: int,
    left: int,
    right: int,
    type: int = 0,
    value: float = 0,
    values: Sequence[float] = (),
    out: Any = None,
) -> Any:
    """Add a border of so many pixels on each side.

    Args:
        type: 0 fills; 1 repeats the edge; 2 mirrors; 3 wraps round; 4 mirrors about the edge pixel.
        value: What to fill with.
        values: The same, for each channel.
    """
    pixels = picture(src, "copyMakeBorder").numpy()
    whole("copyMakeBorder", top=top, bot=bot, left=left, right=right)
    if type not in range(len(_BORDERS)) or min(top, bot, left, right) < 0:
        raise MXNetError(
            f"copyMakeBorder got type={type} and the widths {(top, bot, left, right)}. The type "
            "is from 0 to 4, and no width is negative."
        )
    result = np.pad(pixels, [(top, bot), (left, right), (0, 0)], _BORDERS[type])
    if type == 0:
        height, width, channels = pixels.shape
        fill = np.array([*values, *[0] * channels][:channels] if len(values) else value)
        result[:] = np.rint(fill).clip(0, 255) if pixels.dtype == np.uint8 else fill
        result[top : top + height, left : left + width] = pixels
    return delivered(like(src, result), out)


def imrotate(src: Any, rotation_degrees: Any, zoom_in: bool = False, zoom_out: bool = False) -> Any:
    """Turn anticlockwise about the centre. What comes in from outside is 0.

    Args:
        src: float32 (channels, height, width), or a batch of those.
        rotation_degrees: One angle, or for a batch one for each picture.
        zoom_in: Enlarge, so that nothing from outside shows.
        zoom_out: Shrink, so that the whole picture shows.
    """
    if zoom_in and zoom_out:
        raise ValueError("imrotate got both zoom_in and zoom_out. Choose one.")
    if src.dtype != np.float32:
        raise TypeError(f"imrotate needs float32, not {np.dtype(src.dtype)}. Use ToTensor first.")
    if src.ndim not in (3, 4):
        raise ValueError(
            f"imrotate got shape {src.shape}. Pass (channels, height, width), or a batch of those."
        )
    batch = src.asnumpy().reshape(-1, *src.shape[-3:])
    angles = np.radians(np.asarray(rotation_degrees, float))
    if angles.ndim and src.ndim == 3:
        raise TypeError("imrotate got several angles for one picture. Pass a number.")
    if angles.shape not in ((), (len(batch),)):
        raise ValueError(f"imrotate got {angles.size} angles for {len(batch)} pictures.")
    for planes, angle in zip(batch, np.broadcast_to(angles, len(batch)), strict=True):
        planes[:] = _turned(planes, angle, zoom_out - zoom_in)
    return like(src, batch.reshape(src.shape))


def _turned(planes: Pixels, angle: float, zoom: int) -> Pixels:
    height, width = planes.shape[1:]
    cos, sin = math.cos(angle), math.sin(angle)
    # How many times the turned picture's bounding box is larger than the picture.
    scale = (abs(cos) + abs(sin) * max(height / width, width / height)) ** zoom
    middle_y, middle_x = (height - 1) / 2, (width - 1) / 2
    down, across = np.arange(height)[:, None] - middle_y, np.arange(width) - middle_x
    rows, row_weights = filter_taps(scale * (across * sin + down * cos) + middle_y, LINEAR)
    columns, weights = filter_taps(scale * (across * cos - down * sin) + middle_x, LINEAR)
    # `grid_sample`, without the cost of tensors: a picture may be small, and comes one at a time.
    framed = np.pad(planes, [(0, 0), (1, 1), (1, 1)]).reshape(len(planes), -1)
    corners = clamped(rows + 1, height + 2)[:, None] * (width + 2) + clamped(columns + 1, width + 2)
    return (framed.take(corners, 1) * (row_weights[:, None] * weights)).sum((1, 2))


def random_rotate(
    src: Any, angle_limits: Sequence[float], zoom_in: bool = False, zoom_out: bool = False
) -> Any:
    """`imrotate` by an angle between the two limits, drawn for each picture."""
    low, high = angle_limits
    angles = numpy_rng().uniform(low, high, len(src) if src.ndim == 4 else None)
    return imrotate(src, angles, zoom_in, zoom_out)
