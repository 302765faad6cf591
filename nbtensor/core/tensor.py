"""The tensor, and what happens when an op is called on one.

Every function and operator ends up in `apply`. It brings the operands to one dtype and device,
computes the result on their arrays and, inside `record()`, gives that result a node. On symbolic
tensors it makes the node alone. Only + - * / have a way round it: `_fast_path`.

`Tensor` calls `apply` and `apply` makes tensors, which is why they share a file.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Never, TypeAlias

import numpy as np
from numpy import ndarray

from nbtensor.core import gradients, on_cpu, on_gpu, shape_warnings
from nbtensor.core.base import reshapes_in_place, traced_or_self
from nbtensor.core.methods import Methods, arrays
from nbtensor.core.modes import BEGAN, MODE, Mode, is_building, pause
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.nests import unwrapped
from nbtensor.core.operands import (
    NUMBER_KINDS,
    ArrayStandIn,
    as_array,
    common_device,
    operand_dtypes,
    ready_arrays,
)
from nbtensor.core.recording import (
    current_trace,
    node_of,
    number_node,
    record_op,
    record_symbolic,
    save,
    symbolic_constant_node,
)
from nbtensor.core.storage import SUMMING, Storage, ViewStep
from nbtensor.graph.devices import (
    CPU,
    Array,
    Device,
    array_module,
    as_device,
    copied,
    device_of,
    is_gpu_array,
    move,
    using,
)
from nbtensor.graph.dtypes import DType, as_dtype, check_cast, float32, float64
from nbtensor.graph.errors import FailedCall, GradientError, ShapeError
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.op import Op, Operand, Spec
from nbtensor.graph.scopes import SCOPE, call_path
from nbtensor.graph.sizes import Engine, Shape, Symbol, symbols_in
from nbtensor.ops import arithmetic, logic, movement
from nbtensor.ops.functions import absolute
from nbtensor.ops.matmul import matmul

FORWARDS_OPERANDS = True  # see core/shape_warnings.py
_OPERANDS = (Operand, int, float, complex, np.ndarray, np.generic, list, tuple, Symbol)
_NO_ATTRS: dict[str, Any] = {}
_Operator: TypeAlias = Callable[["Tensor", Any], "Tensor"]
_new, _mode, _frame = object.__new__, MODE.get, sys._getframe


# Calling an op


def apply(op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """The result of `op` as a tensor, or a tuple of tensors if it has several."""
    if op.is_view:
        return view(operands[0], op, attrs)  # type: ignore[arg-type]
    mode, device = MODE.get(), CPU
    try:
        if mode.recording and op.name in shape_warnings.WATCHED:
            shape_warnings.check(op, operands)

        # Bring the operands to one dtype and device.
        values = ready_arrays(op, operands) if mode.plain else None
        if values is None:
            if mode.trace is not None:
                operands = mode.trace.placed(op, operands)
            operands, device = _promoted(op, operands)
            values = [x._data if isinstance(x, Tensor) else x for x in operands]
            if mode.trace is not None or any(value is None for value in values):
                return _apply_symbolically(op, operands, attrs, device, mode)
            if mode.keep:
                BEGAN.set(perf_counter())

        # Compute.
        compiled = False
        try:
            if device is not CPU:
                out = on_gpu.compute(op, values, attrs, device)
            elif 0 < op.heavy_from <= values[0].size and mode.recording and mode.plain:
                out, compiled = on_cpu.compute(op, values, attrs)
            elif op.ufunc is not None:
                out = op.ufunc(*values)
            else:
                if not op.checks_itself:
                    op.infer(*values, **attrs)
                out = op.compute(np, *values, **attrs) if attrs else op.compute(np, *values)
        except (ValueError, TypeError, IndexError) as fault:
            raise _explained(fault, op, values, attrs) from None

        # NumPy hands a transposed operand's layout on. Were it kept, whether a later reshape is a
        # view would depend on history.
        if type(out) is tuple:
            result: Any = tuple([wrap(x if x.flags.c_contiguous else copied(x)) for x in out])
        else:
            result = wrap(out if out.flags.c_contiguous else copied(out))

        # Record.
        if mode.recording:
            record_op(op, operands, values, attrs, result, mode, 3, compiled)
        return result
    except Exception as error:
        FailedCall.note(error, op, operands, SCOPE.get())
        raise


def view(x: Tensor, op: movement.View, attrs: dict[str, Any]) -> Tensor:
    """`x` seen through `op`. As in NumPy, a reshape copies if no strides can describe it."""
    mode = MODE.get()
    try:
        if mode.trace is not None and symbols_in(list(attrs.values())):
            x = mode.trace.stand_in(x)  # as in table[:length], which no array can stand for
        if op is movement.reshape:
            op.infer(Spec(x.shape, x.dtype), **attrs)
            if not reshapes_in_place(x, attrs["shape"]):
                x = x.copy()
        data = x._data
        if data is not None:
            try:
                data = op.compute(array_module(x._storage.device), data, **attrs)
            except (ValueError, IndexError) as fault:
                raise _explained(fault, op, [x], attrs) from None
        result = assemble(x._storage, ViewStep(x._step, op, attrs), data)
        # The node could wait until it is needed, but only now are its scope and source line known.
        recorded = mode.recording and not mode.trace and (x._storage.tracked or mode.keep)
        if recorded or data is None:
            result._node().calls = call_path(mode.frame, 2)
            if mode.trace is not None:
                mode.trace.made(result._node())
        return result
    except Exception as error:
        FailedCall.note(error, op, (x,), SCOPE.get())
        raise


def _promoted(op: Op, operands: Sequence[Any]) -> tuple[list[Any], Device]:
    """The operands as tensors or NumPy scalars of the dtypes that `op` wants, and their device."""
    values = as_operands(operands)
    device = common_device(op.name, values)
    dtypes = operand_dtypes(op, values)
    return [converted(x, dtypes[place], device) for place, x in enumerate(values)], device


def as_operands(values: Sequence[Any]) -> list[Any]:
    """Each as a tensor or an array, but for Python's numbers, which have no dtype yet."""
    return [
        x if isinstance(x, Tensor) or type(x) in NUMBER_KINDS else as_operand(x) for x in values
    ]


