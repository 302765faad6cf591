"""Where a run is shown: on the dashboard in a notebook, or as a progress bar on a terminal."""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbtensor.display import guard, numbers
from nbtensor.display.dashboard import DashboardState, ViewOptions, pieces
from nbtensor.display.dashboard.state import latest_text
from nbtensor.graph.locks import fork_safe
from nbtensor.jupyter.dashboard import trials
from nbtensor.jupyter.live_output import LiveOutput, is_number
from nbtensor.jupyter.shell import in_notebook
from nbtensor.training.monitor.watcher import Setup
from nbtensor.training.run import Run

_outputs: weakref.WeakKeyDictionary[Run, weakref.ref[LiveOutput]] = weakref.WeakKeyDictionary()
# For `run.save`. They last as long as their runs, and hold neither those nor their models.
summaries: weakref.WeakKeyDictionary[Run, tuple[DashboardState, ViewOptions, threading.RLock]]
summaries = weakref.WeakKeyDictionary()


class Dashboard:
    """The `Screen` of a notebook. It also passes what its controls ask for to the run."""

    def __init__(self, view: ViewOptions | None = None) -> None:
        self.state = state = DashboardState()
        self.output = LiveOutput(state.text(), lambda view: pieces(state, view), self._act, view)
        self.lock = self.output.lock
        self._run: Run | None = None
        self._to_try: Run | None = None

    def describe(self, run: Run, setup: Setup) -> None:
        with self.lock:
            self.state.describe(run, setup)
            self.output.text = self.state.text()

    def open(self, run: Run, setup: Setup) -> None:
        self.describe(run, setup)
        self._run, _outputs[run] = run, weakref.ref(self.output)
        summaries[run] = self.state, self.output.view, self.lock
        self._offer_trial(None if self.state.own_loop else run)
        self.output.open(lasting=run.background)

    def read(self, run: Run, speed: float | None) -> None:
        before = self.state.status
        self.state.read(run, speed)
        if self.state.status != before and not self.state.ended:  # it was paused, or resumed
            self.output.keep_picture()

    def show(self) -> None:
        self.output.show()

    def maintain(self) -> None:
        self.output.maintain()
        if self.output.is_lost:
            self._act("stop", None)  # as marimo asks of a cell's own threads

    def close(self) -> None:
        run, self._run = self._run, None  # it holds the model, which only a trial needs
        items = self.state.health.items
        has_remedy = items and any(finding.remedy for finding in items[-1][1].findings)
        self._offer_trial(run if has_remedy else None)
        self.output.set_idle()

    def _offer_trial(self, run: Run | None) -> None:
        if run is not None:
            from nbtensor.training.monitor import trial  # which loads all of `fit`

            run = None if trial.obstacle(run) else run
        self._to_try, self.state.may_try = run, run is not None

    def _act(self, do: str, value: Any) -> None:
        if do == "try" and self._to_try:
            trials.start(self._to_try, value, self.state, self.output)
        elif do in (sliders := self.state.sliders()):
            with self.lock:
                items = sliders[do].items
                earlier = is_number(value) and 0 <= value < len(items) - 1
                step = items[int(value)][0] if earlier else None
                self.output.view = replace(self.output.view, replay=step)
        elif (run := self._run) is not None:
            if do in ("pause", "resume", "step", "stop"):
                getattr(run, do)()
            elif do == "lr" and is_number(value) and value >= 0:
                run.set(lr=value)
            elif do == "pace" and is_number(value) and value >= 0:
                run.set(pace=value)


class ProgressBar:
    """The `Screen` of a terminal: the steps, the speed, the time left and the latest values."""

    def __init__(self) -> None:
        self._state = DashboardState()
        self.lock = fork_safe(threading.RLock())

    def open(self, run: Run, setup: Setup) -> None:
        from tqdm import tqdm

        self._bar = tqdm(
            desc="Training",
            postfix="compiling" if run._is_compiling else None,
            total=run.total_steps,
            initial=run.steps,
            unit=" steps",
            file=sys.stderr,
            dynamic_ncols=True,
            mininterval=0,  # the caller sets the rate
            miniters=0,
        )

    def read(self, run: Run, speed: float | None) -> None:
        self._state.read(run, speed)

    def show(self) -> None:
        state = self._state
        words = [f"{name}={latest_text(name, s)}" for name, s in state.series.items() if s.count]
        if state.status not in ("running", "finished"):
            words.insert(0, state.status)
        elif state.compiling:
            words.insert(0, "compiling")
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


def dashboard_of(run: Run) -> Any:
    output = _outputs[run]() if run in _outputs else None
    return repr(run) if output is None else output.inline()


def attempt(action: Callable[[], None]) -> None:
    """A fault in showing a run is reported, and does not stop it."""
    guard.attempt("the training's progress", action)
