"""The training thread's side of the controls: it obeys, waits, and updates the watcher."""

import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from nbtensor.training.monitor.probes import next_frame
from nbtensor.training.monitor.watcher import Watcher
from nbtensor.training.run import Change, Run

_IDLE_SECONDS = 0.05  # between updates, while nothing happens
_FRAMES_A_SECOND = 30  # of a paced run


class Steering:
    """`optimizer` is ours or PyTorch's, or None if there is no learning rate to steer."""

    def __init__(self, run: Run, optimizer: Any, *others: Any) -> None:
        self._run, self._controls = run, run._controls
        self.watcher: Watcher | None = None
        self.on_pause: Callable[[], None] = lambda: None
        self.waited = 0.0  # seconds spent paused, or waiting for the pace
        self._stopped = False
        self._owed = 0  # steps to take although the run is paused
        self.rate = LearningRate(optimizer, *others)
        self.restart_clock()

    def restart_clock(self, *, taken: int = 0) -> None:
        """Measure the pace from here. The last `taken` steps have still to wait for their time."""
        self._origin = perf_counter() - self._run.compile_seconds, self._run.steps - taken

    def may_go_on(self) -> bool:
        """Obey what was asked, and wait out a pause or the pace. False if the run is to stop."""
        was_paused = False
        while True:
            if self.obey():
                self.report()
            if self._stopped:
                return False
            if self._run.status != "paused":
                self._controls.settle()
                if (wait := self._time_ahead()) <= 0:
                    return True
            elif self._owed:
                return True
            else:
                if not was_paused:
                    self.on_pause()
                was_paused, wait = True, math.inf
                self._controls.settle()
            began = perf_counter()
            self._controls.sleep(min(wait, _IDLE_SECONDS))
            self.waited += perf_counter() - began
            if wait > _IDLE_SECONDS:
                self.report()

    def keep_pace(self) -> None:
        """Wait for the time of the last step to pass, unless anything is asked."""
        if self._run.status == "running" and (wait := self._time_ahead()) > 0:
            self._controls.sleep(wait)

    def took(self, steps: int) -> None:
        self._owed = max(self._owed - steps, 0)

    def report(self) -> None:
        if self.watcher:
            self.watcher.update(self._run)

    def owed(self) -> int:
        """The steps that a paused run has been asked to take."""
        return self._owed

    def limits(self) -> Iterator[int]:
        """The most steps that the next chunk may have, for one reason or another."""
        run, total = self._run, self._run.total_steps
        if self._owed:
            yield self._owed
        elif run.pace and total:
            yield max(1, int(min(total / run.pace / _FRAMES_A_SECOND, total)))
        if frames := getattr(self.watcher, "frames", 0):
            if total and run.steps < total:
                yield next_frame(run.steps, total, frames) - run.steps
            else:
                yield max(1, run.steps // frames)

    def _time_ahead(self) -> float:
        run = self._run
        if not (run.pace and run.total_steps):
            return 0.0
        time, steps = self._origin
        due = time + run.compile_seconds + run.pace * (run.steps - steps) / run.total_steps
        return due - perf_counter()

    def obey(self) -> bool:
        """Apply the requests, and say whether anything changed."""
        run, requests = self._run, self._controls.requests
        before = len(run.changes)
        self.note_rate()
        while requests and not self._stopped:
            name, value = requests.popleft()
            if self._apply(name, value):
                run.changes.append(Change(run.steps, name, value))
                if name in ("pace", "resume"):
                    self.restart_clock()
        return len(run.changes) > before

    def note_rate(self) -> None:
        """Record a learning rate that someone has set directly."""
        if (lr := self.rate.get()) != self._run.lr:
            self._run.lr = lr
            self._run.changes.append(Change(self._run.steps, "lr", lr))

    def _apply(self, name: str, value: Any) -> bool:
        """Whether the request made a difference."""
        run = self._run
        before = run.status, run.lr, run.pace, self._owed, self._stopped
        match name:
            case "lr" if run.lr is not None:
                self.rate.set(value)
                run.lr = value
            case "pace":
                run.pace = value or None
            case "step":
                run.status, self._owed = "paused", self._owed + value
            case "pause":
                run.status, self._owed = "paused", 0
            case "resume":
                run.status, self._owed = "running", 0
            case "stop":
                self._stopped = True
        return before != (run.status, run.lr, run.pace, self._owed, self._stopped)


class LearningRate:
    """Other optimisers and groups keep their proportion to it, even on a way through 0."""

    def __init__(self, optimizer: Any, *others: Any) -> None:
        self._optimizer = optimizer
        self._others = dict.fromkeys(map(LearningRate, others), 1.0)  # each with its share
        self._shares: dict[int, float] = {}  # by the number of the group
        self._note_shares()

    def get(self) -> float | None:
        """PyTorch has rates only in its groups, so the first stands for all."""
        if (optimizer := self._optimizer) is None:
            return None
        return float(optimizer.lr if hasattr(optimizer, "lr") else optimizer.param_groups[0]["lr"])

    def set(self, lr: float) -> None:
        optimizer = self._optimizer
        if lr == self.get():
            return
        self._note_shares()
        if hasattr(optimizer, "lr"):
            optimizer.lr = lr
        elif not self._shares:  # it has been 0 from the start
            self._shares = dict.fromkeys(range(len(optimizer.param_groups)), 1.0)
        for number, share in self._shares.items():
            optimizer.param_groups[number]["lr"] = share * lr
        for other, share in self._others.items():
            other.set(share * lr)

    def _note_shares(self) -> None:
        if lr := self.get():
            groups = enumerate(getattr(self._optimizer, "param_groups", ()))
            self._shares = {number: group["lr"] / lr for number, group in groups if "lr" in group}
            self._others = {other: (other.get() or 0) / lr for other in self._others}
