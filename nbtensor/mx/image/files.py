"""Pictures from files and from bytes, decoded by Pillow."""

import io
import os
from typing import Any, BinaryIO

import numpy as np

from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import MXNetError
from nbtensor.mx.loading import delivered, from_numpy

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")


def imread(
    filename: str | os.PathLike[str], flag: int = 1, to_rgb: bool = True, out: Any = None
) -> Any:
    """A picture as uint8 (height, width, channels).

    Args:
        filename: A JPEG, PNG, BMP, TIFF, WebP, PPM or GIF file.
        flag: 1 gives three channels and 0 gives one, whatever the file holds.
        to_rgb: False gives the channels as blue, green, red.
    """
    path = os.fspath(filename)
    try:
        with open(path, "rb") as file:
            return delivered(_decoded(file, f"imread: {path!r}", flag, to_rgb), out)
    except OSError as error:
        raise MXNetError(f"imread cannot open {path!r}: {error.strerror}.") from None


def imdecode(buf: Any, flag: int = 1, to_rgb: bool = True, out: Any = None) -> Any:
    """`imread` for the bytes of a file, which may also be in a uint8 array."""
    if not isinstance(buf, bytes | bytearray | memoryview | np.ndarray | BaseArray):
        raise ValueError(
            f"imdecode got a {type(buf).__name__}. Pass the bytes of a file, as read with "
            "open(path, 'rb'), or use imread(path)."
        )
    content = np.asarray(buf).tobytes() if isinstance(buf, np.ndarray | BaseArray) else buf
    return delivered(_decoded(io.BytesIO(content), "imdecode: the buffer", flag, to_rgb), out)


def _decoded(file: BinaryIO, what: str, flag: int, to_rgb: bool) -> Any:
    from PIL import Image, UnidentifiedImageError

    mode = "RGB" if flag else "L"
    try:
        with Image.open(file, formats=_FORMATS) as opened:
            opened.draft(mode, None)  # a JPEG holds its gray version as it is
            image: Image.Image = opened
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255, not scale them
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode == "P":
                image = image.convert("RGBA")
            pixels = np.atleast_3d(np.array(image.convert(mode)))
    except UnidentifiedImageError:
        formats = ", ".join(_FORMATS)
        raise MXNetError(f"{what} is not a picture in one of the formats {formats}.") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise MXNetError(f"{what} cannot be decoded: {error}") from None
    return from_numpy(pixels if to_rgb else pixels[..., ::-1])
