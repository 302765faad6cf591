"""`nbt.live()`: the dashboard for a loop of one's own."""

import contextvars
import operator
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from nbtensor.display import guard
from nbtensor.display.dashboard import Board
from nbtensor.jupyter.dashboard import Dashboard
from nbtensor.jupyter.screens import FRAME_SECONDS, FrameClock, Screen, choose_screen

_LAST_STEP = 10**15


def live(*, steps: int | None = None) -> "LivePlot":
    """Plot the numbers of any loop as it runs: a dashboard in a notebook, a bar on a terminal.

        with nbt.live() as plot:
            for batch in batches:
                ...
                plot.log(loss=loss)

    Args:
        steps: How many steps are planned, to show the progress and the time left.
    """
    return LivePlot(None if steps is None else _whole_number("live: steps", steps, 1))


class LivePlot:
    """What `live()` returns. Logging takes notes, and a few times a second draws them."""

    def __init__(self, steps: int | None) -> None:
        self._board = Board(total_steps=steps)
        self._records: dict[str, tuple[list[int], list[float]]] = {}
        self._step = 1
        self._open = False
        self._dashboard = Dashboard(self._board)
        self._screen: Screen | None = None
        self._timer: threading.Timer | None = None
        self._drawing = threading.Lock()

    def log(self, /, *, step: int | None = None, **values: Any) -> None:
        """Note some numbers, such as `loss=...`. `val_x` is drawn on the chart of `x`.

        Args:
            step: Where they go. By default a new step begins when a name is logged again.
            values: Python or NumPy numbers, or one-element tensors of any library.
        """
        if not self._open:
            raise RuntimeError(
                "plot.log was called outside its block. "
                "Put the loop inside `with nbt.live() as plot:`."
            )
        records, at = self._records, self._step
        for name, value in values.items():
            if type(value) is not float:
                values[name] = _number(name, value)
            if name in records and records[name][0][-1] == self._step:
                at = self._step + 1
        if step is not None:
            at = _whole_number("plot.log: step", step, self._step if records else 0)
        for name, value in values.items():
            if name in records:
                records[name][0].append(at)
                records[name][1].append(value)
            else:
                records[name] = [at], [value]
        self._step = at
        if self._screen is not None:
            if time.monotonic() >= self._clock.due:
                self._frame()
            elif self._timer is None:
                self._frame_later()

    @property
    def history(self) -> dict[str, list[float]]:
        """Every value logged so far, by name."""
        return {name: list(values) for name, (_, values) in self._records.items()}

    @property
    def widget(self) -> Any:
        """The dashboard as an ordinary ipywidget, to display wherever one likes.

        Taken before the block ends, it replaces the picture that the cell would show and save.
        """
        with self._drawing:
            self._read()
            widget = self._dashboard.widget()
            if self._screen is None and self._board.status == "running":
                self._screen = self._dashboard
            return widget

    def __enter__(self) -> Self:
        if self._open or self._board.status != "running":
            raise RuntimeError("This plot has been used. Call nbt.live() again for a new one.")
        if self._screen is None and (make_screen := choose_screen()):
            self._screen = self._dashboard if make_screen is Dashboard else make_screen(self._board)
        if self._screen is not None:
            guard.attempt("the live plot", self._screen.open)
        self._clock = FrameClock()
        self._began = time.monotonic()
        self._open = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open = False
        board, seconds = self._board, time.monotonic() - self._began
        with self._drawing:
            self._cancel_timer()
            stopped = isinstance(error, KeyboardInterrupt)
            board.status = "finished" if error is None else "interrupted" if stopped else "failed"
            board.seconds = seconds
            board.speed = self._step / seconds if self._records and seconds else None
            if self._screen is not None:
                self._draw(self._screen.close)

    def __repr__(self) -> str:
        return f"LivePlot({', '.join(self._records)})"

    def _frame_later(self) -> None:
        """Have a thread draw the last values, in case the loop logs no more for a while."""
        wait = self._clock.due + FRAME_SECONDS - time.monotonic()
        # The context tells the kernel which cell the output belongs to.
        timer = threading.Timer(wait, contextvars.copy_context().run, [self._frame])
        timer.daemon = True
        self._timer = timer
        timer.start()

    def _cancel_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()

    def _frame(self) -> None:
        with self._drawing:
            self._cancel_timer()
            if not self._open or self._screen is None:
                return
            if (now := time.monotonic()) < self._clock.due:  # the other thread has just drawn
                self._frame_later()
                return
            self._board.seconds = now - self._began
            self._board.speed = self._clock.speed(self._step)
            self._draw(self._screen.show)

    def _draw(self, show: Callable[[], None]) -> None:
        guard.attempt("the live plot", self._read)
        began = time.thread_time()  # waiting for the interpreter's lock is no cost
        guard.attempt("the live plot", show)
        self._clock.drew(time.thread_time() - began)

    def _read(self) -> None:
        for name, (steps, values) in self._records.copy().items():
            self._board.catch_up(name, steps, values)
        self._board.steps = max((s.last_step for s in self._board.series.values()), default=0)


def _number(name: str, value: Any) -> float:
    """A plain float, which keeps no graph or array alive."""
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
        cause = None
    except (TypeError, ValueError, RuntimeError) as error:
        cause = error
    if shape := tuple(getattr(value, "shape", ())):
        raise ValueError(
            f"plot.log: {name} has shape {shape}, but must be one number. "
            f"Reduce it first, as in {name}={name}.mean()."
        ) from cause
    raise TypeError(
        f"plot.log: {name} must be a number or a one-element tensor, not {value!r:.60}."
    ) from cause


def _whole_number(what: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a whole number, not {value!r:.60}.") from None
    if not least <= number <= _LAST_STEP:
        raise ValueError(f"{what} is {number}, but must be from {least:,} to 10**15.")
    return number
