"""`nbt.live()`: the dashboard for a loop of one's own."""

import math
import operator
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from numbers import Real
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from nbtensor.debug.foreign import is_pytorch
from nbtensor.display import guard
from nbtensor.display.dashboard import ViewOptions
from nbtensor.display.dashboard.health import slots_for
from nbtensor.display.dashboard.predictions import Prediction
from nbtensor.display.dashboard.samples import Logged
from nbtensor.jupyter.dashboard import predictions
from nbtensor.jupyter.dashboard.fit import FitMonitor, Panels
from nbtensor.jupyter.dashboard.screens import Dashboard, attempt, choose_screen
from nbtensor.jupyter.live_output import later
from nbtensor.training.monitor import probes
from nbtensor.training.monitor.data_checks import DataFacts
from nbtensor.training.monitor.loop_record import LoopRecord
from nbtensor.training.monitor.monitor import LoopRun, Monitor, Screen
from nbtensor.training.monitor.probes import FRAME_SECONDS, ChangeProbe, Probe, Snapshots
from nbtensor.training.monitor.readings import Finding, LayerHealth, Reading
from nbtensor.training.monitor.steering import LearningRate, Steering
from nbtensor.training.monitor.watcher import RECORDER, Recorder, Setup
from nbtensor.training.run import Change, Run, Status

if TYPE_CHECKING:
    from nbtensor.training.monitor.loop_health import LoopHealth

_LAST_STEP = 10**15
_DECIMAL = re.compile(r"-?\d*\.\d+(e[-+]?\d+)?")


class Stopped(BaseException):
    """Leaves the block of `nbt.live()`, which ends it quietly. `except Exception` lets it pass."""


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
    data: Any = None,
    validation: Any = None,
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
        data: The loop's training data, as (X, y), so that findings can name columns and classes.
        validation: Its validation data, which is checked for rows that `data` has too.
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
    facts = DataFacts()
    if data is not None or validation is not None:
        from nbtensor.training.monitor import loop_data  # which loads much of `fit`

        facts = loop_data.facts_of(data, validation)
    run = LoopRun(steps, LearningRate(optimizer).get(), pace or None)
    view = ViewOptions(smoothing=float(smoothing), log=None if log is None else bool(log))
    return LivePlot(run, Dashboard(view), Panels(predictions, health), model, optimizer, facts)


