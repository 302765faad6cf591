"""A function as a graph: its inputs, its outputs, and new values for some of its inputs.

Tracing gives a `Subgraph`, and so does planning a run of a static graph. The compiler, the cluster
and the files take one. An op may hold one, or a tuple of them, as a setting: that is a *body*, as
of a loop. Rewriting, binding, pickling and fingerprints all go on into a node's bodies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor.graph.devices import CPU, Device, array_module, using
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import OPS
from nbtensor.graph.sizes import Size, evaluate, is_negative, same_size, symbols_in
from nbtensor.graph.walk import interpret, upstream

# (node, the values of its inputs) -> its value
NodeFunction: TypeAlias = Callable[[Node, list[Any]], Any]
# (node, its new inputs, its settings with their bodies rewritten) -> the node to take its place.
# For a node with several outputs, it may be a list with a node for each.
Rule: TypeAlias = Callable[[Node, list[Node], dict[str, Any]], Any]


def compute(node: Node, inputs: list[Any]) -> Any:
    """The value of one node, by NumPy or CuPy. It may share memory with an input or a constant."""
    op = node.op
    if node.device is CPU and op.name != "to_device":
        if not inputs and op.name == "constant":  # a fill needs no memory
            value = np.asarray(node.attrs["value"], node.dtype)
            return value if value.shape == node.shape else np.broadcast_to(value, node.shape)
        result = op.compute(np, *inputs, **node.attrs)
        return result if node.parts else np.asarray(result)
    device = node.inputs[0].device if op.name == "to_device" else node.device
    xp = array_module(device)
    with using(device):  # an optimiser's settings arrive as numbers on the host
        arrays = (x if type(x) is tuple else xp.asarray(x) for x in inputs)
        return op.compute(xp, *arrays, **node.attrs)


class Wiring(NamedTuple):
    """How a `Subgraph` is wired, with each node known by its place in `Subgraph.nodes`."""

    inputs: int  # how many of the first nodes are inputs
    outputs: tuple[int, ...]
    updates: tuple[tuple[int, int], ...]

    def filled(self, nodes: Sequence[Node]) -> Subgraph:
        updates = {nodes[old]: nodes[new] for old, new in self.updates}
        return Subgraph(nodes[: self.inputs], [nodes[place] for place in self.outputs], updates)


class Subgraph:
    """The nodes that lead from `inputs` to `outputs` and `updates`. It does not change.

    It is data flow alone: a node's control dependencies are no part of it.

    Args:
        inputs: Where it starts. Any node will do, and what lies behind that node is left out.
            The only other nodes without inputs are constants.
        outputs: What it gives.
        updates: For some of the inputs, the value that each takes afterwards. All reads see the
            values from before.
        origins: For a node that was made from another, that other one, to name in an error.
    """

    def __init__(
        self,
        inputs: Iterable[Node],
        outputs: Iterable[Node],
        updates: Mapping[Node, Node] | None = None,
        origins: Mapping[Node, Node] | None = None,
    ) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.updates, self._origins = dict(updates or {}), origins or {}
        self.results = [*self.outputs, *self.updates.values()]

    @cached_property
    def nodes(self) -> list[Node]:
        """The inputs, and then the rest from oldest to newest."""
        return [*self.inputs, *upstream(self.results, set(self.inputs))]

    def origin(self, node: Node) -> Node:
        """The node that this one stands for, before any rewriting."""
        return self._origins.get(node, node)

    def evaluate(self, inputs: Sequence[Any], evaluator: NodeFunction = compute) -> list[Any]:
        """The values of the `results`. Any other value is dropped after its last use."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for node, finished in self._schedule:
            values[node] = evaluator(node, [values[source] for source in node.inputs])
            for source in finished:
                del values[source]
        return [values[node] for node in self.results]

    @cached_property
    def _schedule(self) -> list[tuple[Node, set[Node]]]:
        """Each node to compute, with the nodes that it is the last to read."""
        nodes = self.nodes[len(self.inputs) :]
        last_use = {source: node for node in nodes for source in node.inputs}
        for result in self.results:
            last_use.pop(result, None)
        return [(node, {x for x in node.inputs if last_use.get(x) is node}) for node in nodes]

    def rewrite(self, rule: Rule) -> Subgraph:
        """The graph in which `rule` has replaced each node. It meets an input as an `input` op."""
        new = {}
        for node in self.inputs:
            source = input_like(node)
            new[node] = rule(source, [], source.attrs)
        rewrite(self.results, rule, new)
        # Where several nodes have become one, it stands for the oldest.
        origins = {new[n]: self.origin(n) for n in reversed(new) if isinstance(new[n], Node)}
        updates = {new[node]: new[value] for node, value in self.updates.items()}
        inputs, outputs = ([new[node] for node in nodes] for nodes in (self.inputs, self.outputs))
        return Subgraph(inputs, outputs, updates, origins)

    def bind(self, sizes: Mapping[str, Size]) -> Subgraph:
        """The same graph with values for its symbolic sizes. Every shape is checked again."""

        def bound(node: Node, inputs: list[Node], attrs: dict[str, Any]) -> Node:
            attrs = {name: evaluate(value, sizes) for name, value in attrs.items()}
            try:
                new = make_node(node.op, tuple(inputs), attrs, device=node.device)
                promised = evaluate(node.shape, sizes)
                if not same_size(new.shape, promised) or any(map(is_negative, promised)):
                    shapes = ", ".join(str(source.shape) for source in inputs)
                    raise ShapeError(
                        f"It was built to give the shape {node.shape}, but inputs of shape "
                        f"{shapes} do not give that. Feed more rows."
                    )
            except (ValueError, IndexError, ZeroDivisionError) as error:
                known = ", ".join(f"{name} = {size}" for name, size in sizes.items())
                who = label(self.origin(node))
                raise ShapeError(f"With {known}, {who} cannot run. {error}") from None
            new.scope, new.calls = node.scope, node.calls
            return new

        return self.rewrite(bound)

    def flattened(self) -> tuple[list[tuple[Node, tuple[int, ...]]], Wiring]:
        """Each node with the places of its inputs, and the rest that it takes to build it again."""
        places, count = {node: place for place, node in enumerate(self.nodes)}, len(self.inputs)
        rows: list[tuple[Node, tuple[int, ...]]] = [(input_like(node), ()) for node in self.inputs]
        rows += [(node, tuple(places[x] for x in node.inputs)) for node in self.nodes[count:]]
        updates = tuple((places[node], places[value]) for node, value in self.updates.items())
        return rows, Wiring(count, tuple(places[node] for node in self.outputs), updates)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a flat list, or the pickler would recurse as deep as the graph is.

        An op of the table goes by its name, so the other side calls `ops.load_all()` first.
        """
        rows, wiring = self.flattened()
        table = []
        for node, sources in rows:
            attrs = {key: None if key == "owner" else value for key, value in node.attrs.items()}
            op = node.op.name if node.op.built_in else node.op
            table.append((op, sources, node.parts, attrs, node.shape, node.dtype, node.device))
        return _unpickled, (table, wiring)


def _unpickled(table: list[tuple[Any, ...]], wiring: Wiring) -> Subgraph:
    nodes: list[Node] = []
    for op, sources, parts, *facts in table:
        inputs = tuple(nodes[place] for place in sources)
        nodes.append(Node(OPS[op] if isinstance(op, str) else op, inputs, *facts))
        nodes[-1].parts = parts
    return wiring.filled(nodes)


def input_like(node: Any, device: Device | None = None) -> Node:
    """A new `input` node with the shape and dtype of `node`, and by default its device."""
    attrs = {"shape": node.shape, "dtype": node.dtype}
    return Node(OPS["input"], (), attrs, node.shape, node.dtype, device or node.device)


def cut_out(inputs: Sequence[Node], outputs: Sequence[Node]) -> Subgraph:
    """A copy of the nodes between these, from `input` nodes of its own, as a body must have."""
    own = [input_like(node) for node in inputs]
    known = dict(zip(inputs, own, strict=True))
    return Subgraph(own, interpret(outputs, Node.with_inputs, known))


def depending_on(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """The `sources`, and those of the `nodes`, oldest first, that are computed from any."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def rewrite(roots: Sequence[Node], rule: Rule, done: dict[Node, Any]) -> list[Any]:
    """What `rule` puts in place of each root. `done` has, and gains, the nodes replaced so far."""

    def replaced(node: Node, inputs: list[Any]) -> Any:
        if inputs and isinstance(inputs[0], list):  # this is a `pick`, and its output is at hand
            return inputs[0][node.attrs["part"]]
        attrs = node.attrs
        for name, value in node.attrs.items():
            if bodies := [body.rewrite(rule) for body in bodies_in(value)]:
                attrs = attrs | {name: tuple(bodies) if type(value) is tuple else bodies[0]}
        return rule(node, inputs, attrs)

    return interpret(roots, replaced, done)


def bodies_in(setting: Any) -> tuple[Subgraph, ...]:
    """The subgraphs in one setting of an op. Most settings have none."""
    items = setting if type(setting) is tuple else (setting,)
    return items if items and type(items[0]) is Subgraph else ()


def symbols_needed(nodes: Sequence[Node]) -> set[str]:
    """The names of the free sizes in these nodes and their bodies."""
    settings = [value for node in nodes for value in node.attrs.values()]
    inside = (symbols_needed(body.nodes) for value in settings for body in bodies_in(value))
    return symbols_in([*settings, *(node.shape for node in nodes)]).union(*inside)
