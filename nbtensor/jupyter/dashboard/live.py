"""`nbt.live()`: the dashboard for a loop of one's own."""

import math
import operator
import threading
import time
from functools import partial
from numbers import Real
from types import TracebackType
from typing import Any, Self

from nbtensor.display import guard
from nbtensor.display.dashboard import DashboardState, ViewOptions
from nbtensor.jupyter import looking
from nbtensor.jupyter.dashboard import predictions
from nbtensor.jupyter.dashboard.fit import Panels, RunWatcher, busy_share
from nbtensor.jupyter.dashboard.screens import (
    Dashboard,
    FrameClock,
    Screen,
    Speedometer,
    choose_screen,
    work_time,
)
from nbtensor.jupyter.live_output import FRAME_SECONDS, later
from nbtensor.jupyter.loop_panels import LoopPanels
from nbtensor.jupyter.loop_steering import LoopSteering, Stopped
from nbtensor.training.monitor.watcher import RECORDER, Recorder
from nbtensor.training.run import Change, Status

_LAST_STEP = 10**15
_ENDINGS: dict[object, Status] = {
    None: "finished",
    Stopped: "stopped",
    KeyboardInterrupt: "interrupted",
}


def live(
    *,
    steps: int | None = None,
    model: Any = None,
    optimizer: Any = None,
    pace: float | None = None,
    predictions: Any = True,
    health: bool = True,
    smoothing: float = 0.0,
    log: bool | None = None,
) -> "LivePlot":
    """Plot the numbers of any loop as it runs: a dashboard in a notebook, a bar on a terminal.

        with nbt.live() as plot:
            for batch in batches:
                ...
                plot.log(loss=loss)

    To choose the panels of `fit`, pass it the result: `fit(..., live=nbt.live(health=False))`.

    Args:
        steps: How many steps are planned, to show the progress and the time left.
        model: A module of nbtensor or PyTorch, to show the health of its layers.
        optimizer: An optimiser of nbtensor or PyTorch, to steer its learning rate.
        pace: Take at least this many seconds for `steps` steps, while the loop is shown.
        predictions: False for no panel, or a function that draws on the matplotlib axes it gets.
        health: False leaves the layers out.
        smoothing: From 0 to 1.
        log: Whether the main chart has a log scale. By default its values decide.
    """
    if steps is not None:
        steps = _whole_number("live: steps", steps, 1)
    if model is not None and not hasattr(model, "named_parameters"):
        raise TypeError(f"live: model is {model!r:.60}. Pass a module of nbtensor or PyTorch.")
    if optimizer is not None and not any(hasattr(optimizer, n) for n in ("lr", "param_groups")):
        raise TypeError(f"live: optimizer is {optimizer!r:.60}. Pass one with lr or param_groups.")
    if pace is not None and not (isinstance(pace, Real) and 0 <= pace < math.inf and steps):
        raise ValueError(f"live: pace is {pace!r} and steps is {steps}. Give seconds, and steps.")
    if not (isinstance(predictions, bool) or callable(predictions)):
        raise TypeError(
            f"live: predictions is {predictions!r:.60}. Pass True, False or a function that draws."
        )
    if not (isinstance(smoothing, Real) and 0 <= smoothing <= 1):
        raise ValueError(f"live: smoothing is {smoothing!r}. Give a number from 0 to 1.")
    board = DashboardState(total_steps=steps, pace=pace or None, own_loop=True)
    view = ViewOptions(smoothing=float(smoothing), log=None if log is None else bool(log))
    return LivePlot(board, view, Panels(predictions, health), model, optimizer)