def as_operand(value: Any) -> Any:
    """A tensor, or an array that has lost no digit of `value`."""
    if isinstance(value := unwrapped(value), (Tensor, ArrayStandIn)) or is_gpu_array(value):
        return value
    if isinstance(value, (list, tuple)) and arrays.creation.holds_tensors(value):
        return arrays.creation.tensor(value)
    return as_array(value)


def converted(value: Any, dtype: DType, device: Device) -> Tensor | Array:
    """An operand as a tensor or a NumPy scalar of this dtype."""
    if isinstance(value, Tensor):
        return value if value.dtype == dtype else value.astype(dtype)
    if isinstance(value, ArrayStandIn):
        return converted(value.tensor, dtype, device)
    if isinstance(value, Symbol):
        node = symbolic_constant_node(value, (), dtype, device)
        return symbolic(node, Number if dtype == float64 else Tensor)  # it widens nothing
    if type(value) in NUMBER_KINDS:
        return dtype.type(value)
    if not value.ndim:
        return dtype.type(move(value, CPU))
    with using(device):
        borrowed = wrap(array_module(device).asarray(value, dtype))
    borrowed._storage.shared = borrowed._storage.borrowed = True
    return borrowed


def _explained(fault: Exception, op: Op, values: list[Array], attrs: dict[str, Any]) -> Exception:
    """What the op's shape rule objects to, which it puts better than NumPy does."""
    try:
        op.infer(*values, **attrs)
    except (ValueError, TypeError, IndexError) as objection:
        return objection
    return fault


def _apply_symbolically(
    op: Op, operands: Sequence[Any], attrs: dict[str, Any], device: Device, mode: Mode
) -> Any:
    """Make the node and compute nothing."""
    nodes = record_symbolic(op, operands, attrs, device, mode)
    if nodes[0].op is not op:  # they pick out its several results
        return tuple(map(symbolic, nodes))
    (node,) = nodes
    if {type(x) for x in operands if isinstance(x, Tensor)} != {Number}:
        return symbolic(node)
    if mode.trace is not None and not mode.trace.defines_graph:
        mode.trace.numbers.append(node)
    return symbolic(node, Number)


# Operators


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
        return arrays.writing.update(self, apply(op, (self, other), _NO_ATTRS), op.name)

    return forward, reflected, in_place


def _fast_operators(op: Op) -> tuple[_Operator, _Operator, _Operator]:
    """As `_operators`, with the fast path in front."""
    forward, reflected, in_place = _operators(op)
    return _fast_path(op, forward), _fast_path(op, reflected, reflected=True), in_place


