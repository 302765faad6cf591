"""Rewriting the graph of one row into the computation of all rows.

Each node is replaced by what its op's `batch` rule makes of the values so far. The rules run on
tensors, so the result is computed, recorded or traced just as the caller's own code would be. A
value is *mapped* if it has one axis more than its node: the rows, which always come first.
"""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

from nbtensor.arrays.creation import zeros
from nbtensor.arrays.shaping import stack
from nbtensor.capture.nested import NestedTrace
from nbtensor.core.modes import MODE, Switch, pause
from nbtensor.core.nests import leaves_of
from nbtensor.core.tensor import Number, Tensor, apply, symbolic, symbolic_constant, wrap
from nbtensor.graph.devices import CPU
from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind, Mapped, Op
from nbtensor.graph.scopes import SCOPE
from nbtensor.graph.sizes import same_size
from nbtensor.graph.subgraph import Subgraph, compute
from nbtensor.ops.batching import count_rows
from nbtensor.ops.logic import copy
from nbtensor.ops.movement import to_device
from nbtensor.ops.sources import constant, pick, variable


def on_all_rows(
    graph: Subgraph, inputs: Sequence[Any], paused: Collection[Node] | None = None
) -> list[Tensor]:
    """The results of `graph`, where some of the `inputs` are mapped. They may share memory.

    The nodes in `paused` are not recorded, and the others are. Without it, the mode decides.
    """
    recording = MODE.get().recording

    def value_of(node: Node, operands: list[Any]) -> Any:
        if node.op is constant:
            return _constant(node)
        if node.op is pick:
            return operands[0][node.attrs["part"]]
        if node.op is variable or (node.op is copy and _is_plain(operands[0])):
            return operands[0]  # nothing is written to here, so no copy is needed
        records = recording if paused is None else node not in paused
        is_same = records == recording or node.op.is_view
        SCOPE.set(node.scope)
        with nullcontext() if is_same else Switch(recording=True) if records else pause():
            return _batched(node, operands)

    token = SCOPE.set(SCOPE.get())
    try:
        return graph.evaluate(inputs, value_of)
    finally:
        SCOPE.reset(token)


def _batched(node: Node, operands: list[Tensor]) -> Any:
    op, attrs = node.op, node.attrs
    mapped = [x.ndim > source.ndim for x, source in zip(operands, node.inputs, strict=True)]
    if node.device is not CPU and op is not to_device:
        operands = [_as_number(x) if x.device is CPU else x for x in operands]
    if not any(mapped):
        return apply(op, operands, attrs)
    has_rule = type(op).batch is not Op.batch
    is_empty = same_size(count_rows(mapped, operands), 0)
    if is_empty and (op.kind is Kind.CONVOLUTION or not has_rule):
        # There is no row to call it on, and a convolution cannot have no groups.
        empty = [zeros((0, *y.shape), y.dtype, device=node.device) for y in node.parts or (node,)]
        return empty if node.parts else empty[0]
    if not has_rule:
        return _row_by_row(op, mapped, operands, attrs)
    result = op.batch(mapped, *operands, **attrs)
    return _by_definition(node, operands) if result is NotImplemented else result


def _by_definition(node: Node, operands: list[Tensor]) -> Any:
    trace = NestedTrace("vmap")
    pairs = zip(node.inputs, operands, strict=True)
    rows = [trace.argument(source, x.device, x) for source, x in pairs]
    with trace.running():
        outputs = [y._node() for y in leaves_of(node.op.define(*rows, **node.attrs))]
    graph, further = trace.graph(outputs)
    results = on_all_rows(graph, [*operands, *further], trace.paused)
    return results if node.parts else results[0]


def _row_by_row(op: Op, mapped: Mapped, operands: list[Tensor], attrs: dict[str, Any]) -> Any:
    """For a user's op with no rule. Its definition would not do, as its gradient may differ."""
    pairs = list(zip(operands, mapped, strict=True))
    results = [
        apply(op, [x[row] if has_rows else x for x, has_rows in pairs], attrs)
        for row in range(count_rows(mapped, operands))
    ]
    if isinstance(results[0], tuple):
        return [stack(part) for part in zip(*results, strict=True)]
    return stack(results)


def _constant(node: Node) -> Tensor:
    if MODE.get().trace is None:
        return wrap(compute(node, []))
    return symbolic_constant(node.attrs["value"], node.shape, node.dtype, node.device)


def _is_plain(x: Tensor) -> bool:
    return MODE.get().trace is None and not x._storage.tracked


def _as_number(x: Tensor) -> Tensor:
    """Only a traced Python float can be on the host and meet a tensor on a GPU."""
    return symbolic(x._node(), Number)
