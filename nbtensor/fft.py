"""Discrete Fourier transforms, with gradients to any order.

`n` is the length of the signal along `axis`: the input is cut, or padded with zeros, to fit it. `s`
has such a length for each of `axes`, where -1 keeps the input whole. `norm` says which direction
divides by the length: "backward" (the inverse), "forward", or "ortho" (each by its square root).
"""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, Never, TypeAlias

from nbtensor.arrays.creation import arange, asarray, zeros
from nbtensor.arrays.elementwise import conj, where
from nbtensor.arrays.shaping import concat
from nbtensor.arrays.statistics import floats
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import as_dtype, complex_of, float16, float32, float64
from nbtensor.graph.errors import DTypeError, ShapeError
from nbtensor.graph.shapes import Axis, one_axis, some_axes
from nbtensor.graph.sizes import Size, Symbol
from nbtensor.ops import fourier

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
_Sizes: TypeAlias = Sequence[int] | None


# Along one axis


def fft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """The strength of each frequency in a complex or real signal, in the order of `fftfreq`."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform("fft", fourier.fft, x, n, axis, norm)


def ifft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """The inverse of `fft`."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform("ifft", fourier.ifft, x, n, axis, norm)


def rfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """The first n // 2 + 1 values of a real signal's `fft`. The others are their conjugates."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform("rfft", fourier.rfft, x, n, axis, norm)


def irfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """The inverse of `rfft`. Without `n`, the signal is taken to have an even length."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform("irfft", fourier.irfft, x, n, axis, norm)


def hfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """The real `fft` of a signal with Hermitian symmetry, given its first half."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform("hfft", fourier.irfft, conj(x), n, axis, _swapped("hfft", norm))


def ihfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """The inverse of `hfft`."""
    if misspelt:
        refuse_keywords(misspelt)
    return conj(_transform("ihfft", fourier.rfft, x, n, axis, _swapped("ihfft", norm)))


def _transform(
    name: str, op: fourier.Fourier, x: Any, n: Size | None, axis: int, norm: str | None
) -> Tensor:
    x = floats(x)
    x = x.astype(float32) if x.dtype == float16 else x
    if op is not fourier.rfft:
        x = x.astype(complex_of(x.dtype), copy=False)
    elif x.dtype.kind == "c":
        raise DTypeError(f"{name} takes a real signal, but got {x.dtype}. Use fft, or pass x.real.")
    axis = one_axis(name, axis, x.shape)
    attrs: dict[str, Any] = {"axis": axis, "norm": _checked(name, norm)}
    if n is None:
        n = 2 * (x.shape[axis] - 1) if op is fourier.irfft else x.shape[axis]
    if not isinstance(n, Symbol) and (n := operator.index(n)) < 1:
        raise ShapeError(
            f"{name}: the signal along axis {axis} of shape {x.shape} would have length {n}. Pass "
            "a length of 1 or more."
        )
    if op is fourier.irfft:
        return op(_resized(x, axis, n // 2 + 1), n=n, **attrs)
    return op(_resized(x, axis, n), **attrs)


def _checked(name: str, norm: str | None) -> str:
    if norm is not None and norm not in fourier.SWAPPED:
        raise ValueError(f"{name}: norm is {norm!r}. Choose 'backward', 'ortho' or 'forward'.")
    return norm or "backward"


def _swapped(name: str, norm: str | None) -> str:
    return fourier.SWAPPED[_checked(name, norm)]


def _part(x: Tensor, axis: int, start: Size | None, stop: Size | None) -> Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def _resized(x: Tensor, axis: int, size: Size) -> Tensor:
    """`x` cut, or padded with zeros, to this size along the axis."""
    missing = size - x.shape[axis]
    if isinstance(missing, int) and missing <= 0:
        return _part(x, axis, None, size) if missing else x
    # A size that is free may turn out longer or shorter, so there is room for both.
    shape = list(x.shape)
    shape[axis] = missing if isinstance(missing, int) else size
    padded = concat([x, zeros(shape, x.dtype, device=x.device)], axis)
    return padded if isinstance(missing, int) else _part(padded, axis, None, size)


# Along several axes


def fftn(
    x: Any, /, s: _Sizes = None, axes: Axis = None, norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """`fft` along each of `axes`: by default all, or the last len(s)."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform_each("fftn", fourier.fft, x, s, axes, norm)


