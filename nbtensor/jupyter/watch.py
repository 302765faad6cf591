"""Watching `fit`: its `Run` is summarised on a board, and the board is put on a screen."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nbtensor.display import guard
from nbtensor.display.dashboard import Board
from nbtensor.display.dashboard.predictions import Predictions, choose_kind
from nbtensor.jupyter.dashboard import Dashboard
from nbtensor.jupyter.screens import FrameClock, Screen, choose_screen
from nbtensor.training.run import Preview, Run, Setup, Watcher


def choose_watcher(live: Literal["auto"] | bool) -> Watcher | None:
    """The watcher that suits this front end, or None if "auto" finds nobody looking."""
    screen = choose_screen(insist=live is True) if live else None
    return RunWatcher(screen, predicts=screen is Dashboard) if screen else None


class RunWatcher:
    """Draws at a bounded rate and cost. No fault of its own ever stops the training."""

    def __init__(self, make_screen: Callable[[Board], Screen], *, predicts: bool) -> None:
        self._make_screen = make_screen
        self._predicts = predicts
        self._screen: Screen | None = None
        self._preview: Preview | None = None
        self._clock = FrameClock()
        self._last_frame = 0.0, 0.0  # when it ended, and the run's seconds by then

    def start(self, run: Run, setup: Setup) -> None:
        guard.attempt("the training's progress", lambda: self._open(run, setup))

    def update(self, run: Run) -> None:
        if self._screen is not None and time.monotonic() >= self._clock.due:
            self._draw(run, self._screen.show)

    def finish(self, run: Run) -> None:
        if self._screen is not None:
            self._draw(run, self._screen.close)
        self._screen = self._preview = None

    def _open(self, run: Run, setup: Setup) -> None:
        self._board = Board(run.total_steps, setup.optimizer, setup.device, setup.parameters)
        self._read(run)
        if self._predicts and (preview := setup.preview) is not None:
            self._preview = preview
            self._board.predictions = guard.attempt("the predictions", lambda: _first(preview))
        self._screen = self._make_screen(self._board)
        self._last_frame = time.monotonic(), run.seconds
        self._screen.open()
        self._clock = FrameClock()

    def _draw(self, run: Run, show: Callable[[], None]) -> None:
        guard.attempt("the training's progress", lambda: self._read(run))
        if run.status == "running":
            self._board.speed = self._clock.speed(run.steps)
        else:
            self._board.speed = run.steps / run.seconds if run.seconds else None
        began = time.monotonic()
        self._predict()
        guard.attempt("the training's progress", show)
        # A paced run waits most of the time, and drawing meanwhile costs it nothing.
        since, seconds = self._last_frame
        busy = min(1, (run.seconds - seconds) / (began - since)) if began > since else 1
        self._clock.drew(time.monotonic() - began, busy=busy)
        self._last_frame = time.monotonic(), run.seconds

    def _read(self, run: Run) -> None:
        board = self._board
        board.status = run.status
        board.backend = run.backend if run.steps else None  # settled only by compiling
        board.steps, board.total_steps, board.seconds = run.steps, run.total_steps, run.seconds
        for name, values in run.history.items():
            steps = run.evaluated_at if name.startswith("val_") else range(1, len(values) + 1)
            board.catch_up(name, steps, values)

    def _predict(self) -> None:
        if (preview := self._preview) is not None and self._board.predictions is not None:
            outputs = guard.attempt("the predictions", lambda: _outputs(preview))
            self._board.predictions = replace(self._board.predictions, outputs=outputs)


def _first(preview: Preview) -> Predictions | None:
    inputs, targets, outputs = preview.inputs, preview.targets, _outputs(preview)
    kind = choose_kind(inputs, targets, outputs)
    return kind and Predictions(kind, inputs, targets, outputs, preview.held_out, preview.total)


def _outputs(preview: Preview) -> NDArray[Any]:
    with np.errstate(all="ignore"):  # the panel marks a NaN; a warning would only move it down
        return np.asarray(preview.predict(preview.inputs))
