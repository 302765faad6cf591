"""Inside a trial of a sweep, `fit` and `live` show nothing, and report to its recorder."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol

from nbtensor.training.monitor.watching import Watcher

Records = Mapping[str, tuple[Sequence[int], Sequence[float]]]  # steps and values, by name


class Recorder(Protocol):
    threads: int | None  # for a compiled step, if `fit` is not told

    def watcher(self, *, restores_best: bool) -> Watcher:
        """For one call of `fit`."""

    def follow(self, read: Callable[[], Records], total_steps: int | None) -> None:
        """Keep reading these records, which only grow."""

    def use_checkpoint(self, path: Path) -> None:
        """Raise if the file is another trial's."""

    def check(self) -> None:
        """Raise if the trial is to stop."""


RECORDER: ContextVar[Recorder | None] = ContextVar("nbtensor.recorder", default=None)
