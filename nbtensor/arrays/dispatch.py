"""Calling an op on tensors: compute its result and, while recording, add a node to the graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.arrays.modes import MODE, Mode
from nbtensor.arrays.operands import Number, constant_node_attrs, harmonise, symbolic_constant
from nbtensor.arrays.tensor import Tensor, symbolic, wrap
from nbtensor.arrays.views import view
from nbtensor.graph.devices import CPU, Array, Device, array_module
from nbtensor.graph.dtypes import bool_
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import TINY, Node, Saved, make_node
from nbtensor.graph.op import OUT, Op, Spec
from nbtensor.graph.scopes import call_path
from nbtensor.ops.sources import constant, pick


def apply(op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """The result of `op` as a tensor, or a tuple of tensors if it has several."""
    if op.is_view:
        return view(operands[0], op, attrs)  # type: ignore[arg-type]
    mode = MODE.get()
    device = CPU
    arrays = None if mode.trace else _matching_floats(operands)
    if arrays is None:
        operands, device = harmonise(op, tuple(operands))
        arrays = [x._data if isinstance(x, Tensor) else x for x in operands]
        if mode.trace or any(array is None for array in arrays):
            return _apply_symbolically(op, operands, attrs, device, mode)

    out = _compute(op, arrays, attrs, device)
    result = tuple(map(_as_result, out)) if type(out) is tuple else _as_result(out)
    if mode.recording:
        _record(op, operands, arrays, attrs, result, mode)
    return result


def _matching_floats(operands: Sequence[Any]) -> list[Array] | None:
    """The arrays, in the commonest case: CPU tensors of one float dtype, and Python numbers."""
    arrays: list[Any] = []
    dtype, numbers = None, False
    for x in operands:
        if isinstance(x, Tensor):
            data = x._data
            if type(data) is not np.ndarray or (dtype is not None and data.dtype is not dtype):
                return None
            dtype = data.dtype
            arrays.append(data)
        elif type(x) is float or type(x) is int:
            numbers = True
            arrays.append(x)
        else:
            return None
    if dtype is None or dtype.kind != "f":
        return None
    return [x if type(x) is np.ndarray else dtype.type(x) for x in arrays] if numbers else arrays


def _compute(op: Op, arrays: list[Array], attrs: dict[str, Any], device: Device) -> Any:
    if device is not CPU:
        op.infer(*arrays, **attrs)
        xp = array_module(device)
        with xp.cuda.Device(device.index):
            return op.compute(xp, *map(xp.asarray, arrays), **attrs)
    if not op.checks_itself:
        op.infer(*arrays, **attrs)
        return op.compute(np, *arrays, **attrs)
    try:
        return op.compute(np, *arrays, **attrs)
    except (ValueError, TypeError, IndexError) as error:
        fault = error
    op.infer(*arrays, **attrs)  # it explains the fault better than NumPy does
    raise fault


def _as_result(array: Array) -> Tensor:
    # NumPy hands a transposed operand's layout on. Were it kept, whether a later reshape is a view
    # would depend on history.
    return wrap(array if array.flags.c_contiguous else array.copy())


def _record(
    op: Op,
    operands: Sequence[Any],
    arrays: list[Array],
    attrs: dict[str, Any],
    result: Any,
    mode: Mode,
) -> None:
    several = type(result) is tuple
    tracked = False
    if op.differentiable and (several or result._data.dtype.kind == "f"):
        for x in operands:
            if isinstance(x, Tensor) and x._cell.tracked:
                tracked = True
                break
    if not (tracked or mode.keep):
        return

    device = (result[0] if several else result)._cell.device
    inputs = tuple(
        [
            node_of(x, mode.keep) if isinstance(x, Tensor) else _number_node(array, device)
            for x, array in zip(operands, arrays, strict=False)
        ]
    )
    if several:
        node = Node(op, inputs, attrs, (), bool_, device)
        node.parts = tuple(Spec(part.shape, part.dtype) for part in result)
    else:
        node = Node(op, inputs, attrs, result._data.shape, result._data.dtype, device)
    node.tracked = tracked
    node.calls = call_path(mode.frame, 2)
    if tracked and op.saves:
        node.saved = _save(node, operands, arrays, result)
    if several:
        node.keep = mode.keep
        for part, tensor in enumerate(result):
            _settle(tensor, pick_node(node, part), mode.keep)
    else:
        _settle(result, node, mode.keep)


def _settle(result: Tensor, node: Node, keep: bool) -> None:
    data: Array = result._data
    if keep:
        node.keep = True
    if keep or data.size <= TINY:
        node.value = data.copy()
    result._cell.node, result._cell.tracked = node, node.tracked


def _save(
    node: Node, operands: Sequence[Any], arrays: list[Array], result: Any
) -> dict[int, Saved]:
    """The values that the gradients of the tracked inputs will read."""
    saved: dict[int, Saved] = {}
    for wrt, source in enumerate(node.inputs):
        for position in node.op.kept(wrt, len(arrays)) if source.tracked else ():
            if position in saved:
                continue
            x = result if position == OUT else operands[position]
            if isinstance(x, Tensor):
                saved[position] = x._cell.lend(x._data)
            elif type(x) is tuple:
                saved[position] = Saved(tuple(part._data.copy() for part in x))
            else:
                saved[position] = Saved(arrays[position])
    return saved


def node_of(tensor: Tensor, keep: bool = False) -> Node:
    """The node of a tensor that has values, with a note of them if they are tiny or to be kept."""
    node = tensor._node()
    data: Array = tensor._data
    if node.value is None and (keep or data.size <= TINY):
        node.value = data.copy()
    return node


def pick_node(node: Node, part: int) -> Node:
    """Output number `part` of a node that has several."""
    picked = make_node(pick, (node,), {"part": part}, device=node.device)
    picked.tracked = node.tracked and picked.dtype.kind == "f"
    picked.calls = node.calls
    return picked


def _number_node(number: Array, device: Device) -> Node:
    attrs = constant_node_attrs(number, (), number.dtype)
    node = Node(constant, (), attrs, (), number.dtype, device)
    node.value = number
    return node


def _apply_symbolically(
    op: Op, operands: Sequence[Any], attrs: dict[str, Any], device: Device, mode: Mode
) -> Any:
    """Make the node and compute nothing."""
    inputs = tuple(symbolic_node(x, device, mode) for x in operands)
    node = make_node(op, inputs, attrs, device=attrs.get("device", device))
    node.tracked = (
        mode.recording
        and op.differentiable
        and (node.dtype.kind == "f" or bool(node.parts))
        and any(source.tracked for source in inputs)
    )
    node.calls = call_path(mode.frame, 2)
    if node.parts:
        return tuple(symbolic(pick_node(node, part)) for part in range(len(node.parts)))
    tensors = [type(x) for x in operands if isinstance(x, Tensor)]
    return symbolic(node, Number if set(tensors) == {Number} else Tensor)


def symbolic_node(x: Any, device: Device, mode: Mode) -> Node:
    """The node that stands for a tensor or a NumPy scalar in a graph without values."""
    if not isinstance(x, Tensor):
        return _number_node(x, device)
    if x._data is None:
        return x._node()
    if x._cell.borrowed:
        return symbolic_constant(x._data.copy(), x.shape, x.dtype, device)._node()
    if mode.trace is None:
        raise CompileError(
            "A symbolic tensor, left over from tracing, met a tensor with values. Compute it again."
        )
    return mode.trace.stand_in(x)._node()
