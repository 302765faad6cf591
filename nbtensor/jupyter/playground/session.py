"""`playground`: its arguments, the thread that trains while it plays, and what its controls do."""

import ast
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from types import FrameType
from typing import Any, Self

import numpy as np

from nbtensor import nn
from nbtensor.data.batching import positive
from nbtensor.display.dashboard import ViewOptions, regions
from nbtensor.display.dashboard.predictions import PredictionPlotter
from nbtensor.display.mistakes.code import CodeLocation
from nbtensor.display.playground import network, page
from nbtensor.display.playground.state import Choices, PlaygroundState
from nbtensor.jupyter.live_output import LiveOutput, is_number, is_pair
from nbtensor.jupyter.playground import samples
from nbtensor.jupyter.playground.experiment import (
    ACTIVATIONS,
    OPTIMIZERS,
    Experiment,
    ExperimentConfig,
    plain_layers,
)
from nbtensor.jupyter.playground.problems import PROBLEMS
from nbtensor.jupyter.shell import in_notebook
from nbtensor.training.evaluation.comparison import Comparison
from nbtensor.training.monitor.probes import FRAME_SECONDS

_MOST_UNITS = 1024

_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128)  # that the buttons go through
_MOST_ADDED = 1000


def playground(
    data: Any = "circles",
    model: nn.Module | None = None,
    *,
    hidden: Sequence[int] = (6, 4),
    activation: str = "tanh",
    optimizer: str = "Adam",
    lr: float = 0.01,
    batch_size: int | None = 32,
    noise: float = 0.1,
    seed: int = 0,
) -> "Playground":
    """A small network to play with: edit it, train it, add points, and see into each neuron.

    Args:
        data: (X, y), or one of "circles", "xor", "moons", "spiral" and "blobs" (classes), "hill"
            (values over a plane), "sine" and "stairs" (values along a line).
        model: A module of your own, which is trained in place. If its layers can be edited,
            starting afresh makes a new one.
        hidden: The sizes of the hidden layers, if there is no `model`.
        activation: "tanh", "relu", "sigmoid", "leaky_relu", "gelu" or "linear".
        optimizer: "Adam" or "SGD".
        lr: The learning rate.
        batch_size: Rows in a step; None means all.
        noise: How far the points of a built-in problem are scattered.
        seed: For the first weights and the batches.
    """
    for name, value, options in (
        ("activation", activation, ACTIVATIONS),
        ("optimizer", optimizer, OPTIMIZERS),
    ):
        if not isinstance(value, str) or value not in options:
            raise ValueError(f"playground: {name} is {value!r:.60}. Choose from {list(options)}.")
    for name, number in (("lr", lr), ("noise", noise)):
        if not (is_number(number) and number >= 0):
            raise ValueError(f"playground: {name} is {number!r:.60}. Give a number, 0 or more.")
    if not (
        isinstance(hidden, Sequence)
        and len(hidden) <= network.MOST_LAYERS
        and all(isinstance(size, Integral) and 1 <= size <= _MOST_UNITS for size in hidden)
    ):
        raise ValueError(
            f"playground: hidden is {hidden!r:.60}. Give up to {network.MOST_LAYERS} sizes, each "
            f"from 1 to {_MOST_UNITS}, as in hidden=(8, 8)."
        )
    if not (isinstance(seed, Integral) and seed >= 0):
        raise ValueError(f"playground: seed is {seed!r:.60}. Give a whole number, 0 or more.")
    if model is not None and not (isinstance(model, nn.Module) and model.parameters()):
        raise TypeError(
            f"playground: model is {model!r:.60}. Pass an nn.Module with parameters. Data is one "
            "argument, as in playground((X, y))."
        )
    size = None if batch_size is None else positive("batch_size", batch_size)
    config = ExperimentConfig(tuple(map(int, hidden)), activation, optimizer, float(lr), size, seed)
    if model is not None:
        layers, activation = plain_layers(model) or (None, activation)
        config = replace(config, hidden=layers, activation=activation)
    if isinstance(data, str):
        found = samples.built_in(data, noise)
    else:
        found = samples.own(data, _written_data(sys._getframe(1)), scaled=model is None)
    return Playground(Experiment(found, config, model), noise)


def _written_data(caller: FrameType) -> str | None:
    """The data as the call spells it, unless that may use the variables of a function."""
    if caller.f_locals is not caller.f_globals:
        return None
    call = CodeLocation(caller.f_code, caller.f_lasti, {}, ()).node
    if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith("playground")):
        return None
    given = [*call.args[:1], *(one.value for one in call.keywords if one.arg == "data")]
    return ast.unparse(given[0]) if given and not isinstance(given[0], ast.Starred) else None


