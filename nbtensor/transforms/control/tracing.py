"""From a Python function to the body of a loop or a branch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbtensor.arrays.writing import write
from nbtensor.capture.tracing import Trace
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE, Switch, pause
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, apply, assemble, symbolic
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


class BodyTrace(Trace):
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
        super().__init__()
        mode = MODE.get()
        self._name, self._device, self._recording = name, device, mode.recording
        self._outer: Trace = mode.trace or Trace()
        self.defines_graph = self._outer.defines_graph
        self.numbers, self.twins = self._outer.numbers, self._outer.twins
        self._first = self.input((), np.dtype(bool)).number  # older nodes are from outside
        self._arguments = [self._input_for(x, device) for x in arguments]
        self._stand_ins: dict[Storage, Storage] = {}
        self._held: dict[Storage, Node] = {}  # symbolic storages from outside, as they were
        self._paused: set[Node] = set()
        self._drew_in_training = False
        self._ends: list[tuple[list[Node], dict[Storage, Node]]] = []  # results, and writes

    def _input_for(self, like: Any, device: Device) -> Node:
        node = self.input(like.shape, like.dtype, device)
        node.tracked = isinstance(like, Tensor) and like.requires_grad
        return node

    # As a trace

    def made(self, node: Node) -> None:
        if self._recording and not MODE.get().recording and not node.op.is_view:
            self._paused.add(node)
        self._drew_in_training |= node.op is random_key and MODE.get().training
        if not self.defines_graph:  # a static graph has the op as a node, but not what is in it
            self._outer.made(node)

    def placed(self, op: Op, operands: Sequence[Any]) -> Sequence[Any]:
        if not self.defines_graph:
            return operands
        return self._outer.placed(op, [self.stand_in(x) if _is_real(x) else x for x in operands])

    def call(self, function: Any, run: Callable[[], Any]) -> Any:
        return self._outer.call(function, run)

    def with_values(self, tensor: Tensor) -> Tensor:
        return self._outer.with_values(tensor)

    def after_writes(self, results: list[Tensor], drew_in_training: bool) -> list[Tensor]:
        self._drew_in_training |= drew_in_training
        return results

    def setting(self, name: str, read: Callable[[], float], *, nonzero: bool = False) -> Tensor:
        return self._outer.setting(name, read, nonzero=nonzero)

    def backward(self, root: Node, head: Tensor, retain_graph: bool) -> list[tuple[Node, Tensor]]:
        raise refusal(f"it calls backward() inside {self._name}, where only nbt.grad is traced")

    def stand_in(self, tensor: Tensor) -> Tensor:
        storage = tensor._storage
        if storage.buffer is None:
            if storage.current().number < self._first:
                self._held.setdefault(storage, storage.current())
            return tensor
        if storage not in self._stand_ins:
            if storage not in self._sources:
                with Switch(trace=self._outer if self.defines_graph else None):
                    whole = traced_or_self(_whole(storage))  # a static graph may have moved it
                    source = self._sources[storage] = self._input_for(whole, whole.device)
                self.captured[source] = storage
            self._stand_ins[storage] = symbolic(self._sources[storage])._storage
            self._stand_ins[storage].stands_in = True
        return assemble(self._stand_ins[storage], tensor._step, None)

    # Making the op

    @contextmanager
    def running(self) -> Iterator[list[Tensor]]:
        """Inside the block, ops go into the body. It gives the body's arguments."""
        self._stand_ins.clear()
        try:
            with Switch(trace=self, keep=False, probe=None):
                yield [symbolic(node) for node in self._arguments]
        finally:
            changed = [storage for storage, node in self._held.items() if storage.node is not node]
            for storage in changed:
                storage.become(self._held[storage])
        if changed:
            raise refusal(
                f"inside {self._name} it writes to a tensor of shape {changed[0].current().shape} "
                "that was computed outside. Pass that tensor in, and return its new value"
            )

    def writes(self) -> dict[Storage, Node]:
        """The new value of each real tensor that has been written to since `running` began."""
        found = {real: own.current() for real, own in self._stand_ins.items()}
        if any(own.grad is not None or own.fresh for own in self._stand_ins.values()):
            raise refusal(f"it changes a tensor's .grad inside {self._name}")
        return {real: node for real, node in found.items() if node is not self._sources[real]}

    def ends_with(
        self, results: Sequence[Tensor], writes: dict[Storage, Node] | None = None
    ) -> None:
        """Take note of what one body gives, and by default of what it has just written."""
        nodes = [self.stand_in(y)._node() for y in results]
        self._ends.append((nodes, self.writes() if writes is None else writes))

    def call_op(
        self, op: Op, operands: Sequence[Tensor], carries: int = 0, **attrs: Any
    ) -> list[Tensor]:
        """The results of `op` on the bodies. Writes to real tensors happen after it has run."""
        written = list(dict.fromkeys(storage for _, writes in self._ends for storage in writes))
        carried, end = [self._sources[storage] for storage in written], carries + len(written)
        ends = [
            [*ys[:carries], *(new.get(x, self._sources[x]) for x in written), *ys[carries:]]
            for ys, new in self._ends
        ]
        if not ends[0]:
            return []
        own = [*self._arguments[:carries], *carried, *self._arguments[carries:]]
        behind = ancestry((y for ys in ends for y in ys), self._is_inside)
        closed = [node for node in behind if not self._is_inside(node) and node not in own]
        bodies = tuple(self._body([*own, *closed], ys) for ys in ends)

        flags = int(op is cond)
        given = [*operands[: flags + carries], *map(_whole, written), *operands[flags + carries :]]
        given += [_whole(self.captured[x]) if x in self.captured else symbolic(x) for x in closed]
        given = [x.to(self._device) for x in given]
        if op is scan and MODE.get().trace is not None:
            bodies = (_with_fixed_values_outside(bodies[0], len(own), given),)
        attrs = {"bodies": bodies} if op is cond else {"body": bodies[0], "carries": end, **attrs}
        results = apply(op, given, attrs)
        with pause():
            for storage, value in zip(written, results[carries:end], strict=True):
                write(_whole(storage), value.to(self._sources[storage].device))
        kept = [*results[:carries], *results[end:]]
        return self._outer.after_writes(kept, self._drew_in_training) if written else kept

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
        if node in self._paused and inputs and node.op is not detach and node.dtype.kind in "fc":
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


def _whole(storage: Storage) -> Tensor:
    return assemble(storage, None, storage.buffer)


def _moved(node: Node, device: Device) -> Node:
    if node.device is device:
        return node
    return _after(node, to_device, {"source": node.device, "device": device}, device)


def _after(source: Node, op: Op, attrs: dict[str, Any], device: Device) -> Node:
    node = make_node(op, (source,), attrs, device=device)
    node.scope, node.calls = source.scope, source.calls
    return node
