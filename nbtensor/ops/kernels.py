"""Kernels that ops share: those that give NumPy's answers on CuPy too, and accurate long sums.

Each term that is added to a running total rounds it. After n terms the total can be off by n / 3
units of roundoff, which in float32 passes 1e-5 at about 500 terms. So long sums are cut into short
ones, whose results are added in double precision. Short sums are left to NumPy as they are.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import (
    DType,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int64,
    uint64,
)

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
    if x.dtype.kind in "bu":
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


LONGEST_CHAIN = 256  # terms that may be added one after another in single precision
# BLAS keeps several totals, and most of all for two matrices, which it multiplies in blocks.
LONGEST_VECTOR_PRODUCT, LONGEST_MATRIX_PRODUCT = 2**12, 2**15
WIDER: dict[DType, DType] = {float16: float64, float32: float64, complex64: complex128}

_BLOCK = 32  # terms in each of the short sums
_NARROW = 1024  # elements of a product, below which BLAS may keep just one total for each
_WIDE_ROW = 128  # elements, from which on NumPy adds whole rows at full speed


def summed(xp: ArrayModule, x: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    """The total along `axes`. It may have a wider dtype than `x`, for the caller to round."""
    dtype = x.dtype
    if dtype == float16:
        return summed(xp, x.astype(float32), axes, keepdims)
    if x.size <= LONGEST_CHAIN or dtype not in WIDER:
        if xp is np:  # which is what the method calls, by way of Python
            return xp.add.reduce(x, axes, dtype, None, keepdims)
        return x.sum(axes, dtype, keepdims=keepdims)
    shape, count = x.shape, 1
    for axis in axes:
        count *= shape[axis]
    if count <= LONGEST_CHAIN:
        return x.sum(axes, dtype, keepdims=keepdims)
    if xp is np:
        # Along the end of a row-major array NumPy adds in pairs, so the error hardly grows.
        first = x.ndim
        while x.flags.c_contiguous and first and (first - 1 in axes or shape[first - 1] == 1):
            first -= 1
        if count <= LONGEST_CHAIN * (paired := math.prod(shape[first:])):
            return x.sum(axes, dtype, keepdims=keepdims)
        if paired >= _BLOCK:
            x = x.sum(tuple(range(first, x.ndim)), keepdims=True)
        elif shape[longest := max(axes, key=shape.__getitem__)] >= _BLOCK:
            return _summed_in_blocks(x, longest, axes, keepdims)
    return x.sum(axes, WIDER[dtype], keepdims=keepdims)


def _summed_in_blocks(x: Array, axis: int, axes: tuple[int, ...], keepdims: bool) -> Array:
    """Converting every term to double precision would take twice as long as this."""
    blocks, rest = divmod(x.shape[axis], _BLOCK)
    before, after, skipped = x.shape[:axis], x.shape[axis + 1 :], (slice(None),) * axis
    whole = x[*skipped, : blocks * _BLOCK]
    if math.prod(after) >= _WIDE_ROW:
        totals = whole.reshape(*before, blocks, _BLOCK, *after).sum(axis + 1)
    else:  # adding terms that lie far apart lets NumPy take many narrow rows as one
        totals = whole.reshape(*before, _BLOCK, blocks, *after).sum(axis)
    total = totals.sum(axes, WIDER[x.dtype], keepdims=keepdims)
    if rest:
        total += x[*skipped, -rest:].sum(axes, total.dtype, keepdims=keepdims)
    return total


def running_sums(xp: ArrayModule, x: Array) -> Array:
    """Along the last axis, each element plus all before it."""
    rounds = x.dtype == float16 or (x.shape[-1] > LONGEST_CHAIN and x.dtype in WIDER)
    totals = xp.cumsum(x, axis=-1, dtype=WIDER[x.dtype] if rounds else x.dtype)
    return totals.astype(x.dtype, copy=False)


def product(xp: ArrayModule, a: Array, b: Array) -> Array:
    """a @ b"""
    if not a.ndim or (depth := a.shape[-1]) <= LONGEST_VECTOR_PRODUCT // 4 or a.dtype not in WIDER:
        return xp.matmul(a, b)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if right.shape[-2:-1] != (depth,):
        return xp.matmul(a, b)  # which raises
    rows, columns = left.shape[-2], right.shape[-1]
    longest = LONGEST_VECTOR_PRODUCT if 1 in (rows, columns) else LONGEST_MATRIX_PRODUCT
    if min(rows, columns) > 1 and rows * columns < _NARROW:
        longest = 4 * LONGEST_CHAIN
    if a.dtype == complex64:  # each term is several products, and fewer fit in a register
        longest //= 4
    if depth <= longest:
        return xp.matmul(a, b)
    if a.dtype == float16:
        return product(xp, a.astype(float32), b.astype(float32)).astype(float16)

    length = longest // 2
    parts, whole = depth // length, depth - depth % length
    lefts = left[..., :whole].reshape(*left.shape[:-1], parts, length).swapaxes(-2, -3)
    rights = right[..., :whole, :].reshape(*right.shape[:-2], parts, length, columns)
    total = xp.matmul(lefts, rights).sum(-3, WIDER[a.dtype])
    if whole < depth:
        total += xp.matmul(left[..., whole:], right[..., whole:, :])
    shape = (*total.shape[:-2], *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1))
    return total.astype(a.dtype).reshape(shape)
