"""Labelled pictures. A sample is (uint8 array of shape (height, width, channels), class number)."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.data import mnist_files
from nbtensor.io.files import PathLike
from nbtensor.mx.base import data_dir
from nbtensor.mx.gluon.data.dataset import Dataset, Rows, gathered
from nbtensor.mx.gluon.data.vision import cifar_files
from nbtensor.mx.image.files import imread
from nbtensor.mx.loading import from_numpy
from nbtensor.mx.util import is_np_array

Transform = Callable[[Any, Any], Any] | None


class _InMemory(Dataset):
    _name: str  # of its folder, at home and on a mirror

    def __init__(
        self, root: PathLike | None = None, train: bool = True, transform: Transform = None
    ) -> None:
        root = Path(data_dir(), "datasets", self._name) if root is None else root
        self._transform = transform
        pixels, labels = self._read(Path(root).expanduser(), train)
        self._data = from_numpy(pixels)
        labels = labels.astype(np.int32)
        self._label = from_numpy(labels) if is_np_array() else labels

    def _read(self, folder: Path, train: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        raise NotImplementedError

    def _mirrors(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        chosen = os.environ.get("MXNET_GLUON_REPO")
        return (f"{chosen.rstrip('/')}/gluon/dataset/{self._name}",) if chosen else usual

    def __getitem__(self, idx: Any) -> Any:
        sample = self._data[idx], self._label[idx]
        return sample if self._transform is None else self._transform(*sample)

    def __len__(self) -> int:
        return len(self._label)

    def _stacked(self, rows: Rows) -> Any:
        return gathered([self._data, self._label], rows) if self._transform is None else None


class MNIST(_InMemory):
    """Handwritten digits of shape (28, 28, 1).

    Args:
        root: The folder of the files, to which missing ones are downloaded. By default it is in
            `datasets` under $MXNET_HOME or ~/.mxnet.
        train: The training set, or else the test set.
        transform: A function of (picture, label) that gives the sample.
    """

    _name = "mnist"

    def _source(self) -> mnist_files.DatasetFiles:
        return mnist_files.MNIST

    def _read(self, folder: Path, train: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        source = self._source()
        pixels, labels = mnist_files.read_part(source, folder, train, self._mirrors(source.mirrors))
        return pixels[..., None], labels


class FashionMNIST(MNIST):
    """Ten kinds of clothing, of shape (28, 28, 1). The arguments are those of `MNIST`."""

    _name = "fashion-mnist"

    def _source(self) -> mnist_files.DatasetFiles:
        return mnist_files.FASHION_MNIST


class CIFAR10(_InMemory):
    """Photographs of ten classes, of shape (32, 32, 3). The arguments are those of `MNIST`."""

    _name = "cifar10"
    _fine_label = False

    def _source(self) -> cifar_files.Archive:
        return cifar_files.CIFAR10

    def _read(self, folder: Path, train: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        mirrors = self._mirrors(cifar_files.MIRRORS)
        pixels, labels = cifar_files.read_part(self._source(), folder, train, mirrors)
        return pixels, labels[:, int(self._fine_label)]


class CIFAR100(CIFAR10):
    """Photographs of 20 classes, or with `fine_label` of 100. See `MNIST` for the rest."""

    _name = "cifar100"

    def __init__(
        self,
        root: PathLike | None = None,
        fine_label: bool = False,
        train: bool = True,
        transform: Transform = None,
    ) -> None:
        self._fine_label = bool(fine_label)
        super().__init__(root, train, transform)

    def _source(self) -> cifar_files.Archive:
        return cifar_files.CIFAR100


class ImageFolderDataset(Dataset):
    """JPEG and PNG files, in one folder for each class.

    Args:
        root: The folder of those folders.
        flag: 1 gives three channels and 0 gives one.
        transform: A function of (picture, label) that gives the sample.

    Attributes:
        synsets: The folders' names, sorted. A label is a place in this list.
        items: (path, label) of each picture.
    """

    def __init__(self, root: PathLike, flag: int = 1, transform: Transform = None) -> None:
        self._flag, self._transform = flag, transform
        self.synsets: list[str] = []
        self.items: list[tuple[str, int]] = []
        skipped = []
        for folder in _sorted(os.path.expanduser(root)):
            if not os.path.isdir(folder):
                skipped.append(folder)
                continue
            for path in _sorted(folder):
                if path.lower().endswith((".jpg", ".jpeg", ".png")):
                    self.items.append((path, len(self.synsets)))
                else:
                    skipped.append(path)
            self.synsets.append(os.path.basename(folder))
        if skipped:
            warnings.warn(
                f"ImageFolderDataset reads only .jpg, .jpeg and .png files in a class's folder. "
                f"It leaves out {len(skipped)}, such as {skipped[0]}.",
                stacklevel=2,
            )

    def __getitem__(self, idx: Any) -> Any:
        path, label = self.items[idx]
        sample = imread(path, self._flag), label
        return sample if self._transform is None else self._transform(*sample)

    def __len__(self) -> int:
        return len(self.items)


def _sorted(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
