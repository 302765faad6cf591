"""Products of matrices, and linear algebra on the last two axes under LAPACK's names."""

import math
from functools import reduce
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor.arrays import linalg
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.mx.operators.operands import same_dtype, with_an_axis
from nbtensor.mx.operators.table import operator


def _listed(function: Any) -> Any:
    """Each is both `nd.linalg.name` and `nd.linalg_name`."""
    return operator(f"linalg.{function.__name__}", f"linalg_{function.__name__}")(function)


def _turned(x: Tensor, transpose: bool) -> Tensor:
    return x.mT if transpose else x


@_listed
def gemm2(
    A: Tensor,
    B: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    axis: int = -2,
) -> Tensor:
    """alpha * A @ B, where the rows lie along `axis`."""
    same_dtype(A, B)
    a, b = (nbt.moveaxis(x, axis, -2) for x in (A, B))
    if a.shape[:-2] != b.shape[:-2]:
        raise ShapeError(f"shapes {A.shape} and {B.shape} are not batches of as many matrices.")
    product = nbt.moveaxis(_turned(a, transpose_a) @ _turned(b, transpose_b), -2, axis)
    return product if alpha == 1 else alpha * product


@_listed
def gemm(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    beta: float = 1,
    axis: int = -2,
) -> Any:
    """alpha * A @ B + beta * C"""
    return gemm2(A, B, transpose_a, transpose_b, alpha, axis) + beta * C


@_listed
def syrk(A: Tensor, transpose: bool = False, alpha: float = 1) -> Any:
    """alpha * A @ A.T, or with `transpose` alpha * A.T @ A."""
    return gemm2(A, A, transpose, not transpose, alpha)


def _triangle(A: Tensor, transpose: bool, lower: bool) -> Tensor:
    return _turned(nbt.tril(A) if lower else nbt.triu(A), transpose)


@_listed
def trmm(
    A: Tensor,
    B: Tensor,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1,
) -> Tensor:
    """alpha * A @ B for a triangular A; with `rightside`, alpha * B @ A."""
    a = _triangle(A, transpose, lower)
    return alpha * (B @ a if rightside else a @ B)


@_listed
def trsm(
    A: Tensor,
    B: Tensor,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1,
) -> Tensor:
    """The X for which `trmm(A, X)` is alpha * B."""
    a = _triangle(A, transpose, lower)
    return alpha * _turned(linalg.solve(_turned(a, rightside), _turned(B, rightside)), rightside)


@_listed
def potrf(A: Tensor, lower: bool = True) -> Tensor:
    """The Cholesky factor of a positive definite matrix."""
    return linalg.cholesky(A, upper=not lower)


@_listed
def potri(A: Tensor, lower: bool = True) -> Tensor:
    """The inverse of the matrix whose Cholesky factor is A."""
    root = linalg.inv(_triangle(A, not lower, lower))
    return root.mT @ root


@_listed
def gelqf(A: Tensor) -> list[Tensor]:
    """Q with orthonormal rows and a lower triangular L, for which A = L @ Q."""
    q, r = linalg.qr(A.mT)
    return [q.mT, r.mT]


@_listed
def syevd(A: Tensor) -> list[Tensor]:
    """The eigenvectors of a symmetric matrix, as rows, and its eigenvalues from the least up."""
    values, vectors = linalg.eigh(A)
    largest = nbt.take_along_axis(vectors, abs(vectors).argmax(-2, keepdims=True), -2)
    return [(vectors * nbt.sign(largest)).mT, values]


@_listed
def inverse(A: Tensor) -> Tensor:
    """The inverse."""
    return linalg.inv(A)


@_listed
def det(A: Tensor) -> Tensor:
    """The determinant."""
    return with_an_axis(linalg.det(A))


@_listed
def slogdet(A: Tensor) -> list[Tensor]:
    """The sign of the determinant, and the logarithm of its size."""
    return [with_an_axis(part) for part in linalg.slogdet(A)]


@_listed
def sumlogdiag(A: Tensor) -> Tensor:
    """The total of the logarithms on the diagonal."""
    return with_an_axis(nbt.log(linalg.diagonal(A)).sum(-1))


@_listed
def extractdiag(A: Tensor, offset: int = 0) -> Tensor:
    """A diagonal."""
    return linalg.diagonal(A, offset=offset)


def _filled(A: Tensor, size: int, rows: Any, columns: Any) -> Tensor:
    out = nbt.zeros((*A.shape[:-1], size, size), A.dtype, device=A.device)
    out[..., rows, columns] = A
    return out


@_listed
def makediag(A: Tensor, offset: int = 0) -> Tensor:
    """The square matrix with this diagonal."""
    along = np.arange(A.shape[-1])
    return _filled(A, len(along) + abs(offset), along + max(-offset, 0), along + max(offset, 0))


def _triangle_places(size: int, offset: int, lower: bool) -> Any:
    return (np.tril_indices if offset < 0 or (lower and not offset) else np.triu_indices)(
        size, offset
    )


@_listed
def extracttrian(A: Tensor, offset: int = 0, lower: bool = True) -> Tensor:
    """A triangle, row by row. An `offset` above 0 takes an upper one, below 0 a lower one."""
    return A[..., *_triangle_places(A.shape[-1], offset, lower)]


@_listed
def maketrian(A: Tensor, offset: int = 0, lower: bool = True) -> Tensor:
    """The square matrix with this triangle: `extracttrian` backwards."""
    size = math.isqrt(2 * A.shape[-1]) + abs(offset)
    return _filled(A, size, *_triangle_places(size, offset, lower))


@operator()
def dot(lhs: Tensor, rhs: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The last axis of `lhs` against the first of `rhs`. Transposing takes the other end."""
    same_dtype(lhs, rhs)
    if transpose_a:
        lhs = nbt.moveaxis(lhs, 0, -1)
    if transpose_b:
        rhs = nbt.moveaxis(rhs, -1, 0)
    left, right = lhs.shape, rhs.shape
    if left[-1] != right[0]:
        raise ShapeError(
            f"dot: shapes {left} and {right} do not fit: the first ends with {left[-1]} but the "
            f"second starts with {right[0]}. Transpose or reshape one.",
            mismatch=ShapeMismatch("matmul", "dot", (left, right)) if len(right) < 3 else None,
        )
    if len(right) <= 2:
        return with_an_axis(lhs @ rhs)
    return (lhs @ rhs.reshape(right[0], math.prod(right[1:]))).reshape(left[:-1] + right[1:])


@operator()
def batch_dot(
    lhs: Tensor, rhs: Tensor, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    """(..., n, k) and (..., k, m) -> (..., n, m)"""
    same_dtype(lhs, rhs)
    if lhs.ndim < 3 or lhs.shape[:-2] != rhs.shape[:-2]:
        raise ShapeError(
            f"got shapes {lhs.shape} and {rhs.shape}. Pass two batches of as many matrices."
        )
    return (lhs.mT if transpose_a else lhs) @ (rhs.mT if transpose_b else rhs)


@operator()
def khatri_rao(*args: Tensor) -> Tensor:
    """The Kronecker product of matrices, column by column."""
    return reduce(lambda a, b: (a[:, None] * b).reshape(-1, a.shape[1]), args)
