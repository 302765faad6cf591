"""Linear algebra on stacks of matrices: the last two axes are the rows and the columns."""

import math
import operator
from typing import Any, Literal, NamedTuple, Never

import numpy as np

from nbtensor.arrays import matrices
from nbtensor.arrays.creation import asarray, eye, promote_operands
from nbtensor.arrays.elementwise import conj, sign, where
from nbtensor.arrays.reductions import reduce
from nbtensor.arrays.shaping import broadcast_to, moveaxis
from nbtensor.arrays.statistics import floats
from nbtensor.core.gradients import keep_gradient
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float16, float32, real_of
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import Axis, some_axes
from nbtensor.graph.sizes import same_size
from nbtensor.ops import linalg, statistics
from nbtensor.ops.reductions import reduced


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class LogDeterminant(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _matrix(x: Any) -> Tensor:
    """`x` in a dtype that LAPACK takes."""
    x = floats(x)
    return x.astype(float32) if x.dtype == float16 else x


def _symmetric(op: linalg.OnMatrices, x: Any) -> Tensor:
    """The symmetric part of `x`. With both triangles read, the gradient is symmetric too."""
    half = _matrix(x)
    op.check(half)  # type: ignore[arg-type]
    half = half / 2
    return half + conj(half.mT)


# Solving


def inv(x: Any, /) -> Tensor:
    """The inverse. To compute inv(a) @ b, `solve` is quicker and more accurate."""
    return linalg.inv(_matrix(x))


def solve(x1: Any, x2: Any, /) -> Tensor:
    """The x for which x1 @ x is x2. That is one vector, or matrices."""
    a, b = map(_matrix, promote_operands("solve", x1, x2))
    return linalg.solve(a, b[:, None])[..., 0] if b.ndim == 1 else linalg.solve(a, b)


def _tolerance(x: Tensor, rtol: Any) -> Tensor:
    if rtol is None:
        rtol = max(x.shape[-2:], default=0) * float(np.finfo(x.dtype).eps)
    return asarray(rtol, real_of(x.dtype), device=None if isinstance(rtol, Tensor) else x.device)


def pinv(x: Any, /, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as 0.

    By default `rtol` is the dtype's epsilon times the longer side.
    """
    x = _matrix(x)
    return linalg.pinv(x, _tolerance(x, rtol))


def matrix_rank(x: Any, /, *, rtol: Any = None) -> Tensor:
    """How many singular values are above `rtol` times the largest. `rtol` is as in `pinv`."""
    x = _matrix(x)
    values = svdvals(x)
    return (values > _tolerance(x, rtol)[..., None] * values[..., :1]).sum(-1)


def lstsq(a: Any, b: Any, /, rcond: float | None = None) -> LeastSquares:
    """The shortest x that brings a @ x closest to b, and the squared error of each column."""
    a, b = map(_matrix, promote_operands("lstsq", a, b))
    if a.ndim < 2 or b.shape[-2:][:1] != a.shape[-2:-1]:
        raise ShapeError(
            f"lstsq: got shapes {a.shape} and {b.shape}. Pass (..., m, n), and (m,) or (..., m, k)."
        )
    columns = b[:, None] if b.ndim == 1 else b
    x = pinv(a, rtol=rcond) @ columns
    error = a @ x - columns
    residuals = (error * conj(error)).real.sum(-2)
    if b.ndim == 1:
        x, residuals = x[..., 0], residuals[..., 0]
    return LeastSquares(x, residuals, matrix_rank(a, rtol=rcond), svdvals(a))


def det(x: Any, /) -> Tensor:
    """The determinant. Its gradient is right at singular matrices too."""
    return linalg.det(_matrix(x))


def slogdet(x: Any, /) -> LogDeterminant:
    """The determinant's sign, and the logarithm of its size, which does not overflow."""
    return LogDeterminant(*linalg.slogdet(_matrix(x)))


def matrix_power(x: Any, n: int, /) -> Tensor:
    """x @ x @ ..., `n` times. A negative `n` takes the inverse."""
    x, n = asarray(x), operator.index(n)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"matrix_power: got shape {x.shape}. Pass matrices, of shape (..., n, n).")
    if n == 0:
        identity = broadcast_to(eye(x.shape[-1], dtype=x.dtype, device=x.device), x.shape)
        return where(asarray(True, device=x.device), identity, x)  # so that x gets its gradient, 0
    base = inv(x) if n < 0 else x
    result = base.copy()
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        if bit == "1":
            result = result @ base
    return result


# Decompositions


def cholesky(x: Any, /, *, upper: bool = False) -> Tensor:
    """The lower triangle L for which L @ L.T is the symmetric, positive definite x."""
    lower = linalg.cholesky(_symmetric(linalg.cholesky, x))
    return conj(lower.mT) if upper else lower


def qr(x: Any, /, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """Orthonormal columns Q and an upper triangle R for which Q @ R is x."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: mode is {mode!r}. Choose 'reduced' or 'complete'.")
    return QR(*linalg.qr(_matrix(x), mode=mode))


def eigh(x: Any, /) -> Eigen:
    """The rising eigenvalues of the symmetric x, and its eigenvectors as columns."""
    return Eigen(*linalg.eigh(_symmetric(linalg.eigh, x)))


def eigvalsh(x: Any, /) -> Tensor:
    """The rising eigenvalues of the symmetric x."""
    return linalg.eigvalsh(_symmetric(linalg.eigvalsh, x))


def eig(x: Any, /) -> Eigen:
    """The complex eigenvalues and eigenvectors of any square matrix. They have no gradient."""
    x = _matrix(x)
    keep_gradient(x, "eig and its complex results have none. Use eigh, or pass x.detach().")
    return Eigen(*linalg.eig(x))


def eigvals(x: Any, /) -> Tensor:
    """The complex eigenvalues of any square matrix. They have no gradient."""
    return eig(x).eigenvalues


def svd(x: Any, /, full_matrices: bool = True) -> SVD:
    """Orthonormal U, falling S and orthonormal Vh for which U @ diag(S) @ Vh is x."""
    return SVD(*linalg.svd(_matrix(x), full_matrices=bool(full_matrices)))


def svdvals(x: Any, /) -> Tensor:
    """The singular values, largest first."""
    return linalg.svdvals(_matrix(x))


# Norms


def vector_norm(
    x: Any, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2, **misspelt: Never
) -> Tensor:
    """sum(|x| ** ord) ** (1 / ord). At zero, the gradient is 0.

    `ord=inf` takes the largest size, `-inf` the smallest, and 0 counts the nonzero elements.
    """
    if misspelt:
        refuse_keywords(misspelt)
    if not isinstance(ord, int | float | np.number):
        raise ValueError(f"vector_norm: ord is {ord!r}. Pass a number, or use matrix_norm.")
    x = floats(x)
    if x.dtype == float16:  # its powers would soon overflow
        return vector_norm(x.astype(float32), axis=axis, keepdims=keepdims, ord=ord).astype(float16)
    if ord == 2:
        return reduce(statistics.norm, abs(x) if x.dtype.kind == "c" else x, axis, keepdims)
    sizes = abs(x)
    if ord == 1 or (ord == math.inf and same_size(x.size, 0)):
        return sizes.sum(axis, keepdims=keepdims)
    if math.isinf(ord):
        return (sizes.max if ord > 0 else sizes.min)(axis, keepdims=keepdims)
    if ord == 0:
        return sign(sizes).sum(axis, keepdims=keepdims)
    return _power(_power(sizes, ord).sum(axis, keepdims=keepdims), 1 / ord)


def _power(x: Tensor, exponent: float) -> Tensor:
    """x ** exponent, flat at 0."""
    return where(x == 0, 0 if exponent > 0 else math.inf, where(x == 0, 1, x) ** exponent)


def matrix_norm(
    x: Any, /, *, keepdims: bool = False, ord: float | str = "fro", **misspelt: Never
) -> Tensor:
    """The size of each matrix.

    `ord` is "fro" (as of a vector), "nuc" (the total of the singular values), 2 (the largest of
    them), 1 (the largest column total of |x|) or inf (of a row). Negated, they take the smallest.
    """
    if misspelt:
        refuse_keywords(misspelt)
    x = floats(x)
    some_axes("matrix_norm", (-2, -1), x.shape)
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes = svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = abs(x).sum(-2 if ord in (1, -1) else -1)
    else:
        raise ValueError(f"matrix_norm: ord is {ord!r}. Choose 'fro', 'nuc', ±1, ±2 or ±inf.")
    if isinstance(ord, str) or same_size(sizes.shape[-1], 0):
        result = sizes.sum(-1)
    else:
        result = sizes.max(-1) if ord > 0 else sizes.min(-1)
    return result[..., None, None] if keepdims else result


def norm(
    x: Any, /, ord: Any = None, axis: Axis = None, keepdims: bool = False, **misspelt: Never
) -> Tensor:
    """NumPy's norm: `vector_norm` along one axis, or `matrix_norm` along two."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    axes = some_axes("norm", axis, x.shape)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ShapeError(f"norm: got axes {axes} of shape {x.shape}. With an ord, name one or two.")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return result.reshape(reduced(x.shape, axes, keepdims))


# Unlike NumPy's functions of these names, which take the first two axes, these take the last two.


def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    """A copy of each matrix's diagonal. `offset` moves it up."""
    return matrices.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The total of each matrix's diagonal."""
    return matrices.trace(x, offset, -2, -1, dtype)


def outer(x1: Any, x2: Any, /) -> Tensor:
    """Each element of the vector x1 times each of the vector x2, as a matrix."""
    a, b = promote_operands("outer", x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"outer: got shapes {a.shape} and {b.shape}. Pass two vectors.")
    return matrices.outer(a, b)
