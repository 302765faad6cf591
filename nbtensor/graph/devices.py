"""Where a tensor lives, and the array module (NumPy or CuPy) that computes there."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from nbtensor.graph.errors import DeviceError

Array: TypeAlias = Any  # a NumPy or CuPy array, or a NumPy scalar
ArrayModule: TypeAlias = Any  # numpy or cupy, by custom called `xp`


@dataclass(frozen=True, repr=False)
class Device:
    """The CPU or one GPU. Get one from `cpu()` or `gpu(index)`."""

    kind: str
    index: int = 0

    def __reduce__(self) -> tuple[Any, ...]:  # devices are compared by identity
        return (cpu, ()) if self.kind == "cpu" else (_gpu, (self.index,))

    def __repr__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"gpu({self.index})"


CPU = Device("cpu")


def cpu() -> Device:
    """The CPU, where tensors live unless told otherwise."""
    return CPU


def gpu(index: int = 0) -> Device:
    """The GPU with this number. Raises `DeviceError`, saying what is missing, if there is none."""
    count = _count_gpus()
    if not 0 <= index < count:
        raise DeviceError(f"There is no gpu({index}): found {count}. nbt.gpus() lists them.")
    return _gpu(index)


def gpus() -> list[Device]:
    """All GPUs that can be used; empty if there is none."""
    try:
        return [_gpu(index) for index in range(_count_gpus())]
    except DeviceError:
        return []


@cache
def _gpu(index: int) -> Device:
    return Device("gpu", index)


def _count_gpus() -> int:
    try:
        return int(import_module("cupy").cuda.runtime.getDeviceCount())
    except ImportError as error:
        raise DeviceError(
            "A GPU needs CuPy, which cannot be imported. Install cupy-cuda12x or cupy-cuda13x to "
            "match your driver, or use nbt.cpu()."
        ) from error
    except RuntimeError as error:
        raise DeviceError(
            f"CuPy is installed but finds no working NVIDIA driver ({error}). Install or update "
            "the driver, or use nbt.cpu()."
        ) from error


def as_device(device: Device | None) -> Device:
    """The device that a `device=` argument asks for."""
    if device is None or device == CPU:
        return CPU
    if not isinstance(device, Device):
        raise DeviceError(f"{device!r} is not a device. Pass nbt.cpu() or nbt.gpu(0).")
    return gpu(device.index)


def is_gpu_array(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "cupy"


def device_of(array: Array) -> Device:
    return _gpu(array.device.id) if is_gpu_array(array) else CPU


def array_module(device: Device) -> ArrayModule:
    return np if device is CPU else import_module("cupy")


def move(array: Array, device: Device) -> Array:
    """`array` on `device`; the same array if it is there already."""
    if device is CPU:
        return array.get() if is_gpu_array(array) else array
    cupy = array_module(device)
    with cupy.cuda.Device(device.index):
        return cupy.asarray(array)
