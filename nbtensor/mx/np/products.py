"""Sums of products."""

from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.np.calls import adapted


@adapted
def dot(a: Tensor, b: Tensor, out: Any = None) -> Tensor:
    """NumPy's dot: over the last axis of `a`, and the last but one of `b`."""
    return nbt.dot(a, b)


@adapted
def matmul(a: Tensor, b: Tensor, out: Any = None) -> Tensor:
    """The matrix product; axes before the last two are a batch."""
    return nbt.matmul(a, b)


@adapted
def tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    """The sum of products over these axes."""
    return nbt.tensordot(a, b, axes)


@adapted
def inner(a: Tensor, b: Tensor) -> Tensor:
    """The sum of products over the last axis of each."""
    return nbt.tensordot(a, b, ([-1], [-1])) if a.ndim and b.ndim else a * b


@adapted
def outer(a: Tensor, b: Tensor) -> Tensor:
    """Every element of `a` times every element of `b`."""
    return nbt.outer(nbt.ravel(a), nbt.ravel(b))


@adapted
def vdot(a: Tensor, b: Tensor) -> Tensor:
    """The dot product of both, flattened."""
    return nbt.dot(nbt.ravel(a), nbt.ravel(b))


@adapted
def einsum(subscripts: str, *operands: Tensor, optimize: Any = False, out: Any = None) -> Tensor:
    """A sum of products in Einstein's notation, such as "ij,jk->ik"."""
    return nbt.einsum(subscripts, *operands)


@adapted
def trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, out: Any = None) -> Tensor:
    """The sum along a diagonal."""
    return nbt.trace(a, offset, axis1, axis2, a.dtype)


@adapted
def polyval(p: Any, x: Any) -> Tensor:
    """The polynomial with the coefficients `p`, highest power first, at `x`."""
    value = nbt.zeros_like(nbt.asarray(x))
    for coefficient in p:
        value = value * x + coefficient
    return value
