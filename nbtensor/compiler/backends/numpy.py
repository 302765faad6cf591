"""The back end that needs no llvmlite: it calls NumPy for each node of the simplified graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.compiler.backends.interface import Routine, check_feeds, room_for_outputs
from nbtensor.compiler.passes.simplify import simplify
from nbtensor.graph.devices import Array
from nbtensor.graph.node import Node
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import constant, input_


class ReplayProgram:
    backend = "numpy"
    threads = 1

    def __init__(self, routines: Sequence[Routine]) -> None:
        self.routines = [simplify(routine, lambda node: False) for routine in routines]

    def runner(self) -> "ReplayRunner":
        return ReplayRunner(self.routines)


class ReplayRunner:
    def __init__(self, routines: list[Routine]) -> None:
        self._launches = [_Script(routine) for routine in routines]
        self._state: dict[int, Array] = {}

    def load(self, state: Mapping[int, Array]) -> None:
        self._state = {slot: np.array(value) for slot, value in state.items()}

    def read(self, slot: int) -> Array:
        return self._state[slot]

    def bind(
        self, data: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]
    ) -> Callable[[], bool]:
        def call() -> bool:
            with np.errstate(all="ignore"):
                results = self.run(0, data, np.zeros((1, 1), np.int64))
            for output, result in zip(outputs, results, strict=True):
                output[: len(result)] = result
            return all(map(len, results))

        return call

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Array]:
        script = self._launches[number]
        outputs = room_for_outputs(script.routine, check_feeds(script.routine, data, rows))
        for step, chosen in enumerate(rows):
            try:
                values = script.run([array[chosen] for array in data], self._state)
            except Exception:  # as with native code, the caller meets it again, eagerly
                return [output[:step] for output in outputs]
            for output, node in zip(outputs, script.routine.outputs, strict=True):
                output[step] = values[node]
            for node in script.routine.assigns:
                self._state[node.inputs[0].attrs["slot"]] = values[node]
        return outputs


class _Script:
    def __init__(self, routine: Routine) -> None:
        self.routine = routine
        nodes = ancestry(routine.roots)
        self._state = [n for n in nodes if n.op is input_ and n not in routine.feeds]
        self._constants = {n: constant.compute(np, **n.attrs) for n in nodes if n.op is constant}
        last_use = {source: node for node in nodes for source in node.inputs}
        for root in routine.roots:
            last_use.pop(root, None)
        self._steps = [
            (node, {source for source in node.inputs if last_use.get(source) is node})
            for node in nodes
            if node.op not in (input_, constant)
        ]

    def run(self, batch: list[Array], state: Mapping[int, Array]) -> dict[Node, Array]:
        values = self._constants | dict(zip(self.routine.feeds, batch, strict=True))
        values.update((node, state[node.attrs["slot"]]) for node in self._state)
        for node, spent in self._steps:
            values[node] = node.op.compute(np, *[values[x] for x in node.inputs], **node.attrs)
            for source in spent:
                del values[source]
        return values
