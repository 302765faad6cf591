"""Rewriting a graph in basic ops, with nothing computed twice and no arithmetic on constants."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nbtensor.capture.fingerprints import frozen_attrs
from nbtensor.capture.tracing import Trace
from nbtensor.compiler.backends.interface import Routine
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.node import Node
from nbtensor.graph.scopes import Scope
from nbtensor.graph.walk import ancestry
from nbtensor.ops.arithmetic import multiply, power
from nbtensor.ops.elementwise import Elementwise
from nbtensor.ops.functions import sqrt
from nbtensor.ops.logic import astype, copy, detach
from nbtensor.ops.sources import constant, constant_node, pick, variable

_HIGHEST_POWER = 8  # to be worked out by multiplying


def simplify(routine: Routine, expands: Callable[[Node], bool]) -> Routine:
    """The same routine. The composite nodes that `expands` picks give way to their definitions."""
    with Switch(trace=Trace(), recording=False):
        return routine.with_roots(_Simplifier(expands).take(routine.roots))


def compute_alike(first: list[Node], second: list[Node], given: dict[Node, Node]) -> bool:
    """Whether two graphs simplify to one, if each key of `given` is replaced by its value."""
    with Switch(trace=Trace(), recording=False):
        simplifier = _Simplifier(lambda node: False)
        simplifier.new.update(zip(given, simplifier.take(list(given.values())), strict=True))
        return simplifier.take(first) == simplifier.take(second)


def number_of(node: Node) -> Any:
    """The number that fills a constant node; None for any other node."""
    if node.op is constant and np.ndim(node.attrs["value"]) == 0:
        return node.dtype.type(node.attrs["value"])
    return None


class _Simplifier:
    def __init__(self, expands: Callable[[Node], bool]) -> None:
        self._expands = expands
        self.new: dict[Node, Any] = {}  # a node, or a list where several outputs were expanded
        self._seen: dict[Hashable, Any] = {}
        self._origin: Scope | None = None  # stands for the op that is being rewritten

    def take(self, roots: list[Node]) -> list[Node]:
        for node in ancestry(roots, lambda node: node not in self.new):
            if node not in self.new:
                self.new[node] = self._simplified(node)
        return [self.new[root] for root in roots]

    def _simplified(self, old: Node) -> Any:
        inputs = tuple(self.new[source] for source in old.inputs)
        if old.op is pick and isinstance(inputs[0], list):
            return inputs[0][old.attrs["part"]]
        key = (old.op, inputs, frozen_attrs(old.attrs))
        if key not in self._seen:
            node = old.with_inputs(inputs)
            outer = self._origin
            self._origin = node.scope = outer or Scope(old.op.name, old.scope)
            self.new[node] = node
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
