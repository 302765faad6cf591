"""When to measure a model that is being trained, and which of the results to keep."""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from nbtensor.training.run import Run

T = TypeVar("T")
Measure = Callable[[], T | None]  # None if there is nothing to keep

FRAME_SECONDS = 1 / 15  # with the static picture, this stays under 20 messages a second
FRAMES = 24  # snapshots of a run that reaches its planned end; up to twice as many of any other
_STRIDES = (1, 3, 6, 12)  # among the evenly spaced steps; each still divides a run evenly


class Budget(NamedTuple):
    """What a probe may cost."""

    share: float  # of the run's time
    short: float  # seconds, in a run so short that its share would leave it no replay
    unplanned: float  # seconds, at the start of a run of unknown length
    brief: float = 2.0  # a run of fewer seconds than this is short
    gap: float = FRAME_SECONDS  # the least time between measurements that go by the clock


PREDICTIONS, HEALTH = Budget(0.006, 0.3, 0.05), Budget(0.002, 0.15, 0.02, gap=0.4)
# The user has asked for these.
HANDED_OVER, OWN_DRAWING = Budget(0.03, 0.5, 0.25, math.inf), Budget(0.1, 3, 3, math.inf)


def next_frame(step: int, total: int, frames: int) -> int:
    """The first after `step` of so many evenly spaced steps, of which the last is `total`."""
    number = step * frames // total + 1
    return -(-total * number // frames)


def work_time() -> float:
    """A clock for costs. Waiting for a core or the interpreter's lock is none, where that shows."""
    return time.perf_counter() if sys.platform == "win32" else time.thread_time()


class Throttle:
    """Spaces some work out, so that it takes no more than `share` of a run's time."""

    def __init__(self, share: float, gap: float = FRAME_SECONDS) -> None:
        self.due = time.monotonic() + FRAME_SECONDS
        self._share, self._gap = share, gap
        self._costs: deque[float] = deque(maxlen=3)

    @property
    def cost(self) -> float:
        """The middle of the last few, so that one hiccup does not freeze the picture."""
        return sorted(self._costs)[(len(self._costs) - 1) // 2] if self._costs else 0.0

    def spent(self, cost: float, *, busy: float = 1.0) -> None:
        """Note work of `cost` seconds, in a run that trains for the share `busy` of its time.

        `busy` is above 1 where the run gets only a part of a core, so that all work takes longer.
        """
        self._costs.append(cost)
        # A run that waits for its pace loses nothing while it is drawn.
        share = self._share + 0.25 * max(0.0, 1 - busy / 0.6)
        self.due = time.monotonic() + max(self._gap, self.cost * max(busy, 1) / share)


class Snapshots(Generic[T]):
    """Keeps the first item in each stretch of steps, and doubles the stretches when it is full."""

    def __init__(self, total: int | None = None) -> None:
        self.total = total
        self._gap = total / FRAMES / 1024 if total else 1.0
        self.items: list[tuple[int, T]] = []  # (step, item)
        self.version = 0

    def add(self, step: int, item: T) -> None:
        earlier = [pair for pair in self.items if pair[0] < step]
        if step == self.total:
            self._gap = max(self._gap, step / FRAMES)
        while len(earlier := self._thinned(earlier)) > 2 * FRAMES:
            self._gap *= 2
        self.items = [*earlier, (step, item)]
        self.version += 1

    def index(self, step: int | None) -> int:
        """Which item is nearest to `step`. None asks for the latest."""
        if step is None:
            return len(self.items) - 1
        return min(range(len(self.items)), key=lambda i: abs(self.items[i][0] - step))

    def _thinned(self, items: list[tuple[int, T]]) -> list[tuple[int, T]]:
        first: dict[int, tuple[int, T]] = {}
        for pair in items:
            first.setdefault(int(pair[0] / self._gap + 1e-9), pair)
        return list(first.values())


class Probe(Generic[T]):
    """Fills `snapshots`: at evenly spaced steps while that is cheap, and as often as time allows.

    It runs on the thread that trains, as only there is the model at a whole step. `lock` guards
    the snapshots against the threads that draw them. `busy` is as for `Throttle.spent`.
    """

    def __init__(
        self,
        snapshots: Snapshots[T],
        budget: Budget,
        lock: threading.RLock,
        measure: Measure[T] | None = None,
    ) -> None:
        self.snapshots, self._budget, self._lock, self._measure = snapshots, budget, lock, measure
        self._throttle = Throttle(budget.share, budget.gap)
        self._spent = 0.0
        self._planned = 0.0  # the next of the evenly spaced steps
        self._offered: tuple[Measure[T], int | None] | None = None
        self.last_step: int | None = None

    @property
    def next_step(self) -> float:
        """The step at which to `poll` it, whatever the time."""
        return self._planned if self._measure else math.inf

    def is_due(self, run: Run) -> bool:
        in_time = run.status == "paused" or time.monotonic() >= self._throttle.due
        return run.steps >= self._planned or (in_time and run.steps != self.last_step)

    def offer(self, measure: Measure[T], step: int | None) -> None:
        """Have this taken next, unless another is offered first. It is of `step`, if given."""
        self._offered = measure, step

    def poll(self, run: Run, busy: float) -> None:
        """Take a snapshot if one is due."""
        if self.is_due(run):
            self._take_next(run, busy)

    def finish(self, run: Run) -> None:
        """Take the last one, even at a step that has one: the weights may have been restored."""
        if self._offered or run.status != "failed":
            self._take_next(run, 1.0)

    def take(
        self, run: Run, measure: Measure[T], busy: float = 1.0, step: int | None = None
    ) -> None:
        """Take a snapshot now, and plan the next by what this one cost."""
        step, began = run.steps if step is None else step, work_time()
        if (found := measure()) is not None:
            with self._lock:
                self.snapshots.add(step, found)
        cost = 0.0 if self.last_step is None else work_time() - began  # the first pays for imports
        self.last_step, self._spent = step, self._spent + cost
        self._throttle.spent(cost, busy=busy)
        self._planned = self._plan(step, run.seconds, busy)

    def _take_next(self, run: Run, busy: float) -> None:
        (measure, step), self._offered = self._offered or (self._measure, None), None
        if measure is not None:
            self.take(run, measure, busy, step)

    def _plan(self, step: int, seconds: float, busy: float) -> float:
        total, budget = self.snapshots.total, self._budget
        if not total or step >= total:
            return max(step + 1, 1.1 * step) if self._spent < budget.unplanned else math.inf
        expected = seconds * total / max(step, 1)
        allowed = budget.share * expected
        if expected / max(busy, 1) < budget.brief or busy < 0.5:
            allowed = max(allowed, budget.short)
        for stride in _STRIDES:
            if self._throttle.cost * FRAMES / stride <= allowed:
                return next_frame(step, total, FRAMES // stride)
        return math.inf


class ChangeProbe(Probe[T]):
    """Measures a change: it calls `begin()` at one step, and `end(steps since, step)` later.

    What began before the first step is of step 0.
    """

    def __init__(
        self,
        snapshots: Snapshots[T],
        budget: Budget,
        lock: threading.RLock,
        begin: Callable[[], object],
        end: Callable[[int, int], T | None],
        is_ready: Callable[[], object] = lambda: True,
    ) -> None:
        super().__init__(snapshots, budget, lock)
        self._begin, self._end, self._is_ready = begin, end, is_ready
        self._began_at: int | None = None

    @property
    def next_step(self) -> float:
        return self._planned if self._began_at is None else self._began_at + 1

    def poll(self, run: Run, busy: float) -> None:
        if self._began_at is not None and run.steps > self._began_at and self._is_ready():
            steps, step = run.steps - self._began_at, run.steps if self._began_at else 0
            self._began_at = None
            self.take(run, lambda: self._end(steps, step), busy, step)
        if self._began_at is None and (run.status == "paused" or self.is_due(run)):
            self._begin()
            self._began_at = run.steps

    def _plan(self, step: int, seconds: float, busy: float) -> float:
        """Whatever it costs, also halfway and just before the end, after which it is too late."""
        planned, last = super()._plan(step, seconds, busy), (self.snapshots.total or 0) - 2
        return min(planned, next_frame(step, last, 2)) if step < last else planned
