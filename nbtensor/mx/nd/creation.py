"""Making arrays. Unless told otherwise they are float32, in the current context."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor.arrays.creation import adopt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device, is_gpu_array, move
from nbtensor.mx.arrays import BaseArray, host_array, refuse_sparse
from nbtensor.mx.base import FAULTS, dtype_of, translated
from nbtensor.mx.context import CPU_CONTEXT, Context, as_context, device_of
from nbtensor.mx.lifting import into
from nbtensor.mx.nd.ndarray import NDArray
from nbtensor.mx.operators.operands import with_an_axis


def create(name: str, ctx: Any, out: Any, make: Callable[[Device], Tensor]) -> NDArray:
    """The array that `make` gives on the device of `ctx`; or `out`, filled with it."""
    ctx = as_context(out._ctx if ctx is None and out is not None else ctx)
    device = device_of(ctx)
    try:
        tensor = make(device)
    except FAULTS as fault:
        raise translated(fault, name) from None
    result = NDArray._wrap(with_an_axis(tensor), ctx)
    return result if out is None else into(out, result, name, numpy_like=False)


def array(source_array: Any, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """An array with a copy of the data.

    Args:
        source_array: Nested lists, a NumPy array, another array, or any iterable of these.
        ctx: Where it goes. By default, the current context.
        dtype: By default float32; only an MXNet array or a tensor keeps its own.
    """
    source, ctx = source_array, as_context(ctx)
    device = device_of(ctx)
    if isinstance(source, BaseArray | Tensor) or is_gpu_array(source):
        own = dtype is None and not is_gpu_array(source)
        tensor = nbt.tensor(source, None if own else dtype_of(dtype), device=device)
    else:
        is_listed = hasattr(source, "__array__") or isinstance(source, list | tuple | str | Mapping)
        source = list(source) if isinstance(source, Iterable) and not is_listed else source
        try:
            values = host_array(source, dtype_of(dtype))
        except (TypeError, ValueError) as fault:
            raise TypeError(
                f"nd.array cannot make an array of this {type(source_array).__name__} ({fault}). "
                "Pass numbers, in rows of one length."
            ) from None
        tensor = adopt(move(values.reshape(values.shape or 1), device))
    return NDArray._wrap(with_an_axis(tensor), ctx)


def full(
    shape: Any, val: float, ctx: Context | None = None, dtype: Any = None, out: Any = None
) -> NDArray:
    """An array with `val` everywhere."""
    dtype = dtype_of(out.dtype if out is not None else dtype)
    value = host_array(val, dtype)[()]
    return create("full", ctx, out, lambda device: nbt.full(shape, value, dtype, device=device))


def zeros(
    shape: Any, ctx: Context | None = None, dtype: Any = None, stype: str | None = None, **rest: Any
) -> NDArray:
    """An array of zeros."""
    refuse_sparse(stype)
    return full(shape, 0, ctx, dtype, rest.get("out"))


def ones(shape: Any, ctx: Context | None = None, dtype: Any = None, **rest: Any) -> NDArray:
    """An array of ones."""
    return full(shape, 1, ctx, dtype, rest.get("out"))


def empty(
    shape: Any, ctx: Context | None = None, dtype: Any = None, stype: str | None = None
) -> NDArray:
    """An array to be filled in. It starts as zeros, so that every run is the same."""
    return zeros(shape, ctx, dtype, stype)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: Any = None,
    ctx: Context | None = None,
    dtype: Any = None,
) -> NDArray:
    """The numbers from `start` up to `stop`, each `repeat` times. One argument is the stop."""

    def make(device: Device) -> Tensor:
        first, last = (0, start) if stop is None else (start, stop)
        whole = dtype_of(dtype).kind in "iu" and all(n == int(n) for n in (first, last, step))
        first, last, stride = map(int if whole else float, (first, last, step))
        numbers = nbt.arange(first, last, stride, dtype_of(dtype), device=device)
        return numbers if repeat == 1 else nbt.repeat(numbers, repeat)

    return create("arange", ctx, None, make)


def linspace(
    start: float,
    stop: float,
    num: int,
    endpoint: bool = True,
    ctx: Context | None = None,
    dtype: Any = None,
) -> NDArray:
    """`num` evenly spaced numbers from `start` to `stop`."""
    wanted = dtype_of(dtype)

    def spaced(device: nbt.Device) -> nbt.Tensor:
        exact = nbt.linspace(
            start, stop, num, dtype=nbt.float64, device=device, endpoint=bool(endpoint)
        )
        return exact.astype(wanted)  # integers round towards zero

    return create("linspace", ctx, None, spaced)


def eye(
    N: int, M: int = 0, k: int = 0, ctx: Context | None = None, dtype: Any = None, **rest: Any
) -> NDArray:
    """(N, M), or (N, N): ones on diagonal `k`, zeros elsewhere."""
    dtype = dtype_of(dtype)
    return create("eye", ctx, rest.get("out"), lambda on: nbt.eye(N, M or N, k, dtype, device=on))


def from_numpy(ndarray: np.ndarray[Any, Any], zero_copy: bool = True) -> NDArray:
    """An array of the NumPy array's own dtype, and with `zero_copy` on its memory."""
    if zero_copy and not ndarray.flags.c_contiguous:
        raise ValueError("from_numpy can share only row-major memory. Pass zero_copy=False.")
    return NDArray._wrap(nbt.asarray(ndarray, copy=None if zero_copy else True), CPU_CONTEXT)


def from_dlpack(dlpack: Any) -> NDArray:
    """An array on the memory of another library's array, which has `__dlpack__`."""
    return NDArray._wrap(nbt.from_dlpack(dlpack))
