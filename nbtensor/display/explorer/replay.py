"""Computing a graph's values and gradients again, so that a view need not keep them all.

A replay runs the recorded operations, not the user's code. Random numbers are operations on a
recorded key, so they come out the same. Large weights are borrowed: their storage hands over a copy
just before it is written to.
"""

import weakref
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.backward import backpropagate, is_end
from nbtensor.debug.history import History, quietly, storage_of
from nbtensor.graph.devices import Array, copied, move
from nbtensor.graph.node import Node, Saved
from nbtensor.ops.slicing import OnlyAt

WARM_BYTES = 512 * 2**20  # a larger pass is not kept from one click to the next

_warm: "weakref.WeakSet[Replay]" = weakref.WeakSet()  # at most one


class Target(NamedTuple):
    """One element of one node, whose gradients are wanted in place of the result's."""

    number: int
    at: tuple[int, ...]


class Replay:
    """Nodes are known by their numbers. It starts with the values of `history`, until `cool`."""

    def __init__(self, history: History) -> None:
        self._nodes: dict[int, Node] = {}
        self._sources: dict[Node, Saved] = {}
        self._weights: set[Node] = set()  # with their views; their gradients are made one by one
        known: set[Node] = set()
        for node in history.nodes:
            twin = self._nodes[node.number] = node.with_inputs(
                [self._nodes[source.number] for source in node.inputs]
            )
            twin.number, twin.tracked = node.number, node.tracked
            if node.inputs and node.op.repeatable and known.issuperset(node.inputs):
                known.add(node)
            elif node in history.values:
                known.add(node)
                self._sources[twin] = _borrowed(node, history.values[node])
            is_weight = is_end(node) and node.attrs.get("owner") is not None
            if is_weight or (node.op.is_view and twin.inputs[0] in self._weights):
                self._weights.add(twin)
        self._roots = [self._nodes[root.number] for root in history.roots]
        head = history.gradients.get(history.root) if history.ran_backward else None
        self._head = None if head is None else copied(head)
        self.has_values = all(node in known or node.parts for node in history.nodes)
        # A user's own gradient rule may not answer a second time.
        self.is_exact = self.has_values and all(
            node.op.repeatable for node in history.nodes if node.inputs
        )
        self._history: History | None = None
        self._gradients: tuple[Target | None, dict[Node, Array]] | None = None
        self._latest: tuple[object, Array | None] | None = None  # the gradient of one weight
        self._begin().values |= {self._nodes[n.number]: x for n, x in history.values.items()}

    @property
    def nbytes(self) -> int:
        """What it alone keeps alive. A weight that the model still has costs nothing."""
        return sum(
            _size(saved.array)
            for node, saved in self._sources.items()
            if not ((storage := storage_of(node)) and storage.buffer is saved.array)
        )

    def value(self, number: int) -> Array:
        node = self._nodes[number]
        return self._sources[node].array if node in self._sources else self._forward().values[node]

    def gradient(self, number: int, target: Target | None = None) -> Array | None:
        """None if no gradient reaches that node."""
        node = self._nodes[number]
        if node not in self._weights:
            return self._inner_gradients(target).get(node)
        if self._latest is None or self._latest[0] != (node, target):
            self._latest = (node, target), self._backward(target, [node]).get(node)
        return self._latest[1]

    def share(self, number: int, wrt: int) -> Array:
        """What a node hands back to one of its inputs."""
        history, node = self._forward(), self._nodes[number]
        inner = node not in self._weights
        history.gradients = self._inner_gradients(None) if inner else self._backward(None, [node])
        with quietly():
            shares = history.shares(node, [wrt])
        history.gradients = {}
        assert shares is not None
        found: Array = shares[0].g if type(shares[0]) is OnlyAt else shares[0]
        return found

    def cool(self, above: int = -1) -> None:
        """Let go of what was computed, if that is more than `above` bytes."""
        values = self._history.values if self._history else {}
        if 2 * sum(_size(x) for n, x in values.items() if n.inputs and not n.op.is_view) > above:
            self._history = self._gradients = self._latest = None

    def _begin(self) -> History:
        for other in list(_warm):
            other.cool()
        _warm.clear()
        _warm.add(self)
        self._is_complete = False
        with quietly():
            self._history = History(self._roots, {n: x.array for n, x in self._sources.items()})
        return self._history

    def _forward(self) -> History:
        history = self._history
        # After a write to a weight, the pass may hold views of the buffer that has changed.
        if history is None or any(
            history.values[node] is not saved.array
            for node, saved in self._sources.items()
            if not isinstance(saved, _Copy)
        ):
            history = self._begin()
        if not self._is_complete:
            with quietly():
                history.recompute_values()
            self._is_complete = True
        return history

    def _inner_gradients(self, target: Target | None) -> dict[Node, Array]:
        if self._gradients is None or self._gradients[0] != target:
            self._gradients = None
            inner = {node for node in self._nodes.values() if node not in self._weights}
            self._gradients = target, self._backward(target, inner)
        return self._gradients[1]

    def _backward(self, target: Target | None, wanted: Collection[Node]) -> dict[Node, Array]:
        history, found = self._forward(), {}
        root = self._nodes[target.number] if target else self._roots[0]
        head: Any = np.full(root.shape, target is None, root.dtype)
        if target:
            head[target.at] = 1
        elif self._head is not None:
            head = copied(self._head)

        def note(node: Node, g: Array) -> None:
            if node in wanted:
                found[node] = g if is_end(node) else g.copy()

        # If a user's rule fails, what came before it is still right.
        with quietly(), suppress(*([] if self.is_exact else [Exception])):
            backpropagate(root, move(head, root.device), history, targets=wanted, visit=note)
        return found


class _Copy(Saved):
    """An array of the replay's own."""


def _borrowed(node: Node, value: Any) -> Saved:
    storage = storage_of(node)
    if storage and storage.buffer is value and not storage.shared:
        loan: Saved = storage.lend(value, None)
        return loan
    if "copy_of" in node.attrs:  # of another library's tensor, so nothing writes to it
        return _Copy(value)
    return _Copy(tuple(map(copied, value)) if type(value) is tuple else copied(value))


def _size(value: Any) -> int:
    return sum(map(_size, value)) if type(value) is tuple else int(value.nbytes)
