"""The tensor: an array that can remember how it was computed."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nbtensor import hooks
from nbtensor.core import name_hints
from nbtensor.core.methods import Methods
from nbtensor.core.modes import MODE
from nbtensor.core.storage import Step, Storage
from nbtensor.graph.devices import CPU, Array, Device, as_device, device_of, is_gpu_array, move
from nbtensor.graph.dtypes import DType, as_dtype, check_cast
from nbtensor.graph.errors import CompileError, GraphError, ShapeError
from nbtensor.graph.membership import label, nearest_member
from nbtensor.graph.node import Node
from nbtensor.graph.op import Op, Operand
from nbtensor.graph.sizes import Shape, Symbol
from nbtensor.ops import arithmetic, functions, logic, movement
from nbtensor.ops.functions import absolute
from nbtensor.ops.matmul import matmul

Axis: TypeAlias = int | Sequence[int] | None
_OPERANDS = (Operand, int, float, complex, np.ndarray, np.generic, list, tuple, Symbol)
_API_VERSIONS = (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_NO_ATTRS: dict[str, Any] = {}
_new = object.__new__
_Operator: TypeAlias = Callable[["Tensor", Any], "Tensor"]


@cache
def _family(name: str) -> Any:
    """A module beside this one that loads on first use."""
    return import_module(f"nbtensor.arrays.{name}")


def _operators(op: Op) -> tuple[_Operator, _Operator, _Operator]:
    """The methods behind `x + y`, `y + x` and `x += y`, for this op."""

    def forward(self: Tensor, other: Any) -> Any:
        if isinstance(other, _OPERANDS) or is_gpu_array(other):
            return apply(op, (self, other), _NO_ATTRS)
        return NotImplemented

    def reflected(self: Tensor, other: Any) -> Any:
        if isinstance(other, _OPERANDS) or is_gpu_array(other):
            return apply(op, (other, self), _NO_ATTRS)
        return NotImplemented

    def in_place(self: Tensor, other: Any) -> Tensor:
        return writing.update(self, apply(op, (self, other), _NO_ATTRS), op.name)

    return forward, reflected, in_place


class Tensor(Operand, Methods):
    """An n-dimensional array on a device. Make one with `nbt.tensor`, `nbt.zeros` and the like.

    A tensor is a storage, which it shares with its views, and the steps that lead from there to
    the part that it shows.
    """

    __slots__ = ("__weakref__", "_data", "_step", "_storage")
    _storage: Storage
    _step: Step | None
    _data: Array | None  # None while the tensor is symbolic
    _is_number = False  # it stands for a Python float

    def __init__(self, *_: object) -> None:
        raise TypeError("Make a tensor with nbt.tensor(data), nbt.zeros(shape) or the like.")

    def _node(self) -> Node:
        """The node of the present value."""
        base = self._storage.node or self._storage.current()
        return base if self._step is None else self._step.node(base)

    def _values(self, use: str) -> Array:
        """The array itself, for Python to look at. That is what a compiled function cannot do."""
        mode = MODE.get()
        if self._data is None or (mode.trace is not None and not mode.trace.defines_graph):
            if self._data is None and nearest_member(node := self._node()):
                raise GraphError(
                    f"This code {use}, but {label(node)} has no values until its graph runs. Get "
                    "them with nbt.Session(graph).run(...); to choose by them, use nbt.where."
                )
            raise CompileError(f"it {use}, and a tensor has no values while it is being traced")
        if mode.reads is not None and self._storage.tracked:
            mode.reads.add(use)
        return self._data

    # What it is

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._node().shape if self._data is None else self._data.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._node().dtype if self._data is None else self._data.dtype

    @property
    def device(self) -> Device:
        """Where the elements are kept."""
        return self._storage.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that all the elements take."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar tensor has no length. Use .item() for its value.")
        return operator.index(self.shape[0])

    # Gradients

    @property
    def grad(self) -> Tensor | None:
        """The gradient that the last `backward()` left here; None before the first.

        Setting it to None does what `zero_grad()` does, for this tensor.
        """
        storage = seen_now(self)._storage
        if self._step is not None or (grad := storage.grad) is None:
            return None
        gradients.unused().read()
        if grad._storage.scratch:
            storage.grad = grad = wrap(grad.numpy())
        return grad

    @grad.setter
    def grad(self, value: Any) -> None:
        gradients.set_grad(self, value)

    @property
    def requires_grad(self) -> bool:
        """Whether a gradient can flow to this tensor, or back through it."""
        return seen_now(self)._storage.tracked

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        way_out = "x.attach_grad()" if wanted else "x.detach()"
        raise AttributeError(f"Only a Parameter's requires_grad can be set. Use {way_out}.")

    def attach_grad(self) -> None:
        """Have `backward()` leave this tensor's gradient in `.grad`.

        A recorded tensor keeps its history, so the gradient also goes on to the tensors before it.
        To stop it here, attach to `x.detach()`.
        """
        gradients.attach(self)

    def backward(
        self, head: Any = None, *, retain_graph: bool = False, accumulate: bool = False
    ) -> None:
        """Differentiate this recorded tensor, and set `.grad` on every attached tensor behind it.

        Args:
            head: The gradient of this tensor itself. By default all ones, as if it were summed.
            retain_graph: Keep what the graph saved, so that another pass can follow.
            accumulate: Add to the gradients that no optimiser has used yet; do not overwrite them.
                From `zero_grad()` to the next `step()`, passes add up anyway.
        """
        gradients.backward(self, head, retain_graph, accumulate)

    def detach(self) -> Tensor:
        """A copy through which no gradient flows."""
        return apply(logic.detach, (self,), _NO_ATTRS)

    # Conversions

    def numpy(self) -> NDArray[Any]:
        """A copy of the values as a NumPy array."""
        data = self._values("calls .numpy()")
        array: NDArray[Any] = data.copy() if self.device is CPU else move(data, CPU)
        return array

    to_numpy = numpy  # the name that matplotlib looks for

    def item(self) -> Any:
        """The one element as a Python number."""
        data = self._values("turns a tensor into a Python number")
        if data.size != 1:
            raise ShapeError(
                f"Only a tensor of one element is a number, but this one has shape {self.shape}. "
                "Reduce it first, as with .sum(), or use .tolist()."
            )
        return data.item()

    def tolist(self) -> Any:
        """The values as nested lists."""
        return self._values("calls .tolist()").tolist()

    def copy(self) -> Tensor:
        """The same values in memory of their own. Gradients flow through."""
        return apply(logic.copy, (self,), _NO_ATTRS)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """The values in another dtype."""
        dtype = as_dtype(dtype)
        if dtype == self.dtype:
            return self.copy() if copy else self
        check_cast(self.dtype, dtype)
        if dtype.kind == "c":
            interop.keep_gradient(self, "none flows through complex numbers. Pass x.detach().")
        return apply(logic.astype, (self,), {"dtype": dtype})

    def to(self, device: Device) -> Tensor:
        """This tensor if it is on `device` already; otherwise a copy there."""
        if isinstance(device, np.dtype | type):
            raise TypeError(f"to() takes a device, but got {device}. Use x.astype(dtype).")
        # In a static graph, the variable for a tensor may have been placed elsewhere.
        device, source = as_device(device), seen_now(self).device
        if device is source:
            return self
        return apply(movement.to_device, (self,), {"source": source, "device": device})

    def to_device(self, device: Device, /, *, stream: Any = None) -> Tensor:
        """The Array API standard's name for `to`."""
        if stream is not None:
            raise ValueError("to_device: tensors use the current stream. Leave out stream=.")
        return self.to(device)

    def __bool__(self) -> bool:
        if self._values("branches on the value of a tensor").size != 1:
            raise ShapeError(
                f"A tensor of shape {self.shape} is neither true nor false. Use .any() or .all()."
            )
        return bool(self.item())

    def __float__(self) -> float:
        return float(interop.to_number(self))

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(interop.to_number(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item()) if digits is None else self.round(digits)

    def __index__(self) -> int:
        if self.dtype.kind not in "ui" or self.shape:
            raise TypeError(f"Only an integer scalar is an index, not {self.dtype} {self.shape}.")
        return int(self)

    # Other libraries

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return interop.to_numpy(self, dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _family("numpy_calls").call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _family("numpy_calls").call_function(function, types, args, options)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in _API_VERSIONS:
            raise ValueError(
                f"Array API version {api_version!r} is not one of {_API_VERSIONS[1:]}."
            )
        return import_module("nbtensor")

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return import_module("nbtensor.core.dlpack").export(self, copy, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return import_module("nbtensor.core.dlpack").place(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return interop.reduce(self)

    def __copy__(self) -> Tensor:
        return interop.duplicate(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return interop.duplicate(self)

    # Showing

    def __repr__(self) -> str:
        return printing.describe(self)

    def __dir__(self) -> list[str]:
        kind = type(self)
        return [n for n in super().__dir__() if n not in name_hints.METHODS or hasattr(kind, n)]

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def _repr_mimebundle_(self, **_: object) -> Any:
        return hooks.find("tensor_card")(self)

    # Parts and shapes

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.read(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.write(self, key, value)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(apply(logic.equal, (self, value), _NO_ATTRS).any())

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements under another shape; one size may be -1. A view if it can be."""
        return shaping.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        """A view with the axes in this order; by default, reversed."""
        return shaping.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return shaping.transpose(self)

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return shaping.matrix_transpose(self)

    @property
    def real(self) -> Tensor:
        """The real part: a copy, or this tensor itself if it is real."""
        return functions.real(self) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Tensor:
        """A copy of the imaginary part."""
        return _family("elementwise").imag(self)

    def fill(self, value: Any) -> None:
        """Write `value` everywhere."""
        writing.write(self, value)

    def sort(self, axis: int = -1) -> None:
        """Sort in place, as in NumPy. `nbt.sort` gives a new tensor."""
        writing.write(self, _family("sorting").sort(self, operator.index(axis)))

    # Operators

    __add__, __radd__, __iadd__ = _operators(arithmetic.add)
    __sub__, __rsub__, __isub__ = _operators(arithmetic.subtract)
    __mul__, __rmul__, __imul__ = _operators(arithmetic.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(arithmetic.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(arithmetic.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(arithmetic.remainder)
    __pow__, __rpow__, __ipow__ = _operators(arithmetic.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(matmul)
    __and__, __rand__, __iand__ = _operators(logic.bitwise_and)
    __or__, __ror__, __ior__ = _operators(logic.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(logic.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(logic.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(logic.right_shift)
    __lt__ = _operators(logic.less)[0]
    __le__ = _operators(logic.less_equal)[0]
    __gt__ = _operators(logic.greater)[0]
    __ge__ = _operators(logic.greater_equal)[0]
    __eq__ = _operators(logic.equal)[0]  # type: ignore[assignment]
    __ne__ = _operators(logic.not_equal)[0]  # type: ignore[assignment]
    __hash__ = object.__hash__  # so that parameters can be keys and set members

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __neg__(self) -> Tensor:
        return apply(arithmetic.negative, (self,), _NO_ATTRS)

    def __pos__(self) -> Tensor:
        return self.copy()

    def __abs__(self) -> Tensor:
        return apply(absolute, (self,), _NO_ATTRS)

    def __invert__(self) -> Tensor:
        return apply(logic.invert, (self,), _NO_ATTRS)


for _name in name_hints.METHODS:
    setattr(Tensor, _name, name_hints.Absent(_name))


def assemble(
    storage: Storage, step: Step | None, data: Array | None, kind: type = Tensor
) -> Tensor:
    """A tensor from its parts."""
    tensor: Tensor = object.__new__(kind)
    tensor._storage, tensor._step, tensor._data = storage, step, data
    return tensor


def wrap(array: Array) -> Tensor:
    """A tensor that takes `array` as its buffer."""
    if type(array) is np.ndarray:
        tensor = _new(Tensor)  # as `assemble` would, but every op comes through here
        tensor._storage, tensor._step, tensor._data = Storage(array), None, array
        return tensor
    if isinstance(array, np.generic):  # what NumPy returns in place of a 0-d array
        return wrap(np.asarray(array))
    storage = Storage(array)
    storage.device = device_of(array)
    return assemble(storage, None, array)


def symbolic(node: Node, kind: type = Tensor) -> Tensor:
    """A tensor that stands for `node` and has no values."""
    storage = Storage(None)
    storage.device = node.device
    storage.become(node)
    return assemble(storage, None, None, kind)


def seen_now(tensor: Tensor) -> Tensor:
    """The tensor itself, or its symbolic stand-in while code is being traced."""
    trace = MODE.get().trace
    return tensor if trace is None else trace.stand_in(tensor)


from nbtensor.arrays import shaping  # noqa: E402
from nbtensor.core import gradients, indexing, interop, printing, writing  # noqa: E402
from nbtensor.core.dispatch import apply  # noqa: E402

Tensor._apply = staticmethod(apply)  # type: ignore[method-assign]
