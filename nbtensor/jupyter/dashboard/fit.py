"""The dashboard of `fit`: a monitor with probes for the predictions and the layers' health."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from nbtensor.display import guard
from nbtensor.display.dashboard import health
from nbtensor.display.dashboard.predictions import (
    Prediction,
    PredictionPlotter,
    placeholder,
    sample_rows,
)
from nbtensor.jupyter.dashboard.predictions import as_logged, from_drawing
from nbtensor.jupyter.dashboard.screens import Dashboard, attempt, choose_screen
from nbtensor.training.callback import aside
from nbtensor.training.monitor import probes
from nbtensor.training.monitor.monitor import Monitor, Screen
from nbtensor.training.monitor.probes import Measure, Probe, Snapshots
from nbtensor.training.monitor.readings import Reading
from nbtensor.training.monitor.watcher import Preview, Setup, Watcher
from nbtensor.training.run import Run

_CANNOT = "The model could not be run."


@dataclass(frozen=True)
class Panels:
    """Which panels are wanted. `predictions` may be the user's own drawing."""

    predictions: Any = True
    health: bool = True


def choose_watcher(live: Any) -> Watcher | None:
    """The watcher that suits this front end, or None if "auto" finds nobody looking.

    `live` is True, False, "auto" or what `nbt.live()` returns.
    """
    if hasattr(live, "_watcher"):
        return live._watcher()
    if live and (kind := choose_screen(insist=live is True)):
        return FitMonitor(kind(), Panels())
    return None


class FitMonitor(Monitor):
    def __init__(self, screen: Screen, panels: Panels) -> None:
        super().__init__(screen, attempt)
        self.frames = probes.FRAMES if isinstance(screen, Dashboard) else None
        self.run: Run | None = None
        self._panels = panels
        self._failed: list[tuple[str, Callable[[], object]]] = []  # before the first step

    def start(self, run: Run, setup: Setup) -> None:
        self.run = run
        if isinstance(screen := self._screen, Dashboard):
            attempt(partial(self._probe_predictions, screen, run, setup.preview))
            attempt(partial(self._probe_health, screen, run, setup))
        super().start(run, setup)

    def update(self, run: Run) -> None:
        while self._failed:
            guard.attempt(*self._failed.pop())
        self._take_shown(run)
        super().update(run)

    def finish(self, run: Run) -> None:
        self._failed.clear()
        self._take_shown(run)
        super().finish(run)

    def _take_shown(self, run: Run) -> None:
        """The images and text that `on_evaluation` has returned."""
        if not isinstance(screen := self._screen, Dashboard):
            return
        for name in list(run._shown):
            step, value = run._shown.pop(name)
            if item := guard.attempt(f"the images {name!r}", partial(as_logged, value)):
                with screen.lock:
                    screen.state.log(name, step, item)

    def _probe_predictions(self, screen: Dashboard, run: Run, preview: Preview | None) -> None:
        wanted = self._panels.predictions
        plot: Measure[Prediction]
        if not isinstance(wanted, bool):
            budget, plot = probes.OWN_DRAWING, aside()(partial(from_drawing, wanted))
        elif wanted and preview is not None:
            budget, plot = probes.PREDICTIONS, partial(_plotter(preview).plot, preview.predict)
        else:
            return

        def measure() -> Prediction:
            return guard.attempt("the predictions", plot) or placeholder(_CANNOT)

        snapshots = screen.state.predictions = Snapshots(run.total_steps)
        probe = Probe(snapshots, budget, screen.lock, measure)
        self._take_first("the predictions", probe, run, plot)
        if snapshots.items:
            self.probes.append(probe)

    def _probe_health(self, screen: Dashboard, run: Run, setup: Setup) -> None:
        def measure() -> Reading | None:
            return guard.attempt("the layers' health", setup.health)

        screen.state.layer_slots = 0
        if self._panels.health:
            snapshots = screen.state.health = Snapshots(run.total_steps)
            setup.keep_health(snapshots)
            probe = Probe(snapshots, probes.HEALTH, screen.lock, measure)
            self._take_first("the layers' health", probe, run, setup.health)
            layers = snapshots.items[0][1].layers if snapshots.items else ()
            screen.state.began_with_findings = any(one.findings for _, one in snapshots.items)
            screen.state.layer_slots = health.slots_for(len(layers))
            self.probes.append(probe)

    def _take_first(self, what: str, probe: Probe[Any], run: Run, measure: Measure[Any]) -> None:
        """A model that cannot run is for `fit` to explain. Warn only if it turns out to train."""
        try:
            probe.take(run, measure)
        except Exception:
            self._failed.append((what, measure))


def _plotter(preview: Preview) -> PredictionPlotter:
    chosen = sample_rows(len(preview.inputs), preview.inputs[:1].size)
    return PredictionPlotter(
        preview.inputs[chosen],
        preview.targets[chosen],
        rows=preview.rows[chosen],
        total=preview.total,
        noun="validation row" if preview.held_out else "training row",
        compare=preview.compare,
        classes=preview.classes,
    )
