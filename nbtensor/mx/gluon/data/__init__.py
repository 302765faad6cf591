"""`gluon.data`: datasets, samplers and the loader."""

from nbtensor.mx.gluon.data import vision
from nbtensor.mx.gluon.data.dataloader import DataLoader
from nbtensor.mx.gluon.data.dataset import ArrayDataset, Dataset, SimpleDataset
from nbtensor.mx.gluon.data.sampler import (
    BatchSampler,
    FilterSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
)
from nbtensor.mx.unsupported import names_left_out

__getattr__ = names_left_out(
    "gluon.data",
    "RecordFileDataset",
    "RecordIO files",
    "Unpack the pictures into folders, and use gluon.data.vision.ImageFolderDataset.",
)

__all__ = [
    "ArrayDataset",
    "BatchSampler",
    "DataLoader",
    "Dataset",
    "FilterSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SimpleDataset",
    "vision",
]
