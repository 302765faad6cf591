"""Going between MXNet's arrays and the tensors inside them."""

from collections.abc import Callable
from typing import Any

from nbtensor.arrays.creation import zeros
from nbtensor.core.nests import map_leaves
from nbtensor.core.tensor import Tensor
from nbtensor.mx.arrays import BaseArray, array_kind, face
from nbtensor.mx.base import FAULTS, dtype_of, translated
from nbtensor.mx.context import Context, device_of
from nbtensor.mx.operators.table import OPERATORS
from nbtensor.mx.util import is_np_array


def as_array(values: Any, ctx: Context | None = None) -> BaseArray:
    """An array as it is, and anything else as a new one."""
    if isinstance(values, BaseArray):
        return values
    return face("np" if is_np_array() else "nd").array(values, ctx=ctx)


def blank(shape: Any, dtype: Any, ctx: Context) -> BaseArray:
    """Zeros, as an array of the kind in use."""
    return array_kind()._wrap(zeros(shape, dtype_of(dtype), device=device_of(ctx)), ctx)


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
    face("nd")  # which fills the table
    return computed(name, OPERATORS[name], *arrays, **settings)


def require(holds: object, message: str) -> None:
    """Raise what MXNet raises for a bad argument, which it checks with `assert`."""
    if not holds:
        raise AssertionError(message)