def _fast_path(op: Op, general: _Operator, *, reflected: bool = False) -> _Operator:
    """`apply` in one function, for a CPU float tensor with its like or a number.

    On small tensors Python's overhead is the cost, and this spares most of it. It gives the
    same result and the same graph as `general`, which gets every other case.
    """
    kernel = getattr(np, op.name)

    def method(x: Tensor, y: Any) -> Any:
        a, mode = x._data, _mode()
        if type(a) is not ndarray or mode.trace is not None or mode.keep:
            return general(x, y)
        dtype = a.dtype
        if dtype is not float32 and dtype is not float64:
            return general(x, y)
        if is_tensor := isinstance(y, Tensor):
            b = y._data
            if reflected or type(b) is not ndarray or b.dtype is not dtype:
                return general(x, y)
            if a.ndim != b.ndim and a.size == b.size and mode.recording:
                shape_warnings.check(op, (x, y))
        elif type(y) is float or type(y) is int:
            b = y
        else:
            return general(x, y)

        # Compute.
        try:
            out = kernel(b, a) if reflected else kernel(a, b)
        except ValueError:
            out = None
        if type(out) is not ndarray:
            if out is None:
                return general(x, y)  # which explains the fault
            out = np.asarray(out)
        elif not out.flags.c_contiguous:
            out = out.copy()
        result = _new(Tensor)
        result._storage = storage = Storage(out)
        result._step = None
        result._data = out

        # Record, as `record_op` does.
        if mode.recording and (x._storage.tracked or (is_tensor and y._storage.tracked)):
            if is_tensor:
                inputs = (
                    (x._step is None and x._storage.node) or node_of(x),
                    (y._step is None and y._storage.node) or node_of(y),
                )
            else:
                b = dtype.type(b)
                if reflected:
                    inputs = (number_node(b, CPU), node_of(x))
                else:
                    inputs = (node_of(x), number_node(b, CPU))
            storage.node = node = Node(op, inputs, _NO_ATTRS, out.shape, dtype, CPU)
            storage.tracked = node.tracked = True
            if out.size <= TINY:
                node.value = out
            caller = _frame(1)
            if caller is mode.frame:
                node.calls = (caller.f_code, caller.f_lasti)
            else:
                node.calls = call_path(mode.frame, 1)
            if op.saves:
                operands, values = ((y, x), (b, a)) if reflected else ((x, y), (a, b))
                node.saved = save(node, operands, values, result)
        return result

    return method


