"""Going between MXNet's arrays and the tensors inside them."""

from collections.abc import Callable
from typing import Any

from nbtensor.core.nests import map_leaves
from nbtensor.core.tensor import Tensor
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import FAULTS, translated
from nbtensor.mx.context import Context
from nbtensor.mx.operators.table import OPERATORS


def to_arrays(nest: Any, kind: type[BaseArray], ctx: Context | None) -> Any:
    """The same nest, with an array around each tensor."""
    if isinstance(nest, Tensor):
        return kind._wrap(nest, ctx)
    return map_leaves(lambda x: kind._wrap(x, ctx) if isinstance(x, Tensor) else x, nest)


def to_tensors(nest: Any) -> Any:
    """The same nest, with each array's tensor in its place."""
    if isinstance(nest, BaseArray):
        return nest._tensor
    return map_leaves(lambda x: x._tensor if isinstance(x, BaseArray) else x, nest)


def computed(name: str, function: Callable[..., Any], *arrays: Any, **settings: Any) -> Any:
    """A function of tensors, of `nd` or `np` arrays. The results are of the first one's class."""
    first = arrays[0]
    try:
        result = function(*[to_tensors(x) if x is not None else x for x in arrays], **settings)
    except FAULTS as fault:
        raise translated(fault, name) from None
    if isinstance(result, Tensor) and result._storage is first._tensor._storage:
        result = result.copy()  # so that a write to the result leaves the input alone
    return to_arrays(result, type(first), first._ctx._of_results)


def operated(name: str, *arrays: Any, **settings: Any) -> Any:
    """`computed`, with MXNet's operator of this name."""
    return computed(name, OPERATORS[name], *arrays, **settings)