class Playground:
    """What `playground()` returns. It shows itself at the end of a cell, and trains on a thread."""

    def __init__(self, experiment: Experiment, noise: float) -> None:
        self._controller = Controller(experiment, noise)
        self._output = LiveOutput(repr(self), self._draw, self._act)
        self._lock = self._output.lock
        self._thread: threading.Thread | None = None  # the one that is to go on training

    @property
    def model(self) -> nn.Module:
        """The network as it is now. If its layers can be edited, a fresh start makes a new one."""
        return self._controller.experiment.model

    @property
    def history(self) -> dict[str, list[float]]:
        """Since the last reset: "loss" for each step, and "val_loss" for every 20th."""
        with self._lock:
            return {
                name: list(values) for name, values in self._controller.experiment.history.items()
            }

    @property
    def code(self) -> str:
        """Code that makes this data and this network, and trains it with `fit`."""
        with self._lock:
            return self._controller.experiment.code()

    @property
    def widget(self) -> Any:
        """The same view as an ordinary ipywidget."""
        return self._output.widget(instead=False)

    def play(self) -> None:
        """Train in the background until `pause`."""
        with self._lock:
            if self._thread is None and not self._controller.experiment.progress.fault:
                self._output.set_active()
                self._thread = threading.Thread(target=self._train, name="playground", daemon=True)
                self._thread.start()

    def pause(self) -> None:
        with self._lock:
            self._thread = None
            self._output.set_idle()

    def step(self, count: int = 1) -> Self:
        """Pause, and take this many steps."""
        count = positive("count", count)
        with self._lock:
            self._thread = None
            try:
                self._controller.experiment.train(count)
            finally:
                self._output.set_idle()
        return self

    def __repr__(self) -> str:
        return "Playground"  # nbval compares a display's first text with its last

    def _ipython_display_(self) -> None:
        if not in_notebook():
            return print(self)
        with self._lock:
            self._output.open(again=True)
            if self._thread is None:
                self._output.set_idle()

    def _display_(self) -> Any:  # marimo's hook
        return self._output.inline()

    def _train(self) -> None:
        owed = 0.0  # steps
        while True:
            began = time.monotonic()
            with self._lock:
                if self._thread is not threading.current_thread():
                    return
                experiment = self._controller.experiment
                owed = owed % 1 + self._controller.choices.speed * FRAME_SECONDS
                try:
                    while owed >= 1 and time.monotonic() - began < FRAME_SECONDS:
                        experiment.train(1)
                        owed -= 1
                except Exception as error:  # of the user's model; a thread has nowhere to raise it
                    experiment.progress.fault = f"Training failed: {error!r}"
                if experiment.progress.fault:
                    return self.pause()
                self._output.show()
                self._output.maintain()
            # Controls and other cells get their turn.
            time.sleep(max(FRAME_SECONDS - (time.monotonic() - began), 0.01))

    def _act(self, do: str, value: Any) -> None:
        with self._lock:
            if do == "resume":
                self.play()
            elif do in ("pause", "unseen", "goodbye"):
                self.pause()
            elif do == "step":
                self.step()
            else:
                before = self._controller.experiment
                changed = self._controller.handle(do, value)
                if self._controller.experiment is not before:  # the curve that was zoomed is gone
                    self._output.view = replace(self._output.view, zoom=None)
                if changed:
                    self._output.changed()

    def _draw(self, view: ViewOptions) -> list[str]:
        controller = self._controller
        progress = controller.experiment.read()
        progress.status = "diverged" if progress.fault else "running" if self._thread else "paused"
        with np.errstate(all="ignore"):
            return page.pieces(controller.state(), controller.choices, progress, view)


