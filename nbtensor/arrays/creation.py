"""Making tensors."""

import math
from importlib import import_module
from typing import Any, Never

import numpy as np

from nbtensor.core.modes import MODE
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.nests import unwrapped
from nbtensor.core.operands import (
    ArrayStandIn,
    as_numpy,
    common_device,
    common_dtype,
    comparison_dtype,
    refuse_mask,
)
from nbtensor.core.tensor import Tensor, as_operands, converted, symbolic_constant, wrap
from nbtensor.graph.devices import (
    CPU,
    Array,
    Device,
    array_module,
    as_device,
    copied,
    device_of,
    gpu,
    is_gpu_array,
    move,
    using,
)
from nbtensor.graph.dtypes import DType, as_dtype, check_cast, default_for, float32
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import as_shape
from nbtensor.graph.sizes import Shape, Symbol, same_size
from nbtensor.ops.sources import positions

_PYTHON = (list, tuple, range, int, float, complex)
_ALIGNMENT, _ALIGNED_FROM = 64, 1 << 16  # in bytes


def tensor(
    data: Any, dtype: Any = None, *, device: Device | None = None, **misspelt: Never
) -> Tensor:
    """A tensor with a copy of `data`: a number, nested lists, an array or another tensor.

    An array keeps its dtype. Python floats become float32, and Python ints int64.
    """
    if misspelt:
        refuse_keywords(misspelt)
    return asarray(data, dtype=dtype, device=device, copy=True)


def asarray(
    obj: Any, /, dtype: Any = None, *, device: Device | None = None, copy: bool | None = None
) -> Tensor:
    """Like `tensor`, but shares memory where it can. `copy=False` insists; `copy=True` refuses."""
    if isinstance(obj, Tensor) and dtype is None and device is None and not copy:
        return obj
    obj = obj.tensor if isinstance(obj, ArrayStandIn) else unwrapped(obj)
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, list | tuple) and holds_tensors(obj):
        from nbtensor.arrays.shaping import stack

        _allow_copy(copy, obj)
        obj, copy = stack([asarray(item, dtype, device=device) for item in obj]), None
    if isinstance(obj, Tensor):
        result = obj if dtype is None else obj.astype(dtype, copy=False)
        result = result if device is None else result.to(device)
        if result is not obj:
            _allow_copy(copy, obj)
        return result.copy() if copy and result is obj else result
    if isinstance(obj, Symbol):
        return symbolic_constant(obj, (), dtype or default_for("i"), as_device(device))

    source = _read(obj, dtype)
    if dtype is not None:
        check_cast(source.dtype, dtype)
    array, wanted = source, as_dtype(source.dtype) if dtype is None else dtype
    if wanted != source.dtype:
        with using(device_of(source)):
            array = source.astype(wanted)
    array = array if device is None else move(array, as_device(device))
    shares = array is source and not isinstance(obj, (*_PYTHON, np.generic))
    if not shares:
        _allow_copy(copy, obj)
    elif copy or MODE.get().trace:
        array, shares = _copy(array), False
    result = adopt(array if shares or array.flags.c_contiguous else _copy(array))
    result._storage.shared = shares
    return result


def promote_operands(name: str, *operands: Any, comparing: bool = False) -> list[Tensor]:
    """The operands as tensors of one dtype, for a function that is made of several ops."""
    values = as_operands(operands)
    device, dtype = common_device(name, values), common_dtype(values)
    if comparing and dtype.kind in "ui":
        dtype = comparison_dtype(dtype, values)
    return [asarray(converted(value, dtype, device), device=device) for value in values]


