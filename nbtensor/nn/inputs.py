"""Taking in what a layer is given: its input, and its settings."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.core.gradients import keep_gradient
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float16, float32
from nbtensor.graph.errors import ShapeError

Sizes = int | Sequence[int]  # one for all axes, or one for each
AXIS_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def as_tensor_like(x: Any, *others: Any) -> Tensor:
    """`x` as a tensor. An array's floats follow the tensors among `others`, and so widen none."""
    if isinstance(x, Tensor):
        return x
    floats = (each.dtype for each in others if isinstance(each, Tensor) and each.dtype.kind == "f")
    dtype = next(floats, None)
    is_float = getattr(getattr(x, "dtype", None), "kind", "f") == "f"
    return asarray(x, dtype if is_float else None)


def fixed_number(name: str, value: Any) -> float:
    """A number that an op takes as fixed, and so cannot learn."""
    if isinstance(value, Tensor):
        keep_gradient(
            value,
            f"{name} is a fixed number. Pass {name}.item(), or write the formula in tensor "
            "operations to learn it.",
        )
    return float(value)


def upcast(x: Tensor) -> Tensor:
    """`x` in floats that can hold its squares and long sums."""
    return x if x.dtype.kind == "f" and x.dtype != float16 else x.astype(float32)


def downcast(out: Tensor, x: Tensor) -> Tensor:
    """`out`, computed from `upcast(x)`, in the floats of `x`."""
    return out.astype(float16) if x.dtype == float16 else out


def sizes(layer: str, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """A setting as one whole number for each of `rank` axes."""
    try:
        each = tuple(map(operator.index, value if isinstance(value, Sequence) else [value] * rank))
    except TypeError:
        each = ()
    if len(each) != rank or min(each) < least:
        raise ValueError(
            f"{layer}: {name} is {value!r}. Pass a whole number from {least} up, or {rank} of them."
        )
    return each


def choice(layer: str, name: str, value: Any, choices: Iterable[Any]) -> None:
    """Refuse a setting that is not among the choices."""
    if value not in list(choices):
        raise ValueError(f"{layer}: {name} is {value!r}. Choose from {list(choices)}.")


def spatial_input(layer: str, x: Any, rank: int) -> Tensor:
    """`x`, which must have channels and `rank` axes after them, and may have a batch axis."""
    tensor = asarray(x)
    if tensor.ndim not in (rank + 1, rank + 2):
        axes = AXIS_NAMES[rank]
        raise ShapeError(
            f"{layer} takes shape (batch, channels, {axes}) or (channels, {axes}), but its input "
            f"has shape {tensor.shape}. Reshape it; x[:, None] adds one channel to a batch."
        )
    return tensor


def with_batch(x: Tensor, rank: int) -> Tensor:
    """A `spatial_input` as (batch, channels, ...)."""
    return x[None] if x.ndim == rank + 1 else x


def like_input(out: Tensor, x: Tensor) -> Tensor:
    """Drop the batch axis, if `with_batch` added one to `x`."""
    return out[0] if out.ndim > x.ndim else out
