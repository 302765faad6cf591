"""Taking in what a layer is given."""

from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.core.interop import keep_gradient
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float16, float32


def beside(x: Any, *others: Any) -> Tensor:
    """`x` as a tensor. An array's floats follow the tensors among `others`, and so widen none."""
    if isinstance(x, Tensor):
        return x
    floats = (each.dtype for each in others if isinstance(each, Tensor) and each.dtype.kind == "f")
    dtype = next(floats, None)
    is_float = getattr(getattr(x, "dtype", None), "kind", "f") == "f"
    return asarray(x, dtype if is_float else None)


def setting(name: str, value: Any) -> float:
    """A number that an op takes as fixed, and so cannot learn."""
    if isinstance(value, Tensor):
        keep_gradient(
            value,
            f"{name} is a fixed number. Pass {name}.item(), or write the formula in tensor "
            "operations to learn it.",
        )
    return float(value)


def widened(x: Tensor) -> Tensor:
    """`x` in floats that can hold its squares and long sums."""
    return x if x.dtype.kind == "f" and x.dtype != float16 else x.astype(float32)


def narrowed(out: Tensor, x: Tensor) -> Tensor:
    """`out`, computed from `widened(x)`, in the floats of `x`."""
    return out.astype(float16) if x.dtype == float16 else out
