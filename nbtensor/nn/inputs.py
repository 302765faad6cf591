"""Taking in what a layer is given."""

from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.tensor import Tensor


def beside(x: Any, *others: Any) -> Tensor:
    """`x` as a tensor. An array's floats follow the tensors among `others`, and so widen none."""
    if isinstance(x, Tensor):
        return x
    floats = (each.dtype for each in others if isinstance(each, Tensor) and each.dtype.kind == "f")
    dtype = next(floats, None)
    is_float = getattr(getattr(x, "dtype", None), "kind", "f") == "f"
    return asarray(x, dtype if is_float else None)
