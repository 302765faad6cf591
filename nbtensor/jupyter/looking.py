"""When to look at a model: for its predictions, or for the health of its layers."""

import math
import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from nbtensor.display.dashboard.reel import FRAMES, Snapshots
from nbtensor.jupyter.dashboard.screens import FrameClock, work_time
from nbtensor.jupyter.live_output import FRAME_SECONDS
from nbtensor.training.monitor.watcher import next_frame

T = TypeVar("T")

_STRIDES = (1, 3, 6, 12)  # among the evenly spaced steps; each still divides a run evenly


class Budget(NamedTuple):
    """What a kind of look may cost."""

    share: float  # of the run's time
    short: float  # seconds, in a run so short that its share would leave it no replay
    unplanned: float  # seconds, at the start of a run of unknown length
    brief: float = 2.0  # a run of fewer seconds than this is short
    gap: float = FRAME_SECONDS  # the least time between looks that go by the clock


PREDICTIONS, HEALTH = Budget(0.006, 0.3, 0.05), Budget(0.003, 0.15, 0.02, gap=0.4)
# The user has asked for these.
HANDED_OVER, OWN_DRAWING = Budget(0.03, 0.5, 0.25, math.inf), Budget(0.1, 3, 3, math.inf)


class Looker(Generic[T]):
    """Fills a reel: at evenly spaced steps while that is cheap, and as often as time allows."""

    def __init__(self, snapshots: Snapshots[T], budget: Budget, lock: threading.RLock) -> None:
        self._reel, self._budget, self._lock = snapshots, budget, lock
        self._clock = FrameClock(budget.share, budget.gap)
        self._spent = 0.0
        self.step = -1  # of the last look
        self.mark = 0.0  # the step of the next look that does not wait for the clock

    def is_due(self, step: int, now: float) -> bool:
        return step >= self.mark or (step != self.step and now >= self._clock.due)

    def look(
        self, step: int, see: Callable[[], T | None], seconds: float = 0.0, busy: float = 1.0
    ) -> None:
        """The run has trained for `seconds`, and does so for the share `busy` of its time."""
        began = work_time()
        if (seen := see()) is not None:
            with self._lock:
                self._reel.add(step, seen)
        cost = work_time() - began if self.step >= 0 else 0.0  # the first look pays for imports
        self.step, self._spent = step, self._spent + cost
        self._clock.drew(cost, busy=busy)
        self.mark = self._next_mark(step, seconds, busy)

    def _next_mark(self, step: int, seconds: float, busy: float) -> float:
        total, budget = self._reel.total, self._budget
        if not total or step >= total:
            return max(step + 1, 1.1 * step) if self._spent < budget.unplanned else math.inf
        expected = seconds * total / max(step, 1)
        allowed = budget.share * expected
        if expected / max(busy, 1) < budget.brief or busy < 0.5:
            allowed = max(allowed, budget.short)
        for stride in _STRIDES:
            if self._clock.cost * FRAMES / stride <= allowed:
                return next_frame(step, total, FRAMES // stride)
        return math.inf
