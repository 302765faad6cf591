"""Tracing a function for a transform, which is about to run the graph in another form.

The caller may be eager code, or may itself be traced. Either way the function's own arguments are
new `input` nodes, and all else that it uses becomes a further input of its graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import MODE
from nbtensor.core.recording import current_trace, pick_node
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, assemble, symbolic
from nbtensor.graph.dtypes import bool_
from nbtensor.graph.errors import refusal
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.sizes import Shape
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import variable


class Write(NamedTuple):
    """What the traced function left in a tensor that it did not make."""

    target: Tensor
    node: Node
    is_part: bool  # it wrote to an argument, which has fewer axes than `target`


class NestedTrace(Trace):
    """Leaves all that the caller holds as it was, if `take_writes` is called at the end.

    Attributes:
        paused: The nodes that were made while nothing was being recorded.
    """

    takes_history = True

    def __init__(self) -> None:
        super().__init__()
        self.paused: set[Node] = set()
        self._outer: Any = MODE.get().trace
        if self._outer is not None:
            self.numbers, self.ignored = self._outer.numbers, self._outer.ignored
        self._first = self.input((), bool_).number  # any older node is the caller's
        self._arguments: list[Node] = []
        # The storages whose writes the caller must get: the first node, and the caller's tensor.
        self._watched: dict[Storage, tuple[Node, Tensor]] = {}

    def argument(self, shape: Shape, source: Tensor) -> Tensor:
        """The next input of the graph. It stands for a part of `source` that has this shape."""
        self._arguments.append(node := self.input(shape, source.dtype, source.device))
        tensor = symbolic(node)
        self._watch(tensor._storage, source)
        return tensor

    def stand_in(self, tensor: Tensor) -> Tensor:
        own = super().stand_in(tensor)
        storage, outside = own._storage, tensor._storage
        is_callers = own is not tensor or storage.current().number < self._first
        if is_callers and storage not in self._watched:  # every write comes by here first
            self._watch(storage, assemble(outside, None, outside.buffer))
        return own

    def _watch(self, storage: Storage, source: Tensor) -> None:
        may_differ = self._outer is not None and source.dtype.kind in "fc"
        seen = self._outer.stand_in(source) if may_differ else source
        if seen._storage.tracked and not storage.tracked:
            node = storage.current()
            attrs = {"shape": node.shape, "dtype": node.dtype, "name": None, "owner": None}
            node = make_node(variable, (node,), attrs, device=node.device)
            node.tracked = True
            storage.become(node)
        self._watched[storage] = storage.current(), source

    def made(self, node: Node) -> None:
        if not MODE.get().recording:
            self.paused.add(node)

    def setting(self, name: str, read: Callable[[], float], *, nonzero: bool = False) -> Tensor:
        raise refusal("it steps an optimiser")

    def backward(self, root: Node, head: Tensor, retain_graph: bool) -> list[tuple[Node, Tensor]]:
        found = super().backward(root, head, retain_graph)
        outside = {node for node, _ in self._watched.values()}
        if any(leaf in outside or leaf.number < self._first for leaf, _ in found):
            raise refusal("it calls backward() through a tensor from outside")
        return found

    def take_writes(self) -> list[Write]:
        """The writes to the caller's tensors, which are undone."""
        writes = []
        for storage, (before, target) in self._watched.items():
            node = storage.current()
            while node is not before and node.op is variable:  # attaching changes no value
                node = node.inputs[0]
            if node is not before:
                writes.append(Write(target, node, before.ndim < target.ndim))
                storage.node, storage.tracked = before, before.tracked
        return writes

    def graph(self, outputs: Sequence[Node]) -> tuple[Subgraph, list[Any]]:
        """The graph from the arguments and further inputs, and the caller's values for those."""
        further: dict[Node, Any] = {}
        for node in ancestry(outputs, lambda node: node.number > self._first):
            if (storage := self.captured.get(node)) is not None:
                further[node] = assemble(storage, None, storage.buffer)
            elif node.number < self._first:
                current_trace()  # which refuses a node that is left over from an earlier trace
                parts = [symbolic(pick_node(node, part)) for part in range(len(node.parts))]
                further[node] = parts or symbolic(node)
        return Subgraph([*self._arguments, *further], outputs), list(further.values())
