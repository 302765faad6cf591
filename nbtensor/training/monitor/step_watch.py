"""The layers' health under a step that cannot be rehearsed: a few of its real steps are watched."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from nbtensor.training.learner import Learner
from nbtensor.training.monitor.loop_health import LoopHealth
from nbtensor.training.monitor.probes import FRAMES, next_frame
from nbtensor.training.monitor.readings import Reading
from nbtensor.training.run import Run


class StepWatch:
    def __init__(self, learner: Learner) -> None:
        trained = set(learner.params)
        params = [(name, x) for name, x in learner.tensors.items() if x in trained]
        modules = learner.modules.items
        self._health = LoopHealth(
            SimpleNamespace(named_parameters=params.copy, named_modules=modules)
        )
        self.readings: list[Reading] = []
        self._next = 0  # steps that come before the next one to watch

    def limit(self, run: Run) -> int:
        """The most steps that the next chunk may have, so that a watched one is alone."""
        return max(self._next - run.steps, 1)

    @contextmanager
    def around_chunk(self, run: Run) -> Iterator[None]:
        if (before := run.steps) < self._next:
            yield
            return
        self._health.begin()
        try:
            yield
        finally:
            self._health.close()
        total = run.total_steps
        self._next = next_frame(run.steps, total, FRAMES) - 1 if total else 2 * run.steps
        with suppress(Exception):  # looking must not end a run
            if reading := self._health.end(run.steps - before, run.steps if before else 0):
                self.readings.append(reading)
