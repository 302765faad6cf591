"""Showing a sweep: a live card in a notebook, a bar on a terminal."""

import contextvars
import sys
import threading
import time
from dataclasses import replace
from typing import Any

from nbtensor.cluster.sweeps.results import SweepResults
from nbtensor.display import guard, numbers
from nbtensor.display.dashboard import ViewOptions
from nbtensor.display.sweep import page
from nbtensor.display.sweep.state import PAGE, SweepState, TableOptions
from nbtensor.jupyter.dashboard.screens import Dashboard, choose_screen
from nbtensor.jupyter.live_output import LiveOutput
from nbtensor.jupyter.shell import cell_number, in_notebook
from nbtensor.training.monitor.probes import Throttle, work_time

_FRAME_SECONDS = 0.15  # trials report no more often
_DRAWING_SHARE = 0.05


class SweepView:
    """It draws on a thread of its own, as the caller's may be busy with a trial."""

    def __init__(self, results: SweepResults) -> None:
        self._results, self._options = results, TableOptions()
        self._state: SweepState | None = None
        # Only what never changes: nbval compares a display's first text with its last.
        text = f"Sweep of {numbers.count(len(results.trials), 'trial')}"
        text += f" over {', '.join(results.varied)}" if results.varied else ""
        self._output = LiveOutput(text, self._draw, self._act)
        self._bar: Any = None
        self._cell: int | None = None
        self._thread: threading.Thread | None = None
        self._over = threading.Event()

    def start(self, *, insist: bool) -> bool:
        """Follow the sweep until `finish`. Returns whether its errors will be seen."""
        if (kind := choose_screen(insist=insist)) is None:
            return False
        if kind is Dashboard:
            self._cell = cell_number()
            guard.attempt("the sweep", self._output.open)
        else:
            from tqdm import tqdm

            total = len(self._results.trials)
            self._bar = tqdm(desc="Sweep", total=total, unit=" trials", file=sys.stderr)
        # The context tells the kernel which cell the output belongs to.
        run = contextvars.copy_context().run
        self._thread = threading.Thread(target=run, args=[self._follow], daemon=True)
        self._thread.start()
        return kind is Dashboard

    def finish(self) -> None:
        self._over.set()
        if self._thread is not None:
            self._thread.join()
        if self._bar is not None:
            self._frame()
            self._bar.close()
        elif self._cell is not None:
            guard.attempt("the sweep", self._output.set_idle)

    def display(self, text: str) -> None:
        if not in_notebook():
            return print(text)
        self._output.open()
        self._output.set_idle()

    def is_in_this_cell(self) -> bool:
        """Whether the running cell shows it already."""
        return self._cell is not None and self._cell == cell_number()

    def widget(self) -> Any:
        return self._output.widget(instead=False)

    def _follow(self) -> None:
        results, throttle = self._results, Throttle(_DRAWING_SHARE, _FRAME_SECONDS)
        began = time.monotonic() - results.seconds
        while not self._over.wait(max(throttle.due - time.monotonic(), 0)):
            with results.lock:
                if results.status == "running":
                    results.seconds = time.monotonic() - began
            start = work_time()
            guard.attempt("the sweep", self._frame)
            throttle.spent(work_time() - start)

    def _frame(self) -> None:
        if self._bar is None:
            self._output.show()
            self._output.maintain()
            return
        results = self._results
        with results.lock:
            counts, metric, ranked = results.counts(), results.goal()[0], results.ranked()
        words = [f"{counts[bad]} {bad}" for bad in ("failed", "diverged") if counts[bad]]
        words += [f"best {metric}={trial.metrics[metric]:.3g}" for trial in ranked[:1]]
        self._bar.set_postfix_str(", ".join(words), refresh=False)
        self._bar.update(counts["finished"] + counts["diverged"] + counts["failed"] - self._bar.n)

    def _draw(self, view: ViewOptions) -> list[str]:
        self._state = self._state or SweepState(self._results)
        return page.pieces(self._state, self._options if view.live else TableOptions(), view)

    def _act(self, do: str, value: Any) -> None:
        results, state = self._results, self._state
        with self._output.lock, results.lock:
            options, count = self._options, len(results.trials)
            if do == "stop":
                results.stopping = True
            elif do == "sort" and state is not None:
                for column in state.columns():
                    if list(column) == value:
                        self._options = state.sorted_by(options, column)
            elif do == "page" and type(value) is int and 0 <= value * PAGE < count:
                self._options = replace(options, page=value)
            elif do == "pick" and type(value) is int and 0 <= value < count:
                self._options = replace(options, picked=None if value == options.picked else value)
