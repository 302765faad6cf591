"""The backward graph. It comes from the same pass, and the same rules, as `backward()`."""

from collections.abc import Sequence
from typing import Any

from nbtensor.arrays.creation import full, zeros
from nbtensor.core.backward import backpropagate
from nbtensor.core.recording import pick_node
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.errors import DTypeError
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node
from nbtensor.graph.op import OUT, Spec
from nbtensor.graph.scopes import SCOPE, Scope
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import variable
from nbtensor.static.contents import Contents


def gradients_of(contents: Contents, loss: Node, targets: Sequence[Node]) -> dict[Node, Tensor]:
    """The gradient of the sum of `loss`, for each target that it reaches. Call while building."""
    for node in (loss, *targets):
        if node.dtype.kind not in ("f" if node is loss else "fc"):
            raise DTypeError(
                f"Only floats have gradients, and a loss is real, but {label(node)} is "
                f"{node.dtype}. Write 2.0, not 2, or convert it with .astype(nbt.float32) or abs()."
            )
    wanted, copies = set(targets), _tracked_copies(contents, loss, set(targets))
    if not copies[loss].tracked:
        return {}
    values, found = _Originals(copies), {}
    scopes: dict[Scope | None, Scope | None] = {None: SCOPE.get()}
    placement = contents.placement

    def visit(copy: Node, g: Tensor) -> None:
        SCOPE.set(_mirrored(copy.scope, scopes))
        node = values.originals[copy]
        placement.choice = placement.workers.get(node)  # where the values that its rule reads are
        if node in wanted:
            found[node] = g

    token = SCOPE.set(SCOPE.get())
    try:
        with placement.beside(loss):
            head = full(loss.shape, 1, loss.dtype, device=loss.device)
            backpropagate(copies[loss], head, values, visit=visit)
    finally:
        SCOPE.reset(token)
    return found


def _tracked_copies(contents: Contents, loss: Node, targets: set[Node]) -> dict[Node, Node]:
    """A copy of the graph in which just the way from the targets to the loss is tracked.

    So any node can be a target, though nobody knew that when it was made.
    """
    copies: dict[Node, Node] = {}
    for node in ancestry([loss]):
        copy = copies[node] = node.with_inputs([copies[source] for source in node.inputs])
        passes = node.op.differentiable or node.op.name == "pick"
        flows = passes and node not in contents.paused and any(x.tracked for x in copy.inputs)
        copy.tracked = node in targets or (flows and (bool(node.parts) or node.dtype.kind in "fc"))
        if not flows:
            copy.inputs, copy.op = (), variable
        if copy.op is variable:
            copy.attrs = {"owner": None}
    return copies


def _mirrored(scope: Scope | None, known: dict[Scope | None, Scope | None]) -> Scope | None:
    """The gradient of what was made in `layer1` is made in `gradients/layer1`."""
    missing = []
    while scope not in known and scope is not None:
        missing.append(scope)
        scope = scope.parent
    for each in reversed(missing):
        known[each] = Scope(each.name, known[each.parent])
    return known[missing[0] if missing else scope]


class _Originals:
    """Gives the rules the graph's own nodes to read."""

    in_place = False

    def __init__(self, copies: dict[Node, Node]) -> None:
        self.originals = {copy: node for node, copy in copies.items()}

    def recall(self, node: Node, wrts: list[int], known: list[Any]) -> None:
        node = self.originals[node]
        for position in sorted({p for wrt in wrts for p in node.op.kept(wrt, len(node.inputs))}):
            source = node if position == OUT else node.inputs[position]
            parts = [symbolic(pick_node(source, part)) for part in range(len(source.parts))]
            known[position + 2] = parts or symbolic(source)

    def zeros(self, spec: Spec, like: Node) -> Tensor:
        return zeros(spec.shape, spec.dtype, device=like.device)