class Tensor(Methods["Tensor"]):
    """An n-dimensional array on a device. Make one with `nbt.tensor`, `nbt.zeros` and the like."""

    __slots__ = ()
    __module__ = "nbtensor"  # the name that pickles hold
    _apply = staticmethod(apply)  # for `Op.__call__`

    def __init__(self, *_: object) -> None:
        raise TypeError("Make a tensor with nbt.tensor(data), nbt.zeros(shape) or the like.")

    # Gradients

    @property
    def grad(self) -> Tensor | None:
        """The gradient that the last `backward()` left here; None before the first.

        Setting it to None does what `zero_grad()` does, for this tensor.
        """
        storage = traced_or_self(self)._storage
        if self._step is not None or (grad := storage.grad) is None:
            return None
        gradients.unused().read()
        if grad._storage.scratch:
            storage.grad = grad = wrap(copied(grad._data))
        return grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is None:
            return gradients.clear([self])
        storage = traced_or_self(self)._storage
        if not storage.attached or self._step is not None:
            raise GradientError("This tensor has no gradient to set. Call attach_grad() first.")
        storage.grad = _shaped_like(self, value, "The gradient")
        storage.fresh = SUMMING if storage.is_summing() else True  # as after a backward pass

    @property
    def requires_grad(self) -> bool:
        """Whether a gradient can flow to this tensor, or back through it."""
        return traced_or_self(self)._storage.tracked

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

    def retain_grad(self) -> None:
        """Have `backward()` leave the gradient of this recorded result in `.grad`, and go on."""
        if not self.requires_grad:
            raise GradientError(
                f"retain_grad(): no gradient flows through this {self.dtype} tensor of shape "
                f"{self.shape}. Compute it inside `with nbt.record():`, from a parameter or an "
                "attached tensor. For an input, call attach_grad()."
            )
        gradients.attach(self)

    def backward(
        self,
        head: Any = None,
        *,
        retain_graph: bool = False,
        accumulate: bool = False,
        **misspelt: Never,
    ) -> None:
        """Differentiate this recorded tensor, and set `.grad` on every attached tensor behind it.

        Args:
            head: The gradient of this tensor itself. By default all ones, as if it were summed.
            retain_graph: Keep what the graph saved, so that another pass can follow.
            accumulate: Add to the gradients that no optimiser has used yet; do not overwrite them.
                From `zero_grad()` to the next `step()`, passes add up anyway.
        """
        if misspelt:
            refuse_keywords(misspelt)
        gradients.deliver(gradients_of(self, head, retain_graph), accumulate)

    def detach(self) -> Tensor:
        """A copy through which no gradient flows."""
        return apply(logic.detach, (self,), _NO_ATTRS)

    # Conversions

    def copy(self) -> Tensor:
        """The same values in memory of their own. Gradients flow through."""
        return apply(logic.copy, (self,), _NO_ATTRS)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """The values in another dtype."""
        dtype = as_dtype(dtype)
        if dtype == self.dtype:
            return self.copy() if copy else self
        check_cast(self.dtype, dtype)
        return apply(logic.astype, (self,), {"dtype": dtype})

    def to(self, device: Device | None = None, **misspelt: Never) -> Tensor:
        """This tensor if it is on `device` already; otherwise a copy there."""
        if misspelt:
            refuse_keywords(misspelt)
        if isinstance(device, np.dtype | type):
            raise TypeError(f"to() takes a device, but got {device}. Use x.astype(dtype).")
        # In a static graph, the variable for a tensor may have been placed elsewhere.
        device, source = as_device(device), traced_or_self(self).device
        if device is source:
            return self
        return apply(movement.to_device, (self,), {"source": source, "device": device})

    def to_device(self, device: Device, /, *, stream: Any = None) -> Tensor:
        """The Array API standard's name for `to`."""
        if stream is not None:
            raise ValueError("to_device: tensors use the current stream. Leave out stream=.")
        return self.to(device)

    # Operators

    __add__, __radd__, __iadd__ = _fast_operators(arithmetic.add)
    __sub__, __rsub__, __isub__ = _fast_operators(arithmetic.subtract)
    __mul__, __rmul__, __imul__ = _fast_operators(arithmetic.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _fast_operators(arithmetic.divide)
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

    def __contains__(self, value: Any) -> bool:
        return bool(apply(logic.equal, (self, value), _NO_ATTRS).any())


def gradients_of(
    y: Tensor, head: Any, retain_graph: bool, *, lenient: bool = False, lent: bool = False
) -> list[tuple[Node, Tensor]]:
    """The variables behind `y`, each with its gradient. `lenient` is as for `backpropagate`.

    With `lent`, the gradients may share memory, which spares a caller who only reads them a copy.
    """
    y = traced_or_self(y)
    root = gradients.root_of(y)
    if head is None and root.dtype.kind == "c":
        raise GradientError(
            f"backward(): a loss is real, but this tensor is {y.dtype}. Start from abs(y) or "
            "y.real, or pass the gradient of y."
        )
    if head is None and y._data is not None and y.device is CPU:  # the usual case needs no tensor
        start = np.ones(root.shape, root.dtype) if root.shape else root.dtype.type(1)
        return gradients.run_backward(root, start, wrap, retain_graph, lenient, lent)
    with pause():
        if head is None:
            head = arrays.creation.ones_like(y)
        head = _shaped_like(y, head, "The head gradient")
        if y._data is None:
            return current_trace().backward(root, head, retain_graph)
        return gradients.run_backward(root, copied(head._data), wrap, retain_graph, lenient, lent)


def _shaped_like(x: Tensor, value: Any, what: str) -> Tensor:
    tensor = arrays.creation.asarray(value, x.dtype, device=x.device)
    if tensor.shape != x.shape:
        raise ShapeError(
            f"{what} has shape {tensor.shape} but its tensor has shape {x.shape}. They must match."
        )
    return tensor


# Making tensors


def assemble(
    storage: Storage, step: ViewStep | None, data: Array | None, kind: type = Tensor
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


def symbolic_constant(value: Any, shape: Shape, dtype: DType, device: Device) -> Tensor:
    """A value that is part of the graph. It broadcasts to `shape`."""
    return symbolic(symbolic_constant_node(value, shape, dtype, device))


def symbol(name: str) -> Symbol:
    """A size that is known only by its name, for the shape of a symbolic tensor."""
    return Symbol(frozenset({((name,), 1)}), Engine(is_building, _size_as_float))


def _size_as_float(size: Symbol) -> Tensor:
    return symbolic(symbolic_constant_node(size, (), float64, CPU), Number)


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
