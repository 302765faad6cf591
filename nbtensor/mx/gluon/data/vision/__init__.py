"""`gluon.data.vision`: data sets of pictures, and transforms."""

from nbtensor.mx.gluon.data.vision import transforms
from nbtensor.mx.gluon.data.vision.datasets import (
    CIFAR10,
    CIFAR100,
    MNIST,
    FashionMNIST,
    ImageFolderDataset,
)
from nbtensor.mx.unsupported import names_left_out

__getattr__ = names_left_out(
    "gluon.data.vision",
    "ImageRecordDataset",
    "RecordIO files",
    "Unpack the pictures into folders, and use gluon.data.vision.ImageFolderDataset.",
)

__all__ = ["CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "ImageFolderDataset", "transforms"]
