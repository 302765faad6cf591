"""Recording an op: its node, and the values that its gradient will read."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from nbtensor.core import on_gpu
from nbtensor.core.base import TensorBase
from nbtensor.core.modes import BEGAN, MODE, Mode, Tracer
from nbtensor.graph.devices import CPU, Array, Device, copied, move
from nbtensor.graph.dtypes import DType, bool_, float32
from nbtensor.graph.errors import refusal
from nbtensor.graph.node import TINY, Node, Saved, make_node
from nbtensor.graph.op import OUT, Op, Spec
from nbtensor.graph.scopes import call_path
from nbtensor.graph.sizes import Shape
from nbtensor.ops.sources import constant_node, pick


def record_op(
    op: Op,
    operands: Sequence[Any],
    arrays: list[Array],
    attrs: dict[str, Any],
    result: Any,
    mode: Mode,
    own_frames: int,
    compiled: bool = False,
) -> None:
    """Give `result` its node, if a gradient can flow through it or everything is to be kept.

    `arrays` are the operands' values. `own_frames` is how many calls, this one included, to leave
    out of the node's call path. Every recorded op comes through here, so few helpers are called.
    """
    keep, tracked = mode.keep, False
    if op.differentiable:
        for x in operands:
            if isinstance(x, TensorBase) and x._storage.tracked:
                tracked = True
                break
    several = type(result) is tuple
    first = result[0] if several else result
    data, storage = first._data, first._storage
    dtype = data.dtype
    if tracked and dtype is not float32 and not several:
        tracked = dtype.kind in "fc"  # whole numbers have no gradient
    if keep:
        seconds = perf_counter() - BEGAN.get()
    elif not tracked:
        return

    inputs: list[Node] = []
    for x in operands:
        if not isinstance(x, TensorBase):
            inputs.append(number_node(arrays[len(inputs)], storage.device))
        elif keep or x._step is not None:
            inputs.append(node_of(x, keep))
        else:
            source = x._storage  # `node_of`, for a whole tensor
            inputs.append(source.node or source.current())
    node = Node(op, tuple(inputs), attrs, data.shape, dtype, storage.device)
    node.tracked, node.keep, node.compiled = tracked, keep, compiled
    node.calls = (node.scope and node.scope.calls) or call_path(mode.frame, own_frames)
    if tracked and op.saves:
        node.saved = save(node, operands, arrays, result)
    if several:
        if keep:
            node.seconds = seconds
        return _record_parts(node, result)
    storage.node, storage.tracked = node, tracked
    if keep:
        node.value, node.seconds = data, seconds
    elif data.size <= TINY:
        node.value = data  # the storage swaps in a copy before any write


def _record_parts(node: Node, results: tuple[TensorBase, ...]) -> None:
    """A node with several outputs has no value of its own. Each result is a `pick` from it."""
    node.shape, node.dtype = (), bool_
    node.parts = tuple([Spec(result.shape, result.dtype) for result in results])
    for part, result in enumerate(results):
        picked = pick_node(node, part)
        picked.keep = node.keep
        picked.value = result._data if node.keep or result.size <= TINY else None
        result._storage.become(picked)


def record_symbolic(
    op: Op, operands: Sequence[Any], attrs: dict[str, Any], device: Device, mode: Mode
) -> list[Node]:
    """The node of each result of an op that is not computed."""
    inputs = tuple(_symbolic_node(x, device, mode) for x in operands)
    node = make_node(op, inputs, attrs, device=attrs.get("device", device))
    node.tracked = (
        mode.recording
        and op.differentiable
        and any(source.tracked for source in inputs)
        and (bool(node.parts) or node.dtype.kind in "fc")
    )
    node.calls = call_path(mode.frame, 3)
    picks = [pick_node(node, part) for part in range(len(node.parts))]
    if mode.trace is not None:
        for each in (node, *picks):
            mode.trace.made(each)
    return picks or [node]


def _symbolic_node(x: Any, device: Device, mode: Mode) -> Node:
    """The node that stands for a tensor or a NumPy scalar in a graph without values."""
    if not isinstance(x, TensorBase):
        return number_node(x, device)
    if x._data is None:
        return x._node()
    if x._storage.borrowed:
        return symbolic_constant_node(x._data.copy(), x.shape, x.dtype, device)
    return current_trace().stand_in(x)._node()


def current_trace() -> Tracer:
    """The trace, for work on symbolic tensors that cannot be done without one."""
    if (trace := MODE.get().trace) is None:
        raise refusal(
            "A symbolic tensor met a tensor with values. If it is a node of a static graph, do "
            "this inside `with graph:`. If it is left over from tracing, compute it again."
        )
    return trace


def symbolic_constant_node(value: Any, shape: Shape, dtype: DType, device: Device) -> Node:
    """A value that is part of the graph. It broadcasts to `shape`."""
    node = constant_node(move(value, CPU), tuple(shape), dtype, device)
    if (trace := MODE.get().trace) is not None:
        trace.made(node)
    return node


def save(
    node: Node, operands: Sequence[Any], arrays: Sequence[Array], result: Any
) -> dict[int, Saved]:
    """The values that the gradients of the tracked inputs will read."""
    saved: dict[int, Saved] = {}
    op = node.op
    table = op.kept_table  # empty if the op must be asked
    for wrt, source in enumerate(node.inputs):
        if source.tracked:
            for position in table[wrt] if table else op.kept(wrt, len(arrays)):
                if position in saved:
                    continue
                x = result if position == OUT else operands[position]
                if isinstance(x, TensorBase):
                    saved[position] = x._storage.lend(x._data, x._step)
                elif type(x) is tuple:  # the results of an op that has several
                    saved[position] = Saved(_copies(x, node.device))
                else:
                    saved[position] = Saved(arrays[position])
    return saved


def _copies(tensors: Sequence[TensorBase], device: Device) -> tuple[Array, ...]:
    if device is CPU:
        return tuple([copied(x._data) for x in tensors])
    with on_gpu.copying_together(device) as copy:
        return tuple([copy(x._data) for x in tensors])


def node_of(tensor: TensorBase, keep: bool = False) -> Node:
    """The node of a tensor that has values, with a note of them if they are tiny or to be kept."""
    node = tensor._node()
    data: Array = tensor._data
    if node.value is None and (keep or data.size <= TINY):
        node.value = copied(data)
    return node


def pick_node(node: Node, part: int) -> Node:
    """Output number `part` of a node that has several."""
    picked = make_node(pick, (node,), {"part": part}, device=node.device)
    picked.tracked = node.tracked and picked.dtype.kind in "fc"
    picked.calls = node.calls
    return picked


def number_node(number: Array, device: Device) -> Node:
    """The node of a plain number among the operands."""
    node = constant_node(number, (), number.dtype, device)
    node.value = number
    return node
