"""`np.linalg`. As in MXNet, `svd` is the reduced one and `eig` gives only real parts."""

import functools
import math
from typing import Any

import numpy

import nbtensor as nbt
from nbtensor import linalg
from nbtensor.core.tensor import Tensor
from nbtensor.mx.lifting import lift
from nbtensor.mx.np.fallback import on_numpy

__all__ = [
    "cholesky", "cond", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq", "matrix_power",
    "matrix_rank", "multi_dot", "norm", "pinv", "qr", "slogdet", "solve", "svd", "tensorinv",
    "tensorsolve",
]  # fmt: skip

cond, lstsq = on_numpy(numpy.linalg.cond), on_numpy(numpy.linalg.lstsq)
matrix_rank = on_numpy(numpy.linalg.matrix_rank)


@lift
def norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The norm of a vector or a matrix; by default, the root of the sum of all squares."""
    return linalg.norm(x, float(ord) if ord in ("inf", "-inf") else ord, axis, keepdims)


def _symmetric(a: Tensor, triangle: str = "L") -> Tensor:
    if triangle not in ("L", "U"):
        raise ValueError(f"UPLO names the triangle to read, 'L' or 'U', but got {triangle!r}.")
    lower = a if triangle == "L" else a.mT
    return nbt.tril(lower) + nbt.tril(lower, -1).mT


@lift
def cholesky(a: Tensor) -> Tensor:
    """The lower triangle L for which L @ L.T is `a`."""
    return linalg.cholesky(_symmetric(a))


@lift
def det(a: Tensor) -> Tensor:
    """The determinant."""
    return linalg.det(a)


@lift
def slogdet(a: Tensor) -> list[Tensor]:
    """The determinant's sign, and the logarithm of its size."""
    return list(linalg.slogdet(a))


@lift
def inv(a: Tensor) -> Tensor:
    """The inverse."""
    return linalg.inv(a)


@lift
def pinv(a: Tensor, rcond: Any = 1e-15, hermitian: bool = False) -> Tensor:
    """The pseudo-inverse. Singular values below `rcond` times the largest count as zero."""
    return linalg.pinv(a, rtol=rcond)


@lift
def solve(a: Tensor, b: Tensor) -> Tensor:
    """The x for which a @ x is `b`. With one axis fewer than `a`, `b` holds vectors."""
    return linalg.solve(a, b[..., None])[..., 0] if b.ndim == a.ndim - 1 else linalg.solve(a, b)


@lift
def svd(a: Tensor) -> Any:
    """(u, s, v), for which `a` is u @ diag(s) @ v."""
    return linalg.svd(a, full_matrices=False)


@lift
def qr(a: Tensor, mode: str = "reduced") -> Any:
    """(q, r): orthonormal columns and an upper triangle, whose product is `a`."""
    return linalg.qr(a)[1] if mode == "r" else linalg.qr(a, mode)  # type: ignore[arg-type]


@lift
def eig(a: Tensor) -> tuple[Tensor, ...]:
    """The eigenvalues, and the eigenvectors as columns."""
    return tuple(part.real for part in linalg.eig(a.detach()))


@lift
def eigvals(a: Tensor) -> Tensor:
    """The eigenvalues."""
    return linalg.eigvals(a.detach()).real


@lift
def eigh(a: Tensor, UPLO: str = "L") -> Any:
    """The eigenvalues, rising, and the eigenvectors of a symmetric matrix."""
    return linalg.eigh(_symmetric(a, UPLO))


@lift
def eigvalsh(a: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues, rising, of a symmetric matrix."""
    return linalg.eigvalsh(_symmetric(a, UPLO))


@lift
def matrix_power(a: Tensor, n: int) -> Tensor:
    """A matrix to a whole power."""
    return linalg.matrix_power(a, n)


@lift
def multi_dot(arrays: Any, *, out: Any = None) -> Any:
    """The product of several matrices."""
    return functools.reduce(nbt.dot, arrays)


@lift
def tensorinv(a: Tensor, ind: int = 2) -> Tensor:
    """The inverse with respect to `tensordot` over `ind` axes."""
    inverse = linalg.inv(a.reshape(math.prod(a.shape[ind:]), -1))
    return inverse.reshape(a.shape[ind:] + a.shape[:ind])


@lift
def tensorsolve(a: Tensor, b: Tensor, axes: Any = None) -> Tensor:
    """The x for which tensordot(a, x, x.ndim) is `b`, once `axes` of `a` are moved to its end."""
    if axes is not None:
        a = nbt.moveaxis(a, axes, range(-len(axes), 0))
    return linalg.solve(a.reshape(b.size, -1), nbt.ravel(b)).reshape(a.shape[b.ndim :])


def __dir__() -> list[str]:
    return list(__all__)
