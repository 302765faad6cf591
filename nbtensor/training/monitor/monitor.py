"""The watcher that shows a run: it decides when to probe the model, and when to draw."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from nbtensor.training.monitor.probes import Probe, Throttle, work_time
from nbtensor.training.monitor.watcher import Setup
from nbtensor.training.run import Run

_DRAWING_SHARE = 0.008  # of the time, at most: a costly frame is drawn less often
_MAINTAINING_SECONDS = 0.25
_SPEED_SECONDS = 3.0
_MOST_CROWDED = 4  # a run that gets still less of a core is waiting for its data


class LoopRun(Run):
    """The run of a loop of the user's own, which may log any name at any step."""

    def __init__(self, total_steps: int | None, lr: float | None, pace: float | None) -> None:
        super().__init__(history={}, total_steps=total_steps, backend="", lr=lr, pace=pace)
        self.records: dict[str, tuple[list[int], list[float]]] = {}  # steps, and `history[name]`

    def steps_of(self, name: str) -> Sequence[int]:
        return self.records[name][0]


class Screen(Protocol):
    """Where a monitor shows its run. All but `open` and `maintain` are called under `lock`."""

    lock: threading.RLock

    def open(self, run: Run, setup: Setup) -> None: ...

    def read(self, run: Run, speed: float | None) -> None:
        """Take in what is new. `speed` is the steps a second of late."""

    def show(self) -> None: ...

    def maintain(self) -> None:
        """Called now and then, also when there is nothing new to show."""

    def close(self) -> None:
        """Show the final state."""


class Monitor:
    """Draws at a bounded rate and cost, and polls its `probes`, which must not raise.

    No fault of the screen's stops the training: `attempt(action)` calls it, and reports any.
    """

    def __init__(self, screen: Screen, attempt: Callable[[Callable[[], None]], object]) -> None:
        self.probes: list[Probe[Any]] = []
        self._screen, self._attempt = screen, attempt
        self._is_open = False
        self._throttle, self._speed = Throttle(_DRAWING_SHARE), Speedometer()
        self._drawn: object = None  # what the last frame showed
        self._changes = 0  # how many it showed
        self._shows_compiling = False
        self._maintained_at = 0.0
        self._worked = self._seconds = 0.0  # the processor's time and the run's, at the start

    @property
    def next_time(self) -> float:
        """When the next frame is due, by `time.monotonic`."""
        return self._throttle.due if self._is_open else math.inf

    @property
    def next_step(self) -> float:
        """The step at which a probe is due, whatever the time."""
        return min((probe.next_step for probe in self.probes), default=math.inf)

    def start(self, run: Run, setup: Setup) -> None:
        def open_screen() -> None:
            self._screen.open(run, setup)
            self._is_open = True

        self._attempt(open_screen)
        if not self._is_open:
            self.probes = []
        self._throttle, self._changes = Throttle(_DRAWING_SHARE), len(run.changes)
        self._shows_compiling = run._is_compiling
        self._worked, self._seconds = time.process_time(), run.seconds

    def update(self, run: Run) -> None:
        if not self._is_open:
            return
        if run._is_compiling and not self._shows_compiling:  # no time to probe the model
            return self.draw(run)
        now = time.monotonic()
        urgent = run.status == "paused" or len(run.changes) != self._changes
        urgent = urgent or (self._shows_compiling and not run._is_compiling)
        drawing = (urgent or now >= self._throttle.due) and self.is_behind(run)
        for probe in self.probes:
            if drawing or run.steps >= probe.next_step:
                probe.poll(run, self.busy(run))
        if drawing:
            self.draw(run)
        if now - self._maintained_at > _MAINTAINING_SECONDS:
            self._maintained_at = now
            self._attempt(self._screen.maintain)

    def finish(self, run: Run) -> None:
        probes, self.probes = self.probes, []  # they hold the model
        if self._is_open:
            try:
                for probe in probes:
                    probe.finish(run)
            finally:
                self._draw(run, self._screen.close)
                self._is_open = False

    def is_behind(self, run: Run) -> bool:
        """Whether there is anything that the last frame did not show."""
        return self._is_open and self._progress(run) != self._drawn

    def draw(self, run: Run) -> None:
        """Send a frame now. It does not touch the model, so any thread may call it."""
        self._draw(run, self._screen.show)

    def busy(self, run: Run) -> float:
        """The share of its time that the run trains for; above 1 if it gets only part of a core."""
        if run.status == "paused":
            return 0.0
        if run.pace and run.total_steps:
            return min(1.0, run.seconds / max(run.steps, 1) * run.total_steps / run.pace)
        if isinstance(run, LoopRun):  # it may be asleep, which would look like a crowded core
            return 1.0
        worked = time.process_time() - self._worked
        return min(max((run.seconds - self._seconds) / max(worked, 0.01), 1), _MOST_CROWDED)

    def _progress(self, run: Run) -> object:
        values = sum(map(len, list(run.history.values())))
        snapshots = sum(probe.snapshots.version for probe in self.probes)
        return run.steps, run.status, len(run.changes), values, snapshots

    def _draw(self, run: Run, show: Callable[[], None]) -> None:
        with self._screen.lock:
            if run.status == "paused" or len(run.changes) != self._changes:
                self._speed = Speedometer()
            self._drawn, self._changes = self._progress(run), len(run.changes)
            self._shows_compiling = run._is_compiling
            self._attempt(lambda: self._screen.read(run, self._speed.read(run.steps)))
            # Taking in new values is no part of the cost: waiting would only leave more of them.
            began = work_time()
            self._attempt(show)
            self._throttle.spent(work_time() - began, busy=self.busy(run))


class Speedometer:
    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()

    def read(self, steps: int) -> float | None:
        """Steps a second of late. Counting from the first step leaves any compiling out."""
        now, marks = time.monotonic(), self._marks
        if steps and (not marks or steps > marks[-1][1]):
            marks.append((now, steps))
        while len(marks) > 2 and now - marks[1][0] >= _SPEED_SECONDS:
            marks.popleft()
        if len(marks) < 2 or marks[-1][0] == marks[0][0]:
            return None
        return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])
