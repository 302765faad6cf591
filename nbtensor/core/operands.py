"""The device and the dtypes in which the operands of an op meet. Nothing is converted here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from nbtensor.core.base import TensorBase, TensorT, traced_or_self
from nbtensor.core.modes import MODE
from nbtensor.graph.devices import CPU, Array, Device, device_of
from nbtensor.graph.dtypes import DType, as_dtype, default_for, float32, float64, int64, promote
from nbtensor.graph.errors import DeviceError, DTypeError
from nbtensor.graph.op import Op
from nbtensor.graph.sizes import Symbol

NUMBER_KINDS = {bool: "b", int: "i", float: "f", complex: "c", Symbol: "i"}
_ALL = slice(None)


class ArrayStandIn:
    """What traced code holds in place of a NumPy array. Its dtype counts as an array's."""

    __slots__ = ("tensor",)
    tensor: Any


def ready_arrays(op: Op, operands: Sequence[Any]) -> list[Array] | None:
    """The operands' arrays if, as is usual, they are on the CPU and need no other dtype."""
    arrays: list[Any] = []
    dtype, mixed, numbers = None, False, False
    for x in operands:
        if isinstance(x, TensorBase):
            data = x._data
            if type(data) is not ndarray:
                return None
            if dtype is None:
                dtype = data.dtype
            elif data.dtype is not dtype:
                mixed = True
            arrays.append(data)
        elif (type(x) is float or type(x) is int) and op.promoted == _ALL:
            numbers = True
            arrays.append(x)
        else:
            return None
    if mixed:  # such as scores and labels
        if numbers or len(meeting := {array.dtype for array in arrays[op.promoted]}) != 1:
            return None
        (dtype,) = meeting
    if dtype is None:
        return None
    if dtype is not float32 and dtype.kind != "f":
        needs_promotion = numbers or op.floating or dtype.kind == "c"
        return None if needs_promotion else arrays
    return _with_scalars(arrays, dtype) if numbers else arrays


def _with_scalars(arrays: list[Any], dtype: DType) -> list[Array]:
    return [x if type(x) is ndarray else dtype.type(x) for x in arrays]


def operand_dtypes(op: Op, values: list[Any]) -> list[DType]:
    """The dtype in which `op` wants each of these tensors, arrays and numbers."""
    promoted = range(len(values))[op.promoted]
    dtype = common_dtype([values[position] for position in promoted])
    if dtype.kind == "c":
        _check_complex(op, dtype, values)
    if op.floating and dtype.kind not in "fc":
        dtype = float32
    elif dtype.kind in "ui" and op.compares:
        dtype = comparison_dtype(dtype, values)
    return [dtype if position in promoted else _own_dtype(x) for position, x in enumerate(values)]


def _check_complex(op: Op, dtype: DType, values: list[Any]) -> None:
    if "c" not in getattr(op, "takes", "c"):
        raise DTypeError(f"{op} is not defined for {dtype}. Take nbt.real(x) or nbt.abs(x) first.")
    tensors = (traced_or_self(x) for x in values if isinstance(x, TensorBase))
    if MODE.get().recording and any(x._storage.tracked for x in tensors):
        op.check_complex_gradient(dtype)


def common_device(name: str, values: list[Any]) -> Device:
    """The one device of the operands. Numbers are at home anywhere. `name` says who is asking."""
    found = {
        x.device if isinstance(x, TensorBase) else device_of(x): None
        for x in values
        if (isinstance(x, TensorBase) and not x._is_number) or len(getattr(x, "shape", ()))
    }
    if len(found) > 1:
        first, second, *_ = found
        raise DeviceError(
            f"{name}: one operand is on {first} and another on {second}. Move one first, with "
            "x.to(device), or nbt.tensor(array, device=...) for an array."
        )
    return next(iter(found), CPU)


def common_dtype(values: list[Any]) -> DType:
    """The dtype in which these tensors, arrays and numbers meet."""
    tensors, arrays, numbers = [], [], []
    for x in values:
        if isinstance(x, TensorBase):
            if x._is_number and x.dtype.kind == "f":
                numbers.append("f")
            else:
                tensors.append(x.dtype)
        elif type(x) in NUMBER_KINDS:
            numbers.append(NUMBER_KINDS[type(x)])
        else:
            arrays.append(x.dtype)
    if not tensors and any(isinstance(x, TensorBase) for x in values):
        return float64
    return promote(tensors, arrays, numbers)


def comparison_dtype(dtype: DType, values: list[Any]) -> DType:
    """A dtype for comparing that holds the Python ints too, as in `pixels < 256`."""
    for choice in (dtype, int64):
        limits = np.iinfo(choice)
        fits = all(limits.min <= x <= limits.max for x in values if type(x) is int)
        if fits and np.can_cast(dtype, choice):
            return choice
    return float64


def _own_dtype(value: Any) -> DType:
    kind = NUMBER_KINDS.get(type(value))
    return as_dtype(value.dtype) if kind is None else default_for(kind)


def ordered(name: str, x: TensorT) -> TensorT:
    """`x`, if its elements can be put in order."""
    if x.dtype.kind == "c":
        raise DTypeError(f"{name}: complex numbers have no order. Take nbt.abs(x) or nbt.real(x).")
    return x


def as_array(value: Any) -> Array:
    """`value` as a NumPy array that has lost no digit of it."""
    refuse_mask(value)
    array = as_numpy(value)
    if array.dtype.kind == "O":
        raise DTypeError(
            f"Expected a tensor, an array or numbers, but got {type(value).__name__} "
            f"({str(value)[:60]}). Convert it with nbt.tensor(...) to see what is wrong with it."
        )
    as_dtype(array.dtype)
    return array


def as_numpy(value: Any) -> Array:
    """`np.asarray`, which would make Python objects of a DataFrame with flags beside numbers."""
    if hasattr(value, "iloc") and hasattr(value, "columns"):
        dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in value.dtypes]
        if dtypes and all(isinstance(d, np.dtype) and d.kind in "buif" for d in dtypes):
            gaps = bool(value.isna().any(axis=None))
            common = np.result_type(*dtypes, *[np.float16] * gaps)
            return value.to_numpy(common, na_value=np.nan) if gaps else value.to_numpy(common)
    return np.asarray(value)


def refuse_mask(value: Any) -> None:
    # The first test spares most programs the import of numpy.ma.
    if hasattr(value, "_mask") and np.ma.is_masked(value):
        raise DTypeError("A tensor has no mask. Fill the masked values first, with .filled(value).")
