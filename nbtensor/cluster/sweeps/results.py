"""The record of a sweep's trials, and how they rank."""

import math
import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from nbtensor.cluster.sweeps.grid import Config, same, word
from nbtensor.cluster.sweeps.trial import (
    Curve,
    Progress,
    TrialOutcome,
    TrialStatus,
    new_curve,
    shared_checkpoint,
)
from nbtensor.training.evaluation.metrics import higher_is_better

SweepStatus = Literal["running", "finished", "stopped", "interrupted", "failed"]

_SPLIT = re.compile(r"^(train|training|test|valid|validation)_")


@dataclass(eq=False, repr=False)
class Trial:
    """One configuration of a sweep, and what came of it.

    Attributes:
        number: Its place in the grid, from 0.
        config: The arguments of `train`.
        seed: What the generators of nbtensor, NumPy and Python were seeded with.
        status: "waiting" or "running"; then "finished", "diverged", "failed" or "stopped".
        metrics: The last value of all that it recorded, and the numbers that `train` returned.
            "loss" is the mean over the last tenth of the steps.
        result: What `train` returned.
        error: If it failed or diverged, a line that says why.
        traceback: If it failed, where.
        seconds: How long it ran.
        worker: The name of the worker that ran it, on a cluster.
        attempts: How often it was seen to begin: more than once if its worker died.
    """

    number: int
    config: Config
    seed: int
    status: TrialStatus = "waiting"
    metrics: dict[str, float] = field(default_factory=dict)
    result: Any = None
    error: str | None = None
    traceback: str | None = None
    seconds: float = 0.0
    worker: str | None = None

    def __post_init__(self) -> None:
        self._curves: dict[str, Curve] = {}  # replaced when it begins again, or ends
        self._attempts: list[str] = []
        self._total_steps: int | None = None

    @property
    def attempts(self) -> int:
        return len(self._attempts)

    @property
    def history(self) -> dict[str, list[float]]:
        """Every value that `fit` or `live` recorded, by name."""
        return {name: values.tolist() for name, (_, values) in self._curves.items()}

    @property
    def steps(self) -> int:
        """The last step at which it recorded anything."""
        return max((steps[-1] for steps, _ in self._curves.values()), default=0)

    def steps_of(self, name: str) -> list[int]:
        """The step of each value in `history[name]`."""
        return self._curves[name][0].tolist()

    def __repr__(self) -> str:
        settings = "".join(f", {name}={word(value)}" for name, value in self.config.items())
        return f"Trial({self.number}, {self.status}{settings})"


