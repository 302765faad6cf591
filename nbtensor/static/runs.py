"""One kind of run, with all that can be worked out beforehand: only copying is left to do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.compiler.bound import Bound
from nbtensor.graph.devices import CPU, Array, array_module, copied, using
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node
from nbtensor.static.plans import Plan, Work
from nbtensor.static.running import Stepwise, compiled
from nbtensor.static.variables import Store


class LocalRun:
    """Some fetches, for feeds of some shapes, in this process.

    Args:
        plan: What the run needs.
        work: That, for the sizes of these feeds.
        store: The variables, which it reads and writes where they lie.
        patience: How many runs go op by op before it compiles; None for all.
        insists: Raise if it cannot be compiled.
        threads: For the native code.
    """

    def __init__(
        self,
        plan: Plan,
        work: Work,
        store: Store,
        patience: int | None,
        insists: bool,
        threads: int | None,
    ) -> None:
        self._work, self._insists, self._threads = work, insists, threads
        self._stepwise = Stepwise(work)
        self._patience = patience
        self._bound: Bound | None = None
        self.backend = self._stepwise.backend
        self._feeds = [np.zeros(node.shape, node.dtype) for node in work.inputs[: len(plan.fed)]]
        kept = [_room(node) for node in work.outputs[: len(plan.results) + len(plan.checks)]]
        self._results = kept[: len(plan.results)]
        self._sources = [*self._feeds, *(store.buffers[node] for node in plan.reads)]
        self._targets = [*kept, *(store.buffers[node] for node in plan.writes)]
        self.nbytes = sum(array.nbytes for array in (*self._feeds, *kept))

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        """The values of the plan's results. If it fails, no variable changes."""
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
