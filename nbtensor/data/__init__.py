"""Datasets, a loader, image transforms, and MNIST."""

import typing as _typing

from nbtensor.core import name_hints as _name_hints
from nbtensor.data.datasets import ArrayDataset, Dataset
from nbtensor.data.images import crop, flip, normalize, random_crop, random_flip, resize
from nbtensor.data.loader import Loader
from nbtensor.data.mnist_files import fashion_mnist, mnist
from nbtensor.data.randomness import rng

__all__ = [
    "ArrayDataset",
    "Dataset",
    "Loader",
    "crop",
    "fashion_mnist",
    "flip",
    "mnist",
    "normalize",
    "random_crop",
    "random_flip",
    "resize",
    "rng",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> _typing.NoReturn:
        _name_hints.refuse(__name__, name)
