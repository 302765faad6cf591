"""Triangles, diagonals and products. All products that sum anything come down to `matmul`."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Never

from nbtensor.arrays.creation import asarray, promote_operands
from nbtensor.arrays.elementwise import conj, where
from nbtensor.arrays.shaping import moveaxis, stack
from nbtensor.arrays.writing import into
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.graph.shapes import one_axis, some_axes
from nbtensor.graph.sizes import same_size
from nbtensor.ops.indexing import gather, scatter
from nbtensor.ops.movement import broadcast_to
from nbtensor.ops.sources import positions


def _offsets(name: str, x: Tensor) -> Tensor:
    """Each element's column minus its row."""
    if x.ndim < 2:
        raise ShapeError(f"{name}: got shape {x.shape}. Pass matrices: (..., rows, columns).")
    return positions(x, shape=x.shape[-1:]) - positions(x, shape=(x.shape[-2], 1))


def tril(x: Any, /, k: int = 0, **misspelt: Never) -> Tensor:
    """Each matrix with zeros above diagonal `k`."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    return where(_offsets("tril", x) <= k, x, False)


def triu(x: Any, /, k: int = 0, **misspelt: Never) -> Tensor:
    """Each matrix with zeros below diagonal `k`."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    return where(_offsets("triu", x) >= k, x, False)


def _places(like: Tensor, offset: int, length: Any) -> tuple[Tensor, Tensor]:
    steps = positions(like, shape=(length,))
    return steps + max(-offset, 0), steps + max(offset, 0)


def diagonal(
    x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, **misspelt: Never
) -> Tensor:
    """A copy of the diagonal of these two axes, as a new last axis. `offset` moves it up."""
    if misspelt:
        refuse_keywords(misspelt)
    x, offset = asarray(x), operator.index(offset)
    x = moveaxis(x, some_axes("diagonal", (axis1, axis2), x.shape), (0, 1))
    rows, columns = x.shape[0] - max(-offset, 0), x.shape[1] - max(offset, 0)
    length = rows if same_size(rows, columns) and not offset else max(min(rows, columns), 0)
    return moveaxis(gather(x, *_places(x, offset, length)), 0, -1)


def trace(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """The total of `diagonal`."""
    return diagonal(x, offset, axis1, axis2).sum(-1, dtype=dtype)


def diag(x: Any, /, k: int = 0, **misspelt: Never) -> Tensor:
    """A matrix with the vector `x` on diagonal `k`, or diagonal `k` of the matrix `x`."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag: got shape {x.shape}. Pass a vector or a matrix, or use diagonal.")
    zeros = broadcast_to(asarray(0, x.dtype, device=x.device), shape=(x.size + abs(k),) * 2)
    return scatter(zeros, x, *_places(x, k, x.size))


def tensordot(x1: Any, x2: Any, /, axes: int | Sequence[Any] = 2, **misspelt: Never) -> Tensor:
    """Multiply and sum over the last `axes` axes of x1 and the first of x2, or over two lists."""
    if misspelt:
        refuse_keywords(misspelt)
    a, b = promote_operands("tensordot", x1, x2)
    if not isinstance(axes, Sequence):
        if axes < 0:
            raise ShapeError(f"tensordot: axes is {axes}. Choose 0 or more, or pass two lists.")
        axes = (range(-axes, 0), range(axes))
    return _contract("tensordot", a, b, *axes)


def _contract(name: str, a: Tensor, b: Tensor, left: Any, right: Any) -> Tensor:
    left, right = some_axes(name, left, a.shape), some_axes(name, right, b.shape)
    if (sizes := [a.shape[i] for i in left]) != [b.shape[i] for i in right]:
        raise ShapeError(
            f"{name}: axes {left} of shape {a.shape} are summed against axes {right} of shape "
            f"{b.shape}. Their sizes must be equal.",
            mismatch=ShapeMismatch("contract", name, (a.shape, b.shape), (left, right)),
        )
    rows = [i for i in range(a.ndim) if i not in left]
    columns = [i for i in range(b.ndim) if i not in right]
    height, width = [a.shape[i] for i in rows], [b.shape[i] for i in columns]
    a = a.transpose((*rows, *left)).reshape(math.prod(height), math.prod(sizes))
    b = b.transpose((*right, *columns)).reshape(math.prod(sizes), math.prod(width))
    return (a @ b).reshape((*height, *width))


def dot(x1: Any, x2: Any, /, *, out: Tensor | None = None) -> Tensor:
    """NumPy's dot: `@` for vectors and matrices, `*` for scalars."""
    a, b = promote_operands("dot", x1, x2)
    if not a.ndim or not b.ndim:
        return into(out, a * b)
    return into(out, a @ b if b.ndim <= 2 else _contract("dot", a, b, -1, -2))


def _vectors(name: str, x1: Any, x2: Any, axis: int) -> tuple[Tensor, Tensor]:
    a, b = (moveaxis(x, one_axis(name, axis, x.shape), -1) for x in promote_operands(name, x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(
            f"{name}: along axis {axis}, the vectors have {a.shape[-1]} and {b.shape[-1]} "
            "elements. They must be equally long."
        )
    return a, b


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, **misspelt: Never) -> Tensor:
    """The dot products of the vectors along `axis`. Those of x1 are conjugated."""
    if misspelt:
        refuse_keywords(misspelt)
    a, b = _vectors("vecdot", x1, x2, axis)
    a = conj(a) if a.dtype.kind == "c" else a
    return (a[..., None, :] @ b[..., None])[..., 0, 0]


def cross(x1: Any, x2: Any, /, *, axis: int = -1, **misspelt: Never) -> Tensor:
    """The cross products of the vectors of 3 elements along `axis`."""
    if misspelt:
        refuse_keywords(misspelt)
    a, b = _vectors("cross", x1, x2, axis)
    if a.shape[-1] != 3:
        raise ShapeError(
            f"cross: the vectors along axis {axis} have {a.shape[-1]} elements, not 3."
        )
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, axis)


def outer(x1: Any, x2: Any, /, *, out: Tensor | None = None) -> Tensor:
    """Each element of x1 times each of x2, as a matrix. Both are flattened first."""
    a, b = promote_operands("outer", x1, x2)
    return into(out, a.reshape(a.size, 1) * b.reshape(b.size))


def kron(x1: Any, x2: Any, /) -> Tensor:
    """The Kronecker product: a block of x2 for each element of x1, scaled by it."""
    a, b = promote_operands("kron", x1, x2)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    a = a.reshape([n for size in left for n in (size, 1)])
    b = b.reshape([n for size in right for n in (1, size)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)])
