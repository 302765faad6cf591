"""Rewriting a graph in ONNX's ops, by each op's own rule."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch
from nbtensor.graph.dtypes import float64
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.layers import AS_ONE_OP
from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind, Op, Spec, Value
from nbtensor.graph.sizes import Symbol
from nbtensor.graph.walk import interpret, upstream
from nbtensor.io.onnx.builder import Builder, InnerGraph, length, native, node_like, on_host
from nbtensor.ops.control import Control
from nbtensor.ops.sources import constant, pick


class Refused(Op):
    """Stands where ONNX has no op: (why). It matters only if an output needs it."""

    kind = Kind.MOVEMENT
    built_in = False


refused = Refused("refused")


class Lowering:
    """Each node's value as a graph of ONNX's ops, over constants and the given `leaves`."""

    def __init__(self, leaves: Iterable[Node]) -> None:
        self._new: dict[Node, Any] = {leaf: leaf for leaf in leaves}  # a list for several outputs
        self.origins: dict[Node, Node] = {}  # for each new node, the one that it was made for
        self._builder = Builder(lambda node: self._take([node])[0], self._inner)

    def __call__(self, roots: list[Node]) -> list[Any]:
        with Switch(trace=Trace(), recording=False, keep=False):
            return interpret(roots, self._lowered_original, self._new)

    def stands_for(self, new: Node, old: Node) -> bool:
        """Whether `new` is the value of `old`, and not just a step on the way."""
        return not new.parts and self._new[old] is new

    def can_export(self, roots: list[Node]) -> list[bool]:
        """For each root, whether ONNX has all that it needs."""
        results, lost = self(roots), set[Node]()
        for node in upstream(results):
            if node.op is refused or not lost.isdisjoint(node.inputs):
                lost.add(node)
        return [result not in lost for result in results]

    def _take(self, roots: list[Node]) -> list[Any]:
        # This recurses only as deep as one rule builds on another.
        return interpret(roots, self._lowered, self._new)

    def _inner(self, graph: InnerGraph) -> InnerGraph:
        self._new |= {node: node for node in graph.inputs}
        outputs, needs = self._take(graph.outputs), self._take(graph.needs)
        # The op that holds the graph depends on these, so that it is refused with them.
        lost = [node for node in upstream(outputs, {*needs}) if node.op is refused]
        alone = [node_like(refused, (), node.attrs, Spec((), float64)) for node in lost]
        for node in alone:
            self._new[node], self.origins[node] = node, self._origin
        return InnerGraph(graph.inputs, outputs, [*graph.needs, *alone])

    def _lowered_original(self, node: Node, inputs: list[Any]) -> Any:
        self._origin = self._builder.out = node
        return self._lowered(node, inputs)

    def _lowered(self, node: Node, inputs: list[Any]) -> Any:
        if node.op is pick and isinstance(inputs[0], list):
            return inputs[0][node.attrs["part"]]
        if node.op in (native, length, pick) or _is_plain_constant(node):
            return self._copy(node, node.op, node.attrs)
        dtypes = [x.dtype for x in (node, *node.inputs)] + [part.dtype for part in node.parts]
        if any(dtype.kind == "c" for dtype in dtypes):
            return self._copy(node, refused, {"why": "ONNX's ops take no complex numbers"})
        outer, self._builder.out = self._builder.out, node
        try:
            result = self._by_rule(node)
        except NotImplementedError:
            inside = isinstance(self._origin.op, Control)
            why = f"ONNX has no op for the {node.op} in it" if inside else "ONNX has no such op"
            return self._copy(node, refused, {"why": why})
        except ShapeError:
            return self._copy(node, refused, {"why": "it needs axes of fixed size"})
        finally:
            self._builder.out = outer
        if node.parts:
            return self._take([part._node() for part in result])
        return self._take([result._node()])[0]

    def _by_rule(self, node: Node) -> Value:
        if node.op is constant:
            return self._filled(node)
        if node in AS_ONE_OP:
            rule, sources = AS_ONE_OP[node]
            return rule(self._builder, *map(on_host, sources))
        inputs = [on_host(source) for source in node.inputs]
        if node.op.composite and node.inputs and node.inputs[0].dtype == float64:
            # ONNX's settings are float32, and runtimes have few of its larger ops in float64.
            with suppress(ShapeError):
                return node.op.define(*inputs, **node.attrs)
        return node.op.onnx(self._builder, *inputs, **node.attrs)

    def _filled(self, node: Node) -> Value:
        builder, value = self._builder, node.attrs["value"]
        if isinstance(value, Symbol):
            seed = builder.cast(builder.sizes((value,)), node.dtype)
            seed = builder.Reshape(seed, (), like=Spec((), node.dtype))
        else:
            seed = builder.constant(value, np.shape(value), node.dtype)
        return seed if seed.shape == node.shape else builder.Expand(seed, node.shape)

    def _copy(self, node: Node, op: Op, attrs: dict[str, Any]) -> Node:
        inputs: list[Node] = []
        for source in node.inputs:
            new = self._new[source]
            inputs += new if isinstance(new, list) else [new]
        copy = node_like(op, tuple(inputs), attrs, node)
        self.origins[copy] = self._origin
        return copy


def _is_plain_constant(node: Node) -> bool:
    if node.op is not constant or isinstance(node.attrs["value"], Symbol):
        return False
    return np.shape(node.attrs["value"]) == node.shape
