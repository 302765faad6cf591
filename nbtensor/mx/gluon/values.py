"""Going between MXNet's arrays and the tensors inside them."""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from nbtensor.arrays.nests import map_leaves
from nbtensor.arrays.tensor import Tensor
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.context import Context
from nbtensor.mx.util import is_np_array


@cache
def face(name: str) -> ModuleType:
    """`nd` or `np`, which load only when they are needed."""
    return import_module(f"nbtensor.mx.{name}")


def array_kind() -> type[BaseArray]:
    """The class of the arrays that Gluon makes now."""
    return face("np").ndarray if is_np_array() else face("nd").NDArray


def as_array(values: Any, ctx: Context | None = None) -> BaseArray:
    """An array as it is, and anything else as a new one."""
    if isinstance(values, BaseArray):
        return values
    return face("np" if is_np_array() else "nd").array(values, ctx=ctx)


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


def require(holds: object, message: str) -> None:
    """Raise what MXNet raises for a bad argument, which it checks with `assert`."""
    if not holds:
        raise AssertionError(message)
