"""Where a tensor lives, and the array module (NumPy or CuPy) that computes there."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from threading import get_ident
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from nbtensor.graph.errors import DeviceError

Array: TypeAlias = Any  # a NumPy or CuPy array, or a NumPy scalar
ArrayModule: TypeAlias = Any  # numpy or cupy, by custom called `xp`
_P = ParamSpec("_P")
_R = TypeVar("_R")
_NO_DEVICE = 100  # cudaErrorNoDevice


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
    if not isinstance(index, int | np.integer):
        raise DeviceError(f"A GPU is known by a whole number, as in nbt.gpu(0), not by {index!r}.")
    count = _count_gpus()
    if not 0 <= index < count:
        raise DeviceError(f"There is no gpu({index}): found {count}. nbt.gpus() lists them.")
    return _gpu(int(index))


def gpus() -> list[Device]:
    """All GPUs that can be used; empty if there is none."""
    try:
        return [_gpu(index) for index in range(_count_gpus())]
    except DeviceError:
        return []


_GPUS: dict[int, Device] = {}  # those that have been met so far


def _gpu(index: int) -> Device:
    return _GPUS.get(index) or _GPUS.setdefault(index, Device("gpu", index))


def _count_gpus() -> int:
    try:
        return int(_cupy().cuda.runtime.getDeviceCount())
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        raise _no_gpu(
            f"A GPU needs CuPy, which {'is not installed' if missing else 'fails to import'}. "
            "Install 'nbtensor[cuda12]' or 'nbtensor[cuda13]', to match the CUDA version that "
            "nvidia-smi shows"
        ) from error
    except RuntimeError as error:
        if getattr(error, "status", None) == _NO_DEVICE:
            raise _no_gpu(
                f"CuPy is installed and has a driver, but finds no GPU ({error}). Check nvidia-smi "
                "and CUDA_VISIBLE_DEVICES"
            ) from error
        raise _no_gpu(
            f"CuPy is installed but finds no working NVIDIA driver ({error}). Install or update "
            "the driver"
        ) from error


def _no_gpu(reason: str) -> DeviceError:
    error = DeviceError(f"{reason}, or use nbt.cpu().")
    error.no_gpu_reason = reason
    return error


def _cupy() -> ArrayModule:
    return sys.modules.get("cupy") or import_module("cupy")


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


def may_share_memory(a: Array, b: Array) -> bool:
    device = device_of(a)
    return device is device_of(b) and bool(array_module(device).may_share_memory(a, b))


def array_module(device: Device) -> ArrayModule:
    return np if device is CPU else _cupy()


def move(array: Array, device: Device) -> Array:
    """`array` on `device`; the same array if it is there already."""
    if device is CPU:
        if not is_gpu_array(array):
            return array
        with using(device_of(array)):
            return array.get()
    if device_of(array) is device:
        return array
    with using(device):
        return _cupy().asarray(array, order="C")


# CuPy computes on the thread's *current* GPU, wherever the operands are. So whoever works on bare
# arrays makes their device current first, and leaves the user's choice as it was.


def using(device: Device) -> AbstractContextManager[object]:
    """Inside this block, bare arrays on `device` can be computed with."""
    return nullcontext() if device is CPU else _Using(device)


class _Using:
    __slots__ = ("_before", "_device")

    def __init__(self, device: Device) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._before = _make_current(self._device)

    def __exit__(self, *_: object) -> None:
        _restore(self._before)


USED: set[int] = set()  # the numbers of the GPUs that have been worked on


def _make_current(device: Device) -> int | None:
    """Returns the GPU to go back to afterwards, if there is one."""
    cuda = _cupy().cuda
    USED.add(device.index)
    before: int = cuda.runtime.getDevice()
    if before == device.index:
        return before
    # GPU 0 is current by default. If nobody has used it, going back would take memory there.
    chosen = cuda.driver.ctxGetCurrent()
    cuda.runtime.setDevice(device.index)
    return before if chosen else None


def _restore(index: int | None) -> None:
    if index is not None and (runtime := _cupy().cuda.runtime).getDevice() != index:
        runtime.setDevice(index)


def copied(array: Array) -> Array:
    """A copy in row-major order, on the same device."""
    if type(array) is np.ndarray or not is_gpu_array(array):
        return array.copy()
    with using(device_of(array)):
        return array.copy()


_SWITCHED: dict[int, int | None] = {}  # by thread, the GPU that `switch_to` first left


def switch_to(device: Device) -> None:
    """Like `using`, but until the end of the function that is marked `switches_devices`."""
    if device is not CPU:
        _SWITCHED.setdefault(get_ident(), _make_current(device))


def switches_devices(function: Callable[_P, _R]) -> Callable[_P, _R]:
    @wraps(function)
    def restoring(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        # One call may run inside another, as a custom function's backward pass does.
        outer = _SWITCHED.pop(get_ident(), -1) if _SWITCHED else -1
        try:
            return function(*args, **kwargs)
        finally:
            if _SWITCHED:
                _restore(_SWITCHED.pop(get_ident(), None))
            if outer != -1:
                _SWITCHED[get_ident()] = outer

    return restoring
