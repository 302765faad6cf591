"""Kernels that give NumPy's answers on CuPy too, where CuPy's own would not."""

import math
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import float32, int64, uint64

_SIGN_BIT = np.uint64(1 << 63)


def flat_places(indices: tuple[Array, ...], shape: tuple[int, ...]) -> Array:
    """One index into the leading axes, taken as a single one."""
    places = indices[0]
    for size, more in zip(shape[1:], indices[1:], strict=False):
        places = places * size + more
    return places


def write_at(xp: ArrayModule, out: Array, indices: tuple[Array, ...], value: Array) -> None:
    """out[indices] = value. The last of repeats wins, where CuPy would let any win."""
    if xp is not np and (places := flat_places(indices, out.shape)).size > 1:
        last = xp.zeros(math.prod(out.shape[: len(indices)]), uint64)
        xp.maximum.at(last, places.reshape(-1), xp.arange(places.size, dtype=uint64))
        rows = value.reshape(places.size, *value.shape[places.ndim :])
        value = rows[last[places].astype(int64)]  # now all writes to one place agree
    out[indices] = value


def sums_at(xp: ArrayModule, size: int, places: Array, values: Array) -> Array:
    """For each place below `size`, the sum of its values. CuPy adds few dtypes atomically."""
    dtype = wide = values.dtype
    if xp is not np:
        if dtype.kind == "c":
            real, imag = (sums_at(xp, size, places, part) for part in (values.real, values.imag))
            out = real.astype(dtype)
            out.imag[...] = imag
            return out
        wide = np.promote_types(dtype, float32) if dtype.kind == "f" else uint64
    out = xp.zeros(size, wide)
    xp.add.at(out, places, values.astype(wide, copy=False))
    return out.astype(dtype, copy=False)


def extremes_at(xp: ArrayModule, name: str, shape: tuple[int, ...], ids: Array, x: Array) -> Array:
    """The "maximum" or "minimum" of the rows with each id; 0 if none. CuPy's would lose NaN."""

    def extremes(values: Array, kernel: str = name) -> Array:
        out = xp.zeros(shape, values.dtype)
        out[ids] = values  # any row of a segment will do to start from
        getattr(xp, kernel).at(out, ids, values)
        return out

    if xp is np:
        return extremes(x)
    if x.dtype.kind == "f":
        found = extremes(x.astype(np.promote_types(x.dtype, float32), copy=False))
        spoilt = extremes(xp.isnan(x).astype(uint64), "maximum")
        return xp.where(spoilt, math.nan, found).astype(x.dtype, copy=False)
    if x.dtype.kind == "u":
        return extremes(x.astype(uint64)).astype(x.dtype)
    found = extremes(x.astype(uint64) ^ _SIGN_BIT) ^ _SIGN_BIT  # unsigned, in the same order
    return xp.where(extremes(xp.full(x.shape, 1, uint64)), found.astype(x.dtype), 0)


def remainder(xp: ArrayModule, a: Array, b: Array) -> Array:
    """a % b. For floats CuPy takes a - floor(a / b) * b, which rounds: 1 % 0.1 would be 0."""
    if xp is np or xp.result_type(a, b).kind != "f":
        return xp.remainder(a, b)
    rest = xp.fmod(a, b)
    return xp.where(rest == 0, xp.copysign(0, b), xp.where((rest < 0) != (b < 0), rest + b, rest))


def floor_divide(xp: ArrayModule, a: Array, b: Array) -> Array:
    """a // b. As the Array API standard asks, inf // 2 is inf and -2 // inf is -0.0."""
    if xp.result_type(a, b).kind != "f":
        return xp.floor_divide(a, b)
    endless = xp.isinf(a) | xp.isinf(b)
    if xp is np:
        if not endless.any():
            return xp.floor_divide(a, b)
        return xp.where(endless, a / b, xp.floor_divide(xp.where(endless, 0, a), b))
    rest = xp.fmod(a, b)
    whole = xp.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))
    return xp.where(endless | (b == 0), a / b, xp.copysign(whole, a / b))


def raising_linalg(xp: ArrayModule) -> AbstractContextManager[object]:
    """Inside this block a singular matrix raises `LinAlgError`. CuPy would quietly give NaN."""
    return nullcontext() if xp is np else import_module("cupyx").errstate(linalg="raise")
