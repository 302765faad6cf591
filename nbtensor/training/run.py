"""What a training run has done so far, and how others get to watch it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

Status = Literal["running", "finished", "interrupted", "failed"]


@dataclass(eq=False, repr=False)
class Run:
    """The record of one call to `fit`.

    Attributes:
        history: "loss" has one value a step. "val_loss", and "val_<name>" for each metric, have
            one value an evaluation.
        evaluated_at: For each evaluation, how many steps had been taken.
        steps: The number of steps taken.
        total_steps: The number of steps planned, or None if the data does not tell.
        backend: What really ran: "llvm", "numpy" or "eager".
        seconds: Wall time spent on training and evaluation, without compiling or pacing.
        compile_seconds: Wall time spent on tracing and compiling.
        status: "running", "finished", "interrupted" or "failed".
    """

    history: dict[str, list[float]] = field(default_factory=lambda: {"loss": []})
    evaluated_at: list[int] = field(default_factory=list)
    steps: int = 0
    total_steps: int | None = None
    backend: str = "eager"
    seconds: float = 0.0
    compile_seconds: float = 0.0
    status: Status = "running"

    def __repr__(self) -> str:
        latest = "".join(
            f", {name}={values[-1]:.3g}" for name, values in self.history.items() if values
        )
        return f"Run({self.status}, steps={self.steps}, backend={self.backend!r}{latest})"


@dataclass(frozen=True)
class Preview:
    """A bounded sample of the data, on which a watcher may look at the model's predictions."""

    inputs: NDArray[Any]
    targets: NDArray[Any]
    held_out: bool  # drawn from the validation data, not the training data
    total: int  # rows in the data that the sample was drawn from
    predict: Callable[[NDArray[Any]], NDArray[Any]]  # the current model, out of training mode


@dataclass(frozen=True)
class Setup:
    """The facts about a run that never change."""

    optimizer: str
    device: str
    parameters: int
    preview: Preview | None


class Watcher(Protocol):
    """Told about a run between its chunks of steps, when the model is at a whole step.

    `update` may come thousands of times a second, so a watcher limits its own drawing.
    """

    def start(self, run: Run, setup: Setup) -> None: ...

    def update(self, run: Run) -> None: ...

    def finish(self, run: Run) -> None:
        """Called once after `start`, however the run ended."""
