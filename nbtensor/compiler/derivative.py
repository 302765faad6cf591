"""A compiled call as one node of a recorded graph, with a compiled backward pass."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.arrays.creation import zeros
from nbtensor.arrays.dispatch import apply
from nbtensor.arrays.gradients import differentiate, grad
from nbtensor.arrays.modes import Switch
from nbtensor.arrays.tensor import Tensor, symbolic, wrap
from nbtensor.compiler.bound import Bound, room_for, routine_between
from nbtensor.compiler.calls import TracedCall
from nbtensor.graph.devices import Array
from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind, Op, Value
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import constant, pick, variable


class Derivative:
    """The backward graph of a call. `kept` are the forward values that it reads."""

    def __init__(self, call: TracedCall, threads: int | None) -> None:
        self.inputs, self.outputs, self._threads = call.inputs, call.outputs, threads
        tracked = ancestry(call.outputs, lambda node: node.tracked)
        variables = [n for n in tracked if n.op is variable and n.attrs["owner"] and n.tracked]
        variables = [n for n in variables if n.inputs[0] in call.inputs]
        self._heads = {
            i: call.trace.input(y.shape, y.dtype) for i, y in enumerate(call.outputs) if y.tracked
        }
        with Switch(trace=call.trace, recording=True):
            terms = [
                (symbolic(call.outputs[i]) * symbolic(h)).sum() for i, h in self._heads.items()
            ]
            total = sum(terms[1:], terms[0])
        with Switch(trace=call.trace, recording=False):
            shares = differentiate(total, zeros((), total.dtype) + 1, variables)
            self._gradients: dict[int, Tensor] = {}
            for leaf, share in zip(variables, shares, strict=True):
                place = call.inputs.index(leaf.inputs[0])
                self._gradients[place] = self._gradients.get(place, 0) + share
        self._results = [share._node() for share in self._gradients.values()]
        self.wanted = set(self._gradients)

        first = min(head.number for head in self._heads.values())

        def is_kept(node: Node) -> bool:
            made = (node.inputs[0] if node.op is pick else node).number < first
            return made and not (node.op.is_view or node.op in (constant, variable))

        behind = ancestry(self._results, lambda node: not is_kept(node))
        self._read = [place for place, node in enumerate(call.inputs) if node in set(behind)]
        self.kept = [node for node in behind if is_kept(node) and node not in call.inputs]
        self._bound: Bound | None = None
        self._lock = threading.Lock()

    def run(
        self, heads: Sequence[Array], inputs: Sequence[Array], kept: Sequence[Array]
    ) -> dict[int, Array]:
        """The gradient of each wanted input, by its place."""
        values = [*(heads[i] for i in self._heads), *(inputs[i] for i in self._read), *kept]
        with self._lock:
            if self._bound is None:
                nodes = [*self._heads.values(), *(self.inputs[i] for i in self._read), *self.kept]
                self._sources, self._targets = (
                    list(map(room_for, nodes)),
                    list(map(room_for, self._results)),
                )
                routine = routine_between(nodes, self._results)
                self._bound = Bound(routine, self._sources, self._targets, self._threads)
            for source, value in zip(self._sources, values, strict=True):
                source[...] = value
            if not self._bound.call():
                with Switch(recording=False):
                    shares = self.as_graph(
                        [wrap(np.array(x)) for x in heads], [wrap(np.array(x)) for x in inputs]
                    )
                return {place: share._data for place, share in shares.items()}
            return {
                place: x.copy() for place, x in zip(self._gradients, self._targets, strict=True)
            }

    def as_graph(self, heads: Sequence[Tensor], inputs: Sequence[Tensor]) -> dict[int, Tensor]:
        """The same, op by op, so that it can be differentiated again."""

        def weighted(*values: Tensor) -> Any:
            outputs = _evaluate(dict(zip(self.inputs, values, strict=True)), self.outputs)
            return sum((outputs[i] * heads[i]).sum() for i in self._heads)

        places = list(self._gradients)
        return dict(zip(places, grad(weighted, places)(*inputs), strict=True))


def _evaluate(values: dict[Node, Any], outputs: list[Node]) -> list[Tensor]:
    for node in ancestry(outputs, lambda node: node not in values):
        operands = [values[source] for source in node.inputs]
        if node in values:
            continue
        if node.op is constant:
            values[node] = wrap(constant.compute(np, **node.attrs))
        elif node.op in (pick, variable):
            values[node] = operands[0][node.attrs["part"]] if node.op is pick else operands[0]
        else:
            with Switch(recording=node.tracked):
                values[node] = apply(node.op, operands, node.attrs)
    return [values[node] for node in outputs]


class CompiledCall(Op):
    """The op of one call. Its inputs are all that the call read, and its results the outputs."""

    kind = Kind.ELEMENTWISE
    promoted = slice(0)
    built_in = False

    def __init__(self, name: str, derivative: Derivative, kept: list[Array]) -> None:
        super().__init__(name)
        self._derivative, self._kept = derivative, kept

    def kept(self, wrt: int, count: int) -> tuple[int, ...]:
        return tuple(range(count))

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        g, _, *inputs = known
        heads, derivative = g if isinstance(g, list | tuple) else [g], self._derivative
        if isinstance(heads[0], Tensor):
            shares: dict[int, Value] = derivative.as_graph(heads, inputs)
        else:
            shares = derivative.run(heads, inputs, self._kept)
        return [shares[wrt] for wrt in wrts]

    def release(self) -> None:
        self._kept = []
