"""The back end that needs no llvmlite: it calls NumPy for each node of the simplified graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.compiler.backends.interface import ProgramSpec
from nbtensor.compiler.passes.loops import tidy_loops
from nbtensor.compiler.passes.simplify import simplify
from nbtensor.graph.devices import Array


class NumpyProgram:
    backend = "numpy"
    threads = 1

    def __init__(self, spec: ProgramSpec) -> None:
        graphs = [tidy_loops(simplify(graph, lambda node: False)) for graph in spec.graphs]
        self.spec = spec._replace(graphs=graphs)

    def runner(self) -> "NumpyRunner":
        return NumpyRunner(self.spec)


class NumpyRunner:
    """Like native code, it tells only that a step failed. The caller meets the error eagerly."""

    def __init__(self, spec: ProgramSpec) -> None:
        self._spec = spec
        self._state: list[Array] = []

    def load(self, state: Sequence[Array]) -> None:
        self._state = list(map(np.array, state))

    def read(self, slot: int) -> Array:
        return self._state[slot]

    def prepare_call(
        self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]
    ) -> Callable[[], bool]:
        def call() -> bool:
            try:
                with np.errstate(all="ignore"):
                    # Copies, as a result may be a view of an array that is about to be written.
                    results = list(map(np.array, self._spec.graphs[0].evaluate(inputs)))
            except Exception:
                return False
            for output, result in zip(outputs, results, strict=True):
                output[...] = result
            return True

        return call

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Array]:
        spec, graph = self._spec, self._spec.graphs[number]
        outputs = spec.empty_outputs(number, spec.check(number, data, rows))
        updated = list(map(spec.slots(graph).__getitem__, graph.updates))
        for step, chosen in enumerate(rows):
            feeds = [array[chosen] for array in data] if spec.batched else data
            try:
                results = graph.evaluate([*feeds, *self._state])
            except Exception:
                return [output[:step] for output in outputs]
            for output, result in zip(outputs, results, strict=False):
                output[step] = result
            for slot, result in zip(updated, results[len(outputs) :], strict=True):
                self._state[slot] = result
        return outputs
