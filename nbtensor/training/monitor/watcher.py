"""How others get to watch a run: what they are told, and when."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from nbtensor.core.tensor import Tensor
from nbtensor.training.evaluation.comparison import Compare, Comparison
from nbtensor.training.monitor.probes import Snapshots
from nbtensor.training.monitor.readings import Reading
from nbtensor.training.run import Run

Records = Mapping[str, tuple[Sequence[int], Sequence[float]]]  # steps and values, by name


@dataclass(frozen=True)
class Preview:
    """A bounded sample of the data, on which a watcher may look at the model's predictions."""

    inputs: NDArray[Any]
    targets: NDArray[Any]
    rows: NDArray[Any]  # their numbers in the data
    held_out: bool  # drawn from the validation data, not the training data
    total: int  # rows in the data that the sample was drawn from
    predict: Callable[[NDArray[Any]], NDArray[Any]]  # the current model, out of training mode
    compare: Compare = Comparison  # outputs and targets, as the loss takes them
    classes: Sequence[str] = ()  # their names, if the data has them


@dataclass(frozen=True)
class Setup:
    """The facts about a run that never change, and ways to look at its model.

    `health` and `preview.predict` change nothing. Call them only inside a watcher's methods.
    `health` costs a few eager steps on a fixed sample, and gives None while there is no sample.
    """

    optimizer: str | None  # None for what a loop of the user's own does not tell
    device: str | None
    parameters: int | None
    preview: Preview | None = None
    health: Callable[[], Reading | None] = lambda: None
    # A watcher that measures the health says where it keeps that, and the run reads it there.
    keep_health: Callable[[Snapshots[Reading]], None] = lambda snapshots: None


class Watcher(Protocol):
    """Told about a run between its chunks of steps, when the model is at a whole step.

    `start` comes on the thread that called `fit`, and the others on the one that trains. `update`
    may come thousands of times a second, so a watcher limits its own drawing. It also comes after
    every change, and about 20 times a second while the run is paused or waits for its pace.

    A watcher with an attribute `frames = n` gets an `update` at n evenly spaced steps, however
    short the run. If the total is unknown, it gets one at least each time that the steps have
    grown by 1/n.
    """

    def start(self, run: Run, setup: Setup) -> None: ...

    def update(self, run: Run) -> None: ...

    def finish(self, run: Run) -> None:
        """Called once after `start`, however the run ended."""


@runtime_checkable
class Plot(Protocol):
    """What `nbt.live()` returns, as far as `fit` needs to know it."""

    def _watcher(self) -> Watcher | None: ...


class Recorder(Protocol):
    """Inside a trial of a sweep, `fit` and `live` show nothing, and report to this."""

    threads: int | None  # for a compiled step, if `fit` is not told

    def watcher(self, *, restores_best: bool) -> Watcher:
        """For one call of `fit`."""

    def follow(self, read: Callable[[], Records], total_steps: int | None) -> None:
        """Keep reading these records, which only grow."""

    def use_parameters(self, params: Sequence[Tensor]) -> None:
        """Raise if another trial has left its training in them."""

    def use_checkpoint(self, path: Path) -> None:
        """Raise if the file is another trial's."""

    def check(self) -> None:
        """Raise if the trial is to stop."""


RECORDER: ContextVar[Recorder | None] = ContextVar("nbtensor.recorder", default=None)
