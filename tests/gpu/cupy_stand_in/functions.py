"""The modules `cupy` and `cupyx`, with only the names that nbtensor needs."""

from contextlib import contextmanager
from types import ModuleType

import numpy as np

from cupy_stand_in.arrays import junk, matmul, ndarray, on_device, operand, ufunc, values_of
from cupy_stand_in.genuine import checked
from cupy_stand_in.kernels import RawModule
from cupy_stand_in.machine import COUNT, Device, Stream, machine, set_device

_UFUNCS = """
    abs absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or
    bitwise_xor ceil conj conjugate copysign cos cosh divide equal exp expm1 floor floor_divide fmod
    greater greater_equal hypot invert isfinite isinf isnan left_shift less less_equal log log10
    log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply
    negative nextafter not_equal power remainder right_shift rint sign signbit sin sinh sqrt
    subtract tan tanh trunc
"""
# By name, how many of the first arguments must be arrays on the current device.
_KERNELS = {
    "amax": 1, "amin": 1, "around": 1, "count_nonzero": 1, "cumprod": 1, "cumsum": 1, "prod": 1,
    "searchsorted": 2, "sum": 1, "take_along_axis": 2, "arange": 0, "zeros": 0,
}  # fmt: skip
# These wait for the device: to learn the size of their result, or inside Thrust.
_WAITING = {"argsort": 1, "isin": 2, "nonzero": 1, "sort": 1, "unique": 1}
_LINALG = "cholesky det eig eigh eigvals eigvalsh inv qr slogdet solve svd"
_FFT = "fft ifft irfft rfft"


def _results(found):
    return tuple(map(_results, found)) if isinstance(found, tuple) else on_device(np.array(found))


def _kernel(function, arrays, waits=False):
    def call(*args, **options):
        machine.waits += waits
        with np.errstate(all="ignore"):
            return _results(function(*map(values_of, args[:arrays]), *args[arrays:], **options))

    return call


def _linalg(name):
    def call(*args, **options):
        a, *rest = map(values_of, args)
        if name == "solve" and rest[0].ndim > 1 and a.shape[:-1] != rest[0].shape[:-1]:
            raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
        machine.waits += 1
        function = getattr(np.linalg, name)
        try:
            with np.errstate(all="ignore"):
                return _results(function(a, *rest, **options))
        except np.linalg.LinAlgError:
            if machine.linalg == "raise":
                raise
        harmless = np.broadcast_to(np.eye(*a.shape[-2:], dtype=a.dtype), a.shape)
        found = function(harmless, *rest, **options)
        several = isinstance(found, tuple)
        return _results(tuple(x * np.nan for x in found) if several else found * np.nan)

    return call


@contextmanager
def errstate(*, linalg):
    before, machine.linalg = machine.linalg, linalg
    try:
        yield
    finally:
        machine.linalg = before


def array(obj, dtype=None, order="K"):
    if not isinstance(obj, ndarray):
        return on_device(np.array(obj, dtype, order=order))
    dense = obj.flags.c_contiguous or obj.flags.f_contiguous
    if obj._device != machine.current and order == "K" and not dense:
        raise NotImplementedError("CuPy cannot copy non-contiguous array between devices.")
    return on_device(np.array(obj._values, dtype, order=order))


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray) and a._device == machine.current:
        return a.astype(dtype or a.dtype, order or "K", copy=False)
    return array(a, dtype, order or "K")


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else on_device(np.ascontiguousarray(values_of(a)))


def full(shape, fill_value, dtype=None):
    return on_device(np.full(shape, operand(fill_value), dtype))


def where(condition, x, y):
    return on_device(np.where(values_of(condition), operand(x), operand(y)))


def clip(a, a_min, a_max):
    return on_device(np.clip(values_of(a), operand(a_min), operand(a_max)))


def concatenate(tup, axis=0):
    return on_device(np.concatenate([values_of(x) for x in tup], axis))


def broadcast_to(array, shape):
    return array._view(np.broadcast_to(array._values, shape))


def as_strided(x, shape, strides):
    return x._view(np.lib.stride_tricks.as_strided(x._values, shape, strides))


def result_type(*args):
    return np.result_type(*(x.dtype if isinstance(x, ndarray) else x for x in args))


def _module(path, functions=(), **others):
    module = ModuleType(path)
    vars(module).update(
        {n: checked(f"{path}.{n}", f) for n, f in dict(functions).items()}, **others
    )
    return module


_OWN = (array, asarray, ascontiguousarray, broadcast_to, clip, concatenate, full, matmul, where)
_RUNTIME = {
    "getDeviceCount": lambda: COUNT,
    "getDevice": lambda: machine.current,
    "setDevice": set_device,
}
cupy = _module(
    "cupy",
    {function.__name__: function for function in (*_OWN, result_type)}
    | {name: _kernel(getattr(np, name), arrays) for name, arrays in _KERNELS.items()}
    | {name: _kernel(getattr(np, name), arrays, True) for name, arrays in _WAITING.items()}
    | {"empty": lambda shape, dtype=float: on_device(junk(shape, dtype))}
    | {"atleast_1d": lambda x: x._view(np.atleast_1d(x._values))}
    | {"may_share_memory": lambda a, b: np.may_share_memory(a._values, b._values)}
    | {"RawModule": RawModule},
    **{name: ufunc(name) for name in _UFUNCS.split()},
    ndarray=ndarray,
    linalg=_module("cupy.linalg", {name: _linalg(name) for name in _LINALG.split()}),
    fft=_module("cupy.fft", {name: _kernel(getattr(np.fft, name), 1) for name in _FFT.split()}),
    lib=_module(
        "cupy.lib", stride_tricks=_module("cupy.lib.stride_tricks", {"as_strided": as_strided})
    ),
    cuda=_module(
        "cupy.cuda",
        {"get_current_stream": Stream},
        Device=Device,
        Stream=Stream,
        runtime=_module("cupy.cuda.runtime", _RUNTIME),
        driver=_module("cupy.cuda.driver", {"ctxGetCurrent": lambda: len(machine.contexts)}),
        device=_module("cupy.cuda.device", {"get_cublas_handle": lambda: 1 + machine.current}),
    ),
)
cupyx = _module("cupyx", {"errstate": errstate})
