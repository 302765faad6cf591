"""Which nodes are worth a box, and which scopes each lies in."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from nbtensor.graph.node import Node
from nbtensor.graph.scopes import Scope
from nbtensor.graph.walk import ancestry
from nbtensor.ops.activations import dropout
from nbtensor.ops.indexing import in_range, labels
from nbtensor.ops.random import uniform
from nbtensor.ops.sources import constant, variable

Chain: TypeAlias = tuple[Scope, ...]  # outermost first

DEEPEST_SCOPE = 8  # scopes further in count as part of the one at this depth


class Name(NamedTuple):
    """What the user calls a node."""

    text: str
    is_parameter: bool = False


class Structure:
    """The graph behind `root`, without its plumbing."""

    def __init__(self, root: Node, name_of: Callable[[Node], Name | None]) -> None:
        self.root = root
        self.sources: dict[Node, list[Node]] = {}
        wanted = {root}
        for node in reversed(ancestry([root])):
            if node in wanted:
                self.sources[node] = [
                    n for n in (*operands(node), *node.after) if not is_literal(n)
                ]
                wanted.update(self.sources[node])
        self.nodes = self._in_reading_order()
        self.names = {node: name for node in self.nodes if (name := name_of(node))}
        self.chains = self._find_chains()

    def _in_reading_order(self) -> list[Node]:
        """Oldest first, but with each leaf just before the first op that reads it."""
        order: dict[Node, None] = {}
        for node, sources in reversed(self.sources.items()):
            if not is_leaf(node) or node is self.root:
                order.update(dict.fromkeys((*sources, node)))
        return list(order)

    def _find_chains(self) -> dict[Node, Chain]:
        known: dict[Scope | None, Chain] = {None: ()}
        chains = {n: _chain(n.scope, known) for n in self.nodes if not is_leaf(n)}
        # A leaf's own scope is only that of its first use, which may have been in another graph.
        for node, chain in list(chains.items()):
            for leaf in filter(is_leaf, self.sources[node]):
                home = () if self._comes_from_outside(leaf, chain) else chain
                chains[leaf] = _common_start(chains.get(leaf, home), home)
        chains.setdefault(self.root, ())
        members = Counter(scope for chain in chains.values() for scope in chain)
        # A frame round a module that is one op, such as ReLU, would only repeat its name.
        return {
            node: tuple(scope for scope in chain if members[scope] > 1 or not scope.kind)
            for node, chain in chains.items()
        }

    def _comes_from_outside(self, leaf: Node, chain: Chain) -> bool:
        """Data stays outside the scopes. Weights, and the odd mask, belong where they are used."""
        name = self.names.get(leaf)
        if leaf.op is variable:
            return name is not None and not name.is_parameter and any(s.kind for s in chain)
        return name is not None or leaf is self.nodes[0]


def is_leaf(node: Node) -> bool:
    return not node.inputs or node.op is uniform


def is_literal(node: Node) -> bool:
    """Whether `node` is a plain number, which is written into the op that uses it."""
    return node.op is constant and node.shape == ()


def operands(node: Node) -> list[Node]:
    """The inputs as the user gave them: with no random key or noise, and no check on indices."""
    if is_leaf(node):
        return []
    return [_unchecked(source) for source in node.inputs[: 1 if node.op is dropout else None]]


def _unchecked(node: Node) -> Node:
    while node.op is in_range or node.op is labels:
        node = node.inputs[0]
    return node


def _common_start(first: Iterable[Scope], second: Iterable[Scope]) -> Chain:
    return tuple(a for a, b in zip(first, second, strict=False) if a is b)


def _chain(scope: Scope | None, known: dict[Scope | None, Chain]) -> Chain:
    unknown = []
    while scope is not None and scope not in known:
        unknown.append(scope)
        scope = scope.parent
    chain = known[scope]
    for inner in reversed(unknown):
        chain = known[inner] = (*chain, inner)[:DEEPEST_SCOPE]
    return chain
