"""`mx.io`: the iterators that came before Gluon's `DataLoader`."""

from nbtensor.mx.io.batches import DataBatch, DataDesc, DataIter, PrefetchingIter, ResizeIter
from nbtensor.mx.io.rows import CSVIter, NDArrayIter
from nbtensor.mx.unsupported import names_left_out

__getattr__ = names_left_out(
    "io",
    "ImageDetRecordIter ImageRecordInt8Iter ImageRecordIter ImageRecordUInt8Iter LibSVMIter "
    "MNISTIter MXDataIter",
    "MXNet's native iterators",
    "Use NDArrayIter, or a DataLoader on gluon.data.vision.MNIST or ImageFolderDataset.",
)

__all__ = [
    "CSVIter",
    "DataBatch",
    "DataDesc",
    "DataIter",
    "NDArrayIter",
    "PrefetchingIter",
    "ResizeIter",
]
