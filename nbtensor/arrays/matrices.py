"""The triangles and diagonals of matrices."""

import operator
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.elementwise import where
from nbtensor.arrays.shaping import moveaxis
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import some_axes
from nbtensor.graph.sizes import same_size
from nbtensor.ops.indexing import gather, scatter
from nbtensor.ops.movement import broadcast_to
from nbtensor.ops.sources import positions


def _offsets(name: str, x: Tensor) -> Tensor:
    """Each element's column minus its row."""
    if x.ndim < 2:
        raise ShapeError(f"{name}: got shape {x.shape}. Pass matrices: (..., rows, columns).")
    return positions(x, shape=x.shape[-1:]) - positions(x, shape=(x.shape[-2], 1))


def tril(x: Any, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above diagonal `k`."""
    x = asarray(x)
    return where(_offsets("tril", x) <= k, x, False)


def triu(x: Any, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below diagonal `k`."""
    x = asarray(x)
    return where(_offsets("triu", x) >= k, x, False)


def _places(like: Tensor, offset: int, length: Any) -> tuple[Tensor, Tensor]:
    steps = positions(like, shape=(length,))
    return steps + max(-offset, 0), steps + max(offset, 0)


def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A copy of the diagonal of these two axes, as a new last axis. `offset` moves it up."""
    x, offset = asarray(x), operator.index(offset)
    x = moveaxis(x, some_axes("diagonal", (axis1, axis2), x.shape), (0, 1))
    rows, columns = x.shape[0] - max(-offset, 0), x.shape[1] - max(offset, 0)
    length = rows if same_size(rows, columns) and not offset else max(min(rows, columns), 0)
    return moveaxis(gather(x, *_places(x, offset, length)), 0, -1)


def trace(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """The total of `diagonal`."""
    return diagonal(x, offset, axis1, axis2).sum(-1, dtype=dtype)


def diag(x: Any, /, k: int = 0) -> Tensor:
    """A matrix with the vector `x` on diagonal `k`, or diagonal `k` of the matrix `x`."""
    x = asarray(x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag: got shape {x.shape}. Pass a vector or a matrix, or use diagonal.")
    zeros = broadcast_to(asarray(0, x.dtype, device=x.device), shape=(x.size + abs(k),) * 2)
    return scatter(zeros, x, *_places(x, k, x.size))