class SweepResults:
    """All that is known of a sweep. Hold `lock` to read it while the sweep runs."""

    def __init__(self, trials: list[Trial], metric: str | None, maximize: bool | None) -> None:
        self.trials = trials
        self.rank_by(metric, maximize)
        self.status: SweepStatus = "running"
        self.fault: str | None = None
        self.seconds = 0.0
        self.workers: int | None = None  # on a cluster
        self.stopping = False
        self.lock = threading.RLock()
        self.settings = list(dict.fromkeys(name for trial in trials for name in trial.config))
        first = trials[0].config
        self.varied = [
            name
            for name in self.settings
            if not all(name in t.config and same(t.config[name], first.get(name)) for t in trials)
        ]
        self.checkpoints: dict[Path, int] = {}  # with the trial that each belongs to
        self._returned: dict[int, tuple[str, ...]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    # Writing

    def record_progress(self, progress: Progress) -> None:
        trial = self.trials[progress.number]
        with self.lock:
            if trial.status not in ("waiting", "running"):  # the result overtook the message
                return
            if progress.attempt not in trial._attempts:
                trial._attempts.append(progress.attempt)
                trial._curves, trial.metrics = {}, {}
            elif progress.attempt != trial._attempts[-1]:
                return
            trial.status, trial.worker = "running", progress.worker
            trial.seconds, trial._total_steps = progress.seconds, progress.total_steps
            for name, (steps, values) in progress.new_points.items():
                curve = trial._curves.get(name) or new_curve()
                curve[0].extend(steps)
                curve[1].extend(values)
                trial._curves[name], trial.metrics[name] = curve, values[-1]

    def record_outcome(self, number: int, outcome: TrialOutcome) -> None:
        trial = self.trials[number]
        with self.lock:
            if outcome.curves is not None:  # otherwise what was streamed is all that there is
                trial._curves, trial.metrics = outcome.curves, outcome.metrics
                trial.seconds, trial.worker = outcome.seconds, outcome.worker
                if outcome.attempt not in trial._attempts:
                    trial._attempts.append(outcome.attempt)
            trial.result, trial.error = outcome.result, outcome.error
            trial.traceback, trial.status = outcome.traceback, outcome.status
            self._returned[number] = outcome.returned
            for path in outcome.checkpoints:
                other, self.checkpoints[path] = self.checkpoints.get(path, number), number
                # Workers know nothing of each other, so either may have resumed from the other.
                if other != number and outcome.worker is not None:
                    for one, by in ((trial, other), (self.trials[other], number)):
                        one.status, one.error = "failed", shared_checkpoint(path, by)

    def rank_by(self, metric: str | None, maximize: bool | None) -> None:
        if not isinstance(metric, str | None):
            raise TypeError(
                f"sweep: metric is {metric!r:.60}. Give a name, such as 'val_accuracy'."
            )
        if not isinstance(maximize, bool | None):
            raise TypeError(f"sweep: maximize is {maximize!r:.60}. Choose True, False or None.")
        self._metric, self._maximize = metric, maximize

    # Reading

    def counts(self) -> Counter[str]:
        return Counter(trial.status for trial in self.trials)

    def names(self) -> list[str]:
        """Of the metrics: those that `train` returned, and then those that it recorded."""
        returned = [name for _, names in sorted(self._returned.items()) for name in names]
        recorded = dict.fromkeys(name for trial in self.trials for name in trial.metrics)
        likely = [name for name in ("val_loss", "loss") if name in recorded]
        return list(dict.fromkeys([*returned, *likely, *recorded]))

    def goal(self) -> tuple[str, bool | None]:
        """The metric that ranks the trials, and whether more of it is better, if that is known."""
        metric = self._metric or next(iter(self.names()), "loss")
        return metric, direction(metric) if self._maximize is None else self._maximize

    def scored(self) -> list[Trial]:
        """The finished trials that have a finite value."""
        metric = self.goal()[0]
        finished = (trial for trial in self.trials if trial.status == "finished")
        return [trial for trial in finished if math.isfinite(trial.metrics.get(metric, math.nan))]

    def ranked(self) -> list[Trial]:
        """Those, best first, or none if that is not known. Ties keep the grid's order."""
        metric, maximize = self.goal()
        if maximize is None:
            return []
        return sorted(self.scored(), key=lambda trial: trial.metrics[metric], reverse=maximize)

    def why_no_best(self) -> str:
        metric, names = self.goal()[0], self.names()
        if not self.counts()["finished"]:
            bad = next((trial for trial in self.trials if trial.error), None)
            return "No trial has finished." + (f" Trial {bad.number}: {bad.error}" if bad else "")
        if not names:
            return "No trial has a metric. In train, call nbt.fit or plot.log, or return a number."
        if metric not in names:
            return f"No trial has the metric {metric!r}. They have: {', '.join(names)}."
        if self.scored():
            return (
                f"Is a higher {metric} better? Pass maximize=True or False to sweep, or afterwards "
                "to results.rank_by()."
            )
        return f"No finished trial has a finite {metric}."


def direction(name: str) -> bool | None:
    """Whether more is better, for the loss or one of `fit`'s metrics on any part of the data."""
    return higher_is_better(_SPLIT.sub("", name))
