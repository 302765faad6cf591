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
complex64, complex128 = (np.dtype(f"complex{bits}") for bits in (64, 128))

_DEFAULTS = {"b": bool_, "u": int64, "i": int64, "f": float32, "c": complex64}


def as_dtype(dtype: Any) -> DType:
    """A dtype that a tensor can have. Python's `float` and `complex` mean single precision."""
    if type(dtype) is int:
        raise TypeError(f"{dtype} is not a dtype. If it is a size, write a tuple: zeros((2, 3)).")
    found: DType = float32 if dtype is float else complex64 if dtype is complex else np.dtype(dtype)
    if found.kind not in _DEFAULTS or found.itemsize > (16 if found.kind == "c" else 8):
        raise DTypeError(
            "A tensor holds booleans, integers, or real or complex floats of up to 64 bits, but "
            f"got dtype {found}. Convert the data to numbers, as with array.astype('float32')."
        )
    return found.newbyteorder("=") if not found.isnative else np.dtype(found.str)


def promote(tensors: Iterable[DType], arrays: Iterable[DType], numbers: Iterable[str]) -> DType:
    """The dtype in which operands meet: tensors' dtypes, NumPy arrays', and Python numbers' kinds.

    This is NumPy's rule, except that only a float tensor can widen a float tensor, and that floats
    from anywhere else count as float32.
    """
    tensors, arrays, numbers = list(tensors), list(arrays), list(numbers)
    floats = [dtype for dtype in tensors if dtype.kind in "fc"]
    if "c" in numbers or any(dtype.kind == "c" for dtype in arrays):
        floats.append(complex64)
    if floats:
        return np.result_type(*floats)
    if "f" in numbers or any(dtype.kind == "f" for dtype in arrays):
        return float32
    found = np.result_type(bool_, *tensors, *arrays)
    if found.kind == "f":  # uint64 with a signed integer
        return float32
    return int64 if found.kind == "b" and "i" in numbers else found


def check_cast(source: DType, target: DType) -> None:
    if source.kind == "c" and target.kind in "uif":
        raise DTypeError(
            f"Converting {source} to {target} would drop the imaginary part. Take nbt.real(x) or "
            "nbt.abs(x) first."
        )


def default_for(kind: str) -> DType:
    """The dtype that Python numbers of this NumPy kind get."""
    return _DEFAULTS[kind]


def real_of(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other dtype stays as it is."""
    return dtype if dtype.kind != "c" else float32 if dtype == complex64 else float64


def complex_of(dtype: DType) -> DType:
    """The narrowest complex dtype that holds this float."""
    return np.result_type(dtype, complex64)
