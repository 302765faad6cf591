"""What a training run has done so far, and how to steer it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from nbtensor import hooks
from nbtensor.data.batching import positive
from nbtensor.training.monitor.controls import Controls
from nbtensor.training.monitor.readings import Finding, LayerHealth, Reading, by_layer

if TYPE_CHECKING:
    from nbtensor.io.files import PathLike
    from nbtensor.training.predicting import PredictionKind, Predictor

Status = Literal["running", "paused", "finished", "stopped", "diverged", "interrupted", "failed"]

log = logging.getLogger("nbtensor")


class Change(NamedTuple):
    """Something that was done to a run, when it had taken `step` steps.

    "lr" and "pace" have the new setting as their value, "step" the number of steps asked for, and
    "early_stop" the step of the best evaluation. "pause", "resume" and "stop" have None, as do
    "new validation", "worker lost" and "worker joined".
    """

    step: int
    name: str
    value: float | None = None


class Worker(NamedTuple):
    """One worker of a run on a cluster. The times are recent means, in seconds a step."""

    name: str
    address: str
    status: Literal["working", "lost", "replaced"] = "working"
    steps: int = 0
    rows: int = 0
    computing: float = 0.0
    waiting: float = 0.0  # for the exchange, and for slower workers


class Examined(Protocol):
    """Where a run gets its health and findings."""

    def readings(self, run: "Run") -> list[Reading]: ...

    def findings(self, run: "Run") -> list[Finding]: ...

    def record(self, run: "Run") -> tuple[list[Reading], list[Finding]] | None:
        """Both, if they can be had without running the model."""


@dataclass(eq=False, repr=False)
class Run:
    """The record of one call to `fit`, and its controls.

    Any thread may call the controls. They return at once and take effect between two steps; with
    `wait=True` they return when they have. After the run's end they do nothing.

    Attributes:
        history: "loss" has one value a step, as has each named loss of a model or a step.
            "val_loss", "val_<metric>" and "<metric>" (on a sample of the training data) have one
            value an evaluation, as has what `on_evaluation` returns. See `steps_of`.
        evaluated_at: For each evaluation, how many steps had been taken.
        steps: The number of steps taken. A run that resumes from a checkpoint starts above 0.
        total_steps: The number of steps planned, or None if the data does not tell.
        backend: What really ran: "llvm", "cuda", "numpy" or "eager".
        seconds: Wall time spent on training and evaluation, without compiling, pacing or pauses.
        compile_seconds: Wall time spent on tracing and compiling.
        status: "running" or "paused"; then "finished", "stopped" (by `stop`, or early),
            "diverged", "interrupted" or "failed".
        changes: What was done to the run, in order, as (step, name, value).
        fault: If it diverged or failed, a sentence that says where and why.
        lr: The optimiser's learning rate, before its schedule. Of several, it is the first one's.
        pace: The least number of seconds that the whole run is to take, or None for full speed.
        background: Whether it trains on a thread of its own.
        best_step: With early stopping, the step of the best evaluation so far.
        resumed_at: The step of the checkpoint that it resumed from, if it did.
        threads: How many shared each compiled step.
        workers: On a cluster, each worker's `name`, `address`, `status` ("working", "lost" or
            "replaced"), `steps`, `rows`, and seconds a step spent `computing` and `waiting`.
    """

    history: dict[str, list[float]] = field(default_factory=lambda: {"loss": []})
    evaluated_at: list[int] = field(default_factory=list)
    steps: int = 0
    total_steps: int | None = None
    backend: str = "eager"
    seconds: float = 0.0
    compile_seconds: float = 0.0
    status: Status = "running"
    changes: list[Change] = field(default_factory=list)
    fault: str | None = None
    lr: float | None = None
    pace: float | None = None
    background: bool = False
    best_step: int | None = None
    resumed_at: int | None = None
    threads: int = 1
    workers: list[Worker] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._controls = Controls()
        self._first_lr = self.lr
        self._is_compiling = False  # for a watcher to say
        self._per_step = ["loss"]  # the names that have a value at each step
        self._own_steps: dict[str, list[int]] = {}  # of names that the evaluations have added
        self._shown: dict[str, tuple[int, Any]] = {}  # images and text, on their way to a watcher
        # For `explain`: the compiled step, or why there is none.
        self._profile_input: object = None
        self._fallback_reason: str | None = None
        self._predictor: Predictor | None = None
        self._examiner: Examined | None = None
        self._record: tuple[list[Reading], list[Finding]] | None = None  # in its place, in a copy

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self) | {"_predictor": None, "_examiner": None, "_shown": {}}
        if self._examiner:
            state["_record"] = self._examiner.record(self)
        if self._profile_input is None:
            return state
        return state | {
            "_profile_input": None,
            "_fallback_reason": "a copy of a run holds no compiled step",
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_per_step": ["loss"], "_own_steps": {}, "_shown": {}} | state)

    # Recording

    def _add_steps(self, curves: Mapping[str, list[float]]) -> None:
        for name, values in curves.items():
            self.history.setdefault(name, []).extend(values)
        self.steps = len(self.history[name])

    def _undo_steps(self, since: int) -> None:
        for name in self._per_step:
            del self.history[name][since:]
        self.steps = since

    def _evaluated(self) -> list[str]:
        return [name for name in self.history if name not in self._per_step]

    def _add_values(self, values: Mapping[str, float]) -> None:
        """To the evaluation that is being made. A name that was not planned may skip some."""
        for name, value in values.items():
            if name in self._own_steps or name not in self.history:
                self._own_steps.setdefault(name, []).append(self.steps)
            self.history.setdefault(name, []).append(value)

    def _undo_evaluation(self) -> None:
        """The one at this step, if there is one."""
        for name in self._evaluated():
            if list(self.steps_of(name)[-1:]) == [self.steps]:
                self.history[name].pop()
                del self._own_steps.get(name, [])[-1:]
        if self.evaluated_at[-1:] == [self.steps]:
            self.evaluated_at.pop()

    # Steering

    def pause(self, *, wait: bool = False) -> None:
        """Hold the run at a whole step."""
        self._controls.ask(("pause", None), wait=wait)

    def resume(self, *, wait: bool = False) -> None:
        """Carry on after a pause."""
        self._controls.ask(("resume", None), wait=wait)

    def step(self, count: int = 1, *, wait: bool = False) -> None:
        """Take this many steps, and pause. The status is "paused" meanwhile."""
        self._controls.ask(("step", positive("count", count)), wait=wait)

    def stop(self, *, wait: bool = False) -> None:
        """End the run at a whole step, so that `fit` returns."""
        self._controls.ask(("stop", None), wait=wait)

    def set(
        self, *, lr: float | None = None, pace: float | None = None, wait: bool = False
    ) -> None:
        """Change the learning rate or the pace, with no recompiling. `pace=0` is full speed.

        Several optimisers, and groups with a rate of their own, keep their proportion.
        """
        given = {name: value for name, value in (("lr", lr), ("pace", pace)) if value is not None}
        for name, value in given.items():
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"run.set: {name} is {value!r}. Give a number, 0 or more.")
        self._controls.ask(*((name, float(value)) for name, value in given.items()), wait=wait)

    def wait(self, timeout: float | None = None) -> Self:
        """Return once the run has ended. If an error ended it in the background, raise that."""
        if not self._controls.wait_for_end(timeout):
            raise TimeoutError(f"After {timeout} s the run is {self.status}, at step {self.steps}.")
        if self._controls.error is not None:
            raise self._controls.error
        return self

    # Predicting

    @property
    def predictor(self) -> "Predictor":
        """The model with its table's encoding and classes, to `save` as one file."""
        if self._predictor is None:
            raise ValueError(
                "This run holds no model: it is a copy, or took no batch. To keep a model with its "
                "encoding, call run.predictor.save(path) on the run that fit returned."
            )
        return self._predictor

    def predict(self, *inputs: Any, kind: "PredictionKind" = "outputs") -> Any:
        """The model's "outputs", "classes" or "probabilities". See `Predictor.predict`."""
        return self.predictor._predict(inputs, kind)

    # Finding out why it does not learn

    @property
    def health(self) -> dict[str, list[LayerHealth]]:
        """For each layer's path, its figures at some steps: activations, gradients and more."""
        return by_layer(self._readings())

    @property
    def findings(self) -> list[Finding]:
        """What looks wrong, the likeliest cause first: `kind`, `layer`, `step` and `message`."""
        return self._examiner.findings(self) if self._examiner else list(self._recorded()[1])

    def try_on_copy(self, finding: Finding) -> "Run":
        """Train a copy from the same start on the same batches, with the finding's change."""
        trial: Run = import_module("nbtensor.training.monitor.trial").try_on_copy(self, finding)
        return trial

    def _readings(self) -> list[Reading]:
        return self._examiner.readings(self) if self._examiner else self._recorded()[0]

    def _recorded(self) -> tuple[list[Reading], list[Finding]]:
        if self._record is None:
            raise ValueError(
                "This run is a copy, and holds no model to examine. Read run.findings on the run "
                "that fit returned, before it is copied."
            )
        return self._record

    # Reading

    @property
    def ended(self) -> bool:
        """Whether it will take no more steps."""
        return self.status not in ("running", "paused")

    def steps_of(self, name: str) -> Sequence[int]:
        """The step of each value in `history[name]`."""
        count = len(self.history[name])
        if name in self._per_step:
            return range(1, count + 1)
        return self._own_steps.get(name, self.evaluated_at)[:count]

    def to_columns(self) -> dict[str, NDArray[Any]]:
        """The history as arrays with one value a step, which any DataFrame can be made from.

        What was not measured at a step is NaN. "lr" is the learning rate, before the schedule.
        """
        history = dict(self.history)  # taken once, as the run may be going on
        count = min((len(history.get(name, ())) for name in self._per_step), default=0)
        columns: dict[str, NDArray[Any]] = {"step": np.arange(1, count + 1)}
        for name, values in history.items():
            columns[name] = column = np.full(count, np.nan)
            if name in self._per_step:
                column[:] = values[:count]
                continue
            for step, value in zip(self.steps_of(name), values, strict=False):
                column[step - 1 : step] = value
        columns["lr"] = np.full(count, self._first_lr, np.float64)
        for step, name, rate in self.changes:
            if name == "lr":
                columns["lr"][step:] = rate
        return columns

    def to_dataframe(self) -> Any:
        """`to_columns` as a pandas DataFrame, indexed by step."""
        return import_module("pandas").DataFrame(self.to_columns()).set_index("step")

    def plot(self, *names: str, log: bool | None = None) -> Any:
        """A matplotlib figure of the history, or of the named parts of it, with the changes marked.

        Args:
            names: Such as "loss" or "accuracy". Each is drawn beside its "val_" twin.
            log: Whether the loss has a log scale. By default, if it is positive and falls 30-fold.
        """
        return hooks.find("run_figure")(self, names, log)

    def save(self, path: "PathLike") -> None:
        """Write the dashboard as one .html file, which replays and zooms with no kernel or network.

        It holds the predictions only if the run was shown. For the model, see `predictor`.
        """
        hooks.find("run_file")(self, path)

    def __repr__(self) -> str:
        latest = "".join(
            f", {name}={values[-1]:.3g}" for name, values in [*self.history.items()] if values
        )
        return f"Run({self.status}, steps={self.steps}, backend={self.backend!r}{latest})"

    def _display_(self) -> Any:
        """For marimo, where a cell's last value replaces all that the cell has shown."""
        return hooks.find("run_dashboard")(self)


def warn_eager(fallback_reason: str) -> None:
    log.warning("nbtensor: the training step runs eagerly, as %s.", fallback_reason)
