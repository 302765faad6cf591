"""The backward pass.

Walk the graph from the newest node to the oldest. When a node's turn comes, everything that used it
has had its turn, so its gradient is complete. Its op's rule then hands a share to each input.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Protocol

from nbtensor.autodiff.totals import Totals
from nbtensor.graph.errors import GradientError
from nbtensor.graph.node import Node
from nbtensor.graph.op import OUT, Spec, Value
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import pick, variable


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
    nodes = _between(root, targets)
    wanted = set(nodes)
    totals = Totals(values.zeros, values.in_place)
    totals.add(root, head)
    for node in reversed(nodes):
        g, owned = totals.take(node)
        if g is None:
            continue
        if visit is not None and not node.parts:
            visit(node, g)
        if _is_target(node, targets):
            yield node, g, owned
        elif node.op is pick:
            totals.add_part(node.inputs[0], node.attrs["part"], g)
        else:
            for source, share in _apply_rule(node, g, values, wanted):
                totals.add(source, share, g_is_spare=owned, through_view=node.op.is_view)
            if free and not node.op.is_view:  # a view outlives the pass, and saves nothing
                node.saved, node.freed = None, True


def _apply_rule(
    node: Node, g: Value, values: Values, wanted: set[Node]
) -> list[tuple[Node, Value]]:
    op, inputs = node.op, node.inputs
    shares = []
    known: list[Value] = [*inputs, node]  # a node stands in for a value that is not read
    for wrt, source in enumerate(inputs):
        if source in wanted:
            for position in op.kept(wrt, len(inputs)):
                known[position] = values.recall(node, position)
            shares.append((source, op.vjp(wrt, g, known[OUT], *known[:OUT], **node.attrs)))
    return shares


def _is_target(node: Node, targets: Collection[Node] | None) -> bool:
    if targets is None:
        return node.op is variable and node.attrs["owner"] is not None
    return node in targets


def _between(root: Node, targets: Collection[Node] | None) -> list[Node]:
    """The nodes on some path from a target to `root`, oldest first."""
    first = min((node.number for node in targets), default=0) if targets is not None else 0
    reached: dict[Node, None] = {}
    for node in ancestry([root], lambda node: node.tracked and node.number > first):
        if not node.tracked:
            continue
        if node.freed:
            raise GradientError(
                f"backward() has already passed through the result of {node.op} (shape "
                f"{node.shape}) and freed what it saved. Record the computation again, pass "
                "retain_graph=True to the first backward(), or detach() a tensor that is carried "
                "from one step to the next."
            )
        if _is_target(node, targets) or any(source in reached for source in node.inputs):
            reached[node] = None
    return list(reached)
