"""Tidying the loops and branches of a simplified graph, which simplifying cannot see across."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from nbtensor.capture.fingerprints import frozen_attrs
from nbtensor.core.recording import pick_node
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.subgraph import Subgraph, depending_on, input_like
from nbtensor.graph.walk import interpret
from nbtensor.ops.control import Control, apart, cond, scan, while_loop
from nbtensor.ops.elementwise import Elementwise
from nbtensor.ops.matmul import matmul
from nbtensor.ops.movement import concat, reshape
from nbtensor.ops.slicing import index
from nbtensor.ops.sources import pick

# (a control node, its new inputs) -> a node for each of its results that is used, by their numbers
_Replacement = Callable[[Node, list[Node]], Any]
_MOST_PARTS = 4  # of a `concat`, for each of which the ops that follow it are written out


def tidy_loops(graph: Subgraph) -> Subgraph:
    """The same function, in which no loop runs twice and none computes what is not used."""
    if not any(isinstance(node.op, Control) for node in graph.nodes):
        return graph
    graph = _trimmed(_merged(graph))
    moved = _replaced(graph, graph.nodes, _with_products_outside)
    return _trimmed(moved) if len(moved.nodes) != len(graph.nodes) else graph


def _replaced(graph: Subgraph, nodes: Iterable[Node], replacement: _Replacement) -> Subgraph:
    """The graph made of these of its nodes, with the loops and branches replaced."""
    new: dict[Node, Any] = {node: node for node in graph.inputs}
    for node in nodes:
        inputs = [new.get(source, source) for source in node.inputs]
        if node in new:
            continue
        if isinstance(node.op, Control):
            new[node] = replacement(node, inputs)
        elif node.op is pick and isinstance(node.inputs[0].op, Control):
            new[node] = inputs[0][node.attrs["part"]]
        else:
            new[node] = node.with_inputs(inputs)
    updates = {old: new[value] for old, value in graph.updates.items()}
    return Subgraph(graph.inputs, [new[node] for node in graph.outputs], updates)


def _results(like: Node, inputs: Sequence[Node], **changes: Any) -> list[Node]:
    node = make_node(like.op, tuple(inputs), like.attrs | changes, device=like.device)
    node.scope = like.scope
    return [pick_node(node, part) for part in range(len(node.parts))]


def _merged(graph: Subgraph) -> Subgraph:
    """Scans that differ only in what they collect become one. A gradient makes such a twin."""
    inputs_for: dict[Hashable, list[Node]] = {}
    seen: dict[Hashable, Node] = {}

    def once(node: Node, inputs: list[Node]) -> Node:
        key = node.op, tuple(inputs), frozen_attrs(node.attrs)
        return seen.setdefault(key, node.with_inputs(inputs))

    # With their bodies on the same inputs, and nothing made twice, twins have the same carry.
    twins: dict[Hashable, list[Node]] = defaultdict(list)
    found: dict[Node, tuple[Hashable, list[Node], list[Node]]] = {}
    for node in (node for node in graph.nodes if node.op is scan):
        body, carries = node.attrs["body"], node.attrs["carries"]
        call = node.inputs, frozen_attrs(node.attrs | {"body": None})
        own = inputs_for.setdefault(call, body.inputs)
        outputs = interpret(body.outputs, once, dict(zip(body.inputs, own, strict=True)))
        twins[key := (call, tuple(outputs[:carries]))] += outputs[carries:]
        found[node] = key, own, outputs
    made: dict[Hashable, list[Node]] = {}

    def replacement(node: Node, inputs: list[Node]) -> list[Node]:
        if node.op is not scan:
            return _results(node, inputs)
        (key, own, outputs), carries = found[node], node.attrs["carries"]
        ys = list(dict.fromkeys(twins[key]))
        if key not in made:
            made[key] = _results(node, inputs, body=Subgraph(own, [*outputs[:carries], *ys]))
        return made[key][:carries] + [made[key][carries + ys.index(y)] for y in outputs[carries:]]

    return _replaced(graph, graph.nodes, replacement)


def _with_products_outside(node: Node, operands: list[Node]) -> list[Node]:
    """A thin product of a row of xs and a weight is done for all rows at once, before the loop.

    One that only gives a row of ys is done after it.
    """
    if node.op is not scan:
        return _results(node, operands)
    body, carries, scanned = (node.attrs[name] for name in ("body", "carries", "scanned"))
    carry, xs, constants = apart(body.inputs, carries, scanned)
    varying, outside = (
        depending_on([*carry, *xs], body.nodes),
        dict(zip(body.inputs, operands, strict=True)),
    )

    def is_thin(product: Node) -> bool:
        if product.op is not matmul or product.inputs[1] in varying or product.inputs[1].ndim != 2:
            return False
        rows, weight = map(math.prod, (product.shape, product.inputs[1].shape))
        return product in varying and 0 < rows < weight

    def for_all_rows(product: Node, rows: Node) -> Node:
        (weight,) = interpret([product.inputs[1]], Node.with_inputs, outside)
        flat = make_node(reshape, (rows,), {"shape": (math.prod(rows.shape[:-1]), weight.shape[0])})
        whole = make_node(matmul, (flat, weight))
        whole.scope = product.scope
        return make_node(reshape, (whole,), {"shape": (rows.shape[0], *product.shape)})

    before = {n: input_like(n) for n in body.nodes if is_thin(n) and n.inputs[0] in xs}
    read = {*body.outputs[:carries], *before, *(x for each in body.nodes for x in each.inputs)}
    after = {y for y in body.outputs if is_thin(y) and y not in read}
    if not (before or after) or not node.attrs["length"]:
        return _results(node, operands)
    known = {x: x for x in body.inputs} | before
    outputs = interpret(
        [y.inputs[0] if y in after else y for y in body.outputs], Node.with_inputs, known
    )
    products = [for_all_rows(product, outside[product.inputs[0]]) for product in before]
    results = _results(
        node,
        [*operands[:carries], *products, *operands[carries:]],
        body=Subgraph([*carry, *before.values(), *xs, *constants], outputs),
        scanned=scanned + len(before),
    )
    pairs = zip(body.outputs, results, strict=True)
    return [for_all_rows(y, result) if y in after else result for y, result in pairs]


def with_concats_last(body: Subgraph) -> Subgraph:
    """f(concat(a, b)) as concat(f(a), f(b)), so that a cell's gates all share one kernel."""
    readers = Counter([*body.outputs, *(x for node in body.nodes for x in node.inputs)])

    def cuts(joined: Node) -> tuple[int, list[int]]:
        axis = joined.attrs["axis"]
        return axis - joined.ndim, [0, *accumulate(x.shape[axis] for x in joined.inputs)]

    def parts(x: Node, like: Node) -> Sequence[Node]:
        axis, ends = cuts(like)
        if x.ndim < -axis or x.shape[axis] == 1:
            return [x] * len(like.inputs)
        if x.op is concat and cuts(x) == cuts(like):
            return x.inputs
        before, after = [slice(None)] * (x.ndim + axis), [slice(None)] * (-axis - 1)
        keys = ((*before, slice(*pair), *after) for pair in pairwise(ends))
        return [make_node(index, (x,), {"key": key}) for key in keys]

    def moved(node: Node, inputs: list[Node]) -> Node:
        is_plain = isinstance(node.op, Elementwise) and not node.attrs
        for old, x in zip(node.inputs, inputs, strict=True):
            is_joined = x.op is concat and x.shape == node.shape and len(x.inputs) <= _MOST_PARTS
            if is_plain and is_joined and readers[old] == 1 and all(all(y.shape) for y in x.inputs):
                operands = zip(*(parts(each, x) for each in inputs), strict=True)
                results = [make_node(node.op, each) for each in operands]
                whole = make_node(concat, tuple(results), x.attrs)
                for made in (*results, whole):
                    made.scope = node.scope
                return whole
        return node.with_inputs(inputs)

    return Subgraph(body.inputs, interpret(body.outputs, moved, {x: x for x in body.inputs}))