class LivePlot:
    """What `live()` returns. Logging takes notes, and a few times a second draws them."""

    def __init__(
        self,
        run: LoopRun,
        dashboard: Dashboard,
        panels: Panels,
        model: Any,
        optimizer: Any,
        data: DataFacts,
    ) -> None:
        self._run, self._dashboard, self._panels = run, dashboard, panels
        self._records, self._requests = run.records, run._controls.requests
        self._steering = Steering(run, optimizer)
        self._step = 1
        self._used = self._open = False
        self._began = 0.0
        self._steered_at: int | None = None  # the step
        self._screen: Screen | None = None
        self._monitor: Monitor | None = None
        self._fit: FitMonitor | None = None  # if the plot is given to `fit`, and not to a loop
        self._recorder: Recorder | None = None  # in a sweep, it takes the monitor's place
        self._predictions: Probe[Prediction] | None = None
        self._health: LoopHealth | None = None
        self._health_probe: Probe[Reading] | None = None
        self._unhook: Callable[[], None] | None = None
        run._examiner = self._record = LoopRecord(run.total_steps, data)
        self._timer: threading.Timer | None = None
        # `log` does more than take notes only from this time on, from this step on, or if asked.
        self._wake_time = self._wake_step = math.inf

        name = None if optimizer is None else type(optimizer).__name__
        self._setup = Setup(name, None, None if model is None else _count_parameters(model))
        dashboard.describe(run, self._setup)
        if model is not None and panels.health:
            self._health = _health_of(model)
            dashboard.state.layer_slots = slots_for(len(self._health.layers))

    def log(self, /, *, step: int | None = None, **values: Any) -> None:
        """Note some numbers, such as `loss=...`. `val_x` is drawn on the chart of `x`.

        This is also where the buttons take hold: Pause waits here, and Stop leaves the block.

        Args:
            step: Where they go. By default a new step begins when a name is logged again.
            values: Python or NumPy numbers, or one-element tensors of any library. Or else a
                batch of images, a text or a list of texts, which are shown and not kept.
        """
        if not self._open:
            raise _outside("log")
        records, at = self._records, self._step
        shown: dict[str, Logged] | None = None
        for name, value in values.items():
            if type(value) is not float:
                if not self._is_curve(name, value) and (logged := predictions.as_logged(value)):
                    shown = (shown or {}) | {name: logged}
                    continue
                values[name] = _number(name, value)
            if name in records and records[name][0][-1] == self._step:
                at = self._step + 1
        if step is not None:
            at = _whole_number("plot.log: step", step, self._step if records else 0)
        if shown:
            values = {name: value for name, value in values.items() if name not in shown}
            self._show(shown, at)
        for name, value in values.items():
            if name in records:
                records[name][0].append(at)
                records[name][1].append(value)
            else:
                records[name] = [at], [value]
                self._run.history[name] = records[name][1]
        self._step = at
        if at >= self._wake_step or self._requests or time.monotonic() >= self._wake_time:
            self._wake()
        elif self._timer is None and self._monitor is not None:
            self._draw_later(self._monitor)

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
        figure, alone = predictions.figure_of(inputs), targets is None and outputs is None
        if alone and (figure is not None or callable(inputs)):
            budget, plot = probes.OWN_DRAWING, partial(predictions.from_drawing, inputs)
        else:
            predictions.check_arrays(inputs, targets, outputs)
            budget = probes.HANDED_OVER
            plot = partial(predictions.from_arrays, inputs, targets, outputs, loss)
        monitor, wanted = self._monitor, self._panels.predictions is not False
        if monitor is None or self._screen is not self._dashboard or not wanted:
            return
        if figure is not None:
            predictions.release_figure(figure)
        run, probe = self._catch_up(), self._predictions or self._probe_predictions(monitor, budget)
        if probe.last_step is None:  # a mistake in the call shows at once, where it was made
            probe.take(run, plot)
        else:
            # Arrays are of this step. A function shows the model as it is when it is called.
            step = None if callable(inputs) or callable(outputs) else run.steps
            probe.offer(partial(guard.attempt, "the predictions", plot), step)
            probe.poll(run, monitor.busy(run))
        if self._timer is None:
            self._draw_later(monitor)

    @property
    def history(self) -> dict[str, list[float]]:
        """Every value logged so far, by name."""
        return {name: list(values) for name, values in list(self._shown_run().history.items())}

    @property
    def health(self) -> dict[str, list[LayerHealth]]:
        """As `Run.health`. In a loop it needs `model=`."""
        return self._shown_run().health

    @property
    def findings(self) -> list[Finding]:
        """As `Run.findings`. In a loop without `model=`, only the curves are judged."""
        return self._shown_run().findings

    @property
    def changes(self) -> list[Change]:
        """What was done with the controls, as (step, name, value)."""
        return list(self._shown_run().changes)

    @property
    def status(self) -> Status:
        """It is "stopped" if the Stop button ended the block."""
        return self._shown_run().status

    @property
    def widget(self) -> Any:
        """The dashboard as an ordinary ipywidget, to display wherever one likes.

        Taken before the block ends, it replaces the picture that the cell would show and save.
        """
        dashboard, run = self._dashboard, self._shown_run()
        with dashboard.lock:
            dashboard.read(run, dashboard.state.speed)
            if not self._used:
                self._screen = dashboard
            return dashboard.output.widget(instead=not run.ended)

    def __enter__(self) -> Self:
        run, screen = self._run, self._claim()
        run.lr = self._steering.rate.get()
        if screen is not None:
            self._monitor = self._steering.watcher = monitor = Monitor(screen, attempt)
            if screen is self._dashboard:
                self._add_drawing(monitor)
            monitor.start(run, self._setup)
        elif self._recorder is not None:
            self._recorder.follow(self._records.copy, run.total_steps)
        if self._monitor or self._recorder:
            self._wake_time = 0.0
        if self._health and not self._recorder:
            self._probe_health(self._health)
        self._health = None  # it holds the model
        self._open, self._began = True, time.monotonic()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        with self._lock:
            run, self._open = self._catch_up(), False
            run.lr = self._steering.rate.get()
            if self._timer is not None:
                self._timer.cancel()
        run.status, self._predictions = _ENDINGS.get(kind, "failed"), None
        run._controls.end()
        if self._unhook:
            self._unhook()
            with self._lock:
                guard.attempt("the findings", partial(self._record.conclude, run))
        self._health_probe = self._unhook = None
        if self._monitor is not None:
            self._monitor.finish(run)
        return kind is Stopped

    def __repr__(self) -> str:
        return f"LivePlot({', '.join(self._shown_run().history)})"

    def _watcher(self) -> FitMonitor | None:
        """`fit` fills the dashboard in place of a loop."""
        if (screen := self._claim()) is not None:
            self._fit = FitMonitor(screen, self._panels)
        return self._fit

    def _shown_run(self) -> Run:
        return (self._fit and self._fit.run) or self._catch_up()

    def _claim(self) -> Screen | None:
        if self._used:
            raise RuntimeError("This plot has been used. Call nbt.live() again for a new one.")
        self._used, self._recorder = True, RECORDER.get()
        if self._recorder is not None:
            self._screen = None
        elif self._screen is None and (kind := choose_screen()):
            self._screen = self._dashboard if kind is Dashboard else kind()
        return self._screen

    def _catch_up(self) -> LoopRun:
        """Bring the run up to date with what `log`, for speed, leaves out."""
        run = self._run
        if self._open:
            run.steps = self._step if self._records else 0
            run.seconds = time.monotonic() - self._began - self._steering.waited
        return run

    # On the loop's thread, as only there is the model at a whole step

    def _add_drawing(self, monitor: Monitor) -> None:
        if callable(drawing := self._panels.predictions):
            plot = partial(predictions.from_drawing, drawing)
            measure = partial(guard.attempt, "the predictions", plot)
            self._probe_predictions(monitor, probes.OWN_DRAWING, measure).take(self._run, measure)

    def _probe_health(self, health: "LoopHealth") -> None:
        run, record = self._run, self._record

        logged = 0  # losses, when the measuring began

        def begin() -> None:
            nonlocal logged
            logged = len(run.history.get("loss", ()))
            guard.attempt("the layers' health", health.begin)

        def end(steps: int, step: int) -> Reading | None:
            loss = next(iter(run.history.get("loss", [])[logged : logged + 1]), None)
            return guard.attempt(
                "the layers' health", lambda: record.judged(run, health.end(steps, step, loss))
            )

        def is_ready() -> bool:
            return guard.attempt("the layers' health", health.is_ready) is not False

        probe = ChangeProbe(record.snapshots, probes.HEALTH, self._lock, begin, end, is_ready)
        probe.poll(run, 1.0)  # the first pass tells most, as no step has changed the model yet
        self._dashboard.state.health = record.snapshots
        self._health_probe, self._unhook, self._wake_step = probe, health.close, 0
        if self._monitor:
            self._monitor.probes.append(probe)

    def _is_curve(self, name: str, value: Any) -> bool:
        """Whether a number is meant, so that anything else is a mistake."""
        if name in self._records or name.endswith("loss"):
            return True
        is_new_text = isinstance(value, str) and name not in self._dashboard.state.logged
        return is_new_text and _DECIMAL.fullmatch(value) is not None

    def _show(self, shown: dict[str, Logged], step: int) -> None:
        with self._lock:
            for name, item in shown.items():
                self._dashboard.state.log(name, step, item)

    def _probe_predictions(
        self,
        monitor: Monitor,
        budget: probes.Budget,
        measure: probes.Measure[Prediction] | None = None,
    ) -> Probe[Prediction]:
        snapshots = self._dashboard.state.predictions = Snapshots(self._run.total_steps)
        self._predictions = Probe(snapshots, budget, self._lock, measure)
        monitor.probes.append(self._predictions)
        return self._predictions

    def _wake(self) -> None:
        """What `fit` does between two chunks of steps."""
        if self._recorder is not None:
            self._recorder.check()
        if (monitor := self._monitor) is None:
            if probe := self._health_probe:
                probe.poll(self._catch_up(), 1.0)
                self._wake_step = probe.next_step
            return
        run, steering = self._catch_up(), self._steering
        if self._steered_at is None:  # a loop may start at any step
            steering.restart_clock(taken=1)
        else:
            steering.took(run.steps - self._steered_at)
        self._steered_at = run.steps
        run.lr = steering.rate.get()  # so that the steps of a scheduler are not marked as changes
        monitor.update(run)
        if not steering.may_go_on():
            raise Stopped
        self._wake_time = 0.0 if run.pace or run.status == "paused" else monitor.next_time
        self._wake_step = monitor.next_step
        if self._timer is None and monitor.is_behind(run):
            self._draw_later(monitor)

    # On that thread, or on a timer's

    @property
    def _lock(self) -> threading.RLock:
        return (self._screen or self._dashboard).lock

    def _draw_later(self, monitor: Monitor) -> None:
        """Have a thread draw the last values, in case the loop logs no more for a while."""
        if (wait := monitor.next_time + FRAME_SECONDS - time.monotonic()) < math.inf:
            with self._lock:
                self._timer = later(wait, partial(self._draw_if_behind, monitor))

    def _draw_if_behind(self, monitor: Monitor) -> None:
        with self._lock:
            self._timer = None
            if self._open and monitor.is_behind(run := self._catch_up()):
                if time.monotonic() < monitor.next_time:
                    self._draw_later(monitor)
                else:
                    monitor.draw(run)


def _count_parameters(model: Any) -> int | None:
    try:
        return sum(math.prod(p.shape) for _, p in model.named_parameters())
    except RuntimeError:  # a lazy layer of PyTorch has no shape yet
        return None


def _health_of(model: Any) -> "LoopHealth":
    if is_pytorch(model):
        from nbtensor.pytorch.seeing.health import PyTorchHealth

        return PyTorchHealth(model)
    from nbtensor.training.monitor.loop_health import LoopHealth  # which loads the optimisers

    return LoopHealth(model)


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
