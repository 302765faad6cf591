"""A result of a compiled call as one node of a recorded graph, with a compiled backward pass."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.capture.graphs import Capture
from nbtensor.compiler.programs import Executable, buffer_for
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor, apply, symbolic, wrap
from nbtensor.graph.devices import Array, copied, move
from nbtensor.graph.locks import fork_safe
from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind, Op, Value
from nbtensor.graph.precision import BFLOAT16
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import constant, pick, variable
from nbtensor.transforms.grad import differentiate, grad


def derivatives_of(call: Capture, threads: int | None) -> dict[int, "Derivative"]:
    """One for each recorded output, by its number. A training step has used its loss up."""
    spent = {n for n in _recorded(call.trace.spent) if not (n.op is variable or n.op.is_view)}
    return {
        number: Derivative(call, output, threads)
        for number, output in enumerate(call.outputs)
        if output.tracked and spent.isdisjoint(_recorded([output]))
    }


def _recorded(roots: Sequence[Node]) -> list[Node]:
    return [node for node in ancestry(roots, lambda node: node.tracked) if node.tracked]


class Derivative:
    """The backward graph of one output. Each has its own, as any of them may go unused.

    `inputs` are those of the call that it depends on, `wanted` those that get a gradient, and
    `kept` the other forward values that the gradients read.
    """

    def __init__(self, call: Capture, output: Node, threads: int | None) -> None:
        self._threads, self._bfloat16 = threads, BFLOAT16.get()
        behind = set(ancestry([output]))
        self.inputs = [node for node in call.graph.inputs if node in behind]
        self._forward = Subgraph(self.inputs, [output])
        variables = [
            node
            for node in ancestry([output], lambda node: node.tracked)
            if node.op is variable and node.attrs["owner"] and node.inputs[0] in self.inputs
        ]
        self._head = call.trace.input(output.shape, output.dtype, output.device)
        unreached: list[Node] = []
        with Switch(trace=call.trace, recording=False):
            shares = differentiate(symbolic(output), symbolic(self._head), variables, unreached)
        found = {x: g for x, g in zip(variables, shares, strict=True) if x not in unreached}
        self.wanted = [leaf.inputs[0] for leaf in found]
        self._results = [share._node() for share in found.values()]

        def is_kept(node: Node) -> bool:
            made = (node.inputs[0] if node.op is pick else node).number < self._head.number
            return made and not (node.op.is_view or node.op in (constant, variable))

        self._read = list(filter(is_kept, ancestry(self._results, lambda node: not is_kept(node))))
        self.kept = [node for node in self._read if node not in self.inputs]
        self._executable: Executable | None = None
        self._lock = fork_safe(threading.Lock())

    def run(self, head: Array, inputs: Sequence[Array], kept: dict[Node, Array]) -> list[Array]:
        """The gradient of each wanted input."""
        values = {self._head: head, **dict(zip(self.inputs, inputs, strict=True)), **kept}
        with self._lock:
            if self._executable is None:
                self._sources = {node: buffer_for(node) for node in (self._head, *self._read)}
                self._targets = list(map(buffer_for, self._results))
                graph = Subgraph(self._sources, self._results)
                arrays = list(self._sources.values()), self._targets
                scratch = range(len(self._targets))
                self._executable = Executable(
                    graph, *arrays, self._threads, bfloat16=self._bfloat16, scratch=scratch
                )
            for node, source in self._sources.items():
                source[...] = values[node]
            if self._executable.call():
                return [target.copy() for target in self._targets]
        with Switch(recording=False):
            first, *rest = (wrap(copied(x)) for x in (head, *inputs))
            return [share._data for share in self.as_graph(first, rest)]

    def as_graph(self, head: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same, op by op, so that it can be differentiated again."""

        def weighted(*values: Tensor) -> Tensor:
            return self._forward.evaluate(values, _on_tensors)[0] * head

        return grad(weighted, list(map(self.inputs.index, self.wanted)))(*inputs)


def _on_tensors(node: Node, operands: list[Any]) -> Any:
    if node.op is constant:
        return wrap(move(constant.compute(np, **node.attrs), node.device))
    if node.op in (pick, variable):
        return operands[0][node.attrs["part"]] if node.op is pick else operands[0]
    with Switch(recording=node.tracked):
        return apply(node.op, operands, node.attrs)


class CompiledCall(Op):
    """The op of one result of one call. Its inputs are all that the result depends on."""

    kind = Kind.ELEMENTWISE
    promoted = slice(0)
    built_in = False

    def __init__(self, name: str, derivative: Derivative, kept: dict[Node, Array]) -> None:
        super().__init__(name)
        self._derivative, self._kept = derivative, kept

    def kept(self, wrt: int, count: int) -> tuple[int, ...]:
        return tuple(range(count))

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        (g, _, *inputs), derivative = known, self._derivative
        if isinstance(g, Tensor):
            shares: Sequence[Value] = derivative.as_graph(g, inputs)
        else:
            shares = derivative.run(g, inputs, self._kept)
        return [shares[derivative.wanted.index(derivative.inputs[wrt])] for wrt in wrts]

    def release(self) -> None:
        self._kept = {}
