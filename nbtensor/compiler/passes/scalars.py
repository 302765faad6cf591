"""Taking the tiny arrays of a loop apart, as for an ODE whose state is a few numbers.

Such a body picks elements out and joins them up again, and each of those would end a kernel and go
through memory. Written in scalars, the whole turn is one kernel that stays in registers.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.compiler.passes.loops import tidy_loops
from nbtensor.core.recording import pick_node
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Op, Spec
from nbtensor.graph.subgraph import Subgraph, bodies_in, input_like
from nbtensor.ops.arithmetic import add
from nbtensor.ops.control import scan
from nbtensor.ops.elementwise import Elementwise
from nbtensor.ops.movement import concat, reshape
from nbtensor.ops.reductions import sum_
from nbtensor.ops.slicing import index, put
from nbtensor.ops.sources import constant, constant_node

_MOST_ELEMENTS = 6

_Scalars = NDArray[Any]  # a node for each element of an array


def in_scalars(graph: Subgraph) -> Subgraph:
    """The same function. It must have been simplified."""
    return tidy_loops(graph.rewrite(_rewritten)) if _has_any(graph) else graph


def _has_any(graph: Subgraph) -> bool:
    bodies = (body for node in graph.nodes for x in node.attrs.values() for body in bodies_in(x))
    return any(map(_gains, graph.nodes)) or any(map(_has_any, bodies))


def _gains(node: Node) -> bool:
    if node.op is not scan:
        return False
    body = node.attrs["body"]
    ops = {each.op for each in body.nodes[len(body.inputs) :]}
    moves = {concat, put}
    return (
        not ops.isdisjoint(moves)
        and all(
            op in {*moves, sum_, constant} or op.is_view or isinstance(op, Elementwise)
            for op in ops
        )
        and all(0 < math.prod(each.shape) <= _MOST_ELEMENTS for each in body.nodes)
    )


def _rewritten(old: Node, operands: list[Node], attrs: dict[str, Any]) -> Any:
    node = old.with_inputs(operands, attrs)
    if not _gains(node):
        return node
    body, carries, scanned = attrs["body"], attrs["carries"], attrs["scanned"]
    inputs = [
        _each(x.shape, lambda _, x=x: input_like(Spec((), x.dtype), x.device)) for x in body.inputs
    ]
    outputs = body.evaluate(inputs, _by_elements)
    parts = [
        _made(index, [x], key=(*[slice(None)] * (x.ndim - own.ndim), *place))
        for x, own in zip(operands, inputs, strict=True)
        for place in np.ndindex(own.shape)
    ]
    settings = {
        "body": Subgraph(_flat(inputs), _flat(outputs)),
        "carries": len(_flat(inputs[:carries])),
        "scanned": len(_flat(inputs[carries : carries + scanned])),
    }
    loop = _made(scan, parts, **attrs | settings)
    loop.scope = node.scope
    results = (pick_node(loop, part) for part in range(len(loop.parts)))
    return [
        _joined([next(results) for _ in range(y.size)], spec)
        for y, spec in zip(outputs, node.parts, strict=True)
    ]


def _by_elements(node: Node, operands: list[_Scalars]) -> _Scalars:
    if node.op is constant:
        values = np.broadcast_to(np.asarray(node.attrs["value"], node.dtype), node.shape)
        return _each(node.shape, lambda at: constant_node(values[at], (), node.dtype, node.device))
    if node.op is put:
        result = operands[0].copy()
        result[(*node.attrs["key"], ...)] = operands[1]
        return result
    if node.op.is_view or node.op is concat:
        return node.op.compute(np, *operands, **node.attrs)

    def scalar(op: Op, inputs: Sequence[Node], attrs: dict[str, Any]) -> Node:
        terms = [x for x in inputs if x.op is not constant or x.attrs["value"] != 0]
        if op is add and len(terms) == 1:  # the gradient of one element is zeros but for that
            return terms[0]
        new = _made(op, inputs, **attrs)
        new.scope = node.scope
        return new

    if node.op is sum_:
        axes = node.attrs["axes"]
        rows = np.moveaxis(operands[0], axes, range(len(axes))).reshape(-1, *node.shape)
        return _each(node.shape, lambda at: reduce(lambda *xs: scalar(add, xs, {}), rows[:, *at]))
    stretched: list[Any] = [np.broadcast_to(x, node.shape) for x in operands]
    return _each(node.shape, lambda at: scalar(node.op, [x[at] for x in stretched], node.attrs))


def _each(shape: Any, node_at: Callable[..., Node]) -> _Scalars:
    return np.array([node_at(place) for place in np.ndindex(shape)], object).reshape(shape)


def _flat(arrays: Sequence[_Scalars]) -> list[Node]:
    return [node for array in arrays for node in array.flat]


def _made(op: Op, inputs: Sequence[Node], **attrs: Any) -> Node:
    return make_node(op, tuple(inputs), attrs)


def _joined(parts: list[Node], like: Spec) -> Node:
    """An array from a node for each element, or for each element's values in all turns."""
    columns = [_made(reshape, [x], shape=(*x.shape, 1)) for x in parts]
    whole = _made(concat, columns, axis=parts[0].ndim) if columns[1:] else columns[0]
    return _made(reshape, [whole], shape=like.shape)
