"""The backward pass.

Walk the graph from the newest node to the oldest. When a node's turn comes, everything that used it
has had its turn, so its gradient is complete. Its op's rule then hands a share to each input.
"""

from collections.abc import Callable, Collection, Iterator
from operator import attrgetter
from typing import Protocol

from nbtensor.autodiff.totals import Totals
from nbtensor.graph.errors import GradientError
from nbtensor.graph.node import Node
from nbtensor.graph.op import Spec, Value
from nbtensor.ops.sources import pick, variable

_NUMBER = attrgetter("number")


class Values(Protocol):
    """What the rules run on: bare arrays, or tensors if the gradient is to be a graph too."""

    in_place: bool  # whether a sum may be updated where it lies

    def recall(self, node: Node, position: int) -> Value:
        """The value that this input (or OUT) had when `node` was computed."""

    def zeros(self, spec: Spec, like: Node) -> Value:
        """Zeros on the device of the node `like`."""


def backpropagate(
    root: Node,
    head: Value,
    values: Values,
    *,
    targets: Collection[Node] | None = None,
    free: bool = False,
    visit: Callable[[Node, Value], None] | None = None,
) -> Iterator[tuple[Node, Value, bool]]:
    """Yield (variable, gradient, whether nothing else refers to that gradient).

    Args:
        root: The node to differentiate.
        head: The gradient of `root` itself.
        values: Supplies the values that the rules read.
        targets: The variables wanted. None means all that have an owner.
        free: Drop each node's saved arrays once they have been used.
        visit: Is shown every node's finished gradient.
    """
    route = _route(root, targets)
    totals = Totals(values.zeros, values.in_place)
    totals.add(root, head)
    for node, wrts in reversed(route.items()):
        g, owned = totals.take(node)
        if g is not None:
            if visit is not None and not node.parts:
                visit(node, g)
            if not wrts:
                yield node, g, owned
                continue
            if node.op is pick:
                totals.add_part(node.inputs[0], node.attrs["part"], g)
                continue
            _hand_on(node, wrts, g, owned, values, totals)
        if free and wrts and not node.op.is_view:  # a view outlives the pass, and saves nothing
            node.saved, node.freed = None, True


def _hand_on(
    node: Node, wrts: list[int], g: Value, owned: bool, values: Values, totals: Totals
) -> None:
    """Apply the node's rule to its gradient `g`, and give the inputs `wrts` their shares."""
    op, inputs = node.op, node.inputs
    known: list[Value] = [g, node, *inputs]  # a node stands in for a value that is not read
    if op.saves:
        for wrt in wrts:
            for position in op.kept(wrt, len(inputs)):
                if type(known[position + 2]) is Node:
                    known[position + 2] = values.recall(node, position)
    shares = op.vjps(wrts, known, node.attrs)
    for place, wrt in enumerate(wrts):
        if shares[place] is not None:
            totals.add(inputs[wrt], shares[place], owned, op.is_view)


def _route(root: Node, targets: Collection[Node] | None) -> dict[Node, list[int]]:
    """The nodes between the targets and `root`, oldest first, each with its inputs among them."""
    first = min([node.number for node in targets], default=0) if targets is not None else 0
    route: dict[Node, list[int]] = {}
    for node in _tracked_since(first, root):
        if node.op is variable:
            owned = node.attrs["owner"] is not None
            if owned if targets is None else node in targets:
                route[node] = []
                continue
            if owned:  # attach_grad() has cut off its past
                continue
        wrts = []
        for wrt, source in enumerate(node.inputs):
            if source in route:
                wrts.append(wrt)
        if wrts:
            if node.freed:
                raise _freed(node)
            route[node] = wrts
    return route


def _tracked_since(first: int, root: Node) -> list[Node]:
    """The tracked nodes that lead to `root`, from number `first` on, oldest first."""
    found = [root] if root.tracked else []
    seen = set(found)
    for node in found:  # which grows as it is walked
        for source in node.inputs:
            if source.tracked and source not in seen and source.number >= first:
                seen.add(source)
                found.append(source)
    found.sort(key=_NUMBER)
    return found


def _freed(node: Node) -> GradientError:
    return GradientError(
        f"backward() has already passed through the result of {node.op} (shape {node.shape}) and "
        "freed what it saved. Record the computation again, pass retain_graph=True to the first "
        "backward(), or detach() a tensor that is carried from one step to the next."
    )
