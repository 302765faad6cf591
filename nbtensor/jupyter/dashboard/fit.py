"""Watching `fit`: its `Run` is summarised on a board, and the board is put on a screen."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbtensor.display import guard
from nbtensor.display.dashboard import DashboardState, health, predictions
from nbtensor.display.dashboard.predictions import PredictionPlotter, sample_rows
from nbtensor.display.dashboard.reel import FRAMES, Snapshots
from nbtensor.jupyter import looking
from nbtensor.jupyter.dashboard.predictions import from_drawing
from nbtensor.jupyter.dashboard.screens import (
    Dashboard,
    FrameClock,
    Screen,
    Speedometer,
    choose_screen,
    work_time,
)
from nbtensor.jupyter.looking import Looker
from nbtensor.training.monitor.watcher import Preview, Setup, Watcher
from nbtensor.training.run import Run

_CANNOT = "The model could not be run."
_TENDING_SECONDS = 0.25
_MOST_CROWDED = 4  # a run that gets still less of a core is waiting for its data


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
        board = DashboardState()
        return RunWatcher(board, kind(board), Panels())
    return None


def read_run(board: DashboardState, run: Run) -> None:
    """Bring a board up to date. The cost is that of the new steps alone."""
    board.status, board.fault, board.background = run.status, run.fault, run.background
    board.backend = run.backend if run.steps else None  # settled only by compiling
    board.steps, board.total_steps, board.seconds = run.steps, run.total_steps, run.seconds
    board.lr, board.pace, board.changes = run.lr, run.pace, tuple(run.changes)
    board.workers = tuple(run.workers)
    for name, values in list(run.history.items()):
        steps = range(1, len(values) + 1) if name == "loss" else run.evaluated_at
        board.catch_up(name, steps, values)


class RunWatcher:
    """Draws at a bounded rate and cost. No fault of its own ever stops the training."""

    def __init__(self, board: DashboardState, screen: Screen, panels: Panels) -> None:
        self._board, self._screen, self._panels = board, screen, panels
        self.frames = FRAMES if isinstance(screen, Dashboard) else None
        self._looks: list[tuple[Looker[Any], Callable[[], Any]]] = []
        self._doubts: list[tuple[str, Callable[[], Any]]] = []
        self._is_open = False
        self._clock, self._speed = FrameClock(), Speedometer()
        self._drawn: object = None  # what the last frame showed
        self._tended_at = 0.0
        self._worked = self._seconds = 0.0  # the processor's time and the run's, at the start

    def start(self, run: Run, setup: Setup) -> None:
        guard.attempt("the training's progress", lambda: self._open(run, setup))

    def update(self, run: Run) -> None:
        if not self._is_open:
            return
        while self._doubts:
            guard.attempt(*self._doubts.pop())
        now, board = time.monotonic(), self._board
        paused, steered = run.status == "paused", len(run.changes) != len(board.changes)
        state = run.steps, run.status, len(run.changes), len(run.evaluated_at)
        drawing = state != self._drawn and (now >= self._clock.due or steered or paused)
        for looker, see in self._looks:
            wanted = looker.is_due(run.steps, now) or (paused and looker.step != run.steps)
            if run.steps >= looker.mark or (drawing and wanted):
                looker.look(run.steps, see, run.seconds, self._busy())
        if drawing:
            self._drawn = state
            self._draw(run, self._screen.show)
        if now - self._tended_at > _TENDING_SECONDS:
            self._tended_at = now
            guard.attempt("the training's progress", self._screen.maintain)

    def finish(self, run: Run) -> None:
        looks = [] if run.status == "failed" else self._looks
        self._looks, self._doubts = [], []  # they hold the model
        if self._is_open:
            self._is_open = False
            try:
                for looker, see in looks:  # even at a step seen before: weights may be restored
                    looker.look(run.steps, see)
            finally:
                self._draw(run, self._screen.close)

    def _open(self, run: Run, setup: Setup) -> None:
        board, screen = self._board, self._screen
        with screen.lock:
            board.optimizer, board.device = setup.optimizer, setup.device
            board.parameters, board.own_loop = setup.parameters, False
            board.first_lr = run._first_lr  # of the whole run, if it has been resumed
            board.predictions, board.health = Snapshots(run.total_steps), Snapshots(run.total_steps)
            read_run(board, run)
        if isinstance(screen, Dashboard):
            screen.steer = lambda do, value: _steer(run, do, value)
            self._watch_predictions(run, setup)
            if self._panels.health:
                self._watch_health(run, setup)
        screen.open()
        self._is_open, self._clock = True, FrameClock()
        self._worked, self._seconds = time.process_time(), run.seconds

    def _watch_predictions(self, run: Run, setup: Setup) -> None:
        wanted, preview = self._panels.predictions, setup.preview
        look: Callable[[], predictions.Prediction | None]
        if not isinstance(wanted, bool):
            budget, look = looking.OWN_DRAWING, lambda: from_drawing(wanted)
        elif wanted and preview is not None:
            plotter = _plotter(preview)
            budget, look = looking.PREDICTIONS, lambda: plotter.plot(preview.predict)
        else:
            return

        def see() -> predictions.Prediction | None:
            return guard.attempt("the predictions", look) or predictions.placeholder(_CANNOT)

        looker = Looker(self._board.predictions, budget, self._screen.lock)
        self._look_first("the predictions", looker, run.steps, look)
        if self._board.predictions.items:
            self._looks.append((looker, see))

    def _watch_health(self, run: Run, setup: Setup) -> None:
        def see() -> Any:
            return guard.attempt("the layers' health", setup.health) or None

        snapshots = self._board.health
        looker = Looker(snapshots, looking.HEALTH, self._screen.lock)
        self._look_first("the layers' health", looker, run.steps, lambda: setup.health() or None)
        self._board.layer_slots = health.slots_for(
            len(snapshots.items[0][1]) if snapshots.items else 0
        )
        self._looks.append((looker, see))

    def _look_first(
        self, what: str, looker: Looker[Any], step: int, see: Callable[[], Any]
    ) -> None:
        """A model that cannot run is for `fit` to explain. Warn only if it turns out to train."""
        try:
            looker.look(step, see)
        except Exception:
            self._doubts.append((what, see))

    def _draw(self, run: Run, show: Callable[[], None]) -> None:
        board = self._board
        with self._screen.lock:
            if run.status == "paused" or len(run.changes) != len(board.changes):
                self._speed = Speedometer()
            guard.attempt("the training's progress", lambda: read_run(board, run))
            if run.ended:
                board.speed = run.steps / run.seconds if run.seconds else None
            else:
                board.speed = self._speed.read(run.steps)
            # Taking in new values is no part of the cost: waiting would only leave more of them.
            began = work_time()
            guard.attempt("the training's progress", show)
            self._clock.drew(work_time() - began, busy=self._busy())

    def _busy(self) -> float:
        board = self._board
        if board.pace or board.status == "paused":
            return busy_share(board)
        worked = time.process_time() - self._worked
        return min(max((board.seconds - self._seconds) / max(worked, 0.01), 1), _MOST_CROWDED)


def busy_share(board: DashboardState) -> float:
    """How much of its time a run spends on training, and not on waiting for its pace."""
    if board.status == "paused":
        return 0.0
    if not (board.pace and board.total_steps):
        return 1.0
    return min(1.0, board.seconds / max(board.steps, 1) * board.total_steps / board.pace)


def _plotter(preview: Preview) -> PredictionPlotter:
    chosen = sample_rows(len(preview.inputs), preview.inputs[:1].size)
    rows, compare = preview.rows[chosen], preview.compare
    noun = "validation row" if preview.held_out else "training row"
    inputs, targets = preview.inputs[chosen], preview.targets[chosen]
    return PredictionPlotter(
        inputs, targets, rows=rows, total=preview.total, noun=noun, compare=compare
    )


def _steer(run: Run, do: str, value: float | None) -> None:
    if do == "lr":
        run.set(lr=value)
    elif do == "pace":
        run.set(pace=value)
    else:
        getattr(run, do)()
