"""Products of matrices."""

import math
from functools import reduce

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import Clash, ShapeError
from nbtensor.mx.operators.operands import same_dtype, with_an_axis
from nbtensor.mx.operators.table import operator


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
            clash=Clash("matmul", "dot", (left, right)) if len(right) < 3 else None,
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
