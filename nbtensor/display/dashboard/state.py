"""All that a dashboard shows. The cost of drawing it does not grow with the run."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbtensor.display import numbers
from nbtensor.display.dashboard.axes import room_for
from nbtensor.display.dashboard.predictions import Prediction
from nbtensor.display.dashboard.samples import Logged
from nbtensor.display.dashboard.series import Series, width_for
from nbtensor.training.monitor.monitor import LoopRun
from nbtensor.training.monitor.probes import Snapshots
from nbtensor.training.monitor.readings import Reading
from nbtensor.training.monitor.watcher import Setup
from nbtensor.training.run import Change, Run, Status, Worker

VALIDATION = "val_"
_MOST_LOGGED = 6  # names of images and text


@dataclass(frozen=True)
class ViewOptions:
    """How someone has chosen to look at a dashboard."""

    live: bool = False  # a script is present, so draw the controls
    heard: bool = False  # what they send reaches the kernel now
    silent: bool = False  # nothing has come for so long that nothing will
    in_file: bool = False  # the script is that of a saved file, which has no run to steer
    moved: bool = False  # its own output was cleared, so it may stand beside a later run
    smoothing: float = 0.0
    log: bool | None = None  # the scale of the main chart; None lets the values decide
    zoom: tuple[int, int] | None = None  # the first and last step on show
    replay: int | None = None  # the step whose predictions are shown, if not the latest


@dataclass(frozen=True, eq=False)
class Trial:
    """A copy that was trained with the change of one finding."""

    kind: str  # of the finding
    words: str  # for the change
    loss: Series
    readings: Sequence[Reading]
    figures: Sequence[tuple[str, float, float]]  # a name, and its last value in the run and here

    def nearest(self, step: int) -> Reading:
        return min(self.readings, key=lambda one: abs(one.step - step), default=Reading(()))


@dataclass(eq=False)
class DashboardState:
    """The state of a run at one step. What is not known is None, and is left out."""

    total_steps: int | None = None
    optimizer: str | None = None
    device: str | None = None
    parameters: int | None = None
    backend: str | None = None
    status: Status = "running"
    steps: int = 0
    seconds: float = 0.0
    speed: float | None = None  # steps a second
    lr: float | None = None
    first_lr: float | None = None
    resumed_at: int | None = None
    pace: float | None = None
    fault: str | None = None
    own_loop: bool = False  # a loop of the user's own, which may log a new name at any time
    background: bool = False
    compiling: bool = False
    changes: Sequence[Change] = ()
    workers: Sequence[Worker] = ()
    series: dict[str, Series] = field(default_factory=dict)
    predictions: Snapshots[Prediction] = field(default_factory=Snapshots)
    health: Snapshots[Reading] = field(default_factory=Snapshots)
    logged: dict[str, Snapshots[Logged]] = field(default_factory=dict)  # images and text
    began_with_findings: bool = False  # so they get more room, for the whole run
    may_try: bool = False  # a finding's change can be tried on a copy
    trying: str | None = None  # the kind of the finding whose copy is training
    trial: Trial | None = None
    trial_fault: tuple[str, str] | None = None  # the kind, and why there is no trial
    layer_slots: int = 0  # how many layers have room; it is fixed, so that the height is
    drawn: dict[str, tuple[object, str]] = field(default_factory=dict)  # rows, and what they show
    records: dict[str, tuple[Sequence[int], Sequence[float]]] = field(default_factory=dict)
    _far_off: bool = False  # the planned end is more than ten minutes away
    _zoomed: dict[str, tuple[tuple[int, int], Series]] = field(default_factory=dict)

    @property
    def ended(self) -> bool:
        return self.status not in ("running", "paused")

    @property
    def horizon(self) -> int:
        """The last step on the charts: the planned one, unless that would squash the curve."""
        total, steps = self.total_steps, self.steps
        if self.ended and steps:
            return steps
        if total is None or steps > total:
            return room_for(steps)
        return min(room_for(steps), total) if self._far_off else total

    def describe(self, run: Run, setup: Setup) -> None:
        """Take in what is known before a run starts."""
        self.optimizer, self.device = setup.optimizer, setup.device
        self.parameters, self.own_loop = setup.parameters, isinstance(run, LoopRun)
        self.read(run)

    def read(self, run: Run, speed: float | None = None) -> None:
        """Catch up with a run. The cost is that of the new steps alone."""
        self.status, self.fault, self.background = run.status, run.fault, run.background
        self.backend = run.backend if run.steps else None  # settled only by compiling
        self.compiling = run._is_compiling and run.status == "running"
        self.steps, self.total_steps, self.seconds = run.steps, run.total_steps, run.seconds
        self.speed = run.steps / run.seconds if run.ended and run.seconds else speed
        self.lr, self.pace, self.changes = run.lr, run.pace, tuple(run.changes)
        self.first_lr, self.resumed_at = run._first_lr, run.resumed_at
        self.workers = tuple(run.workers)
        for name, values in list(run.history.items()):
            self.catch_up(name, run.steps_of(name), values)

    def catch_up(self, name: str, steps: Sequence[int], values: Sequence[float]) -> None:
        """Take in what is new of a growing record. `values[i]` belongs to `steps[i]`."""
        if self.seconds > 2 and 300 * self.steps < (self.total_steps or 0):
            self._far_off = True
        series = self.series.get(name)
        # Buckets that were made for a far longer run would blur this one.
        wanted = width_for(self.horizon)
        widest = 1 if self.ended and wanted == 1 else 4 * wanted  # an early end shows every step
        if series is None or series.width > widest:
            series = Series.planned(self.horizon)
        new = slice(series.count, min(len(steps), len(values)))
        self.series[name] = series.extended(steps[new], values[new])
        self.records[name] = steps, values

    def log(self, name: str, step: int, item: Logged) -> None:
        if name in self.logged or len(self.logged) < _MOST_LOGGED:
            self.logged.setdefault(name, Snapshots(self.total_steps)).add(step, item)

    def sliders(self) -> dict[str, Snapshots[Any]]:
        """What can be replayed, by the message of its slider."""
        logged = {f"logged {n}": snapshots for n, snapshots in enumerate(self.logged.values())}
        return {"replay": self.predictions, "layers": self.health, **logged}

    def within(self, name: str, zoom: tuple[int, int] | None) -> Series | None:
        """A series, or a stretch of it gathered afresh, so that zooming in shows single steps."""
        if zoom is None or name not in self.series:
            return self.series.get(name)
        (steps, values), known = self.records[name], self.series[name].count
        window, series = self._zoomed.get(name, (None, None))
        if series is None or window != zoom:
            series = Series.planned(zoom[1] - zoom[0], origin=zoom[0])
        start = bisect_left(steps, zoom[0], 0, known) + series.count
        new = slice(start, bisect_right(steps, zoom[1], 0, known))
        series = series.extended(steps[new], values[new])
        self._zoomed[name] = zoom, series
        return series

    def quantities(self) -> list[str]:
        """The names of the charts, the loss first. `x` and `val_x` share one."""
        names = dict.fromkeys(name.removeprefix(VALIDATION) for name in self.series)
        return sorted(names, key=lambda name: name != "loss") or ["loss"]

    def pair(
        self, quantity: str, zoom: tuple[int, int] | None = None
    ) -> tuple[Series | None, Series | None]:
        """A quantity on the training data, and on the validation data."""
        return self.within(quantity, zoom), self.within(VALIDATION + quantity, zoom)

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


def metric_text(name: str, value: float | None) -> str:
    """A value as people say it: an accuracy is a percentage."""
    if value is None:
        return numbers.MISSING
    return numbers.percent(value) if is_share(name, value, value) else numbers.number(value)


def latest_text(name: str, series: Series) -> str:
    """The same for the latest value of a series, which is a percentage only if all are."""
    if not series.count:
        return numbers.MISSING
    if is_share(name, series.low, series.high) and 0 <= series.last <= 1:
        return numbers.percent(series.last)
    return numbers.number(series.last)


def is_share(name: str, low: float, high: float) -> bool:
    return name.rpartition("_")[2] in ("accuracy", "acc") and low >= 0 and high <= 1
