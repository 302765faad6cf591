"""Bringing the operands of an op to one device and one dtype."""

from typing import Any

import numpy as np

from nbtensor.capture.traced_array import TracedArray
from nbtensor.core.modes import MODE
from nbtensor.core.nests import unwrapped
from nbtensor.core.tensor import Tensor, symbolic, wrap
from nbtensor.graph.devices import (
    CPU,
    Array,
    Device,
    array_module,
    device_of,
    is_gpu_array,
    move,
    using,
)
from nbtensor.graph.dtypes import DType, as_dtype, default_for, float32, float64, int64, promote
from nbtensor.graph.errors import DeviceError, DTypeError
from nbtensor.graph.op import Op
from nbtensor.graph.sizes import Symbol
from nbtensor.ops.sources import constant_node

_NUMBER_KINDS = {bool: "b", int: "i", float: "f", complex: "c", Symbol: "i"}


class Number(Tensor):
    """A symbolic Python float, such as a learning rate that may change after compiling.

    Like a Python float it is a float64 among its own kind, and never widens a tensor.
    """

    __slots__ = ()
    _is_number = True

    # A float cannot be changed in place.
    __iadd__, __isub__, __imul__ = Tensor.__add__, Tensor.__sub__, Tensor.__mul__
    __itruediv__, __ipow__ = Tensor.__truediv__, Tensor.__pow__
    __ifloordiv__, __imod__ = Tensor.__floordiv__, Tensor.__mod__

    def __bool__(self) -> bool:
        return self._node().attrs.get("nonzero") or super().__bool__()

    def __hash__(self) -> int:
        """A float is found in a dict or a set by its value. A static graph's node is itself."""
        trace = MODE.get().trace
        return id(self) if trace is None or trace.defines_graph else hash(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        """Python rounds the exact decimal value, so that 0.15 gives 0.1 and not NumPy's 0.2."""
        trace = MODE.get().trace
        if trace is None or trace.defines_graph:
            return super().__round__(digits)
        return round(self.item(), digits)


def harmonise(op: Op, operands: tuple[Any, ...]) -> tuple[list[Any], Device]:
    """The operands as tensors or NumPy scalars of the dtypes that `op` wants, and their device."""
    values = _values(operands)
    device = _common_device(op.name, values)
    promoted = range(len(values))[op.promoted]
    dtype = _common_dtype([values[position] for position in promoted])
    if dtype.kind == "c" and "c" not in getattr(op, "takes", "c"):
        raise DTypeError(f"{op} is not defined for {dtype}. Take nbt.real(x) or nbt.abs(x) first.")
    if op.floating and dtype.kind not in "fc":
        dtype = float32
    elif dtype.kind in "ui" and op.compares:
        dtype = _roomy(dtype, values)
    return [
        _convert(value, dtype if position in promoted else _own_dtype(value), device)
        for position, value in enumerate(values)
    ], device


def together(name: str, *operands: Any, comparing: bool = False) -> list[Tensor]:
    """The operands as tensors of one dtype, for a function that is made of several ops."""
    from nbtensor.arrays.creation import asarray

    values = _values(operands)
    device, dtype = _common_device(name, values), _common_dtype(values)
    if comparing and dtype.kind in "ui":
        dtype = _roomy(dtype, values)
    return [asarray(_convert(value, dtype, device), device=device) for value in values]


def ordered(name: str, x: Tensor) -> Tensor:
    """`x`, if its elements can be put in order."""
    if x.dtype.kind == "c":
        raise DTypeError(f"{name}: complex numbers have no order. Take nbt.abs(x) or nbt.real(x).")
    return x


def symbolic_constant(value: Any, shape: tuple[Any, ...], dtype: DType, device: Device) -> Tensor:
    """A value that is part of the graph. It broadcasts to `shape`."""
    node = constant_node(move(value, CPU), tuple(shape), dtype, device)
    if (trace := MODE.get().trace) is not None:
        trace.made(node)
    return symbolic(node)


def size_as_float(size: Symbol) -> Tensor:
    """A free size as a number of the graph. `Symbol` finds this through `hooks`."""
    return symbolic(symbolic_constant(size, (), float64, CPU)._node(), Number)


def _values(operands: tuple[Any, ...]) -> list[Any]:
    return [
        x if isinstance(x, Tensor) or type(x) in _NUMBER_KINDS else as_operand(x) for x in operands
    ]


def as_operand(value: Any) -> Any:
    """A tensor, or an array that has lost no digit of `value`."""
    if isinstance(value := unwrapped(value), Tensor | TracedArray) or is_gpu_array(value):
        return value
    if isinstance(value, list | tuple):
        from nbtensor.arrays.creation import holds_tensors, tensor

        if holds_tensors(value):
            return tensor(value)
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


def _common_device(name: str, values: list[Any]) -> Device:
    found = {
        x.device if isinstance(x, Tensor) else CPU if type(x) is TracedArray else device_of(x): None
        for x in values
        if (isinstance(x, Tensor) and type(x) is not Number) or len(getattr(x, "shape", ()))
    }
    if len(found) > 1:
        first, second, *_ = found
        raise DeviceError(
            f"{name}: one operand is on {first} and another on {second}. Move one first, with "
            "x.to(device), or nbt.tensor(array, device=...) for an array."
        )
    return next(iter(found), CPU)


def _common_dtype(values: list[Any]) -> DType:
    tensors, arrays, numbers = [], [], []
    for x in values:
        if type(x) is Number and x.dtype.kind == "f":
            numbers.append("f")
        elif isinstance(x, Tensor):
            tensors.append(x.dtype)
        elif type(x) in _NUMBER_KINDS:
            numbers.append(_NUMBER_KINDS[type(x)])
        else:
            arrays.append(x.dtype)
    if not tensors and any(type(x) is Number for x in values):
        return float64
    return promote(tensors, arrays, numbers)


def _roomy(dtype: DType, values: list[Any]) -> DType:
    """A dtype for comparing that holds the Python ints too, as in `pixels < 256`."""
    for choice in (dtype, int64):
        limits = np.iinfo(choice)
        fits = all(limits.min <= x <= limits.max for x in values if type(x) is int)
        if fits and np.can_cast(dtype, choice):
            return choice
    return float64


def _own_dtype(value: Any) -> DType:
    kind = _NUMBER_KINDS.get(type(value))
    return as_dtype(value.dtype) if kind is None else default_for(kind)


def _convert(value: Any, dtype: DType, device: Device) -> Tensor | Array:
    if type(value) is TracedArray:
        value = value.tensor
    if isinstance(value, Tensor):
        return value if value.dtype == dtype else value.astype(dtype)
    if isinstance(value, Symbol):
        made = symbolic_constant(value, (), dtype, device)
        return symbolic(made._node(), Number) if dtype == float64 else made  # it widens nothing
    if type(value) in _NUMBER_KINDS:
        return dtype.type(value)
    if not value.ndim:
        return dtype.type(move(value, CPU))
    with using(device):
        converted = array_module(device).asarray(value, dtype)
    borrowed = wrap(converted)
    borrowed._storage.shared = borrowed._storage.borrowed = True
    return borrowed
