"""Gathering what `fit` and `live` record in one trial, as one curve for each name."""

import threading
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nbtensor.training.monitor.watcher import Records, Setup
from nbtensor.training.run import Run

Curve = tuple["array[int]", "array[float]"]  # steps and values
_POINTS_A_MESSAGE = 32  # for each name


class Cancelled(BaseException):
    """Ends a trial that is to stop. `except Exception` lets it pass."""


def new_curve() -> Curve:
    return array("q"), array("d")


def shared_checkpoint(path: Path, other: int) -> str:
    return (
        f"Trial {other} also uses the checkpoint {path}. Give each trial a file of its own, with "
        'every setting in its name, as in checkpoint=f"run-{lr}-{width}.safetensors".'
    )


@dataclass(eq=False)
class _Source:
    read: Callable[[], Records]
    offset: int  # the trial's steps when it began
    taken: dict[str, int] = field(default_factory=dict)


class TrialRecorder:
    """Any thread may call it. A second `fit` or `live` carries on at the step after the first."""

    def __init__(self, threads: int | None) -> None:
        self.threads = threads
        self.cancelled = False
        self.cut_short = False  # a run in the background was stopped, which raises nothing
        self.curves: dict[str, Curve] = {}
        self.total_steps: int | None = None
        self.fault: str | None = None  # if the last `fit` diverged
        self.restored: dict[str, float] = {}  # the values of the weights that it went back to
        self.runs: list[Run] = []  # that are under way
        self.checkpoints: list[Path] = []
        self.taken: dict[Path, int] = {}  # the checkpoints of earlier trials, with their numbers
        self._sources: list[_Source] = []
        self._sent: dict[str, int] = {}
        self._lock = threading.RLock()

    def watcher(self, *, restores_best: bool) -> "_FitWatcher":
        return _FitWatcher(self, restores_best)

    def follow(self, read: Callable[[], Records], total_steps: int | None) -> None:
        with self._lock:
            self.catch_up()
            steps = max((steps[-1] for steps, _ in self.curves.values()), default=0)
            self._sources.append(_Source(read, steps))
            self.total_steps = total_steps and steps + total_steps
            self.fault, self.restored = None, {}

    def use_checkpoint(self, path: Path) -> None:
        if path in self.taken and path.exists():
            raise ValueError(shared_checkpoint(path, self.taken[path]))
        self.checkpoints.append(path)

    def settled_loss(self) -> dict[str, float]:
        """The mean over the last run's last tenth. One batch's loss is too noisy to rank by."""
        counts = [source.taken["loss"] for source in self._sources if "loss" in source.taken]
        if not counts:
            return {}
        tail = self.curves["loss"][1][-max(counts[-1] // 10, 1) :]
        return {"loss": sum(tail) / len(tail)}

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    def catch_up(self) -> None:
        with self._lock:
            for source in self._sources:
                for name, (steps, values) in source.read().items():
                    new = slice(source.taken.get(name, 0), min(len(steps), len(values)))
                    if new.start < new.stop:
                        at = np.asarray(steps[new], np.int64) + source.offset
                        own_steps, own_values = self.curves.setdefault(name, new_curve())
                        if own_steps:  # two sources may take turns at one name
                            at = np.maximum(at, own_steps[-1])
                        own_steps.frombytes(at.tobytes())
                        own_values.extend(values[new])
                        source.taken[name] = new.stop

    def news(self) -> dict[str, tuple[list[int], list[float]]]:
        """What is new since the last call. Many values are averaged down to a few."""
        news = {}
        with self._lock, np.errstate(all="ignore"):
            self.catch_up()
            for name, (steps, values) in self.curves.items():
                sent, self._sent[name] = self._sent.get(name, 0), len(values)
                if count := len(values) - sent:
                    edges = np.linspace(0, count, min(count, _POINTS_A_MESSAGE) + 1).astype(int)
                    means = np.add.reduceat(values[sent:], edges[:-1]) / np.diff(edges)
                    news[name] = [steps[sent + end - 1] for end in edges[1:]], means.tolist()
        return news


class _FitWatcher:
    def __init__(self, recorder: TrialRecorder, restores_best: bool) -> None:
        self._recorder, self._restores_best = recorder, restores_best

    def start(self, run: Run, setup: Setup) -> None:
        def read() -> Records:
            return {name: (run.steps_of(name), values) for name, values in run.history.items()}

        self._recorder.runs.append(run)
        self._recorder.follow(read, run.total_steps)
        self.update(run)

    def update(self, run: Run) -> None:
        if not run.background:
            self._recorder.check()
        elif self._recorder.cancelled:
            self._recorder.cut_short = True
            run.stop()

    def finish(self, run: Run) -> None:
        recorder = self._recorder
        recorder.runs.remove(run)
        recorder.fault = run.fault if run.status == "diverged" else None
        if self._restores_best and run.best_step in run.evaluated_at:
            at = run.evaluated_at.index(run.best_step)
            recorder.restored = {n: v[at] for n, v in run.history.items() if n != "loss"}
