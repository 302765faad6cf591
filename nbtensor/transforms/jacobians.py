"""Whole matrices of derivatives: one forward pass, then a backward pass for each row."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray, zeros
from nbtensor.arrays.shaping import stack
from nbtensor.core.nests import leaves_of, map_leaves, refilled
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.node import Node
from nbtensor.transforms.grad import RecordedCall, as_result, differentiate, grad

MOST_ELEMENTS = 2**28  # a gigabyte of float32


def jacobian(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that gives every derivative of `function`, in shape (*result.shape, *x.shape).

    If the result is a list, tuple or dict, so is the Jacobian. In the place of each result it has
    what `grad` would give: a tensor, or the structure of the arguments.
    """

    @functools.wraps(function)
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        call = RecordedCall("jacobian", function, argnums, args, kwargs)
        results = map_leaves(lambda y: as_result("jacobian", y), call.result)
        call.refuse_originals(leaves_of(results))
        return map_leaves(lambda y: refilled(call.wanted, _blocks(y, call.variables)), results)

    return derivatives


def hessian(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that gives the second derivatives of `function`, in shape (*x.shape, *x.shape).

    As in `grad`, a result that is not a scalar is summed.
    """
    return jacobian(grad(function, argnums), argnums)


def _blocks(y: Tensor, variables: list[Node]) -> list[Tensor]:
    """The Jacobian of `y` at each variable."""
    columns = sum(int(np.prod(x.shape)) for x in variables)
    if y.size * columns > MOST_ELEMENTS:
        raise ShapeError(
            f"jacobian: {y.size:,} results by {columns:,} inputs make more than {MOST_ELEMENTS:,} "
            "derivatives. For their product with a vector v, take the grad of (f(x) * v).sum()."
        )
    if y.size == 0:
        return [zeros((*y.shape, *x.shape), x.dtype, device=x.device) for x in variables]
    rows = []
    for place in np.ndindex(y.shape):
        head = np.zeros(y.shape, y.dtype)
        head[place] = 1
        rows.append(differentiate(y, asarray(head, device=y.device), variables))
    return [
        stack([row[i] for row in rows]).reshape((*y.shape, *x.shape))
        for i, x in enumerate(variables)
    ]
