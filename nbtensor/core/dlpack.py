"""Sharing memory with other array libraries, through DLPack."""

from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.interop import keep_gradient
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Device, array_module, as_device, gpu

_HOST, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLPack's numbers for kinds of memory


def place(x: Tensor) -> tuple[int, int]:
    """x.__dlpack_device__()"""
    return (_HOST, 0) if x.device is CPU else (_CUDA, x.device.index)


def export(x: Tensor, copy: bool | None, **options: Any) -> Any:
    """x.__dlpack__()"""
    data = x._values("hands a tensor to another library")
    keep_gradient(x, "DLPack carries values alone. Pass x.detach(), or share it after recording.")
    if copy is None and any(stride < 0 for stride in data.strides):
        data = data.copy()  # PyTorch would abort the whole process, and JAX refuses
    elif not copy:
        x._storage.share()
    return data.__dlpack__(copy=copy, **options)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of an array from NumPy, CuPy, PyTorch, JAX or the like.

    `copy=False` insists on sharing, and `copy=True` refuses to.
    """
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} has no DLPack. Use nbt.asarray.")
    kind, index = x.__dlpack_device__()
    if kind in (_HOST, _PINNED):
        array = np.from_dlpack(x)
    elif device is not None and as_device(device) is CPU:
        return asarray(np.from_dlpack(x, device="cpu", copy=copy))
    elif kind in (_CUDA, _MANAGED):
        array = array_module(gpu(index)).from_dlpack(x)
    else:
        raise BufferError(f"from_dlpack: cannot reach a device of {kind!r}. Pass device=nbt.cpu().")
    return asarray(array, device=device, copy=copy)
