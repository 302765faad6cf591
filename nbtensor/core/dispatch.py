"""Calling an op on tensors. Every function and operator ends up in `apply`.

It brings the operands to one dtype and device, computes the result on their arrays and, inside
`record()`, gives that result a node. On symbolic tensors it makes the node alone.
"""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy import ndarray

from nbtensor.core.modes import BEGAN, MODE, Mode
from nbtensor.core.operands import Number, harmonise, symbolic_constant
from nbtensor.core.recording import carries_gradient, number_node, pick_node, record_op
from nbtensor.core.tensor import Tensor, symbolic, wrap
from nbtensor.core.views import view
from nbtensor.debug.shape_warnings import WATCHED, check
from nbtensor.graph.devices import CPU, Array, Device, array_module, copied, using
from nbtensor.graph.dtypes import DType, float32
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Op
from nbtensor.graph.scopes import call_path

_ALL = slice(None)


def apply(op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """The result of `op` as a tensor, or a tuple of tensors if it has several."""
    if op.is_view:
        return view(operands[0], op, attrs)  # type: ignore[arg-type]
    mode = MODE.get()
    if mode.recording and op.name in WATCHED:
        check(op, operands)
    device = CPU
    arrays = _ready(op, operands) if mode.plain else None
    if arrays is None:
        if mode.trace is not None:
            operands = mode.trace.placed(op, operands)
        operands, device = harmonise(op, tuple(operands))
        arrays = [x._data if isinstance(x, Tensor) else x for x in operands]
        if mode.trace is not None or any(array is None for array in arrays):
            return _apply_symbolically(op, operands, attrs, device, mode)
        if mode.keep:
            BEGAN.set(perf_counter())

    try:
        if device is not CPU:
            out = _compute_on_gpu(op, arrays, attrs, device)
        elif op.ufunc is not None:
            out = op.ufunc(*arrays)
        else:
            if not op.checks_itself:
                op.infer(*arrays, **attrs)
            out = op.compute(np, *arrays, **attrs) if attrs else op.compute(np, *arrays)
    except (ValueError, TypeError, IndexError) as fault:
        raise _explained(fault, op, arrays, attrs) from None

    # NumPy hands a transposed operand's layout on. Were it kept, whether a later reshape is a view
    # would depend on history.
    if type(out) is tuple:
        result: Any = tuple([wrap(x if x.flags.c_contiguous else copied(x)) for x in out])
    else:
        result = wrap(out if out.flags.c_contiguous else copied(out))
    if mode.recording:
        record_op(op, operands, arrays, attrs, result, mode, 3)
    return result


def _ready(op: Op, operands: Sequence[Any]) -> list[Array] | None:
    """The operands' arrays if, as is usual, they are on the CPU and need no other dtype."""
    arrays: list[Any] = []
    dtype, mixed, numbers = None, False, False
    for x in operands:
        if isinstance(x, Tensor):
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


def _compute_on_gpu(op: Op, arrays: list[Array], attrs: dict[str, Any], device: Device) -> Any:
    op.infer(*arrays, **attrs)
    xp = array_module(device)
    with using(device):
        return op.compute(xp, *map(xp.asarray, arrays), **attrs)


def _explained(fault: Exception, op: Op, arrays: list[Array], attrs: dict[str, Any]) -> Exception:
    """What the op's shape rule objects to, which it puts better than NumPy does."""
    try:
        op.infer(*arrays, **attrs)
    except (ValueError, TypeError, IndexError) as objection:
        return objection
    return fault


def _apply_symbolically(
    op: Op, operands: Sequence[Any], attrs: dict[str, Any], device: Device, mode: Mode
) -> Any:
    """Make the node and compute nothing."""
    inputs = tuple(symbolic_node(x, device, mode) for x in operands)
    node = make_node(op, inputs, attrs, device=attrs.get("device", device))
    node.tracked = (
        mode.recording
        and op.differentiable
        and any(source.tracked for source in inputs)
        and (bool(node.parts) or carries_gradient(op, node.dtype))
    )
    node.calls = call_path(mode.frame, 2)
    picks = [pick_node(node, part) for part in range(len(node.parts))]
    if mode.trace is not None:
        for each in (node, *picks):
            mode.trace.made(each)
    if picks:
        return tuple(map(symbolic, picks))
    if {type(x) for x in operands if isinstance(x, Tensor)} != {Number}:
        return symbolic(node)
    if mode.trace is not None and not mode.trace.defines_graph:
        mode.trace.numbers.append(node)
    return symbolic(node, Number)


def symbolic_node(x: Any, device: Device, mode: Mode) -> Node:
    """The node that stands for a tensor or a NumPy scalar in a graph without values."""
    if not isinstance(x, Tensor):
        return number_node(x, device)
    if x._data is None:
        return x._node()
    if x._storage.borrowed:
        return symbolic_constant(x._data.copy(), x.shape, x.dtype, device)._node()
    if mode.trace is None:
        raise CompileError(
            "A symbolic tensor met a tensor with values. If it is a node of a static graph, do "
            "this inside `with graph:`. If it is left over from tracing, compute it again."
        )
    return mode.trace.stand_in(x)._node()
