"""Vectors as directions: scaled to length 1, and compared by their angle."""

from typing import Any, Never

from nbtensor.arrays.creation import asarray, promote_operands
from nbtensor.arrays.elementwise import clip
from nbtensor.arrays.linalg import vector_norm
from nbtensor.arrays.shaping import broadcast_to
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import DTypeError
from nbtensor.graph.shapes import Axis, broadcast, one_axis, some_axes
from nbtensor.nn.inputs import downcast, fixed_number, upcast


def normalize(
    x: Any, p: float = 2.0, axis: Axis = 1, eps: float = 1e-12, **misspelt: Never
) -> Tensor:
    """x / max(its `p`-norm along `axis`, `eps`). As in PyTorch, the axis is 1 by default."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    wide = x if x.dtype.kind == "c" else upcast(x)  # in float16, `eps` would be 0
    some_axes("normalize", axis, x.shape)
    return downcast(_unit(wide, fixed_number("p", p), axis, eps), x)


def cosine_similarity(
    x1: Any, x2: Any, axis: int = 1, eps: float = 1e-8, **misspelt: Never
) -> Tensor:
    """The cosine of the angle between vectors along `axis`. The operands broadcast first.

    A length below `eps` counts as `eps`, so a vector of zeros gives 0.
    """
    if misspelt:
        refuse_keywords(misspelt)
    a, b = promote_operands("cosine_similarity", x1, x2)
    if a.dtype.kind == "c":
        raise DTypeError(f"cosine_similarity takes real vectors, but got {a.dtype}. Use vecdot.")
    shape = broadcast("cosine_similarity", a.shape, b.shape)
    axis = one_axis("cosine_similarity", axis, shape) - len(shape)

    def direction(x: Tensor) -> Tensor:
        # It is stretched only along its vectors, so that all pairs cost no more norms than rows.
        own = [*[1] * (len(shape) - x.ndim), *x.shape]
        own[axis] = shape[axis]
        return _unit(broadcast_to(upcast(x), own), 2, axis, eps)

    return downcast((direction(a) * direction(b)).sum(axis), a)


def _unit(x: Tensor, p: float, axis: Axis, eps: float) -> Tensor:
    return x / clip(vector_norm(x, axis=axis, keepdims=True, ord=p), eps)
