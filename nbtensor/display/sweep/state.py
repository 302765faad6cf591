"""What the view of a sweep keeps between frames, and how its rows are ordered and coloured."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from nbtensor.cluster.sweeps import grid
from nbtensor.cluster.sweeps.results import SweepResults, Trial, direction
from nbtensor.display.dashboard import DashboardState
from nbtensor.display.dashboard.pictures import HUES

PAGE = 12  # rows
_LEADERS = 5  # that have a colour, where there are too many trials for each to have one
_RUNNING = 3  # that have one too
_COLOURS = [hue for hue in HUES if hue != "#7F8C9A"]  # grey is for the rest
_STATUSES = ("finished", "running", "stopped", "diverged", "failed", "waiting")


class TableColumn(NamedTuple):
    kind: Literal["fact", "setting", "metric"]
    name: str


@dataclass(frozen=True)
class TableOptions:
    """How someone has chosen to look at the table."""

    column: TableColumn | None = None  # None is the sweep's own ranking
    descending: bool = False
    page: int = 0
    picked: int | None = None


class SweepState:
    def __init__(self, results: SweepResults) -> None:
        self.results = results
        self.words = [
            {name: grid.word(value) for name, value in trial.config.items()}
            for trial in results.trials
        ]
        self._progress: dict[int, tuple[object, int, DashboardState]] = {}
        self._colours: dict[bool, dict[int, str]] = {}  # of the live view, and of the picture

    def progress(self, trial: Trial) -> DashboardState:
        """Its curves, thinned. The cost is that of the new values alone."""
        curves = trial._curves
        known, count, progress = self._progress.get(trial.number, (None, 0, None))
        if progress is None or known is not curves:
            progress, count = DashboardState(), -1
        if count != (now := sum(len(values) for _, values in curves.values())):
            running = trial.status == "running"
            progress.status = "running" if running else "finished"
            progress.steps, progress.total_steps = trial.steps, trial._total_steps
            for name, (steps, values) in curves.items():
                progress.catch_up(name, steps, values)
            self._progress[trial.number] = curves, now, progress
        return progress

    def label(self, trial: Trial) -> str:
        words = self.words[trial.number]
        return ", ".join(f"{name}={words[name]}" for name in self.results.varied if name in words)

    def columns(self) -> list[TableColumn]:
        results = self.results
        names = results.names()
        names.sort(key=results.goal()[0].__ne__)
        return [
            TableColumn("fact", "trial"),
            *(TableColumn("setting", name) for name in results.varied or results.settings),
            *(TableColumn("metric", name) for name in names),
            *(TableColumn("fact", name) for name in ("steps", "time", "status")),
        ]

    def sorting(self, options: TableOptions) -> tuple[TableColumn, bool]:
        if options.column is not None:
            return options.column, options.descending
        metric, maximize = self.results.goal()
        if maximize is None:  # any other order would look like a ranking
            return TableColumn("fact", "trial"), False
        return TableColumn("metric", metric), maximize

    def sorted_by(self, options: TableOptions, column: TableColumn) -> TableOptions:
        """After a click on a header: the best first or, if it was already sorted, the reverse."""
        before, descending = self.sorting(options)
        if column == before:
            descending = not descending
        elif column == self.sorting(TableOptions())[0]:
            descending = self.sorting(TableOptions())[1]
        else:
            descending = column == ("fact", "status") or (
                column.kind == "metric" and direction(column.name) is True
            )
        return TableOptions(column, descending, 0, options.picked)

    def rows(self, options: TableOptions) -> list[Trial]:
        """Ties are in the sweep's own order. What has no value comes last, either way."""
        rows = self._sorted(self.results.trials, *self.sorting(TableOptions()))
        if len(rows) <= PAGE or self.results.status != "running":
            rows.sort(key=lambda trial: _STATUSES.index(trial.status))
        else:  # or the leaders would push what is running off the page
            running = [trial for trial in self.results.trials if trial.status == "running"]
            running = running[:_RUNNING]
            rows = [trial for trial in rows if trial not in running]
            rows.sort(key=lambda trial: _STATUSES.index(trial.status))
            rows = running + rows
        return rows if options.column is None else self._sorted(rows, *self.sorting(options))

    def colours(self, page: list[Trial], picked: int | None, *, live: bool) -> dict[int, str]:
        """For the trials that stand out. One keeps its colour for as long as it does."""
        trials = self.results.trials
        if len(trials) <= len(_COLOURS):
            return dict(enumerate(_COLOURS[: len(trials)]))
        running = [trial.number for trial in page if trial.status == "running"]
        ended = [trial.number for trial in page if trial.status != "running" and trial.metrics]
        wanted = ended[:_LEADERS] + running[:_RUNNING]
        wanted += [picked] if picked is not None and picked not in wanted else []
        kept = {n: hue for n, hue in self._colours.get(live, {}).items() if n in wanted}
        free = (hue for hue in _COLOURS if hue not in kept.values())
        self._colours[live] = {number: kept.get(number) or next(free) for number in wanted}
        return self._colours[live]

    def _sorted(self, trials: list[Trial], column: TableColumn, descending: bool) -> list[Trial]:
        keys = {trial.number: _key(trial, column) for trial in trials}
        known = [trial for trial in trials if keys[trial.number] is not None]
        known.sort(key=lambda trial: keys[trial.number], reverse=descending)
        return known + [trial for trial in trials if keys[trial.number] is None]


def _key(trial: Trial, column: TableColumn) -> Any:
    kind, name = column
    if kind == "setting":
        return grid.order(trial.config[name]) if name in trial.config else None
    if kind == "metric":
        value = trial.metrics.get(name, math.nan)
        return None if math.isnan(value) else value
    if name == "trial":
        return trial.number
    if trial.status == "waiting":
        return None
    if name == "status":
        return _STATUSES.index(trial.status)
    return trial.steps if name == "steps" else trial.seconds
