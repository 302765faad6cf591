"""One kind of run, with all that can be worked out beforehand: only copying is left to do."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from nbtensor.compiler.bound import Bound
from nbtensor.graph.devices import CPU, Array, array_module, copied, using
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node
from nbtensor.static.plans import Work
from nbtensor.static.running import Blame, Stepwise, compiled


class Compiling(NamedTuple):
    patience: int | None  # how many runs go op by op before it compiles; None for all
    insists: bool  # raise if it cannot be compiled
    threads: int | None


class Executor(Protocol):
    backend: str
    nbytes: int  # that it keeps between calls

    def __call__(self, feeds: Sequence[Array]) -> list[Array]: ...


class LocalExecutor:
    """Some fetches, for feeds of some shapes, in this process.

    Args:
        work: What to compute.
        reads: The variables that are its last inputs. The inputs before them are fed.
        writes: The variables that take its last outputs.
        results: How many of its first outputs are wanted.
        compiling: When and how.
        on_error: Hears of an op that fails. By default the error is made to name the node.
    """

    def __init__(
        self,
        work: Work,
        reads: Sequence[Array],
        writes: Sequence[Array],
        results: int,
        compiling: Compiling,
        on_error: Blame | None = None,
    ) -> None:
        self._work, self._stepwise = work, Stepwise(work, on_error)
        self._patience, self._insists, self._threads = compiling
        self._bound: Bound | None = None
        self.backend = self._stepwise.backend
        fed = work.inputs[: len(work.inputs) - len(reads)]
        self._feeds = [np.zeros(node.shape, node.dtype) for node in fed]
        kept = [_room(node) for node in work.outputs[: len(work.outputs) - len(writes)]]
        self._results = kept[:results]
        self._sources, self._targets = [*self._feeds, *reads], [*kept, *writes]
        self.nbytes = sum(array.nbytes for array in (*self._feeds, *kept))

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        """The values of the results. If it fails, no variable changes."""
        if self._patience is not None:
            self._count_down()
        if self._bound is None:
            self._stepwise.run([*feeds, *self._sources[len(feeds) :]], self._targets)
            return [copied(result) for result in self._results]
        for room, feed in zip(self._feeds, feeds, strict=True):
            room[...] = feed
        if not self._bound.call():  # native code knows only that it failed; the ops can say why
            self._stepwise.run(self._sources, self._targets)
        return [result.copy() for result in self._results]

    def _count_down(self) -> None:
        if self._patience:
            self._patience -= 1
            return
        try:
            if not self._stepwise.on_cpu:
                raise CompileError("A session compiles only for the CPU. Pass compile='auto'.")
            if self._targets:
                self._bound = compiled(self._work, self._sources, self._targets, self._threads)
                self.backend = self._bound.program.backend
        except CompileError:
            if self._insists:
                raise
        self._patience = None


def _room(node: Node) -> Any:
    if node.device is CPU:
        return np.zeros(node.shape, node.dtype)
    with using(node.device):
        return array_module(node.device).zeros(node.shape, node.dtype)