class LivePlot:
    """What `live()` returns. Logging takes notes, and a few times a second draws them."""

    def __init__(
        self, board: DashboardState, view: ViewOptions, panels: Panels, model: Any, optimizer: Any
    ):
        self._board, self._panels = board, panels
        self._records: dict[str, tuple[list[int], list[float]]] = {}
        self._step = 1
        self._used = self._open = False
        self._dashboard = Dashboard(board, view)
        self._screen: Screen | None = None
        self._recorder: Recorder | None = None  # in a sweep, it takes the screen's place
        self._steering = LoopSteering(board, optimizer)
        self._timer: threading.Timer | None = None
        # `log` does more than take notes only from this time on, or from this step on.
        self._wake_time = self._wake_step = math.inf
        self._looks = LoopPanels(board, panels, model, self._lock, self._steering.seconds)
        if optimizer is not None:
            board.optimizer = type(optimizer).__name__
        if model is not None:
            board.parameters = sum(math.prod(p.shape) for _, p in model.named_parameters())

    def log(self, /, *, step: int | None = None, **values: Any) -> None:
        """Note some numbers, such as `loss=...`. `val_x` is drawn on the chart of `x`.

        This is also where the buttons take hold: Pause waits here, and Stop leaves the block.

        Args:
            step: Where they go. By default a new step begins when a name is logged again.
            values: Python or NumPy numbers, or one-element tensors of any library.
        """
        if not self._open:
            raise _outside("log")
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
        if at >= self._wake_step or time.monotonic() >= self._wake_time:
            self._wake()
        elif self._timer is None and self._screen is not None:
            self._frame_later()

    def predictions(
        self,
        inputs: Any,
        targets: Any = None,
        outputs: Any = None,
        *,
        loss: Any = None,
    ) -> None:
        """Show the model at this step. Calls that come faster than they can be drawn are skipped.

        plot.predictions(X, y, model)      # or its outputs; decision regions need the model
        plot.predictions(figure)           # or a function that draws on the axes it gets

        `loss`, written with nbtensor, tells logits from probabilities, and which label is padding.
        """
        if not self._open:
            raise _outside("predictions")
        step = self._step if self._records else 0
        figure, alone = predictions.figure_of(inputs), targets is None and outputs is None
        if alone and (figure is not None or callable(inputs)):
            budget, make = looking.OWN_DRAWING, partial(predictions.from_drawing, inputs)
        else:
            predictions.check_arrays(inputs, targets, outputs)
            budget = looking.HANDED_OVER
            make = partial(predictions.from_arrays, inputs, targets, outputs, loss)
        if self._screen is not self._dashboard or self._panels.predictions is False:
            return
        if figure is not None:
            predictions.release_figure(figure)
        if self._looks.offer(step, make, budget, keeps=not (callable(inputs) or callable(outputs))):
            self._wake_time = 0.0

    @property
    def history(self) -> dict[str, list[float]]:
        """Every value logged so far, by name."""
        records = self._records or self._board.records
        return {name: list(values) for name, (_, values) in records.items()}

    @property
    def changes(self) -> list[Change]:
        """What was done with the controls, as (step, name, value)."""
        return list(self._steering.changes or self._board.changes)

    @property
    def status(self) -> Status:
        """It is "stopped" if the Stop button ended the block."""
        return self._board.status

    @property
    def widget(self) -> Any:
        """The dashboard as an ordinary ipywidget, to display wherever one likes.

        Taken before the block ends, it replaces the picture that the cell would show and save.
        """
        with self._dashboard.lock:
            self._read()
            if self._screen is None and not self._board.ended:
                self._screen = self._dashboard
            return self._dashboard.output.widget(instead=not self._board.ended)

    def __enter__(self) -> Self:
        board, screen = self._board, self._claim()
        self._looks.open()
        self._clock, self._speed, self._drawn = FrameClock(), Speedometer(), (0, 0)
        self._steering.start_clock()
        self._open = True
        if screen is not self._dashboard:
            self._looks.let_go()
        else:
            self._dashboard.steer = self._ask
            if callable(self._panels.predictions):
                guard.attempt("the predictions", lambda: self.predictions(self._panels.predictions))
        if screen is not None:
            guard.attempt("the live plot", screen.open)
            self._wake_time = 0.0
        if self._recorder is not None:
            self._recorder.follow(self._records.copy, board.total_steps)
            self._wake_time = 0.0
        self._steering.start_clock()  # opening the screen is no part of the loop
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._open = False
        board, seconds = self._board, self._steering.seconds()
        try:
            self._looks.look_at_predictions(self._step, at_once=True)
        finally:
            with self._lock:
                self._cancel_timer()
                board.status, board.seconds = _ENDINGS.get(kind, "failed"), seconds
                board.speed = self._step / seconds if self._records and seconds > 0 else None
                guard.attempt("the live plot", self._read)
                if self._screen is not None:
                    guard.attempt("the live plot", self._screen.close)
            self._looks.let_go()
        return kind is Stopped

    def __repr__(self) -> str:
        return f"LivePlot({', '.join(self._records or self._board.records)})"

    def _watcher(self) -> RunWatcher | None:
        """`fit` fills the board in place of a loop."""
        screen = self._claim()
        self._board.layer_slots = 0
        return None if screen is None else RunWatcher(self._board, screen, self._panels)

    def _snapshot(self) -> DashboardState:
        """The curves as they stand now, for `compare`."""
        with self._lock:
            self._read()
            own = self._board
            board = DashboardState(
                own.total_steps, status=own.status, steps=own.steps, seconds=own.seconds
            )
            board.series, board.records = dict(own.series), dict(own.records)
        return board

    def _claim(self) -> Screen | None:
        if self._used:
            raise RuntimeError("This plot has been used. Call nbt.live() again for a new one.")
        self._used, self._recorder = True, RECORDER.get()
        if self._recorder is not None:
            self._screen = None
        elif self._screen is None and (kind := choose_screen()):
            self._screen = self._dashboard if kind is Dashboard else kind(self._board)
        return self._screen

    @property
    def _lock(self) -> threading.RLock:
        return self._dashboard.lock

    def _ask(self, do: str, value: float | None) -> None:
        self._steering.ask(do, value)
        self._wake_time = 0.0

    # On the loop's thread, as only there is the model at a whole step

    def _wake(self) -> None:
        if self._recorder is not None:
            return self._recorder.check()
        guard.attempt("the layers' health", partial(self._looks.look_at_layers, self._step))
        self._show(False)
        self._steering.attend(self._step, self._show)
        self._wake_time = self._clock.due
        if self._steering.active:  # checked after the line above, or a request might be missed
            self._wake_time = 0.0
        self._wake_step = self._looks.next_step(self._step)

    def _show(self, at_once: bool) -> None:
        self._looks.look_at_predictions(self._step, at_once=self._board.status == "paused")
        self._frame(at_once=at_once)

    # On that thread, or on a timer's

    def _frame_later(self) -> None:
        """Have a thread draw the last values, in case the loop logs no more for a while."""
        wait = self._clock.due + FRAME_SECONDS - time.monotonic()
        self._timer = later(wait, partial(self._frame, timed=True))

    def _cancel_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()

    def _frame(self, *, at_once: bool = False, timed: bool = False) -> None:
        board, screen = self._board, self._screen
        with self._lock:
            now = time.monotonic()
            if timed:
                self._timer = None
            if not self._open or screen is None:
                return
            if now < self._clock.due and not at_once:
                if self._timer is None:
                    self._frame_later()
                return
            if len(board.changes) != len(self._steering.changes):
                self._speed = Speedometer()
            guard.attempt("the live plot", self._read)
            news = sum(series.count for series in board.series.values()) + len(board.changes)
            began = work_time()
            if self._drawn != (state := (news, board.predictions.version)):
                self._drawn = state
                board.seconds = self._steering.seconds()
                board.speed = self._speed.read(self._step)
                guard.attempt("the live plot", screen.show)
            guard.attempt("the live plot", screen.maintain)
            self._clock.drew(work_time() - began, busy=busy_share(board))

    def _read(self) -> None:
        board = self._board
        if board.own_loop:
            records = self._records.copy()
            board.steps = max((steps[-1] for steps, _ in records.values()), default=0)
            for name, (steps, values) in records.items():
                board.catch_up(name, steps, values)
            board.lr, board.changes = self._steering.lr, tuple(self._steering.changes)


def _outside(method: str) -> RuntimeError:
    return RuntimeError(
        f"plot.{method} was called outside its block. "
        "Put the loop inside `with nbt.live() as plot:`."
    )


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