class Controller:
    """Holds the experiment that is on show. Starting afresh puts another in its place."""

    def __init__(self, experiment: Experiment, noise: float) -> None:
        self.experiment = experiment
        self._own_samples = None if experiment.samples.name in PROBLEMS else experiment.samples
        fixed = experiment.config.hidden is None
        self._first_weights = experiment.model.state_dict() if fixed else {}
        problems = [*(["your data"] if self._own_samples else []), *([] if fixed else PROBLEMS)]
        self.choices = Choices(problems, list(ACTIVATIONS), list(OPTIMIZERS), noise)

    def state(self) -> PlaygroundState:
        experiment = self.experiment
        data, config = experiment.samples, experiment.config
        inputs, targets = data.shown()
        outputs = data.in_units(experiment.predict(data.model_inputs(inputs)))
        layers = experiment.layers(data.grid(regions.SIDE))
        layers[-1] = layers[-1]._replace(values=data.in_units(layers[-1].values))
        summary = None
        if data.features > 2:
            compare = partial(Comparison, form="logits" if data.labels else "probabilities")
            plotter = PredictionPlotter(inputs, targets, rows=data.shown_rows, compare=compare)
            summary = plotter.plot(outputs)
        return PlaygroundState(
            problem=data.name,
            labels=data.labels,
            plane=data.plane,
            points=data.on_plane(inputs),
            targets=targets,
            outputs=outputs,
            added=len(data.added),
            layers=layers,
            summary=summary,
            hidden=config.hidden,
            activation=config.activation,
            optimizer=config.optimizer,
            batch_size=config.batch_size,
            code=experiment.code(),
        )

    def handle(self, do: str, value: Any) -> bool:
        """Whether the message changed anything. One that no control could have sent does not."""
        kinds = self._choose, self._edit_points, self._tune, self._start_afresh
        return any(kind(do, value) for kind in kinds)

    def _choose(self, do: str, value: Any) -> bool:
        choices = self.choices
        if do == "speed" and value in list(page.SPEEDS):
            choices.speed = value
        elif do == "brush" and value in range(max(len(self.experiment.samples.labels), 2)):
            choices.brush = int(value)
        elif do == "neuron" and (value is None or is_pair(value)):
            neuron = None if value is None else (int(value[0]), int(value[1]))
            choices.neuron = None if neuron == choices.neuron else neuron
        else:
            return False
        return True

    def _edit_points(self, do: str, value: Any) -> bool:
        data, brush = self.experiment.samples, self.choices.brush
        if do == "undo" and data.added:
            data.added.pop()
        elif do == "add" and is_pair(value) and data.features <= 2:
            if len(data.added) >= _MOST_ADDED:
                return False
            x, y = (float(f"{axis.at(at):.6g}") for axis, at in zip(data.plane, value, strict=True))
            if data.labels:
                data.added.append(([x, y][: data.features], brush))
            elif data.features == 1:
                data.added.append(([x], y))
            else:
                end = data.targets.max() if brush else data.targets.min()
                data.added.append(([x, y], float(f"{end:.6g}")))
        else:
            return False
        self.experiment.note("point" if do == "add" else "undo")
        return True

    def _tune(self, do: str, value: Any) -> bool:
        experiment, config = self.experiment, self.experiment.config
        if do == "lr" and is_number(value) and value >= 0:
            experiment.config = replace(config, lr=float(value))
            experiment.optimizer.lr = float(value)
            experiment.note("lr", value)
            if not experiment.history["loss"]:
                experiment.progress.first_lr = value
            return True
        if do == "batch" and value in (*page.BATCHES, config.batch_size):
            experiment.config = replace(config, batch_size=value)
            experiment.note("batch", value)
            return True
        return False

    def _start_afresh(self, do: str, value: Any) -> bool:
        experiment, choices = self.experiment, self.choices
        config, data, hidden = experiment.config, experiment.samples, experiment.config.hidden
        if do == "reset":
            config = replace(config, seed=config.seed + 1)
        elif do == "optimizer" and value in choices.optimizers:
            config = replace(config, optimizer=value)
        elif do == "problem" and value in choices.problems:
            own = self._own_samples if value not in PROBLEMS else None
            data, choices.brush = own or samples.built_in(value, choices.noise), 0
            data.added.clear()
        elif do == "noise" and value in page.NOISES and data.name in PROBLEMS:
            data, choices.noise = samples.built_in(data.name, value), value
        elif do == "activation" and value in choices.activations and hidden is not None:
            config = replace(config, activation=value)
        elif do == "layers" and value in (-1, 1) and hidden is not None:
            more = (*hidden, hidden[-1] if hidden else 4)[: network.MOST_LAYERS]
            config = replace(config, hidden=more if value > 0 else hidden[:-1])
        elif do == "units" and is_pair(value) and hidden and value[0] in range(len(hidden)):
            config = replace(config, hidden=_resized(hidden, int(value[0]), value[1] > 0))
        else:
            return False
        if hidden is None:
            experiment.model.load_state_dict(self._first_weights)
        self.experiment = Experiment(data, config, experiment.model if hidden is None else None)
        choices.neuron = None
        return True


def _resized(hidden: tuple[int, ...], layer: int, grow: bool) -> tuple[int, ...]:
    size = hidden[layer]
    beyond = [other for other in _SIZES if (other > size if grow else other < size)]
    nearest = min(beyond, key=lambda other: abs(other - size), default=size)
    return (*hidden[:layer], nearest, *hidden[layer + 1 :])
