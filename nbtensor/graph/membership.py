"""Which static graph a node belongs to, and what it is called there."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from nbtensor.graph.node import Node
from nbtensor.graph.walk import ancestry


class Membership(NamedTuple):
    graph: Callable[[], Any]  # a weak reference to the `Graph`
    name: str
    kind: str  # "placeholder", "variable", or else the name of the op


MEMBERS: WeakKeyDictionary[Node, Membership] = WeakKeyDictionary()


def nearest_member(node: Node) -> Membership | None:
    """The entry of `node` or, if it was computed outside `with graph:`, of one behind it."""
    if (member := MEMBERS.get(node)) is not None or not MEMBERS:
        return member
    behind = ancestry([node], lambda each: each not in MEMBERS)
    return next((MEMBERS[each] for each in reversed(behind) if each in MEMBERS), None)


def label(node: Node) -> str:
    """How a message refers to a node: `the placeholder 'x'`, `the node 'layer1/matmul'`."""
    if (member := MEMBERS.get(node)) is None:
        return f"an unnamed {node.op} node"
    kind = member.kind if member.kind in ("placeholder", "variable", "constant") else "node"
    return f"the {kind} {member.name!r}"
