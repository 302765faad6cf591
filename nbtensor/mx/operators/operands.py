"""What most operators need: dtypes, shapes, settings and indices, checked in MXNet's way."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.arrays import elementwise
from nbtensor.core.modes import MODE
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.dtypes import float32, float64, int64
from nbtensor.graph.errors import DTypeError, ShapeError
from nbtensor.ops.piecewise import clip


def same_dtype(first: Tensor, *others: Tensor | None) -> None:
    """MXNet never converts an operand."""
    dtype = first.dtype
    for x in others:
        if x is not None and x.dtype != dtype:
            raise DTypeError(
                f"one operand is {dtype} and another {x.dtype}. Convert one, as with "
                f".astype('{dtype}')."
            )


def same_shape(first: Tensor, *others: Tensor) -> None:
    """For the operators that do not broadcast."""
    for x in others:
        if x.shape != first.shape:
            raise ShapeError(f"the operands have shapes {first.shape} and {x.shape}, which differ.")


def as_tuple(value: Any) -> tuple[Any, ...]:
    """A setting that is one value or several. None is none."""
    return () if value is None else tuple(value) if hasattr(value, "__len__") else (value,)


def one_of(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Choose from {', '.join(map(repr, choices))}.")


def with_an_axis(x: Tensor) -> Tensor:
    """`nd` has no scalars: one number has shape (1,)."""
    return x if x.shape else x.reshape(1)


def in_floats(function: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """A function of floats. For integers its result is cut back to their dtype."""
    dtype = x.dtype
    result: Tensor = function(x if dtype.kind == "f" else x.astype(_wide_enough(x)))
    return result.astype(dtype, copy=False)


def clipped(x: Tensor, low: Any, high: Any) -> Tensor:
    """None is no bound. For integers the bounds are cut to whole numbers, and no digit is lost."""
    if x.dtype.kind not in "iu":
        bounds = [n if n is None or isinstance(n, Tensor) else float(n) for n in (low, high)]
        return in_floats(lambda x: elementwise.clip(x, *bounds), x)
    limits = np.iinfo(x.dtype)
    low, high = (n if n is None else int(min(max(n, limits.min), limits.max)) for n in (low, high))
    return elementwise.clip(x, low, high)


def _wide_enough(x: Tensor) -> Any:
    return float64 if x.itemsize > 2 else float32


def places(indices: Tensor, size: int, mode: str = "clip") -> Tensor:
    """Indices of any dtype as whole numbers, with those outside `size` clipped or wrapped."""
    one_of("mode", mode, "clip", "wrap", "raise")
    data = indices._data
    if mode == "clip" and type(data) is np.ndarray and MODE.get().plain and size:
        return wrap(np.minimum(np.maximum(data.astype(int64), 0), size - 1))  # the same, sooner
    whole = indices.astype(int64, copy=False)
    if mode == "raise":
        return whole
    return whole % size if mode == "wrap" else clip(whole, 0, size - 1)
