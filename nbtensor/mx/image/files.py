"""Pictures from files and from bytes, decoded by Pillow: one at a time, or in batches."""

import io
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from nbtensor.io.files import PathLike
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import MXNetError
from nbtensor.mx.image.augmenters import Augmenter, CreateAugmenter
from nbtensor.mx.io import DataBatch, EpochIter, Epochs, Rows
from nbtensor.mx.loading import delivered, from_numpy, python_rng
from nbtensor.mx.unsupported import left_out


class ImageIter(EpochIter):
    """Reads, augments and stacks pictures, as float32 of shape (batch, 3, height, width).

    Args:
        batch_size: Pictures in every batch.
        data_shape: (3, height, width).
        label_width: Numbers in a label.
        path_imgrec: RecordIO files are not supported.
        path_imglist: A file with a line for each picture: a number, the label's numbers and the
            path, with tabs between them.
        path_root: The folder that the paths start from.
        shuffle: Take the pictures in a new order each epoch.
        part_index: Which of `num_parts` equal parts of the list to read.
        aug_list: The augmenters. By default `CreateAugmenter(data_shape, **kwargs)`.
        imglist: A list of [label, path], in place of `path_imglist`.
        dtype: What the labels are read as. Batches hold them as float32.
        last_batch_handle: As in `NDArrayIter`.
    """

    def __init__(
        self,
        batch_size: int,
        data_shape: Sequence[int],
        label_width: int = 1,
        path_imgrec: Any = None,
        path_imglist: PathLike | None = None,
        path_root: PathLike | None = None,
        path_imgidx: Any = None,
        shuffle: bool = False,
        part_index: int = 0,
        num_parts: int = 1,
        aug_list: Sequence[Augmenter] | None = None,
        imglist: list[Any] | None = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        dtype: Any = "float32",
        last_batch_handle: str = "pad",
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_size)
        if path_imgrec:
            left_out("recordio").MXRecordIO()
        if len(data_shape) != 3 or data_shape[0] != 3:
            raise ValueError(f"data_shape is {data_shape}. Give (3, height, width).")
        if path_imglist:
            with open(path_imglist) as lines:
                imglist = [line.strip().split("\t")[1:] for line in lines if line.strip()]
        if not isinstance(imglist, list):
            raise AssertionError("ImageIter needs path_imglist, or an imglist of [label, path].")
        if not 0 <= part_index < num_parts:
            raise AssertionError(f"Of {num_parts} parts, none has the index {part_index}.")
        self._paths = [os.path.join(path_root or "", entry[-1]) for entry in imglist]
        self._labels = [np.array(entry[:-1], float).astype(dtype).ravel() for entry in imglist]
        for path, label in zip(self._paths, self._labels, strict=True):
            if len(label) != label_width:
                raise ValueError(f"{path} has the label {label}, but label_width is {label_width}.")
        self.num_image = len(imglist) // num_parts
        self.seq = list(range(self.num_image * part_index, self.num_image * (part_index + 1)))
        self.data_shape, self.label_width, self.shuffle = tuple(data_shape), label_width, shuffle
        self.auglist = CreateAugmenter(data_shape, **kwargs) if aug_list is None else aug_list
        self.provide_data = [(data_name, (batch_size, *data_shape))]
        label_shape = (batch_size, label_width) if label_width > 1 else (batch_size,)
        self.provide_label = [(label_name, label_shape)]
        self._epochs = Epochs(batch_size, last_batch_handle)
        self._begin(afresh=True)

    def _begin(self, *, afresh: bool) -> None:
        if self.shuffle:
            python_rng().shuffle(self.seq)
        self._epochs.begin(np.array(self.seq, np.intp), afresh=afresh)

    def augmentation_transform(self, data: Any) -> Any:
        """One picture after all the augmenters."""
        for augment in self.auglist:
            data = augment(data)
        return data

    def _batch(self, rows: Rows, pad: int) -> DataBatch:
        data = np.empty((len(rows), *self.data_shape), np.float32)
        for planes, row in zip(data, rows, strict=True):
            pixels = self.augmentation_transform(imread(self._paths[row])).asnumpy()
            if pixels.shape != (*planes.shape[1:], 3):
                raise MXNetError(
                    f"{self._paths[row]} has shape {pixels.shape} after the augmenters, but "
                    f"data_shape is {self.data_shape}. Add a crop or a ForceResizeAug."
                )
            planes[:] = pixels.transpose(2, 0, 1)
        labels = np.array([self._labels[row] for row in rows], np.float32)
        labels = labels.reshape(self.provide_label[0][1])
        return DataBatch([from_numpy(data)], [from_numpy(labels)], pad)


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
