"""Where a run is shown: on the dashboard in a notebook, or as a progress bar on a terminal."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from nbtensor.display import numbers
from nbtensor.display.dashboard import DashboardState, ViewOptions, pieces
from nbtensor.display.dashboard.state import reading
from nbtensor.graph.locks import fork_safe
from nbtensor.jupyter.live_output import FRAME_SECONDS, LiveOutput, is_number
from nbtensor.jupyter.shell import in_notebook

DRAWING_SHARE = 0.015  # of the time, at most: a costly frame is drawn less often
_SPEED_SECONDS = 3.0

Steer = Callable[[str, float | None], None]


class Screen(Protocol):
    """Shows the board that it was made with. Hold `lock` while changing that board."""

    lock: threading.RLock

    def open(self) -> None: ...

    def show(self) -> None: ...

    def maintain(self) -> None:
        """Called now and then, also when there is nothing new to show."""

    def close(self) -> None:
        """Show the final state."""


class Dashboard:
    """Shows a board in a notebook, and passes what is asked of the run to `steer`."""

    def __init__(self, state: DashboardState, view: ViewOptions | None = None) -> None:
        self._state = state
        self.output = LiveOutput(state.text(), lambda view: pieces(state, view), self._act, view)
        self.lock = self.output.lock
        self.steer: Steer | None = None

    def open(self) -> None:
        self.output.text = self._state.text()
        self.output.open()

    def show(self) -> None:
        self.output.show()

    def maintain(self) -> None:
        self.output.maintain()

    def close(self) -> None:
        self.steer = None
        self.output.set_idle()

    def _act(self, do: str, value: Any) -> None:
        if do == "replay":
            with self.lock:
                items = self._state.predictions.items
                earlier = is_number(value) and 0 <= value < len(items) - 1
                step = items[int(value)][0] if earlier else None
                self.output.view = replace(self.output.view, replay=step)
        elif (steer := self.steer) is not None:
            if do in ("pause", "resume", "step", "stop"):
                steer(do, None)
            elif do in ("lr", "pace") and is_number(value) and value >= 0:
                steer(do, float(value))


class ProgressBar:
    """Shows the steps, the speed, the time left and the latest values, on standard error."""

    def __init__(self, state: DashboardState) -> None:
        self._state = state
        self.lock = fork_safe(threading.RLock())

    def open(self) -> None:
        from tqdm import tqdm

        self._bar = tqdm(
            desc="Training",
            total=self._state.total_steps,
            initial=self._state.steps,
            unit=" steps",
            file=sys.stderr,
            dynamic_ncols=True,
            mininterval=0,  # the caller sets the rate
            miniters=0,
        )

    def show(self) -> None:
        state = self._state
        words = [f"{name}={reading(name, s)}" for name, s in state.series.items() if s.count]
        if state.status not in ("running", "finished"):
            words.insert(0, state.status)
        self._bar.set_postfix_str(", ".join(words).replace(numbers.MINUS, "-"), refresh=False)
        self._bar.update(state.steps - self._bar.n)

    def maintain(self) -> None:
        pass

    def close(self) -> None:
        self.show()
        self._bar.close()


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
