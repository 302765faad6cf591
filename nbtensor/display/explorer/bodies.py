"""Showing a static graph's loop or branch as a group, with its body once inside."""

from dataclasses import dataclass, replace

from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind, Op
from nbtensor.graph.scopes import Scope
from nbtensor.graph.subgraph import Subgraph
from nbtensor.ops.control import Control, apart, cond
from nbtensor.ops.sources import pick


@dataclass(eq=False, slots=True)
class LoopScope(Scope):
    turns: int = 0  # how many, if that is known


class _Border(Op):
    """Where a value enters or leaves a body. It is only drawn."""

    kind = Kind.MOVEMENT
    built_in = False


_CARRY, _ROW, _LAST, _STACK, _CHOOSE = map(_Border, ("carry", "row", "last", "stack", "choose"))


def opened(node: Node, operands: list[Node], around: Scope | None) -> list[Node]:
    """New nodes that show each result of a loop or a branch, in a scope of their own."""
    length = node.attrs.get("length", 0)
    is_fixed = isinstance(length, int)
    name = node.op.name if is_fixed else f"{node.op} × {length}"
    scope = LoopScope(name, around, turns=length if is_fixed else 0)

    def border(op: Op, inputs: list[Node], like: Node) -> Node:
        new = Node(op, tuple(inputs), {}, like.shape, like.dtype, node.device)
        new.scope, new.calls = scope, node.calls
        return new

    if node.op is cond:
        sides = [
            _inlined(body, operands[1:], node.scope, Scope(name, scope))
            for body, name in zip(node.attrs["bodies"], ("if true", "if false"), strict=True)
        ]
        return [border(_CHOOSE, [operands[0], a, b], a) for a, b in zip(*sides, strict=True)]
    body, carries = node.attrs["body"], node.attrs["carries"]
    firsts, xs, constants = apart(operands, carries, node.attrs.get("scanned", 0))
    inputs = [border(_CARRY, [x], x) for x in firsts]
    inputs += [border(_ROW, [x], row) for x, row in zip(xs, body.inputs[carries:], strict=False)]
    outputs = _inlined(body, [*inputs, *constants], node.scope, scope)
    results = [border(_LAST if i < carries else _STACK, [y], y) for i, y in enumerate(outputs)]
    for result, spec in zip(results, node.parts, strict=True):
        result.shape = spec.shape
    return results


def _inlined(body: Subgraph, inputs: list[Node], old: Scope | None, new: Scope) -> list[Node]:
    """The outputs of a copy of `body`, whose scopes lie in `new` as they lay in `old`."""
    scopes: dict[Scope | None, Scope] = {None: new, old: new}

    def moved(scope: Scope | None) -> Scope:
        if scope is not None and scope not in scopes:
            scopes[scope] = replace(scope, parent=moved(scope.parent))
        return scopes[scope]

    shown = dict(zip(body.inputs, inputs, strict=True))
    results: dict[Node, list[Node]] = {}
    for node in body.nodes[len(inputs) :]:
        if node.op is pick and node.inputs[0] in results:
            shown[node] = results[node.inputs[0]][node.attrs["part"]]
        elif isinstance(node.op, Control):
            results[node] = opened(node, [shown[x] for x in node.inputs], moved(node.scope))
        else:
            shown[node] = node.with_inputs([shown[x] for x in node.inputs])
            shown[node].scope = moved(node.scope)
    return [shown[node] for node in body.outputs]