def ifftn(
    x: Any, /, s: _Sizes = None, axes: Axis = None, norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """The inverse of `fftn`."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform_each("ifftn", fourier.ifft, x, s, axes, norm)


def rfftn(
    x: Any, /, s: _Sizes = None, axes: Axis = None, norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform_each("rfftn", fourier.rfft, x, s, axes, norm)


def irfftn(
    x: Any, /, s: _Sizes = None, axes: Axis = None, norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """The inverse of `rfftn`. Without `s`, the last of `axes` is taken to have an even length."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform_each("irfftn", fourier.irfft, x, s, axes, norm)


def fft2(
    x: Any, /, s: _Sizes = None, axes: Axis = (-2, -1), norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """`fftn` along the last two axes."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform_each("fft2", fourier.fft, x, s, axes, norm)


def ifft2(
    x: Any, /, s: _Sizes = None, axes: Axis = (-2, -1), norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """The inverse of `fft2`."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform_each("ifft2", fourier.ifft, x, s, axes, norm)


def rfft2(
    x: Any, /, s: _Sizes = None, axes: Axis = (-2, -1), norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """`rfftn` along the last two axes."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform_each("rfft2", fourier.rfft, x, s, axes, norm)


def irfft2(
    x: Any, /, s: _Sizes = None, axes: Axis = (-2, -1), norm: _Norm = "backward", **misspelt: Never
) -> Tensor:
    """The inverse of `rfft2`."""
    if misspelt:
        refuse_keywords(misspelt)
    return _transform_each("irfft2", fourier.irfft, x, s, axes, norm)


def _transform_each(
    name: str, op: fourier.Fourier, x: Any, s: _Sizes, axes: Axis, norm: _Norm
) -> Tensor:
    """`op` along the last of the axes, and the complex transform of its direction on the others."""
    x = asarray(x)
    if not (s is None or isinstance(s, Sequence)):
        raise TypeError(f"{name}: s is {s!r}. Pass a length for each axis, as in s=(32, 32).")
    axes = some_axes(name, range(-len(s), 0) if axes is None and s else axes, x.shape)
    sizes = [None] * len(axes) if s is None else [None if n == -1 else n for n in s]
    if not axes or len(sizes) != len(axes):
        raise ShapeError(
            f"{name}: got s={s} for axes {axes} of shape {x.shape}. Name at least one axis, and "
            "give each a length or leave out s."
        )
    other = fourier.ifft if op in (fourier.ifft, fourier.irfft) else fourier.fft
    steps = list(zip([*[other] * (len(axes) - 1), op], sizes, axes, strict=True))
    for each, n, axis in steps if other is fourier.ifft else reversed(steps):
        x = _transform(name, each, x, n, axis, norm)
    return x


# Frequencies


def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: Any = None, device: Device | None = None
) -> Tensor:
    """The frequency of each value of `fft`, for `n` samples that are `d` apart.

    They rise from 0, and the negative ones follow.
    """
    cycles = _cycles("fftfreq", n, d, n, device)
    return _in_floats("fftfreq", where(2 * cycles < n, cycles, cycles - n) / n / d, dtype)


def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: Any = None, device: Device | None = None
) -> Tensor:
    """The frequency of each value of `rfft`, for `n` samples that are `d` apart."""
    return _in_floats("rfftfreq", _cycles("rfftfreq", n, d, n // 2 + 1, device) / n / d, dtype)


def _cycles(name: str, n: Size, d: float, count: Any, device: Device | None) -> Tensor:
    if (not isinstance(n, Symbol) and operator.index(n) < 1) or (isinstance(d, Real) and d == 0):
        raise ValueError(f"{name}: n is {n} and d is {d}. Pass 1 or more samples, not 0 apart.")
    return arange(count, dtype=float64, device=device)


def _in_floats(name: str, x: Tensor, dtype: Any) -> Tensor:
    dtype = float32 if dtype is None else as_dtype(dtype)
    if dtype.kind != "f":
        raise DTypeError(f"{name}: frequencies are real floats, not {dtype}. Leave out dtype.")
    return x.astype(dtype, copy=False)


def fftshift(x: Any, /, axes: Axis = None, **misspelt: Never) -> Tensor:
    """A spectrum with the frequency 0 moved to the middle of each of `axes`: by default, all."""
    if misspelt:
        refuse_keywords(misspelt)
    return _turned("fftshift", x, axes, 1)


def ifftshift(x: Any, /, axes: Axis = None, **misspelt: Never) -> Tensor:
    """The inverse of `fftshift`. They differ only for odd lengths."""
    if misspelt:
        refuse_keywords(misspelt)
    return _turned("ifftshift", x, axes, 0)


def _turned(name: str, x: Any, axes: Axis, rounding: int) -> Tensor:
    turned = x = asarray(x)
    for axis in some_axes(name, axes, x.shape):
        cut = (x.shape[axis] + rounding) // 2
        turned = concat([_part(turned, axis, cut, None), _part(turned, axis, None, cut)], axis)
    return x.copy() if turned is x else turned
