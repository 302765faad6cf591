"""New arrays. They are float32 unless a dtype is given, or an array brings its own."""

from collections.abc import Callable
from typing import Any

import numpy

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import dtype_of
from nbtensor.mx.context import as_context, device_of
from nbtensor.mx.lifting import lift
from nbtensor.mx.np.multiarray import ndarray, row_major


def _from_host(values: Any, dtype: Any, ctx: Any) -> Tensor:
    return nbt.tensor(numpy.asarray(values).astype(dtype_of(dtype)), device=device_of(ctx))


def array(object: Any, dtype: Any = None, ctx: Any = None) -> ndarray:
    """A copy of `object`, with no history. An array keeps its dtype; anything else is float32."""
    ctx = as_context(ctx)
    if isinstance(object, BaseArray) and not isinstance(object, ndarray):
        raise ValueError("np.array does not take an NDArray. Use x.as_np_ndarray().")
    if dtype is None and isinstance(getattr(object, "dtype", None), numpy.dtype):
        dtype = object.dtype
    if isinstance(object, ndarray | Tensor):
        copy = nbt.asarray(object).detach().astype(dtype_of(dtype), copy=False)
        return ndarray._wrap(copy.to(device_of(ctx)), ctx)
    try:
        values = numpy.array(object, dtype_of(dtype), order="C")
    except (ValueError, TypeError) as error:
        raise TypeError(f"np.array takes numbers, in rows of equal length: {error}") from None
    return ndarray._wrap(nbt.tensor(values, device=device_of(ctx)), ctx)


@lift
def zeros(shape: Any, dtype: Any = None, order: str = "C", ctx: Any = None) -> Tensor:
    """An array of zeros.

    Args:
        shape: One size, or a size for each axis.
        dtype: float32 by default.
        order: Only "C", row by row.
        ctx: Where it lives; by default, the current context.
    """
    row_major(order)
    return nbt.zeros(shape, dtype_of(dtype), device=device_of(ctx))


@lift
def ones(shape: Any, dtype: Any = None, order: str = "C", ctx: Any = None) -> Tensor:
    """An array of ones.

    Args:
        shape: One size, or a size for each axis.
        dtype: float32 by default.
        order: Only "C", row by row.
        ctx: Where it lives; by default, the current context.
    """
    row_major(order)
    return nbt.ones(shape, dtype_of(dtype), device=device_of(ctx))


def empty(shape: Any, dtype: Any = None, order: str = "C", ctx: Any = None) -> Any:
    """An array to be filled."""
    return zeros(shape, dtype, order, ctx)


@lift
def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "C",
    ctx: Any = None,
    out: Any = None,
) -> Tensor:
    """An array of one value, or of an array repeated."""
    row_major(order)
    if isinstance(fill_value, Tensor):
        value = fill_value.astype(fill_value.dtype if dtype is None else dtype_of(dtype))
        return nbt.broadcast_to(value.to(device_of(ctx)), shape)
    dtype = dtype_of(bool if dtype is None and isinstance(fill_value, bool) else dtype)
    return nbt.full(shape, numpy.asarray(fill_value).astype(dtype), dtype, device=device_of(ctx))


@lift
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "C", ctx: Any = None, out: Any = None
) -> Tensor:
    """An array of one value, with the shape and dtype of `a`."""
    row_major(order)
    dtype = a.dtype if dtype is None else dtype_of(dtype)
    return nbt.full(a.shape, numpy.asarray(fill_value).astype(dtype), dtype, device=device_of(ctx))


def zeros_like(
    a: Any, dtype: Any = None, order: str = "C", ctx: Any = None, out: Any = None
) -> Any:
    """Zeros with the shape and dtype of `a`."""
    return full_like(a, 0, dtype, order, ctx, out)


def ones_like(a: Any, dtype: Any = None, order: str = "C", ctx: Any = None, out: Any = None) -> Any:
    """Ones with the shape and dtype of `a`."""
    return full_like(a, 1, dtype, order, ctx, out)


def empty_like(
    prototype: Any, dtype: Any = None, order: str = "C", subok: bool = False, shape: Any = None
) -> Any:
    """An array to be filled, with the shape and dtype of `prototype`."""
    dtype = prototype.dtype if dtype is None else dtype
    return zeros(prototype.shape if shape is None else shape, dtype, order, prototype.ctx)


@lift
def copy(a: Any, out: Any = None) -> Tensor:
    """The same values in memory of their own. Gradients flow through."""
    return nbt.asarray(a).copy()


@lift
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, ctx: Any = None) -> Any:
    """The numbers from `start` up to, but without, `stop`."""
    if stop is None:
        start, stop = 0, start
    step = 1 if step is None else step
    if step == 0:
        raise ZeroDivisionError("arange: the step cannot be 0.")
    if dtype_of(dtype).kind in "iu" and all(n == int(n) for n in (start, stop, step)):
        return _from_host(numpy.arange(int(start), int(stop), int(step)), dtype, ctx)
    count = len(numpy.arange(float(start), float(stop), float(step)))
    # MXNet steps in the result's own dtype, so its rounding shows.
    first, stride = numpy.array([float(start), float(step)]).astype(dtype_of(dtype))
    return _from_host(first + stride * numpy.arange(count).astype(first.dtype), dtype, ctx)


@lift
def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    ctx: Any = None,
) -> Any:
    """`num` evenly spaced numbers, and their step if `retstep`."""
    values, step = numpy.linspace(float(start), float(stop), num, endpoint, retstep=True, axis=axis)
    made = _from_host(values, dtype, ctx)
    return (made, float(step)) if retstep else made


@lift
def logspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: Any = None,
    axis: int = 0,
    ctx: Any = None,
) -> Tensor:
    """`base` to the power of evenly spaced numbers."""
    return _from_host(numpy.logspace(start, stop, num, endpoint, base, axis=axis), dtype, ctx)


@lift
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None, ctx: Any = None) -> Tensor:
    """A matrix with ones on its `k`th diagonal."""
    return nbt.eye(N, M, k, dtype_of(dtype), device=device_of(ctx))


def identity(n: int, dtype: Any = None, ctx: Any = None) -> Any:
    """The identity matrix."""
    return eye(n, dtype=dtype, ctx=ctx)


@lift
def indices(dimensions: Any, dtype: Any = numpy.int32, ctx: Any = None) -> Tensor:
    """For each axis of a grid, the index along it of every point."""
    return _from_host(numpy.indices(dimensions), dtype or numpy.int32, ctx)


def _window(taper: Callable[[int], Any]) -> Callable[..., Any]:
    def window(M: int, dtype: Any = None, ctx: Any = None) -> Tensor:
        return _from_host(taper(M), dtype, ctx)

    window.__doc__ = f"The {taper.__name__} window of `M` points."
    return lift(window, taper.__name__)


blackman, hamming, hanning = map(_window, (numpy.blackman, numpy.hamming, numpy.hanning))


def genfromtxt(*args: Any, ctx: Any = None, **kwargs: Any) -> ndarray:
    """NumPy's reader of text files, giving an array."""
    return array(numpy.genfromtxt(*args, **kwargs), ctx=ctx)


def set_printoptions(
    precision: int | None = None, threshold: int | None = None, **others: Any
) -> None:
    """Set how arrays print. As in MXNet, that holds for NumPy's arrays too."""
    numpy.set_printoptions(precision, threshold, **others)
