"""Running one trial and recording its curves. It is the same code here and on a worker."""

import contextvars
import math
import os
import random
import re
import sys
import threading
import time
import traceback
import uuid
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from nbtensor import random as own_random
from nbtensor.capture.undo import global_generators, restoring
from nbtensor.cluster.sweeps.cancelling import Cancellable, Cancelled
from nbtensor.cluster.sweeps.grid import Config
from nbtensor.cluster.sweeps.weights import Stateful, claim_weights, run_and_restore, weights_in
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor
from nbtensor.graph.scopes import LIBRARY
from nbtensor.training.monitor.watcher import RECORDER, Records, Setup
from nbtensor.training.run import Run

_CELL_FILE = re.compile(r'File "[^"]*ipykernel_\d+[^"]*"')  # no such file is there to open
_FOLDER = os.path.dirname(__file__)
TrialStatus = Literal["waiting", "running", "finished", "diverged", "failed", "stopped"]

_HEARTBEAT_SECONDS = 0.15  # between messages
_GRACE_SECONDS = 1.0  # for a trial to stop by itself, at its next step

Curve = tuple["array[int]", "array[float]"]  # steps and values
_POINTS_A_MESSAGE = 32  # for each name


def new_curve() -> Curve:
    return array("q"), array("d")


def shared_checkpoint(path: Path, other: int) -> str:
    return (
        f"Trial {other} also uses the checkpoint {path}. Give each trial a file of its own, with "
        'every setting in its name, as in checkpoint=f"run-{lr}-{width}.safetensors".'
    )


@dataclass(eq=False)
class _History:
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
        self.backed_up: set[int] = set()  # the ids of the weights that will be put back
        self._own_weights: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._sources: list[_History] = []
        self._sent: dict[str, int] = {}
        self._lock = threading.RLock()

    def watcher(self, *, restores_best: bool) -> "_FitWatcher":
        return _FitWatcher(self, restores_best)

    def follow(self, read: Callable[[], Records], total_steps: int | None) -> None:
        with self._lock:
            self.catch_up()
            steps = max((steps[-1] for steps, _ in self.curves.values()), default=0)
            self._sources.append(_History(read, steps))
            self.total_steps = total_steps and steps + total_steps
            self.fault, self.restored = None, {}

    def use_parameters(self, params: Sequence[Tensor]) -> None:
        claim_weights([x for x in params if id(x) not in self.backed_up], self._own_weights)

    def use_checkpoint(self, path: Path) -> None:
        if path in self.taken and path.exists():
            raise ValueError(shared_checkpoint(path, self.taken[path]))
        self.checkpoints.append(path)

    def final_loss(self) -> dict[str, float]:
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

    def new_points(self) -> dict[str, tuple[list[int], list[float]]]:
        """What is new since the last call. Many values are averaged down to a few."""
        new_points = {}
        with self._lock, np.errstate(all="ignore"):
            self.catch_up()
            for name, (steps, values) in self.curves.items():
                sent, self._sent[name] = self._sent.get(name, 0), len(values)
                if count := len(values) - sent:
                    edges = np.linspace(0, count, min(count, _POINTS_A_MESSAGE) + 1).astype(int)
                    means = np.add.reduceat(values[sent:], edges[:-1]) / np.diff(edges)
                    new_points[name] = [steps[sent + end - 1] for end in edges[1:]], means.tolist()
        return new_points


class _FitWatcher:
    def __init__(self, recorder: TrialRecorder, restores_best: bool) -> None:
        self._recorder, self._restores_best = recorder, restores_best

    def start(self, run: Run, setup: Setup) -> None:
        def read() -> Records:
            return {name: (run.steps_of(name), values) for name, values in [*run.history.items()]}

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
            recorder.restored = {
                name: value
                for name in run._evaluated()
                for step, value in zip(run.steps_of(name), run.history[name], strict=True)
                if step == run.best_step
            }


class Progress(NamedTuple):
    """A message from a running trial. It holds only what msgpack can write."""

    number: int
    attempt: str  # another one means that the trial has begun again
    worker: str | None
    seconds: float
    total_steps: int | None
    new_points: dict[str, tuple[list[int], list[float]]]


@dataclass
class TrialOutcome:
    status: TrialStatus
    attempt: str = ""
    worker: str | None = None
    seconds: float = 0.0
    curves: dict[str, Curve] | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    returned: tuple[str, ...] = ()  # the names of the metrics that `train` returned
    checkpoints: tuple[Path, ...] = ()
    result: Any = None
    error: str | None = None
    traceback: str | None = None


