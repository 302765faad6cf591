"""The backward pass.

Walk the graph from the newest node to the oldest. When a node's turn comes, everything that used it
has had its turn, so its gradient is complete. Its op's rule then hands a share to each input:

    totals[root] = head
    for node in newest_first(root):
        g = totals.pop(node)
        for wrt, source in enumerate(node.inputs):
            totals[source] += node.op.vjp(wrt, g, node, *node.inputs)

That is all of the mathematics. The rest passes over inputs that need no gradient, frees memory, and
serves ops with several outputs. As usual, `wrt` is short for "with respect to".
"""

from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Protocol

from nbtensor.core.totals import Totals
from nbtensor.graph.devices import CPU, switch_to, switches_devices
from nbtensor.graph.errors import GradientError
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.op import Spec, Value
from nbtensor.graph.sizes import comparing_formulas
from nbtensor.ops.movement import to_device
from nbtensor.ops.sources import pick, variable

_NUMBER = attrgetter("number")


class Values(Protocol):
    """What the rules run on: bare arrays, or tensors if the gradient is to be a graph too."""

    in_place: bool  # whether a sum may be updated where it lies

    def recall(self, node: Node, wrts: list[int], known: list[Value]) -> None:
        """Fill into `known`, [g, out, *inputs], the values that the gradients of `wrts` read."""

    def zeros(self, spec: Spec, like: Node) -> Value:
        """Zeros on the device of the node `like`."""


@switches_devices
@comparing_formulas
def backpropagate(
    root: Node,
    head: Value,
    values: Values,
    *,
    targets: Collection[Node] | None = None,
    free: bool = False,
    lenient: bool = False,
    notes: dict[int, Value] | None = None,
    visit: Callable[[Node, Value], None] | None = None,
) -> list[tuple[Node, Value, bool]]:
    """For each variable reached: (variable, gradient, whether nothing else refers to it).

    Without `targets`, the same for each node on the way that has a `retainer`.

    Args:
        root: The node to differentiate.
        head: The gradient of `root` itself.
        values: Supplies the values that the rules read.
        targets: The variables wanted. None means all.
        free: Drop each node's saved arrays once they have been used.
        lenient: Take a result that an earlier pass has freed for a constant, and do not raise.
        notes: Receives, by node number, the gradients that a picture of the graph would show.
        visit: Is shown every node's finished gradient. Give this or `notes`.
    """
    route = route_from(root, 0, lenient) if targets is None else _route_to(targets, root)
    totals = Totals(values.zeros, values.in_place)
    totals.add(root, head)
    reached = []
    for node in sorted(route, key=_NUMBER, reverse=True):
        op, inputs = node.op, node.inputs
        if node.device is not CPU:
            switch_to(node.device)

        # The node's own gradient is complete.
        g, owned = totals.pop(node), node in totals.owned
        if node.parts:
            g = totals.with_zeros(node, g)
        elif notes is not None and (g.size <= TINY or root.keep):
            notes[node.number] = g if g.base is None and not owned else g.copy()
        elif visit is not None:
            visit(node, g)

        # It has arrived, or it goes on to the inputs.
        if op is variable and (is_end(node) or inputs[0] not in route):
            reached.append((node, g, owned))
            continue
        if node.retainer is not None and targets is None:
            owned = False
            reached.append((node, g, owned))
        if op is pick:
            totals.add_part(inputs[0], node.attrs["part"], g)
        elif node.freed:
            raise _freed(node)
        else:
            wrts = []  # the inputs that get a share
            for wrt, source in enumerate(inputs):
                if source in route:
                    wrts.append(wrt)
            known = [g, node, *inputs]  # a node stands in for a value that is not read
            if op.saves:
                values.recall(node, wrts, known)
            shares = op.vjps(wrts, known, node.attrs) if wrts else []
            if op is to_device:
                switch_to(inputs[0].device)
            for place, wrt in enumerate(wrts):
                totals.add(inputs[wrt], shares[place], owned, op)
            if free and not op.is_view:  # a view outlives the pass, and saves nothing
                node.saved, node.freed = None, True
                if not op.built_in:
                    op.release()
    return reached


def is_end(node: Node) -> bool:
    """Whether the gradient stops here: at a variable with no past, or one that is attached.

    A variable of `grad` keeps its past, for a `grad` further out.
    """
    return node.op is variable and (not node.inputs or node.attrs["owner"] is not None)


def is_spent(node: Node) -> bool:
    """Whether a backward pass has freed this result, or the one that it is a view or part of."""
    while node.op.is_view or node.op is pick:
        node = node.inputs[0]
    return node.freed


def route_from(root: Node, first: int = 0, lenient: bool = False) -> set[Node]:
    """The tracked nodes that lead to `root`, back to the one numbered `first`."""
    waiting = [root] if root.tracked else []
    route = set(waiting)
    for node in waiting:  # which grows as it is walked
        if node.inputs and not (node.op is variable and is_end(node)):
            for source in node.inputs:
                if source.tracked and source not in route and source.number >= first:
                    if lenient and source.freed:
                        continue
                    route.add(source)
                    waiting.append(source)
    return route


def _route_to(targets: Collection[Node], root: Node) -> set[Node]:
    """The part of the route from `root` that ends at the targets."""
    route: set[Node] = set()
    for node in sorted(route_from(root, min(map(_NUMBER, targets), default=0)), key=_NUMBER):
        if node in targets or (not route.isdisjoint(node.inputs) and not is_end(node)):
            route.add(node)
    return route


def _freed(node: Node) -> GradientError:
    return GradientError(
        f"backward() has already passed through the result of {node.op} (shape {node.shape}) and "
        "freed what it saved. Record the computation again, pass retain_graph=True to the first "
        "backward(), or detach() a tensor that is carried from one step to the next."
    )
