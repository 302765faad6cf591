"""From a Python function to the body of a loop or a branch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbtensor.arrays.writing import write
from nbtensor.capture.nested import NestedTrace, Write, whole_of
from nbtensor.capture.tracing import Trace
from nbtensor.core.backward import route_from
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE, pause
from nbtensor.core.tensor import Tensor, apply, symbolic
from nbtensor.graph.devices import Device
from nbtensor.graph.errors import refusal
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Op
from nbtensor.graph.subgraph import Subgraph, cut_out, depending_on, input_like
from nbtensor.graph.walk import ancestry, interpret, upstream
from nbtensor.ops.control import cond, scan
from nbtensor.ops.logic import detach
from nbtensor.ops.movement import to_device
from nbtensor.ops.random import random_key
from nbtensor.ops.sources import constant, input_, pick, variable


class BodyTrace(NestedTrace):
    """Traces one body, or each branch in turn, inside whatever trace is running.

        trace = BodyTrace("scan", arguments, device)
        with trace.running() as inside:
            trace.ends_with(step(*inside))
        results = trace.call_op(scan, operands, carries=1, ...)

    Args:
        name: Of the user's call, for messages.
        arguments: Tensors with the shapes and dtypes that the body takes.
        device: Where the op runs. What the body uses from elsewhere is moved there and back.
    """

    def __init__(self, name: str, arguments: Sequence[Any], device: Device) -> None:
        super().__init__(name)
        self._device, self._recording = device, MODE.get().recording
        self._around: Trace = self._outer or Trace()
        self.defines_graph = self._around.defines_graph
        for x in arguments:
            self.argument(x, device)._node().tracked = isinstance(x, Tensor) and x.requires_grad
        self._drew_in_training = False
        self._ends: list[tuple[list[Node], list[Write]]] = []  # each body's results and writes

    # A static graph has the op as a node, but not what is in it.

    def made(self, node: Node) -> None:
        super().made(node)
        self._drew_in_training |= node.op is random_key and MODE.get().training
        if not self.defines_graph:
            self._around.made(node)

    def placed(self, op: Op, operands: Sequence[Any]) -> Sequence[Any]:
        if not self.defines_graph:
            return operands
        return self._around.placed(op, [self.stand_in(x) if _is_real(x) else x for x in operands])

    def call(self, function: Any, run: Callable[[], Any]) -> Any:
        return self._around.call(function, run)

    def with_values(self, tensor: Tensor) -> Tensor:
        return self._around.with_values(tensor)

    def after_writes(self, results: list[Tensor], drew_in_training: bool) -> list[Tensor]:
        self._drew_in_training |= drew_in_training
        return results

    def stand_in(self, tensor: Tensor) -> Tensor:
        if self.defines_graph and _is_real(tensor) and tensor._storage not in self._sources:
            whole = self._around.stand_in(whole_of(tensor._storage))  # the graph may have moved it
            source = self._sources[tensor._storage] = self.input(
                whole.shape, whole.dtype, whole.device
            )
            self.captured[source] = tensor._storage
        return super().stand_in(tensor)

    # Making the op

    @contextmanager
    def running(self) -> Iterator[list[Tensor]]:
        """Inside the block, ops go into the body. It gives the body's arguments."""
        self.restart()
        self._watched.clear()
        with super().running():
            yield [symbolic(node) for node in self._arguments]
        for target, node, _ in self.writes:
            if not _is_real(target):
                raise refusal(
                    f"inside {self._name} it writes to a tensor of shape {node.shape} that was "
                    "computed outside. Pass that tensor in, and return its new value"
                )

    def ends_with(self, results: Sequence[Tensor], writes: list[Write] | None = None) -> None:
        """Take note of what one body gives, and by default of what it has just written."""
        nodes = [self.stand_in(y)._node() for y in results]
        self._ends.append((nodes, self.writes_so_far() if writes is None else writes))

    def reads_smoothly(self, y: Tensor, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The caller's tensors that a gradient would reach from `y`, given the body's arguments."""
        route = route_from(y._node())
        route.update(node.inputs[0] for node in list(route) if node.op is variable and node.inputs)
        outside = [*zip(self._arguments, arguments, strict=True)]
        outside += [(node, whole_of(storage)) for node, storage in self.captured.items()]
        return [x for node, x in outside if node in route]

    def call_op(
        self, op: Op, operands: Sequence[Tensor], carries: int = 0, **attrs: Any
    ) -> list[Tensor]:
        """The results of `op` on the bodies. Writes to real tensors happen after it has run."""
        changes = [{w.target._storage: w.node for w in writes} for _, writes in self._ends]
        written = list(dict.fromkeys(storage for new in changes for storage in new))
        carried, end = [self._sources[storage] for storage in written], carries + len(written)
        ends = [
            [*ys[:carries], *(new.get(x, self._sources[x]) for x in written), *ys[carries:]]
            for (ys, _), new in zip(self._ends, changes, strict=True)
        ]
        if not ends[0]:
            return []
        own = [*self._arguments[:carries], *carried, *self._arguments[carries:]]
        behind = ancestry((y for ys in ends for y in ys), self._is_inside)
        closed = [node for node in behind if not self._is_inside(node) and node not in own]
        bodies = tuple(self._body([*own, *closed], ys) for ys in ends)

        flags = int(op is cond)
        given = [
            *operands[: flags + carries],
            *map(whole_of, written),
            *operands[flags + carries :],
        ]
        given += [whole_of(self.captured[x]) if x in self.captured else symbolic(x) for x in closed]
        given = [x.to(self._device) for x in given]
        if op is scan and MODE.get().trace is not None:
            bodies = (_with_fixed_values_outside(bodies[0], len(own), given),)
        attrs = {"bodies": bodies} if op is cond else {"body": bodies[0], "carries": end, **attrs}
        results = apply(op, given, attrs)
        with pause():
            for storage, value in zip(written, results[carries:end], strict=True):
                write(whole_of(storage), value.to(self._sources[storage].device))
        kept = [*results[:carries], *results[end:]]
        return self._around.after_writes(kept, self._drew_in_training) if written else kept

    def _is_inside(self, node: Node) -> bool:
        """A number from outside is copied in, so that the compiler sees it there."""
        is_number = node.op is constant and np.ndim(node.attrs["value"]) == 0
        return is_number or (node.number > self._first and node.op is not input_)

    def _body(self, sources: list[Node], results: list[Node]) -> Subgraph:
        inputs = [input_like(node, self._device) for node in sources]
        known = {old: _moved(new, old.device) for old, new in zip(sources, inputs, strict=True)}
        outputs = interpret(results, self._copied, known)
        return Subgraph(inputs, [_moved(node, self._device) for node in outputs])

    def _copied(self, node: Node, inputs: list[Node]) -> Node:
        """A body says in ops alone where a gradient goes, so that any rewriting keeps that."""
        if node.op is variable:
            return inputs[0]
        copy = node.with_inputs(inputs)
        stops = self._recording and node in self.paused and not node.op.is_view
        if stops and inputs and node.op is not detach and node.dtype.kind in "fc":
            return _after(copy, detach, {}, node.device)
        return copy


def _with_fixed_values_outside(body: Subgraph, changing: int, operands: list[Tensor]) -> Subgraph:
    """Compute what no turn changes, such as a masked weight, before the loop. It joins `operands`.

    Its gradient is then added up over the turns first, and goes further back only once.
    """
    mode, device = MODE.get(), body.outputs[0].device
    varying = depending_on(body.inputs[:changing], body.nodes)
    computed = depending_on(body.inputs[changing:], body.nodes) - varying - {*body.inputs}
    fixed = {n for n in computed if not (n.op.is_view or n.parts) and n.device is device}
    inside = upstream(body.outputs, fixed)
    read = {*body.outputs, *(source for node in inside for source in node.inputs)}
    moved = [node for node in body.nodes if node in fixed and node in read]

    def outside(node: Node, inputs: list[Node]) -> Node:
        copy = node.with_inputs(inputs)
        flows = mode.recording and (node.op.differentiable or node.op is pick)
        smooth = bool(node.parts) or node.dtype.kind in "fc"
        copy.tracked = flows and smooth and any(source.tracked for source in inputs)
        mode.trace.made(copy)  # type: ignore[union-attr]
        return copy

    known = {x: traced_or_self(y)._node() for x, y in zip(body.inputs, operands, strict=True)}
    operands += map(symbolic, interpret(moved, outside, known))
    return cut_out([*body.inputs, *moved], body.outputs) if moved else body


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value._data is not None


def _moved(node: Node, device: Device) -> Node:
    if node.device is device:
        return node
    return _after(node, to_device, {"source": node.device, "device": device}, device)


def _after(source: Node, op: Op, attrs: dict[str, Any], device: Device) -> Node:
    node = make_node(op, (source,), attrs, device=device)
    node.scope, node.calls = source.scope, source.calls
    return node
