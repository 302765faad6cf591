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

import numpy as np
from numpy import ndarray

from nbtensor.core import on_cpu, on_gpu
from nbtensor.graph.devices import CPU, Array, array_module, switch_to, switches_devices, using
from nbtensor.graph.errors import GradientError
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.op import Op, Spec, Value
from nbtensor.graph.sizes import comparing_formulas
from nbtensor.ops.functions import conjugate
from nbtensor.ops.movement import to_device
from nbtensor.ops.reductions import sum_to
from nbtensor.ops.slicing import ExceptAt, OnlyAt, index, put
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
    in_place = values.in_place
    totals = Totals(values.zeros, in_place)
    totals.add(root, head)
    reached = []
    for node in sorted(route, key=_NUMBER, reverse=True):
        op, inputs = node.op, node.inputs
        if node.device is not CPU:
            switch_to(node.device)

        # The node's own gradient is complete.
        g, owned = totals.pop(node, None), node in totals.owned
        if g is None:  # it only led to results of a loop or a branch that nothing used
            continue
        if node.parts:
            g = totals.with_zeros(node, g)
        elif notes is not None and (g.size <= TINY or root.keep):
            notes[node.number] = g if g.base is None and not owned else g.copy()
        elif visit is not None:
            visit(node, g)

        # It has arrived, or it goes on to the inputs.
        if op is variable and (not inputs or is_end(node) or inputs[0] not in route):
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
                if node.dtype.kind == "c" or inputs[0].dtype.kind == "c":
                    op.check_complex_gradient(inputs[0].dtype)
                    conjugate_values(op, known)
            # The rule runs as it is written, or as one program that has been traced from it.
            # `fresh` are the inputs whose shares come in memory of their own.
            if node.device is not CPU and in_place and wrts:
                shares, fresh = on_gpu.shares_of(node, wrts, known)
            elif node.compiled and wrts and type(values) is OnArrays:  # not just to draw a graph
                shares, fresh = on_cpu.shares_of(node, wrts, known, owned and visit is None)
            else:
                shares = op.vjps(wrts, known, node.attrs) if wrts else []
                fresh = op.fresh_shares if in_place else ()
            if op is to_device:
                switch_to(inputs[0].device)
            for place, wrt in enumerate(wrts):
                totals.add(inputs[wrt], shares[place], owned, op)
            for wrt in fresh:
                totals.owned.add(inputs[wrt])
            if free and not op.is_view:  # a view outlives the pass, and saves nothing
                node.saved, node.freed = None, True
                if not op.built_in:
                    op.release()
    return reached


def conjugate_values(op: Op, known: list[Value]) -> None:
    """Make the rule of an analytic op hold for complex numbers. `known` is [g, out, *inputs].

    The gradient at z = a + bi is ∂loss/∂a + i ∂loss/∂b, the direction in which the loss rises
    fastest. Through f(z) it is g * conj(f'(z)), and that is the real rule applied to conj(z).
    """
    if op.complex_rule == "analytic":
        for place, value in enumerate(known[1:], 1):
            if not isinstance(value, Node) and value.dtype.kind == "c":
                known[place] = conjugate(value)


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
        if node.op is variable and is_end(node):
            continue
        for source in node.inputs:
            if source.tracked and source not in route and source.number >= first:
                if lenient and source.freed:
                    continue
                route.add(source)
                if source.inputs:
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


class OnArrays:
    """Runs the rules on bare arrays: fastest, but the gradient has no graph."""

    in_place = True

    def recall(self, node: Node, wrts: list[int], known: list[Value]) -> None:
        assert node.saved is not None
        for position, saved in node.saved.items():
            known[position + 2] = saved.array  # OUT is -1, so the result lands in place 1

    def zeros(self, spec: Spec, like: Node) -> Array:
        if like.device is CPU:
            return np.zeros(spec.shape, spec.dtype)
        with using(like.device):
            return array_module(like.device).zeros(spec.shape, spec.dtype)


class Totals:
    """Where shares add up: the gradients of the nodes whose turn has not come yet.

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
        if kind is ndarray and not g_is_spare and node not in totals and share.shape == node.shape:
            totals[node] = share  # the usual case, sooner
            return None
        if share is None:
            return None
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