def _blank(shape: Shape, dtype: DType, allocate: Any) -> Array:
    """New host memory. A large block starts where JAX can share it, and vector loads like it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGNED_FROM:
        return allocate(shape, dtype)
    room = allocate(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _ALIGNMENT)


def _copy(array: Array) -> Array:
    if array.nbytes < _ALIGNED_FROM or is_gpu_array(array):
        return copied(array)
    copy = _blank(array.shape, array.dtype, np.empty)
    copy[...] = array
    return copy


def adopt(array: Array) -> Tensor:
    """A tensor of a new array. While tracing, it becomes a constant of the graph."""
    if MODE.get().trace:
        return symbolic_constant(array, array.shape, array.dtype, device_of(array))
    return wrap(array)


def holds_tensors(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether there is a tensor anywhere in these nested lists."""
    kinds = set(map(type, items))
    if any(issubclass(kind, Tensor) or hasattr(kind, "__nbtensor__") for kind in kinds):
        return True
    nested = list in kinds or tuple in kinds
    return nested and any(holds_tensors(item) for item in items if type(item) in (list, tuple))


def _allow_copy(copy: bool | None, obj: Any) -> None:
    if copy is False:
        raise ValueError(
            f"asarray: this {type(obj).__name__} must be copied to get that dtype and device. "
            "Leave out copy=False."
        )


def _read(obj: Any, dtype: DType | None) -> Array:
    if is_gpu_array(obj):
        return obj
    if getattr(obj, "is_cuda", False) is True:  # PyTorch's
        with using(gpu(obj.device.index)):
            return import_module("cupy").from_dlpack(obj)
    if hasattr(obj, "__cuda_array_interface__"):  # such as Numba's
        return import_module("cupy").asarray(obj)
    refuse_mask(obj)
    python = isinstance(obj, _PYTHON) and not isinstance(obj, np.generic)
    try:
        array = as_numpy(obj)
    except ValueError as error:
        raise ShapeError(
            f"These lists do not form an array ({error}). Give every row the same length."
        ) from None
    if not python:
        as_dtype(array.dtype if array.dtype.kind != "O" or dtype is None else dtype)
        return array
    if dtype is not None and array.dtype.kind in "buifcO":
        return np.asarray(obj, dtype)  # from the numbers themselves, so that an overflow is caught
    kind = as_dtype(array.dtype).kind
    return array.astype(default_for(kind)) if kind in "fc" else array


def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """A tensor with `fill_value` everywhere."""
    if misspelt:
        refuse_keywords(misspelt)
    shape, device = as_shape(shape), as_device(device)
    if isinstance(fill_value, Tensor | Symbol):
        from nbtensor.arrays.shaping import broadcast_to

        return broadcast_to(asarray(fill_value, dtype, device=device), shape).copy()
    value = _read(fill_value, None if dtype is None else as_dtype(dtype))
    value = value if dtype is None else value.astype(as_dtype(dtype))
    if MODE.get().trace or any(isinstance(size, Symbol) for size in shape):
        return symbolic_constant(value[()], shape, value.dtype, device)
    if device is CPU:  # the system hands out zeros without touching their memory
        zero = not value.tobytes().strip(b"\0")
        array = _blank(shape, value.dtype, np.zeros if zero else np.empty)
        if not zero or value.ndim:
            array[...] = value
        return wrap(array)
    xp = array_module(device)
    with using(device):
        return wrap(xp.full(shape, xp.asarray(value), value.dtype))


def zeros(
    shape: Any, dtype: Any = None, *, device: Device | None = None, **misspelt: Never
) -> Tensor:
    """A tensor of zeros, float32 by default."""
    if misspelt:
        refuse_keywords(misspelt)
    return full(shape, 0.0, dtype, device=device)


def ones(
    shape: Any, dtype: Any = None, *, device: Device | None = None, **misspelt: Never
) -> Tensor:
    """A tensor of ones, float32 by default."""
    if misspelt:
        refuse_keywords(misspelt)
    return full(shape, 1.0, dtype, device=device)


def empty(shape: Any, dtype: Any = None, *, device: Device | None = None) -> Tensor:
    """A tensor to be filled in. It starts as zeros, so that every run is the same."""
    return zeros(shape, dtype, device=device)


def full_like(
    x: Any, /, fill_value: Any, dtype: Any = None, *, device: Device | None = None
) -> Tensor:
    """`full` with the shape of `x`, and by default its dtype and device."""
    x = asarray(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=device or x.device)


