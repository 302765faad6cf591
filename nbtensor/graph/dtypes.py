"""The dtypes, and which one wins when two meet."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from nbtensor.graph.errors import DTypeError

DType: TypeAlias = np.dtype[Any]

bool_ = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))

_KINDS = "buif"  # each can stand for the ones before it
_DEFAULTS = {"b": bool_, "u": int64, "i": int64, "f": float32}


def as_dtype(dtype: Any) -> DType:
    """A dtype that a tensor can have. Python's `float` means the default, float32."""
    found: DType = float32 if dtype is float else np.dtype(dtype)
    if found.kind not in _KINDS or found.itemsize > 8:
        raise DTypeError(
            f"A tensor holds booleans, integers or floats of up to 64 bits, but got dtype {found}. "
            "Convert the data to numbers first, as with array.astype('float32')."
        )
    return found.newbyteorder("=") if not found.isnative else np.dtype(found.str)


def promote(tensors: Iterable[DType], arrays: Iterable[DType], numbers: Iterable[str]) -> DType:
    """The dtype in which operands meet: tensors' dtypes, NumPy arrays', and Python numbers' kinds.

    This is NumPy's rule, except that only a float tensor can widen a float tensor, and that floats
    from anywhere else count as float32.
    """
    tensors, arrays, numbers = list(tensors), list(arrays), list(numbers)
    if floats := [dtype for dtype in tensors if dtype.kind == "f"]:
        return np.result_type(*floats)
    if "f" in numbers or any(dtype.kind == "f" for dtype in arrays):
        return float32
    found = np.result_type(bool_, *tensors, *arrays)
    if found.kind == "f":  # uint64 with a signed integer
        return float32
    return int64 if found.kind == "b" and "i" in numbers else found


def default_for(kind: str) -> DType:
    """The dtype that Python numbers of this NumPy kind get."""
    return _DEFAULTS[kind]
