"""Where the shares of each node's gradient add up."""

from collections.abc import Callable

from nbtensor.graph.node import Node
from nbtensor.graph.op import Op, Spec, Value
from nbtensor.ops.reductions import sum_to
from nbtensor.ops.slicing import ExceptAt, OnlyAt, index, put


class Totals:
    """The gradients of the nodes whose turn has not come yet.

    A rule may hand the same array to several inputs, so a total is changed in place only if it is
    *owned*: made here, and seen by no one else.
    """

    def __init__(self, zeros: Callable[[Spec, Node], Value], in_place: bool) -> None:
        self._zeros = zeros
        self._in_place = in_place
        self._totals: dict[Node, Value] = {}
        self.owned: set[Node] = set()
        self.pop = self._totals.pop  # takes out a node's finished gradient

    def with_zeros(self, node: Node, parts: list[Value]) -> list[Value]:
        """The gradients of a node's several outputs, including those that nothing used."""
        pairs = zip(parts, node.parts, strict=True)
        return [self._zeros(spec, node) if g is None else g for g, spec in pairs]

    def add_part(self, node: Node, part: int, g: Value) -> None:
        """Hand over the gradient of one of a node's several outputs."""
        parts = self._totals.setdefault(node, [None] * len(node.parts))
        parts[part] = g if parts[part] is None else parts[part] + g

    def add(self, node: Node, share: Value, g_is_spare: bool = False, op: Op | None = None) -> None:
        """Add a share that `op` made from `g`. A spare `g` was owned and is needed no more."""
        kind, totals = type(share), self._totals
        if kind is OnlyAt:
            return self._add_at(node, share)
        # A view's one share is `g` under another shape.
        owned = g_is_spare and op is not None and op.is_view
        if kind is ExceptAt:
            share, owned = self._clear(node, share, g_is_spare), True
        if share.shape != node.shape:  # the op broadcast this input, so its copies' shares add up
            share, owned = sum_to(share, node.shape), True
        if node not in totals:
            totals[node] = share
        elif node in self.owned:
            totals[node] += share
        else:
            totals[node], owned = totals[node] + share, True
        if owned and self._in_place and node.shape:  # a NumPy scalar cannot be changed in place
            self.owned.add(node)

    def _add_at(self, node: Node, share: OnlyAt) -> None:
        """total[key] += g, with no array of zeros for each share."""
        total, spec = self._totals.get(node), Spec(node.shape, node.dtype)
        if not self._in_place:
            if total is None:
                self._totals[node] = put(self._zeros(spec, node), share.g, key=share.key)
            else:
                part = index(total, key=share.key) + share.g
                self._totals[node] = put(total, part, key=share.key)
            return
        if node not in self.owned:
            fresh = self._zeros(spec, node)
            if total is not None:
                fresh[...] = total
            self._totals[node] = fresh
            self.owned.add(node)
        self._totals[node][share.key] += share.g

    def _clear(self, node: Node, share: ExceptAt, spare: bool) -> Value:
        """`g` with zeros at the key."""
        if spare:
            share.g[share.key] = 0
            return share.g
        part = index(share.g, key=share.key)
        return put(share.g, self._zeros(Spec(part.shape, part.dtype), node), key=share.key)
