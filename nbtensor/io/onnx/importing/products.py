"""Matrix products."""

from nbtensor.arrays.einsum import einsum
from nbtensor.core.tensor import Tensor
from nbtensor.io.onnx.importing.rules import Maybe, Site, cast, rule
from nbtensor.ops.linalg import det
from nbtensor.ops.matmul import linear

_MOST_OPERANDS = 32


@rule("MatMul")
def _matmul(at: Site, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@rule("Gemm")
def _gemm(
    at: Site,
    a: Tensor,
    b: Tensor,
    c: Maybe = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ValueError(f"its second input has shape {b.shape}, but must be a matrix")
    a, c = a.mT if transA and a.ndim > 1 else a, c if beta else None
    if transB and alpha == beta == 1 and c is not None and c.shape == b.shape[:1]:
        return linear(a, b, c)
    out: Tensor = linear(a, b) if transB else a @ b
    out = out if alpha == 1 else alpha * out
    return cast(out if c is None else out + (c if beta == 1 else beta * c), a.dtype)


@rule("Einsum")
def _einsum(at: Site, *operands: Tensor, equation: str) -> Tensor:
    if len(operands) > _MOST_OPERANDS:
        raise ValueError(f"it has {len(operands):,} operands, and the limit is {_MOST_OPERANDS}")
    return einsum(equation, *operands)


@rule("Det")
def _det(at: Site, x: Tensor) -> Tensor:
    return det(x)
