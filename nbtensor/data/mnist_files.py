"""MNIST and Fashion-MNIST, which share their file names and their format."""

import gzip
import hashlib
import os
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nbtensor.data import downloads
from nbtensor.data.datasets import Labelled
from nbtensor.graph.errors import DataError

Folder = str | os.PathLike[str] | None

_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_IMAGES_HEADER, _LABELS_HEADER = 16, 8  # bytes
_MOST_BYTES = _IMAGES_HEADER + 60_000 * 28 * 28


@dataclass(frozen=True)
class DatasetFiles:
    name: str
    mirrors: tuple[str, ...]
    # SHA-256 of each of `_FILES` unpacked, as copies differ in their compression (Debian's do).
    checksums: tuple[str, ...]
    classes: tuple[str, ...]


MNIST = DatasetFiles(
    "MNIST",
    (
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        "https://ossci-datasets.s3.amazonaws.com/mnist",
    ),
    (
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
    tuple("0123456789"),
)
FASHION_MNIST = DatasetFiles(
    "Fashion-MNIST",
    (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    ),
    (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
    (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
)


def mnist(
    folder: Folder = None, *, train: bool = True, download: bool = False, url: str | None = None
) -> Labelled:
    """Handwritten digits as (X, y): float32 (n, 1, 28, 28) from 0 to 1, and int64 (n,).

    Args:
        folder: Where the files are, gzipped or not. By default, the user's cache folder.
        train: The 60,000 training images, or else the 10,000 test images.
        download: Fetch the files that the folder lacks.
        url: The address of a folder to fetch them from, in place of the usual mirrors.
    """
    return _load(MNIST, folder, train, download, url)


def fashion_mnist(
    folder: Folder = None, *, train: bool = True, download: bool = False, url: str | None = None
) -> Labelled:
    """Zalando's pictures of ten kinds of clothing. Arguments and result are those of `mnist`."""
    return _load(FASHION_MNIST, folder, train, download, url)


def _load(
    source: DatasetFiles, folder: Folder, train: bool, download: bool, url: str | None
) -> Labelled:
    if folder is None:
        import pooch

        folder = pooch.os_cache("nbtensor") / source.name.lower()
    mirrors = ((url,) if url else source.mirrors) if download else ()
    pixels, labels = read_part(source, Path(folder).expanduser(), train, mirrors)
    X, y = pixels[:, None] / np.float32(255), labels.astype(np.int64)
    return Labelled(X, y, classes=list(source.classes))


def read_part(
    source: DatasetFiles, folder: Path, train: bool, mirrors: tuple[str, ...]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The pixels (n, 28, 28) and the labels (n,) as they are stored. Both are read-only."""
    images, labels = (
        _read(source, number, folder, mirrors) for number in ((0, 1) if train else (2, 3))
    )
    pixels = np.frombuffer(images, np.uint8, offset=_IMAGES_HEADER).reshape(-1, 28, 28)
    return pixels, np.frombuffer(labels, np.uint8, offset=_LABELS_HEADER)


def _read(source: DatasetFiles, number: int, folder: Path, mirrors: tuple[str, ...]) -> bytes:
    name = _FILES[number]
    unpack = partial(_unpacked, checksum=source.checksums[number])
    paths = [folder / f"{name}.gz", folder / name, folder / name.replace("-idx", ".idx")]
    path = next(filter(Path.is_file, paths), paths[0])
    if not path.is_file():
        if not mirrors:
            raise FileNotFoundError(
                f"{folder} has no {path.name}. Pass download=True, or the folder that holds "
                f"{source.name}."
            )
        downloads.download(mirrors, path, lambda draft: bool(unpack(draft)), _MOST_BYTES)
    if not (content := unpack(path)):
        raise DataError(
            f"{path} does not have the checksum of {source.name}'s file. It is damaged, or belongs "
            "to another data set with the same file names. Delete it, or pass another folder."
        )
    return content


def _unpacked(path: Path, checksum: str) -> bytes | None:
    """The file's content, if it is the right one."""
    with path.open("rb") as file:
        zipped = file.peek(2).startswith(b"\x1f\x8b")
        try:
            content = (gzip.GzipFile(fileobj=file) if zipped else file).read(_MOST_BYTES + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            return None
    return content if hashlib.sha256(content).hexdigest() == checksum else None
