"""Questions about dtypes and about the library, as the Array API standard asks them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.tensor import Tensor
from nbtensor.graph import dtypes
from nbtensor.graph.devices import CPU, Device, as_device, gpus
from nbtensor.graph.dtypes import DType, as_dtype, promote, real_of
from nbtensor.graph.errors import DTypeError

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "ui",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "uifc",
}
_NUMBERS = {bool: "b", int: "i", float: "f", complex: "c"}
_STANDARD = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float32", "float64", "complex64", "complex128"),
)


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype(x: Any) -> DType:
    return as_dtype(x if isinstance(x, type) else getattr(x, "dtype", x))


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Device | None = None) -> Tensor:
    """The values in another dtype, and perhaps on another device."""
    return asarray(x, device=device).astype(dtype, copy=copy)


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, or of a complex one's parts."""
    if (dtype := real_of(_dtype(type))).kind != "f":
        raise DTypeError(f"finfo: {dtype} is not a float. For integers use iinfo.")
    info = np.finfo(dtype)
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, *limits, dtype=dtype)  # type: ignore[misc, arg-type]


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    if (dtype := _dtype(type)).kind not in "ui":
        raise DTypeError(f"iinfo: {dtype} is not an integer. For floats use finfo.")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is this dtype, or of this kind ("real floating"), or of any in a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"isdtype: {kind!r} is no kind of dtype. Choose from {list(_KINDS)}.")
    return as_dtype(dtype).kind in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype in which these tensors, arrays, dtypes and numbers would meet."""
    if not arrays_and_dtypes:
        raise TypeError("result_type: pass at least one tensor or dtype.")
    tensors, arrays, numbers = [], [], []
    for x in arrays_and_dtypes:
        if type(x) in _NUMBERS:
            numbers.append(_NUMBERS[type(x)])
        elif isinstance(x, np.ndarray | np.generic):
            arrays.append(as_dtype(x.dtype))
        else:
            tensors.append(_dtype(x))
    return promote(tensors, arrays, numbers)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether the dtype `to` holds every value of `from_`."""
    return bool(np.can_cast(_dtype(from_), as_dtype(to)))


class NamespaceInfo:
    """What this library can do, and with which dtypes and devices."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return CPU

    def devices(self) -> tuple[Device, ...]:
        return (CPU, *gpus())

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        as_device(device)
        return {
            "real floating": dtypes.float32,
            "complex floating": dtypes.complex64,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes, by name. It does not know float16, which works too."""
        as_device(device)
        return {name: as_dtype(name) for name in _STANDARD if kind is None or isdtype(name, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """What this library can do, and with which dtypes and devices."""
    return NamespaceInfo()
