"""The predictions and the layers' health in a loop of the user's own: when each is looked at.

All of it runs on the loop's thread, as only there is the model at a whole step.
"""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from nbtensor.display import guard
from nbtensor.display.dashboard import DashboardState, health
from nbtensor.display.dashboard.predictions import Prediction
from nbtensor.display.dashboard.reel import Snapshots
from nbtensor.jupyter import looking
from nbtensor.jupyter.dashboard import predictions
from nbtensor.jupyter.dashboard.fit import Panels, busy_share
from nbtensor.jupyter.looking import Budget, Looker
from nbtensor.jupyter.loop_health import LayerProbe


class LoopPanels:
    """Fills the board's reels. `seconds()` tells how long the loop has trained."""

    def __init__(
        self,
        board: DashboardState,
        wanted: Panels,
        model: Any,
        lock: threading.RLock,
        seconds: Callable[[], float],
    ) -> None:
        self._board, self._lock, self._seconds = board, lock, seconds
        self._drawing = wanted.predictions if callable(wanted.predictions) else None
        self._probe = LayerProbe(model) if model is not None and wanted.health else None
        self._shots: Looker[Prediction] | None = None
        self._unseen: tuple[int | None, Callable[[], Prediction]] | None = None  # and its step
        board.predictions, board.health = Snapshots(board.total_steps), Snapshots(board.total_steps)
        if self._probe is not None:
            board.layer_slots = health.slots_for(len(self._probe.layers))

    def open(self) -> None:
        self._health = Looker(self._board.health, looking.HEALTH, self._lock)

    def let_go(self) -> None:
        """Hold the model and the data no longer."""
        self._probe = self._unseen = None

    def offer(
        self, step: int, make: Callable[[], Prediction], budget: Budget, *, keeps: bool
    ) -> bool:
        """Make this shot if one is due, and say so. Otherwise it waits, until a later one comes.

        One of arrays `keeps` what was true at this step. One of a function is of when it is made.
        """
        looker = self._shots = self._shots or Looker(self._board.predictions, budget, self._lock)
        if not looker.is_due(step, time.monotonic()):
            self._unseen = step if keeps else None, make
            return False
        self._unseen = None
        if looker.step < 0:  # a mistake in the call shows at once, where it was made
            self._look(looker, step, make)
        else:
            self._look(looker, step, lambda: guard.attempt("the predictions", make))
        return True

    def look_at_predictions(self, step: int, *, at_once: bool) -> None:
        """Make the shot that is waiting, if it is due by now."""
        looker = self._shots
        if looker is None:
            return
        if self._drawing is not None and looker.step != step:
            self._unseen = self._unseen or (None, partial(predictions.from_drawing, self._drawing))
        if self._unseen and (at_once or looker.is_due(step, time.monotonic())):
            (given_at, make), self._unseen = self._unseen, None
            at = step if given_at is None else given_at
            self._look(looker, at, lambda: guard.attempt("the predictions", make))

    def look_at_layers(self, step: int) -> None:
        """Finish the measurement that is under way, and begin another if it is due."""
        probe, now = self._probe, time.monotonic()
        if probe is None:
            return
        if probe.began_at is not None and step > probe.began_at:
            self._look(self._health, step, lambda: probe.measure(step) or None)
        wanted = self._health.is_due(step, now) or self._board.status == "paused"
        if probe.began_at is None and wanted:
            probe.begin(step)

    def next_step(self, step: int) -> float:
        """The next step at which there is something to look at, whatever the time."""
        marks = [math.inf]
        if self._probe is not None:
            marks.append(self._health.mark if self._probe.began_at is None else step + 1)
        if self._shots is not None and self._drawing is not None:
            marks.append(self._shots.mark)
        return min(marks)

    def _look(self, looker: Looker[Any], step: int, see: Callable[[], Any]) -> None:
        looker.look(step, see, self._seconds(), busy_share(self._board))