class Attempt:
    """`send` and `should_stop` are called on a thread of its own, a few times a second."""

    def __init__(
        self,
        number: int,
        send: Callable[[Progress], None],
        should_stop: Callable[[], bool],
        worker: str | None = None,
        threads: int | None = None,
        checkpoints: Mapping[Path, int] | None = None,
    ) -> None:
        self._number, self._send, self._should_stop = number, send, should_stop
        self._recorder = TrialRecorder(threads)
        self._recorder.taken = {p: n for p, n in (checkpoints or {}).items() if n != number}
        self._over = threading.Event()
        self._cancellable = Cancellable()
        self.outcome = TrialOutcome("stopped", uuid.uuid4().hex, worker)

    def run(
        self, train: Callable[..., Any], config: Config, seed: int, older: Stateful | None = None
    ) -> TrialOutcome:
        """Only an interrupt is raised. Even then, `outcome` has the curves so far.

        `older` is the weights that there were before the first trial, if this process saw it.
        """
        outcome, self._began = self.outcome, time.perf_counter()
        self._report()
        heartbeat = threading.Thread(target=self._heartbeat, name="nbtensor-trial", daemon=True)
        heartbeat.start()
        try:
            with _seeded(seed):
                call = partial(contextvars.copy_context().run, self._call, train, config)
                found = weights_in(train, config)
                self._recorder.backed_up = set(found)
                outcome.result = run_and_restore(call, found, older)
            outcome.status = "finished"
        except Cancelled:
            pass
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # even sys.exit() ends only its own trial
            outcome.status = "failed"
            outcome.error, outcome.traceback = describe(error)
        finally:
            self._over.set()
            heartbeat.join()
            self._finish()
        return outcome

    def _call(self, train: Callable[..., Any], config: Config) -> Any:
        RECORDER.set(self._recorder)
        with Switch(recording=False, training=False, keep=False, frame=None):
            try:
                with self._cancellable:
                    result = train(**config)
                if self._recorder.cut_short:
                    raise Cancelled
                return result
            finally:
                for run in list(self._recorder.runs):  # it would draw the next trial's numbers
                    run.stop(wait=run.background)

    def _report(self) -> None:
        outcome, new_points = self.outcome, self._recorder.new_points()
        seconds, total = time.perf_counter() - self._began, self._recorder.total_steps
        self._send(
            Progress(self._number, outcome.attempt, outcome.worker, seconds, total, new_points)
        )

    def _heartbeat(self) -> None:
        recorder, deadline = self._recorder, math.inf
        while not self._over.wait(_HEARTBEAT_SECONDS):
            if not recorder.cancelled:
                self._report()
                if self._should_stop():
                    recorder.cancelled, deadline = True, time.monotonic() + _GRACE_SECONDS
            elif time.monotonic() > deadline and not recorder.runs:  # `fit` stops at a whole step
                deadline = time.monotonic() + _GRACE_SECONDS
                self._cancellable.cancel()

    def _finish(self) -> None:
        outcome, recorder = self.outcome, self._recorder
        recorder.catch_up()
        outcome.seconds, outcome.curves = time.perf_counter() - self._began, recorder.curves
        returned = _numbers_in(outcome.result)
        last = {name: values[-1] for name, (_, values) in recorder.curves.items()}
        outcome.metrics = last | recorder.final_loss() | recorder.restored | returned
        outcome.returned, outcome.checkpoints = tuple(returned), tuple(recorder.checkpoints)
        if outcome.status == "finished":
            fault = recorder.fault
            if not fault and not math.isfinite(loss := (last | returned).get("loss", 0)):
                fault = f"The last loss is {'NaN' if math.isnan(loss) else loss}."
            if fault:
                outcome.status, outcome.error = "diverged", fault


def describe(error: BaseException) -> tuple[str, str]:
    """An error in a line, and with its traceback from `train` down. Text can always be sent."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_FOLDER):
        frames = frames.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    text = _CELL_FILE.sub("Cell", "".join(report.format())).replace(LIBRARY, f"nbtensor{os.sep}")
    return f"{type(error).__name__}: {report}".removesuffix(": "), text


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with restoring(global_generators()):
        own_random.seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        yield


def _numbers_in(result: Any) -> dict[str, float]:
    """A lone number is called "result". Those in a dict keep their names."""
    numbers = {}
    for name, value in result.items() if isinstance(result, Mapping) else [("result", result)]:
        if getattr(value, "shape", None) in ((), (1,)) and hasattr(value, "item"):
            value = value.item()
        if isinstance(name, str) and isinstance(value, Real):
            with suppress(OverflowError):
                numbers[name] = float(value)
    return numbers
