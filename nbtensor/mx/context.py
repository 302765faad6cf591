"""Contexts: MXNet's names for the places where arrays live."""

from __future__ import annotations

import operator
from contextvars import ContextVar
from typing import Any, ClassVar

from nbtensor.graph import devices
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.errors import DeviceError
from nbtensor.mx.base import MXNetError

__all__ = [
    "Context",
    "cpu",
    "cpu_pinned",
    "cpu_shared",
    "current_context",
    "gpu",
    "gpu_memory_info",
    "num_gpus",
]


class _Current:
    def __get__(self, *_: object) -> Context:
        return current_context()


class Context:
    """A device and its number. In a `with` block, new arrays go there by default.

    Any context can be named; only putting an array on a missing GPU fails. All CPU contexts are
    the same memory.

    Args:
        device_type: "cpu", "gpu", "cpu_pinned" or "cpu_shared"; or another context.
        device_id: The number of the device.
    """

    devtype2str: ClassVar = {1: "cpu", 2: "gpu", 3: "cpu_pinned", 5: "cpu_shared"}
    devstr2type: ClassVar = {name: number for number, name in devtype2str.items()}
    default_ctx = _Current()
    _known: ClassVar[dict[tuple[str, int], Context]] = {}  # so equal contexts are one object

    __slots__ = ("_of_results", "device_id", "device_type")
    device_type: str
    device_id: int
    _of_results: Context  # results of pinned and shared arrays are ordinary ones

    def __new__(cls, device_type: str | Context, device_id: int = 0) -> Context:
        if isinstance(device_type, Context):
            return device_type
        key = device_type, operator.index(device_id)
        if key not in cls._known:
            if device_type not in cls.devstr2type:
                raise KeyError(f"{device_type!r} is not one of {', '.join(cls.devstr2type)}")
            new = object.__new__(cls)
            new.device_type, new.device_id = key
            new._of_results = new if device_type in ("cpu", "gpu") else cls("cpu", device_id)
            cls._known.setdefault(key, new)
        return cls._known[key]

    @property
    def device_typeid(self) -> int:
        return self.devstr2type[self.device_type]

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (self.device_type, self.device_id)

    def __enter__(self) -> Context:
        _OPEN.set((*_OPEN.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _OPEN.set(_OPEN.get()[:-1] or (CPU_CONTEXT,))

    def empty_cache(self) -> None:
        """Hand a GPU's unused memory back to its driver."""
        if (device := device_of(self)) is not CPU:
            with devices.using(device):
                devices.array_module(device).get_default_memory_pool().free_all_blocks()


CPU_CONTEXT = Context("cpu")
_OPEN: ContextVar[tuple[Context, ...]] = ContextVar("nbtensor.mx.context", default=(CPU_CONTEXT,))


def cpu(device_id: int = 0) -> Context:
    """The CPU. Its numbers are only labels, with which code for several GPUs can be tried out."""
    return Context("cpu", device_id)


def cpu_pinned(device_id: int = 0) -> Context:
    """The CPU, under MXNet's name for memory that is quick to copy to a GPU."""
    return Context("cpu_pinned", device_id)


def cpu_shared(device_id: int = 0) -> Context:
    """The CPU, under MXNet's name for memory that a loader's workers fill."""
    return Context("cpu_shared", device_id)


def gpu(device_id: int = 0) -> Context:
    """The GPU with this number, whether or not there is one."""
    return Context("gpu", device_id)


def num_gpus() -> int:
    """How many GPUs can be used."""
    return len(devices.gpus())


def gpu_memory_info(device_id: int = 0) -> tuple[int, int]:
    """The free and the total bytes of a GPU."""
    device = device_of(gpu(device_id))
    with devices.using(device):
        free, total = devices.array_module(device).cuda.runtime.memGetInfo()
    return free, total


def current_context() -> Context:
    """Where new arrays go: `cpu(0)`, or the context of the innermost `with` block."""
    return _OPEN.get()[-1]


def as_context(ctx: Any) -> Context:
    """The context that a `ctx=` argument asks for."""
    if ctx is None:
        return _OPEN.get()[-1]
    if not isinstance(ctx, Context):
        raise MXNetError(f"ctx= takes one context, such as mx.cpu() or mx.gpu(0), but got {ctx!r}.")
    return ctx


def device_of(ctx: Context) -> Device:
    """The device behind a context. Raises `MXNetError` if it is a GPU that is not there."""
    if ctx.device_type != "gpu":
        return CPU
    try:
        return devices.gpu(ctx.device_id)
    except DeviceError as error:
        why = f"{error.no_gpu_reason}, or use mx.cpu()." if error.no_gpu_reason else error
        raise MXNetError(f"Cannot put an array on {ctx}. {why}") from None


def synchronize(device: Device) -> None:
    """Wait for a GPU. A copy to the host comes after all that was asked of it before."""
    with devices.using(device):
        devices.array_module(device).zeros(1).get()


def context_of(device: Device) -> Context:
    """The plain context of a device."""
    return CPU_CONTEXT if device is CPU else Context("gpu", device.index)
