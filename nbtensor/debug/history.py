"""All that can still be known about a recorded computation. Looking changes nothing."""

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from nbtensor.core import on_cpu
from nbtensor.core.backward import backpropagate, conjugate_values, is_end, route_from
from nbtensor.core.generator import preserved
from nbtensor.core.modes import pause
from nbtensor.graph.devices import CPU, Array, copied, move, using
from nbtensor.graph.node import Node
from nbtensor.graph.op import OUT, Spec
from nbtensor.graph.subgraph import compute
from nbtensor.graph.walk import ancestry
from nbtensor.ops.reductions import sum_to
from nbtensor.ops.slicing import ExceptAt, OnlyAt
from nbtensor.ops.sources import constant, pick


@contextmanager
def quietly() -> Iterator[None]:
    """Run rules with no warning, nothing recorded and no random number used up."""
    with np.errstate(all="ignore"), pause(), preserved():
        yield


class History:
    """The nodes behind `roots`, with their values and the gradient of the first root.

    Before `backward()`, the gradients come from a pass of its own, which touches no `.grad`.
    After it they are what that pass gave, whatever has become of `.grad` since. A value or a
    gradient that cannot be had is absent.
    Use it inside `quietly()`.

    Args:
        roots: The nodes of the results.
        held: Values that tensors still hold, whether or not the graph does.
    """

    in_place = True  # with `recall` and `zeros`, this is what `backpropagate` asks of its values

    def __init__(self, roots: Sequence[Node], held: Mapping[Node, Array]) -> None:
        self.roots, self.root = roots, roots[0]
        self.nodes = ancestry(roots)
        self.values: dict[Node, Any] = {}
        self.gradients: dict[Node, Array] = {}
        self.reached = route_from(self.root)  # the nodes that the gradient flows through
        self.ran_backward = self.root.gradients is not None
        self._picks: dict[Node, list[Node]] = {}
        self._originals: dict[Node, Node] = {}
        self._gather_values(held)
        if self.ran_backward:
            self._gather_gradients()
        if self._lacks_gradients():
            self._differentiate(thaw=not self.ran_backward and any(n.freed for n in self.nodes))

    @property
    def lacks_leaf_gradients(self) -> bool:
        return any(is_end(node) and node not in self.gradients for node in self.reached)

    def recompute(self) -> None:
        """Work out again what was freed, as far as the inputs are still as they were."""
        self.recompute_values()
        if self._lacks_gradients():
            self._differentiate(thaw=True)

    def recompute_values(self) -> None:
        for node in self.nodes:
            if node not in self.values and (value := _computed(node, self.values)) is not None:
                self.values[node] = value

    def picks(self, node: Node) -> list[Node]:
        """The outputs of a node that has several, as far as the gradient flows through them."""
        return [each for each in self._picks.get(node, ()) if each in self.reached]

    def shares(self, node: Node, wrts: list[int]) -> list[Any] | None:
        """What `node` hands back to its inputs `wrts`: arrays, or `OnlyAt`. None if not known."""
        g = self.upstream(node)
        if g is None or node.op is pick:
            return None
        known = [g, node, *node.inputs]
        try:
            self.recall(node, wrts, known)
            with using(node.device):
                if node.dtype.kind == "c":
                    conjugate_values(node.op, known)
                found = node.op.vjps(wrts, known, node.attrs)
        except Exception:  # a value was freed, or a user's rule was, or it fails
            return None
        with using(node.inputs[0].device):
            return [_fitted(s, node.inputs[wrt]) for wrt, s in zip(wrts, found, strict=True)]

    def upstream(self, node: Node) -> Any:
        """The gradient of `node`, which is a list if it has several outputs. None if not known."""
        if not node.parts:
            return self.gradients.get(node)
        picks = self.picks(node)
        if not picks or any(each not in self.gradients for each in picks):
            return None
        parts = [self.zeros(spec, node) for spec in node.parts]
        with using(node.device):
            for each in picks:
                parts[each.attrs["part"]] += self.gradients[each]
        return parts

    def recall(self, node: Node, wrts: list[int], known: list[Any]) -> None:
        node = self._originals.get(node, node)
        for wrt in wrts if node.op.saves else ():
            for position in node.op.kept(wrt, len(node.inputs)):
                source = node if position == OUT else node.inputs[position]
                known[position + 2] = self.values[source]

    def zeros(self, spec: Spec, like: Node) -> Array:
        return move(np.zeros(spec.shape, spec.dtype), like.device)

    def _gather_values(self, held: Mapping[Node, Array]) -> None:
        values = self.values
        doubtful: dict[Node, list[Array]] = {}
        for node in self.nodes:
            value = held.get(node, node.value)
            if value is None and node.retained:
                value = node.retained()
            if not node.inputs and node not in held:
                storage = storage_of(node)
                is_live = storage and storage.node is node and not storage.borrowed
                live = storage.buffer if is_live else None
                if node.attrs.get("shared"):
                    if value is None or live is None or value is live or not _same(value, live):
                        doubtful[node] = [x for x in (value, live) if x is not None]
                        value = None
                elif value is None:
                    value = live
            if value is not None:
                values[node] = value if node.device is CPU else move(value, node.device)
            if node.saved:
                for position, saved in node.saved.items():
                    if (source := node if position == OUT else node.inputs[position]) not in values:
                        values[source] = (
                            saved.array if source.parts else move(saved.array, source.device)
                        )
            if node.op is pick:
                self._picks.setdefault(node.inputs[0], []).append(node)
        if doubtful := {x: found for x, found in doubtful.items() if found and x not in values}:
            first, last = ({x: found[end] for x, found in doubtful.items()} for end in (0, -1))
            values |= self._confirmed(first) or self._confirmed(last)
        for node in self.nodes:
            cheap = node not in values and (node.op.is_view or node.op is pick)
            if cheap and (value := _computed(node, values)) is not None:
                values[node] = value

    def _confirmed(self, guesses: dict[Node, Array]) -> dict[Node, Array]:
        """Those of these values of leaves that lead again to the values that the graph kept.

        Memory that is shared with another library may have been written to unseen.
        """
        trial = ChainMap(dict(guesses), self.values)
        guessed = set(guesses)
        checked: list[Node] = []
        for node in self.nodes:
            depends = not guessed.isdisjoint(node.inputs)
            if (node in trial and not depends) or (value := _computed(node, trial)) is None:
                continue
            if node not in trial or node.parts:
                trial[node] = value
                guessed.update([node] * depends)
            elif _same(value, trial[node]):
                checked += guessed.intersection(node.inputs)
            else:
                return {}
        behind = set(ancestry(checked, guessed.__contains__))
        return {leaf: value for leaf, value in guesses.items() if leaf in behind}

    def _gather_gradients(self) -> None:
        noted = self.root.gradients or {}
        self.gradients = {x: noted[x.number] for x in self.reached if x.number in noted}
        for leaf, loan in getattr(self.root, "delivered", ()):
            if (saved := loan()) is not None:
                self.gradients[leaf] = saved.array

    def _lacks_gradients(self) -> bool:
        return any(node not in self.gradients and not node.parts for node in self.reached)

    def _differentiate(self, *, thaw: bool) -> None:
        root, found = self.root, {}
        # If backward() was given a head gradient, only that one gives the same results again.
        if root not in (self.gradients if self.ran_backward else self.values):
            return
        head = self.gradients.get(root)
        if head is None:
            head = move(np.ones(root.shape, root.dtype), root.device)
        copies = self._thawed() if thaw else {}
        ends = {copies.get(node, node) for node in self.reached if is_end(node)}

        def note(node: Node, g: Array) -> None:
            found[self._originals.get(node, node)] = g if is_end(node) else g.copy()

        with suppress(Exception):  # at a freed value, or in a user's rule: keep what came before
            backpropagate(copies.get(root, root), copied(head), self, targets=ends, visit=note)
        self.gradients = found | self.gradients

    def _thawed(self) -> dict[Node, Node]:
        """Copies of the nodes that do not count as freed."""
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            twin = copies[node] = copy.copy(node)
            twin.inputs, twin.freed = tuple(copies[source] for source in node.inputs), False
            self._originals[twin] = node
        return copies


def _computed(node: Node, values: Mapping[Node, Any]) -> Any:
    """The value of `node` from those of its inputs; None if it cannot be had."""
    if not node.op.repeatable or not (node.inputs or node.op is constant):
        return None
    if all(x in values for x in node.inputs):
        inputs = [values[x] for x in node.inputs]
        if node.compiled and (out := on_cpu.by_program(node.op, inputs, node.attrs)) is not None:
            return out  # NumPy would round otherwise, and so seem to have had other inputs
        # A size may be a symbol, or the op the one that failed.
        with suppress(TypeError, ValueError, IndexError):
            return compute(node, inputs)
    return None


def _same(a: Array, b: Array) -> bool:
    return np.array_equal(move(a, CPU), move(b, CPU), equal_nan=True)


def storage_of(node: Node) -> Any:
    """The storage of a leaf, if it is still alive."""
    owner = None if node.inputs else node.attrs.get("owner")
    return owner and owner()


def _fitted(share: Any, source: Node) -> Any:
    if type(share) is OnlyAt:
        return share
    if type(share) is ExceptAt:
        key, share = share.key, share.g.copy()
        share[key] = 0
    return share if share.shape == source.shape else sum_to(share, source.shape)
