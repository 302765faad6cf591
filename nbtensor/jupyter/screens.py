"""Where a board is shown, and how often."""

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from nbtensor.display.dashboard import Board
from nbtensor.jupyter.dashboard import Dashboard
from nbtensor.jupyter.progress import ProgressBar

FRAME_SECONDS = 1 / 15  # with the static picture, this stays under 20 messages a second
DRAWING_SHARE = 0.03  # of the time, at most: a costly frame is drawn less often
_SPEED_SECONDS = 3.0


class Screen(Protocol):
    """Shows the board that it was made with."""

    def open(self) -> None: ...

    def show(self) -> None: ...

    def close(self) -> None:
        """Show the final state."""


def choose_screen(*, insist: bool = False) -> Callable[[Board], Screen] | None:
    """The dashboard in a notebook, a bar on a terminal, and otherwise a bar only if `insist`."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return Dashboard
    if sys.stderr is None or sys.stderr.closed:
        return None
    return ProgressBar if insist or sys.stderr.isatty() else None


class FrameClock:
    """Times the frames: when the next is due, and how fast the steps between them went."""

    def __init__(self) -> None:
        self.due = time.monotonic() + FRAME_SECONDS
        self._costs = deque([0.0], maxlen=3)
        self._marks: deque[tuple[float, int]] = deque()

    def drew(self, cost: float, *, busy: float = 1.0) -> None:
        """Note a frame of `cost` seconds, in a run that works for the share `busy` of its time.

        Taking in new values is no part of the cost: waiting longer would only leave more of them.
        """
        now = time.monotonic()
        self._costs.append(cost)
        # The least of a few, so that one hiccup does not freeze the picture.
        self.due = now + max(FRAME_SECONDS, min(self._costs) * busy / DRAWING_SHARE)

    def speed(self, steps: int) -> float | None:
        """Steps a second of late. Counting from the first step leaves any compiling out."""
        now, marks = time.monotonic(), self._marks
        if steps and (not marks or steps > marks[-1][1]):
            marks.append((now, steps))
        while len(marks) > 2 and now - marks[1][0] >= _SPEED_SECONDS:
            marks.popleft()
        if len(marks) < 2 or marks[-1][0] == marks[0][0]:
            return None
        return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])