def _trimmed(graph: Subgraph) -> Subgraph:
    """Without the results of loops and branches that nothing uses, and all that only they need."""
    live, used = set(graph.results), defaultdict[Node, set[int]](set)
    plans = {}
    for node in reversed(graph.nodes):
        if node not in live:
            continue
        if isinstance(node.op, Control):
            plans[node] = _trimming(node, used[node])
            live.update(node.inputs[place] for place in plans[node][0])
            continue
        if node.op is pick:
            used[node.inputs[0]].add(node.attrs["part"])
        live.update(node.inputs)

    def replacement(node: Node, inputs: list[Node]) -> dict[int, Node]:
        operands, parts, changes = plans[node]
        results = _results(node, [inputs[place] for place in operands], **changes)
        return dict(zip(parts, results, strict=True))

    return _replaced(graph, filter(live.__contains__, graph.nodes), replacement)


def _trimming(node: Node, used: set[int]) -> tuple[list[int], list[int], dict[str, Any]]:
    """The operands and the results to keep, and the settings that change with that."""
    bodies = node.attrs["bodies"] if node.op is cond else (node.attrs["body"],)
    carries = node.attrs.get("carries", 0)
    parts = sorted(used | {0} if node.op is while_loop else used)
    while True:  # a part of the carry is also needed if the next value of a needed one reads it
        cut = [tidy_loops(Subgraph(b.inputs, [b.outputs[i] for i in parts])) for b in bodies]
        read = {place for body in cut for place in _inputs_read(body)}
        if not (more := {place for place in read if place < carries}.difference(parts)):
            break
        parts = sorted({*parts, *more})
    carried = [place for place in parts if place < carries]
    kept = sorted({*carried, *read})
    cut = [Subgraph([body.inputs[place] for place in kept], body.outputs) for body in cut]
    if node.op is cond:
        return [0, *(place + 1 for place in kept)], parts, {"bodies": tuple(cut)}
    changes = {"body": cut[0], "carries": len(carried)}
    if node.op is scan:
        changes["scanned"] = sum(0 <= place - carries < node.attrs["scanned"] for place in kept)
    return kept, parts, changes


def _inputs_read(body: Subgraph) -> list[int]:
    read = {*body.outputs, *(source for node in body.nodes for source in node.inputs)}
    return [place for place, node in enumerate(body.inputs) if node in read]
