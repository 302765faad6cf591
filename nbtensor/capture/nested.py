"""Tracing a function for `vmap`, a loop or a branch, which is about to run it in another form.

The caller may be eager code, or may itself be traced. Either way the function's own arguments are
new `input` nodes, and all else that it uses becomes a further input of its graph.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import MODE, Switch
from nbtensor.core.recording import current_trace, pick_node
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, assemble, symbolic
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import bool_
from nbtensor.graph.errors import refusal
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import variable


class Write(NamedTuple):
    """What the traced function left in a tensor that it did not make."""

    target: Tensor
    node: Node
    is_part: bool  # it wrote to an argument, which has fewer axes than `target`


class NestedTrace(Trace):
    """Leaves all that the caller holds as it was, and tells what the function did to it.

    Args:
        name: Of the user's call, for messages.

    Attributes:
        paused: The nodes that were made while nothing was being recorded.
        writes: Those to the caller's tensors in the latest `running` block, which were undone.
    """

    takes_history = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.paused: set[Node] = set()
        self.writes: list[Write] = []
        self._name = name
        self._outer: Any = MODE.get().trace
        if (outer := self._outer) is not None:
            self.numbers, self.ignored, self.twins = outer.numbers, outer.ignored, outer.twins
        self._first = self.input((), bool_).number  # any older node is the caller's
        self._arguments: list[Node] = []
        # The storages whose writes the caller must get: the first node, and the caller's tensor.
        self._watched: dict[Storage, tuple[Node, Tensor]] = {}

    def argument(self, like: Any, device: Device, whole: Tensor | None = None) -> Tensor:
        """The next input of the graph. If it is a part of `whole`, a write to it goes there."""
        self._arguments.append(node := self.input(like.shape, like.dtype, device))
        tensor = symbolic(node)
        if whole is not None:
            self._watch(tensor._storage, whole)
        return tensor

    @contextmanager
    def running(self) -> Iterator[Any]:
        """Inside the block, ops go into this trace."""
        try:
            with Switch(trace=self, keep=False, probe=None):
                yield
        finally:
            self.writes = self.writes_so_far()
            for storage in (each.target._storage for each in self.writes):
                if storage in self._watched:  # it is symbolic, so nothing stood in for it
                    storage.become(self._watched[storage][0])
        if self.gradients_left():
            raise refusal(f"it changes a tensor's .grad inside {self._name}")

    def stand_in(self, tensor: Tensor) -> Tensor:
        own = super().stand_in(tensor)
        storage, outside = own._storage, tensor._storage
        is_callers = own is not tensor or storage.current().number < self._first
        if is_callers and storage not in self._watched:  # every write comes by here first
            self._watch(storage, whole_of(outside))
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

    def old_gradient(self, storage: Storage) -> Tensor | None:
        with Switch(trace=self._outer):  # which may have given it another
            found = whole_of(storage).grad
        return None if found is None else symbolic(self.stand_in(found)._node())

    def made(self, node: Node) -> None:
        if not MODE.get().recording:
            self.paused.add(node)

    def setting(self, name: str, read: Callable[[], float], *, nonzero: bool = False) -> Tensor:
        raise refusal(f"it steps an optimiser inside {self._name}")

    def backward(self, root: Node, head: Tensor, retain_graph: bool) -> list[tuple[Node, Tensor]]:
        found = super().backward(root, head, retain_graph)
        outside = {node for node, _ in self._watched.values()}
        if any(leaf in outside or leaf.number < self._first for leaf, _ in found):
            raise refusal(
                f"it calls backward() inside {self._name} through a tensor from outside, which "
                "only nbt.grad can do there"
            )
        return found

    def writes_so_far(self) -> list[Write]:
        writes = []
        for storage, (before, target) in self._watched.items():
            node = storage.current()
            while node is not before and node.op is variable:  # attaching changes no value
                node = node.inputs[0]
            if node is not before:
                writes.append(Write(target, node, before.ndim < target.ndim))
        return writes

    def graph(self, outputs: Sequence[Node]) -> tuple[Subgraph, list[Any]]:
        """The graph from the arguments and further inputs, and the caller's values for those."""
        further: dict[Node, Any] = {}
        for node in ancestry(outputs, lambda node: node.number > self._first):
            if (storage := self.captured.get(node)) is not None:
                further[node] = whole_of(storage)
            elif node.number < self._first:
                current_trace()  # which refuses a node that is left over from an earlier trace
                parts = [symbolic(pick_node(node, part)) for part in range(len(node.parts))]
                further[node] = parts or symbolic(node)
        return Subgraph([*self._arguments, *further], outputs), list(further.values())


def whole_of(storage: Storage) -> Tensor:
    return assemble(storage, None, storage.buffer)
