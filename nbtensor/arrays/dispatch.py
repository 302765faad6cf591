"""Calling an op on tensors: compute its result and, while recording, add a node to the graph."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy import ndarray

from nbtensor.arrays.modes import BEGAN, MODE, Mode
from nbtensor.arrays.operands import Number, harmonise, symbolic_constant
from nbtensor.arrays.slips import WATCHED, check
from nbtensor.arrays.tensor import Tensor, symbolic, wrap
from nbtensor.arrays.views import view
from nbtensor.graph.devices import CPU, Array, Device, array_module, copied, move, using
from nbtensor.graph.dtypes import DType, bool_, float32
from nbtensor.graph.errors import CompileError, GradientError
from nbtensor.graph.node import TINY, Node, Saved, make_node
from nbtensor.graph.op import OUT, Op, Spec
from nbtensor.graph.scopes import call_path
from nbtensor.ops.sources import constant_node, pick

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
        return None if numbers or op.floating or dtype.kind == "c" else arrays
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


def record_op(
    op: Op,
    operands: Sequence[Any],
    arrays: list[Array],
    attrs: dict[str, Any],
    result: Any,
    mode: Mode,
    own_frames: int,
) -> None:
    """Give `result` its node, if a gradient can flow through it or everything is to be kept."""
    keep, tracked = mode.keep, False
    if op.differentiable:
        for x in operands:
            if isinstance(x, Tensor) and x._cell.tracked:
                tracked = True
                break
    several = type(result) is tuple
    first = result[0] if several else result
    data, cell = first._data, first._cell
    dtype = data.dtype
    if tracked and dtype is not float32 and not several:
        tracked = _carries_gradient(op, dtype)
    if keep:
        seconds = perf_counter() - BEGAN.get()
    elif not tracked:
        return

    inputs: list[Node] = []
    for x in operands:
        if not isinstance(x, Tensor):
            inputs.append(number_node(arrays[len(inputs)], cell.device))
        elif keep or x._step is not None:
            inputs.append(node_of(x, keep))
        else:
            source = x._cell
            inputs.append(source.node or source.current())
    node = Node(op, tuple(inputs), attrs, data.shape, dtype, cell.device)
    node.tracked, node.keep = tracked, keep
    node.calls = (node.scope and node.scope.calls) or call_path(mode.frame, own_frames)
    if tracked and op.saves:
        node.saved = save(node, operands, arrays, result)
    if several:
        if keep:
            node.seconds = seconds
        return _record_parts(node, result)
    cell.node, cell.tracked = node, tracked
    if keep:
        node.value, node.seconds = data, seconds
    elif data.size <= TINY:
        node.value = data  # the cell swaps in a copy before any write


def _record_parts(node: Node, results: tuple[Tensor, ...]) -> None:
    node.shape, node.dtype = (), bool_
    node.parts = tuple([Spec(result.shape, result.dtype) for result in results])
    for part, result in enumerate(results):
        picked = pick_node(node, part)
        picked.keep = node.keep
        picked.value = result._data if node.keep or result.size <= TINY else None
        result._cell.become(picked)


def _carries_gradient(op: Op, dtype: DType) -> bool:
    """Floats do, and whole numbers have none to lose. Complex numbers would lose theirs."""
    if dtype.kind == "c":
        raise GradientError(
            f"{op}: a recorded tensor would become {dtype}, and complex numbers have no gradients. "
            "Keep the real and imaginary parts in two tensors, or detach() it first."
        )
    return dtype.kind == "f"


def save(
    node: Node, operands: Sequence[Any], arrays: Sequence[Array], result: Any
) -> dict[int, Saved]:
    """The values that the gradients of the tracked inputs will read."""
    saved: dict[int, Saved] = {}
    op = node.op
    table = op.kept_table
    for wrt, source in enumerate(node.inputs):
        if source.tracked:
            for position in table[wrt] if table else op.kept(wrt, len(arrays)):
                if position in saved:
                    continue
                x = result if position == OUT else operands[position]
                if isinstance(x, Tensor):
                    saved[position] = x._cell.lend(x._data, x._step)
                elif type(x) is tuple:
                    saved[position] = Saved(tuple([copied(part._data) for part in x]))
                elif node.device is CPU:
                    saved[position] = Saved(arrays[position])
                else:  # a plain number: left on the host, a rule would compute with it there
                    saved[position] = Saved(move(arrays[position], node.device))
    return saved


def node_of(tensor: Tensor, keep: bool = False) -> Node:
    """The node of a tensor that has values, with a note of them if they are tiny or to be kept."""
    node = tensor._node()
    data: Array = tensor._data
    if node.value is None and (keep or data.size <= TINY):
        node.value = copied(data)
    return node


def pick_node(node: Node, part: int) -> Node:
    """Output number `part` of a node that has several."""
    picked = make_node(pick, (node,), {"part": part}, device=node.device)
    picked.tracked = node.tracked and picked.dtype.kind == "f"
    picked.calls = node.calls
    return picked


def number_node(number: Array, device: Device) -> Node:
    """The node of a plain number among the operands."""
    node = constant_node(number, (), number.dtype, device)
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
        and any(source.tracked for source in inputs)
        and (bool(node.parts) or _carries_gradient(op, node.dtype))
    )
    node.calls = call_path(mode.frame, 2)
    picks = [pick_node(node, part) for part in range(len(node.parts))]
    if mode.trace is not None:
        for each in (node, *picks):
            mode.trace.made(each)
    if picks:
        return tuple(map(symbolic, picks))
    tensors = [type(x) for x in operands if isinstance(x, Tensor)]
    return symbolic(node, Number if set(tensors) == {Number} else Tensor)


def symbolic_node(x: Any, device: Device, mode: Mode) -> Node:
    """The node that stands for a tensor or a NumPy scalar in a graph without values."""
    if not isinstance(x, Tensor):
        return number_node(x, device)
    if x._data is None:
        return x._node()
    if x._cell.borrowed:
        return symbolic_constant(x._data.copy(), x.shape, x.dtype, device)._node()
    if mode.trace is None:
        raise CompileError(
            "A symbolic tensor met a tensor with values. If it is a node of a static graph, do "
            "this inside `with graph:`. If it is left over from tracing, compute it again."
        )
    return mode.trace.stand_in(x)._node()
