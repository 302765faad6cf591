"""Steering a loop of the user's own. Its calls to `plot.log` are where it can be held."""

import math
import time
from collections.abc import Callable
from typing import Any

from nbtensor.display.dashboard import DashboardState
from nbtensor.training.monitor.controls import Controls
from nbtensor.training.monitor.steering import LearningRate
from nbtensor.training.run import Change

_NAP = 0.05


class Stopped(BaseException):
    """Leaves the block of `nbt.live()`, which ends it quietly. `except Exception` lets it pass."""


class LoopSteering:
    def __init__(self, board: DashboardState, optimizer: Any) -> None:
        self._board = board
        self._rate = None if optimizer is None else LearningRate(optimizer)
        self._controls = Controls()
        self.changes: list[Change] = []
        self._began = time.monotonic()
        self._waited = 0.0  # seconds spent paused or waiting for the pace
        self._held_from = math.inf  # the step at which to hold the loop
        self._anchor: tuple[float, int] | None = None  # the time and step that the pace counts from
        board.lr = board.first_lr = self.lr

    @property
    def lr(self) -> float | None:
        return None if self._rate is None else self._rate.get()

    @property
    def active(self) -> bool:
        """Whether `attend` is needed at every step."""
        return bool(self._controls.requests or self._board.pace or self._held_from < math.inf)

    def start_clock(self) -> None:
        self._began = time.monotonic()

    def seconds(self) -> float:
        """How long the loop has run, without the time for which it was held."""
        return time.monotonic() - self._began - self._waited

    def ask(self, do: str, value: float | None) -> None:
        """From any thread."""
        self._controls.ask((do, value), wait=False)

    def attend(self, step: int, show: Callable[[bool], None]) -> None:
        """Do what was asked, and hold the loop for as long as that takes.

        `show(at_once)` is called meanwhile.
        """
        while True:
            changed = self._obey(step)
            wait = _NAP if step >= self._held_from else self._wait_for_pace(step)
            if changed or wait > 0:
                show(changed or step >= self._held_from)
            if wait <= 0:
                return
            began = time.monotonic()
            self._controls.sleep(min(wait, _NAP))
            self._waited += time.monotonic() - began

    def _obey(self, step: int) -> bool:
        board, requests = self._board, self._controls.requests
        count = len(self.changes)
        while requests:
            do, value = requests.popleft()
            paused = self._held_from < math.inf
            if (do, paused) in (("pause", True), ("resume", False)):
                continue
            if do == "lr" and self._rate is None:
                continue
            self.changes.append(Change(step, do, 1 if do == "step" else value))
            self._anchor = None
            if do == "stop":
                raise Stopped
            if do == "lr" and self._rate is not None:
                self._rate.set(value)
            elif do == "pace":
                board.pace = value or None
            elif do == "step":
                self._held_from = (max(self._held_from, step) if paused else step) + 1
            else:
                self._held_from = step if do == "pause" else math.inf
            board.status = "paused" if self._held_from < math.inf else "running"
        return len(self.changes) > count

    def _wait_for_pace(self, step: int) -> float:
        pace, total = self._board.pace, self._board.total_steps
        if not (pace and total) or self._held_from < math.inf:
            return 0.0
        began, first = self._anchor = self._anchor or (time.monotonic(), step - 1)
        return began + pace * (step - first) / total - time.monotonic()
