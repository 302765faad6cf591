"""All that a dashboard shows. Its size does not depend on the length of the run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nbtensor.display import numbers
from nbtensor.display.dashboard.predictions import Predictions
from nbtensor.display.dashboard.series import Series
from nbtensor.training.run import Status

VALIDATION = "val_"


@dataclass(eq=False)
class Board:
    """The state of a run at one moment. What is not known is None, and is left out."""

    total_steps: int | None = None
    optimizer: str | None = None
    device: str | None = None
    parameters: int | None = None
    backend: str | None = None
    status: Status = "running"
    steps: int = 0
    seconds: float = 0.0
    speed: float | None = None  # steps a second
    series: dict[str, Series] = field(default_factory=dict)
    predictions: Predictions | None = None

    def catch_up(self, name: str, steps: Sequence[int], values: Sequence[float]) -> None:
        """Take in what is new of a growing record. `values[i]` belongs to `steps[i]`."""
        series = self.series.get(name) or Series.planned(self.total_steps)
        new = slice(series.count, min(len(steps), len(values)))
        self.series[name] = series.extended(steps[new], values[new])

    def quantities(self) -> list[str]:
        """The names of the charts, the loss first. `x` and `val_x` share one."""
        names = dict.fromkeys(name.removeprefix(VALIDATION) for name in self.series)
        return sorted(names, key=lambda name: name != "loss") or ["loss"]

    def pair(self, quantity: str) -> tuple[Series | None, Series | None]:
        """A quantity on the training data, and on the validation data."""
        return self.series.get(quantity), self.series.get(VALIDATION + quantity)

    def text(self) -> str:
        """Only what never changes: nbval compares a display's first text with its last."""
        words = ["Training"]
        if self.parameters is not None:
            words.append(numbers.count(self.parameters, "parameter"))
        if self.optimizer:
            words.append(f"with {self.optimizer}")
        if self.device:
            words.append(f"on {self.device}")
        if self.total_steps is not None:
            words.append(f"for {numbers.count(self.total_steps, 'step')}")
        return " ".join(words)


def reading(name: str, series: Series) -> str:
    """The latest value of a series as people say it: an accuracy is a percentage."""
    if not series.count:
        return numbers.MISSING
    if is_share(name, series.low, series.high) and 0 <= series.last <= 1:
        return numbers.percent(series.last)
    return numbers.number(series.last)


def is_share(name: str, low: float, high: float) -> bool:
    return name.rpartition("_")[2] in ("accuracy", "acc") and low >= 0 and high <= 1
