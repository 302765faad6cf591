"""Rewriting a graph in basic ops, with nothing computed twice and no arithmetic on constants."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nbtensor.capture.fingerprints import frozen_attrs
from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.node import Node
from nbtensor.graph.scopes import Scope
from nbtensor.graph.subgraph import Subgraph, rewrite
from nbtensor.ops.arithmetic import multiply, power
from nbtensor.ops.elementwise import Elementwise
from nbtensor.ops.functions import sqrt
from nbtensor.ops.logic import astype, copy, detach
from nbtensor.ops.sources import constant, constant_node, input_, variable

_HIGHEST_POWER = 8  # to be worked out by multiplying


def simplify(graph: Subgraph, expands: Callable[[Node], bool]) -> Subgraph:
    """The same function. The composite nodes that `expands` picks give way to their definitions."""
    with Switch(trace=Trace(), recording=False):
        return graph.rewrite(_Simplifier(expands).simplified)


def compute_alike(first: list[Node], second: list[Node], given: dict[Node, Node]) -> bool:
    """Whether two graphs simplify to one, if each key of `given` is replaced by its value."""
    with Switch(trace=Trace(), recording=False):
        simplifier = _Simplifier(lambda node: False)
        simplifier.done.update(zip(given, simplifier.take(list(given.values())), strict=True))
        return simplifier.take(first) == simplifier.take(second)


def number_of(node: Node) -> Any:
    """The number that fills a constant node; None for any other node."""
    if node.op is constant and np.ndim(node.attrs["value"]) == 0:
        return node.dtype.type(node.attrs["value"])
    return None


class _Simplifier:
    def __init__(self, expands: Callable[[Node], bool]) -> None:
        self._expands = expands
        self.done: dict[Node, Any] = {}  # a node, or a list where several outputs were expanded
        self._seen: dict[Hashable, Any] = {}
        self._origin: Scope | None = None  # stands for the op that is being rewritten

    def take(self, roots: list[Node]) -> list[Node]:
        return rewrite(roots, self.simplified, self.done)

    def simplified(self, old: Node, inputs: list[Node], attrs: dict[str, Any]) -> Any:
        if old.op is input_:  # no two are the same value, however alike
            return self.done.setdefault(old, old)
        key = (old.op, tuple(inputs), frozen_attrs(attrs))
        if key not in self._seen:
            node = old.with_inputs(inputs, attrs)
            outer = self._origin
            whole = old.scope if old.scope and old.scope.is_one_op else None
            self._origin = node.scope = outer or whole or Scope(old.op.name, old.scope)
            self.done[node] = node
            result = self._rewritten(node)
            if isinstance(result, tuple | list):
                self._seen[key] = self.take([part._node() for part in result])
            else:
                self._seen[key] = node if result is None else self.take([result._node()])[0]
            self._origin = outer
        return self._seen[key]

    def _rewritten(self, node: Node) -> Any:
        """A better way to write `node`, as symbolic tensors; None if there is none."""
        op, inputs = node.op, node.inputs
        numbers = [number_of(source) for source in inputs]
        if op in (variable, copy, detach) or (op is astype and inputs[0].dtype == node.dtype):
            return symbolic(inputs[0])
        if op.is_view and numbers[0] is not None:
            return _filled(node, numbers[0])
        if isinstance(op, Elementwise) and all(number is not None for number in numbers):
            with np.errstate(all="ignore"):
                return _filled(node, op.compute(np, *numbers, **node.attrs))
        if op is multiply:
            for source, other in zip(inputs, reversed(numbers), strict=True):
                if other == 1 and source.shape == node.shape:
                    return symbolic(source)
        if op is power and numbers[1] is not None and inputs[0].shape == node.shape:
            return None if node.dtype.kind == "c" else _power(node, symbolic(inputs[0]), numbers[1])
        if op.composite and self._expands(node):
            return op.define(*map(symbolic, inputs), **node.attrs)
        return None


def _filled(like: Node, number: Any) -> Tensor:
    return symbolic(constant_node(like.dtype.type(number), like.shape, like.dtype, like.device))


def _power(node: Node, x: Tensor, exponent: Any) -> Tensor | None:
    if exponent == 0:
        return _filled(node, 1)
    if x.dtype.kind == "f" and exponent in (0.5, -1):
        return sqrt(x) if exponent == 0.5 else 1 / x
    if exponent not in range(1, _HIGHEST_POWER + 1):
        return None
    result = x
    for bit in f"{int(exponent):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result
