"""Discrete Fourier transforms along one axis.

Each is linear, and its gradient is the transform that goes the other way, with the same scale.
"""

from typing import Any

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import complex_of, real_of
from nbtensor.graph.errors import DTypeError, ShapeError
from nbtensor.graph.op import Kind, Mapped, Op, Spec, Value
from nbtensor.graph.sizes import Size, may_be_equal
from nbtensor.ops.logic import where
from nbtensor.ops.sources import positions

# `norm` names the direction that divides by the length. These give the other direction its scale.
SWAPPED = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


class Fourier(Op):
    """The kernel is that of `numpy.fft` with the same name."""

    kind = Kind.MATMUL
    floating = True
    takes = "c"

    def resized(self, x: Spec, axis: int, norm: str, size: Size) -> tuple[Size, ...]:
        """The shape of `x` with this size along the axis, once the call has been checked."""
        if x.dtype.kind not in self.takes or x.dtype.itemsize < 4:
            raise DTypeError(f"{self} is not defined for {x.dtype}. Use the function in nbt.fft.")
        if norm not in SWAPPED or x.shape[axis] == 0 or size == 0:
            raise ShapeError(f"{self}: cannot take axis {axis} of shape {x.shape}, with {norm=}.")
        return (*x.shape[:axis], size, *x.shape[axis + 1 :])

    def compute(self, xp: ArrayModule, x: Array, *, axis: int, norm: str) -> Array:
        return getattr(xp.fft, self.name)(x, axis=axis, norm=norm)

    def batch(self, mapped: Mapped, x: Value, *, axis: int, **attrs: Any) -> Value:
        return self(x, axis=axis + 1, **attrs)


class ComplexFourier(Fourier):
    """From n complex values to the strengths of their n frequencies, or back."""

    def infer(self, x: Spec, *, axis: int, norm: str) -> Spec:
        return Spec(self.resized(x, axis, norm, x.shape[axis]), x.dtype)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axis: int, norm: str) -> Value:
        return (ifft if self is fft else fft)(g, axis=axis, norm=SWAPPED[norm])


def _unpaired(half: Value, axis: int, n: Size) -> Value:
    """Which frequencies stand only for themselves. The others stand for their negatives too."""
    frequency = positions(half, shape=(half.shape[axis], *[1] * (half.ndim - axis - 1)))
    return (frequency == 0) | (2 * frequency == n)


class RealFourier(Fourier):
    """From n real values to the strengths of their n // 2 + 1 frequencies that are 0 or more."""

    takes = "f"

    def infer(self, x: Spec, *, axis: int, norm: str) -> Spec:
        return Spec(self.resized(x, axis, norm, x.shape[axis] // 2 + 1), complex_of(x.dtype))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axis: int, norm: str) -> Value:
        n = x.shape[axis]
        return irfft(where(_unpaired(g, axis, n), g, g / 2), n=n, axis=axis, norm=SWAPPED[norm])


class InverseRealFourier(Fourier):
    """From the strengths of n // 2 + 1 frequencies to n real values."""

    def infer(self, x: Spec, *, n: Size, axis: int, norm: str) -> Spec:
        if not may_be_equal(x.shape[axis], n // 2 + 1):
            raise ShapeError(f"irfft: axis {axis} of shape {x.shape} does not give {n} values.")
        return Spec(self.resized(x, axis, norm, n), real_of(x.dtype))

    def compute(  # type: ignore[override]
        self, xp: ArrayModule, x: Array, *, n: int, axis: int, norm: str
    ) -> Array:
        if xp is not np:  # NumPy ignores these imaginary parts, but cuFFT requires them to be 0
            x = xp.where(_unpaired(x, axis, n), x.real, x)
        return xp.fft.irfft(x, n=n, axis=axis, norm=norm)

    def vjp(
        self, wrt: int, g: Value, out: Value, x: Value, *, n: Size, axis: int, norm: str
    ) -> Value:
        half = rfft(g, axis=axis, norm=SWAPPED[norm])
        return where(_unpaired(half, axis, n), half, 2 * half)


fft = ComplexFourier("fft")
ifft = ComplexFourier("ifft")
rfft = RealFourier("rfft")
irfft = InverseRealFourier("irfft")