def zeros_like(
    x: Any, /, dtype: Any = None, *, device: Device | None = None, **misspelt: Never
) -> Tensor:
    """Zeros with the shape of `x`, and by default its dtype and device."""
    if misspelt:
        refuse_keywords(misspelt)
    return full_like(x, 0, dtype, device=device)


def ones_like(
    x: Any, /, dtype: Any = None, *, device: Device | None = None, **misspelt: Never
) -> Tensor:
    """Ones with the shape of `x`, and by default its dtype and device."""
    if misspelt:
        refuse_keywords(misspelt)
    return full_like(x, 1, dtype, device=device)


def empty_like(x: Any, /, dtype: Any = None, *, device: Device | None = None) -> Tensor:
    """`empty` with the shape of `x`, and by default its dtype and device."""
    return zeros_like(x, dtype, device=device)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """The numbers from `start` up to but without `stop`. One argument is the stop."""
    if misspelt:
        refuse_keywords(misspelt)
    if step == 0:
        raise ValueError(f"arange: a step of 0 never gets from {start} to {stop}.")
    bounds = (0, start, step) if stop is None else (start, stop, step)
    numbers: list[Any] = [
        np.asarray(n).item() if isinstance(n, Tensor | np.generic) else n for n in bounds
    ]
    if any(isinstance(n, Symbol) for n in numbers):
        return asarray(_free_range(*numbers, device=as_device(device)), dtype)
    whole = all(isinstance(n, int) for n in numbers)
    dtype = default_for("i" if whole else "f") if dtype is None else as_dtype(dtype)
    if whole and dtype.kind in "ui":  # NumPy would count the steps in floats
        exact = range(*numbers)
        np.asarray([*exact[:1], *exact[-1:]], dtype)  # raises if an end does not fit
        first, stride = (np.uint64(n % 2**64) for n in (exact.start, exact.step))
        return tensor(np.arange(len(exact), dtype=np.uint64) * stride + first, dtype, device=device)
    return tensor(np.arange(*numbers, dtype=np.float64), dtype, device=device)


def _free_range(start: Any, stop: Any, step: Any, *, device: Device) -> Tensor:
    """`arange` up to or from the size of a free axis."""
    if type(step) is not int or not all(isinstance(n, int | Symbol) for n in (start, stop)):
        raise ShapeError(
            f"arange: with a free size, as in ({start}, {stop}, {step}), use whole numbers and a "
            "fixed step. Scale the result afterwards."
        )
    like = symbolic_constant(0, (), default_for("i"), device)
    places = positions(like, shape=(-((start - stop) // step),))
    return places if same_size((start, step), (0, 1)) else places * step + start


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: Device | None = None,
    endpoint: bool = True,
    **misspelt: Never,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`. Integers are rounded down."""
    if misspelt:
        refuse_keywords(misspelt)
    whole = dtype is not None and as_dtype(dtype).kind in "ui"
    if isinstance(start, Tensor) or isinstance(stop, Tensor):
        first, last = promote_operands("linspace", start, stop)
        way = np.linspace(0, 1, num, endpoint=endpoint).reshape(num, *[1] * (first + last).ndim)
        share = asarray(
            way, first.dtype if first.dtype.kind in "fc" else float32, device=first.device
        )
        between = first * (1 - share) + last * share
        return asarray(between // 1 if whole else between, dtype, device=device)
    values = np.linspace(start, stop, num, endpoint=endpoint)
    values = np.floor(values) if whole else values
    return tensor(values, default_for(values.dtype.kind) if dtype is None else dtype, device=device)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Ones on diagonal `k`, zeros elsewhere."""
    dtype = float32 if dtype is None else as_dtype(dtype)
    sizes: list[Any] = [n_rows, n_rows if n_cols is None else n_cols]
    if any(isinstance(size, Symbol) for size in sizes):
        rows, columns = (arange(size, device=device) for size in sizes)
        return (rows[:, None] + k == columns).astype(dtype)
    return adopt(move(np.eye(n_rows, n_cols, k, dtype), as_device(device)))
