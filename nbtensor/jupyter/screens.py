"""Where a board is shown, and how often."""

import sys
import threading
import time
from collections import deque
from typing import Protocol

from nbtensor.jupyter.dashboard import Dashboard
from nbtensor.jupyter.progress import ProgressBar
from nbtensor.jupyter.shell import in_notebook
from nbtensor.jupyter.stage import FRAME_SECONDS

DRAWING_SHARE = 0.015  # of the time, at most: a costly frame is drawn less often
_SPEED_SECONDS = 3.0


class Screen(Protocol):
    """Shows the board that it was made with. Hold `lock` while changing that board."""

    lock: threading.RLock

    def open(self) -> None: ...

    def show(self) -> None: ...

    def tend(self) -> None:
        """Called now and then, also when there is nothing new to show."""

    def close(self) -> None:
        """Show the final state."""


def choose_screen(*, insist: bool = False) -> type[Dashboard] | type[ProgressBar] | None:
    """The dashboard in a notebook, a bar on a terminal, and otherwise a bar only if `insist`."""
    if in_notebook():
        return Dashboard
    if sys.stderr is None or sys.stderr.closed:
        return None
    return ProgressBar if insist or sys.stderr.isatty() else None


def work_time() -> float:
    """A clock for costs. Waiting for a core or the interpreter's lock is none, where that shows."""
    return time.perf_counter() if sys.platform == "win32" else time.thread_time()


class FrameClock:
    """Spaces some work out, so that it takes no more than `share` of a run's time."""

    def __init__(self, share: float = DRAWING_SHARE, gap: float = FRAME_SECONDS) -> None:
        self.due = time.monotonic() + FRAME_SECONDS
        self._share, self._gap = share, gap
        self._costs: deque[float] = deque(maxlen=3)

    @property
    def cost(self) -> float:
        """The middle of the last few, so that one hiccup does not freeze the picture."""
        return sorted(self._costs)[(len(self._costs) - 1) // 2] if self._costs else 0.0

    def drew(self, cost: float, *, busy: float = 1.0) -> None:
        """Note work of `cost` seconds, in a run that trains for the share `busy` of its time.

        `busy` is above 1 where the run gets only a part of a core, so that all work takes longer.
        """
        self._costs.append(cost)
        # A run that waits for its pace loses nothing while it is drawn.
        share = self._share + 0.25 * max(0.0, 1 - busy / 0.6)
        self.due = time.monotonic() + max(self._gap, self.cost * max(busy, 1) / share)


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
