"""cupy.ndarray and cupy.ufunc."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from cupy_stand_in.genuine import check_call, check_loop, checked
from cupy_stand_in.machine import Device, machine

SCALARS = (bool, int, float, complex, np.generic)
# The dtypes of `ufunc.at`, as in CuPy 14.
_ATOMIC = {"int32", "uint32", "uint64", "float32", "float64"}
_AT = {"add": _ATOMIC | {"float16"}, "maximum": _ATOMIC, "minimum": _ATOMIC}


def on_device(values, device=None):
    """There are no scalars: a single number is an array with no axes."""
    assert machine.captured is None, "a captured stream would not repeat this"
    array = object.__new__(ndarray)
    array._values = np.asarray(values)
    array._device = machine.current if device is None else device
    if array.dtype.kind not in "buifc":
        raise ValueError(f"Unsupported dtype {array.dtype}")
    return array


def values_of(x):
    """What a kernel sees. It takes nothing from the host, nor from a device that is not current."""
    if not isinstance(x, ndarray):
        raise TypeError(f"Unsupported type {type(x)}")
    if x._device != machine.current:
        raise ValueError(
            f"The device where the array resides ({x._device}) is different from the current "
            f"device ({machine.current}). Peer access is unavailable between these devices."
        )
    return x._values


def operand(x):
    return x if isinstance(x, SCALARS) else values_of(x)


def junk(shape, dtype=float, order="C"):
    """Memory as a pool hands it out: used before."""
    values = np.empty(shape, dtype, order)
    values.reshape(-1, order=order).view(np.uint8)[...] = 1 if values.dtype == bool else 0xFF
    return values


def _floor_divide(a, b, **options):
    return np.floor(a / b) if np.result_type(a, b).kind == "f" else np.floor_divide(a, b, **options)


def _remainder(a, b, **options):
    return a - np.floor(a / b) * b if np.result_type(a, b).kind == "f" else np.mod(a, b, **options)


class ufunc:
    def __init__(self, name):
        self._name = name
        cruder = {"floor_divide": _floor_divide, "remainder": _remainder}
        self._function = cruder.get(name, getattr(np, name))

    def __call__(self, *args, **options):
        check_call(f"cupy.{self._name}", len(args), tuple(options))
        machine.launches += 1
        out, operands = options.pop("out", None), [operand(x) for x in args]
        with np.errstate(all="ignore"):
            result = np.asarray(self._function(*operands, **options))
        if not options:
            check_loop(self._name, (np.result_type(*operands),) * len(args), result.dtype)
        if out is None:
            return on_device(result.copy() if not result.flags.c_contiguous else result)
        np.copyto(values_of(out), result)
        return out

    def at(self, array, key, value):
        if array.dtype.name not in _AT.get(self._name, ()):
            raise TypeError(f"cupy.{self._name}.at does not support {array.dtype}")
        atomic = {"add": np.add, "maximum": np.fmax, "minimum": np.fmin}  # these two lose NaN
        with np.errstate(all="ignore"):
            atomic[self._name].at(values_of(array), _key(array, key)[0], operand(value))


def _key(array, key):
    """The key for NumPy, and whether it holds arrays. Indices out of range wrap round."""
    parts = list(key) if isinstance(key, tuple) else [key]
    listed = (ndarray, np.ndarray, list)
    if not any(isinstance(part, listed) for part in parts):
        return (*parts, ...) if not any(p is ... for p in parts) else tuple(parts), False
    values_of(array)
    parts = [values_of(p) if isinstance(p, ndarray) else p for p in parts]
    parts = [np.asarray(p) if isinstance(p, list) else p for p in parts]
    masks = [isinstance(p, np.ndarray) and p.dtype == bool for p in parts]
    widths = [
        p.ndim if mask else int(p is not None and p is not ...)
        for p, mask in zip(parts, masks, strict=True)
    ]
    machine.waits += any(masks)
    axis = 0
    for place, part in enumerate(parts):
        if isinstance(part, np.ndarray) and part.dtype.kind in "ui":
            parts[place] = np.asarray(part.astype(np.int64) % max(array.shape[axis], 1))
        axis += array.ndim - sum(widths) if part is ... else widths[place]
    return tuple(parts), True


@dataclass(frozen=True)
class MemoryPointer:
    _memory: np.ndarray
    _device: int
    _offset: int = 0

    @property
    def ptr(self):
        return self._memory.ctypes.data + self._offset

    def __add__(self, offset):
        return MemoryPointer(self._memory, self._device, self._offset + offset)


class ndarray:
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        if memptr is None:
            self._values, self._device = junk(shape, dtype), machine.current
        else:
            self._values = np.ndarray(shape, dtype, memptr._memory, memptr._offset, strides)
            self._device = memptr._device

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    ndim = property(lambda self: self._values.ndim)
    size = property(lambda self: self._values.size)
    itemsize = property(lambda self: self._values.itemsize)
    nbytes = property(lambda self: self._values.nbytes)
    strides = property(lambda self: self._values.strides)
    device = property(lambda self: Device(self._device))
    data = property(lambda self: MemoryPointer(self._values, self._device))
    base = property(lambda self: None if self._values.base is None else self._view(self._values))
    T = property(lambda self: self._view(self._values.T))
    real = property(lambda self: self._view(self._values.real))
    imag = property(lambda self: self._view(self._values.imag))

    @property
    def flags(self):
        flags = self._values.flags  # there is no `writeable`
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def _view(self, values):
        return on_device(values, self._device)

    # To the host

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def get(self):
        machine.waits += 1
        return self._values.copy()

    def set(self, arr):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        values_of(self)[...] = arr

    @property
    def __cuda_array_interface__(self):
        return self._values.__array_interface__ | {"stream": 1}

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def tobytes(self):
        return self.get().tobytes()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __repr__(self):
        return repr(self.get())

    def __str__(self):
        return str(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    # Views and copies

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def copy(self, order="C"):
        """The copy lands on the current device, wherever the array is."""
        return on_device(self._values.copy(order))

    def astype(self, dtype, order="K", copy=True):
        if not copy and self.dtype == dtype and (order == "K" or self.flags.c_contiguous):
            return self
        with np.errstate(all="ignore"):
            return on_device(values_of(self).astype(dtype, order))

    def reshape(self, *shape):
        values = self._values.reshape(*shape)
        copied = values.size and not np.may_share_memory(values, self._values)
        return on_device(values) if copied else self._view(values)

    def ravel(self):
        return self.reshape(-1)

    def transpose(self, *axes):
        return self._view(self._values.transpose(*axes))

    def swapaxes(self, first, second):
        return self._view(self._values.swapaxes(first, second))

    def view(self, dtype=None):
        return self._view(self._values.view(dtype or self.dtype))

    def __getitem__(self, key):
        key, gathers = _key(self, key)
        return on_device(np.array(self._values[key])) if gathers else self._view(self._values[key])

    def __setitem__(self, key, value):
        values, (key, scatters) = values_of(self), _key(self, key)
        if isinstance(value, ndarray):
            value = values_of(value)
        elif np.ndim(value) and not scatters:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        if (
            scatters
        ):  # any of several writes to one place may win: here the first, in NumPy the last
            places = np.arange(values.size).reshape(values.shape)[key]
            values.flat[places.ravel()[::-1]] = np.broadcast_to(value, places.shape).ravel()[::-1]
        elif _is_overlapping_memcpy(place := values[key], value):
            place[...] = junk(place.shape, place.dtype)
        else:
            place[...] = value

    def fill(self, value):
        self[...] = value

    # Arithmetic

    def dot(self, b):
        return on_device(values_of(self).dot(values_of(b)))

    def __matmul__(self, other):
        return NotImplemented if _declines(other) else matmul(self, other)

    def __array_ufunc__(self, function, method, *inputs, **options):
        if method != "__call__" or any(map(_declines, inputs)):
            return NotImplemented
        if "out" in options:
            (options["out"],) = options["out"]
        return (matmul if function is np.matmul else ufunc(function.__name__))(*inputs, **options)


def _is_overlapping_memcpy(a, b):
    """Between dense arrays of one layout CuPy calls cudaMemcpy, which must not be given these."""
    alike = isinstance(b, np.ndarray) and (a.shape, a.strides) == (b.shape, b.strides)
    dense = alike and a.dtype == b.dtype and a.flags.c_contiguous
    return dense and a.ctypes.data != b.ctypes.data and np.may_share_memory(a, b)


def _declines(other):
    return not isinstance(other, (ndarray, np.ndarray, *SCALARS))


def matmul(a, b, out=None):
    with np.errstate(all="ignore"):
        product = np.matmul(values_of(a), values_of(b))
    if out is None:
        return on_device(product)
    if out.shape != product.shape:
        raise ValueError("Output array has an invalid size")
    values_of(out)[...] = product
    return out


def _reduction(name):
    def method(self, *args, **options):
        with np.errstate(all="ignore"):
            return on_device(np.array(getattr(values_of(self), name)(*args, **options)))

    return method


def _operators(name, function):
    def forward(self, other):
        return NotImplemented if _declines(other) else function(self, other)

    def reflected(self, other):
        return NotImplemented if _declines(other) else function(other, self)

    def in_place(self, other):
        return function(self, other, out=self)

    return {f"__{name}__": forward, f"__r{name}__": reflected, f"__i{name}__": in_place}


def _complete():
    binary = {
        "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power",
        "floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and", "or": "bitwise_or",
        "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift",
    }  # fmt: skip
    comparing = {
        "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal",
        "ne": "not_equal",
    }  # fmt: skip
    unary = {"__neg__": "negative", "__abs__": "absolute", "__invert__": "invert"}
    methods = {}
    for name, function in binary.items():
        methods |= _operators(name, ufunc(function))
    for name, function in comparing.items():
        methods[f"__{name}__"] = _operators(name, ufunc(function))[f"__{name}__"]
    for name, function in unary.items():
        methods[name] = lambda self, function=function: ufunc(function)(self)
    for name in ("all", "any", "argmax", "argmin", "conj", "max", "mean", "min", "prod", "sum"):
        methods[name] = _reduction(name)
    for name, method in (vars(ndarray) | methods).items():
        if callable(method) and not name.startswith("_"):
            setattr(ndarray, name, checked(f"cupy.ndarray.{name}", method))
        elif name in methods:
            setattr(ndarray, name, method)


_complete()
