"""`playground`: its arguments, and the thread that trains while it plays."""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from nbtensor import nn
from nbtensor.data.batching import positive
from nbtensor.display.dashboard import View
from nbtensor.display.sandbox import network, page
from nbtensor.jupyter.sandbox import samples
from nbtensor.jupyter.sandbox.bench import Bench
from nbtensor.jupyter.sandbox.experiment import (
    ACTIVATIONS,
    OPTIMIZERS,
    Experiment,
    Recipe,
    plain_layers,
)
from nbtensor.jupyter.shell import in_notebook
from nbtensor.jupyter.stage import FRAME_SECONDS, Stage, is_number

_MOST_UNITS = 1024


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
    recipe = Recipe(tuple(map(int, hidden)), activation, optimizer, float(lr), size, seed)
    if model is not None:
        layers, bend = plain_layers(model) or (None, activation)
        recipe = replace(recipe, hidden=layers, activation=bend)
    if isinstance(data, str):
        found = samples.built_in(data, noise)
    else:
        found = samples.own(data, scaled=model is None)
    return Playground(Experiment(found, recipe, model), noise)


class Playground:
    """What `playground()` returns. It shows itself at the end of a cell, and trains on a thread."""

    def __init__(self, experiment: Experiment, noise: float) -> None:
        self._bench = Bench(experiment, noise)
        self._stage = Stage(repr(self), self._draw, self._act)
        self._lock = self._stage.lock
        self._thread: threading.Thread | None = None  # the one that is to go on training

    @property
    def model(self) -> nn.Module:
        """The network as it is now. If its layers can be edited, a fresh start makes a new one."""
        return self._bench.experiment.model

    @property
    def history(self) -> dict[str, list[float]]:
        """Since the last reset: "loss" for each step, and "val_loss" for every 20th."""
        with self._lock:
            return {name: list(values) for name, values in self._bench.experiment.history.items()}

    @property
    def code(self) -> str:
        """Code that makes this data and this network, and trains it with `fit`."""
        with self._lock:
            return self._bench.experiment.code()

    @property
    def widget(self) -> Any:
        """The same view as an ordinary ipywidget."""
        return self._stage.widget(instead=False)

    def play(self) -> None:
        """Train in the background until `pause`."""
        with self._lock:
            if self._thread is None and not self._bench.experiment.board.fault:
                self._stage.stir()
                self._thread = threading.Thread(target=self._train, name="playground", daemon=True)
                self._thread.start()

    def pause(self) -> None:
        with self._lock:
            self._thread = None
            self._stage.rest()

    def step(self, count: int = 1) -> Self:
        """Pause, and take this many steps."""
        count = positive("count", count)
        with self._lock:
            self._thread = None
            try:
                self._bench.experiment.train(count)
            finally:
                self._stage.rest()
        return self

    def __repr__(self) -> str:
        return "Playground"  # nbval compares a display's first text with its last

    def _ipython_display_(self) -> None:
        if not in_notebook():
            return print(self)
        with self._lock:
            self._stage.open(again=True)
            if self._thread is None:
                self._stage.rest()

    def _train(self) -> None:
        owed = 0.0  # steps
        while True:
            began = time.monotonic()
            with self._lock:
                if self._thread is not threading.current_thread():
                    return
                experiment = self._bench.experiment
                owed = owed % 1 + self._bench.choices.speed * FRAME_SECONDS
                try:
                    while owed >= 1 and time.monotonic() - began < FRAME_SECONDS:
                        experiment.train(1)
                        owed -= 1
                except Exception as error:  # of the user's model; a thread has nowhere to raise it
                    experiment.board.fault = f"Training failed: {error!r}"
                if experiment.board.fault:
                    return self.pause()
                self._stage.show()
                self._stage.tend()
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
                before = self._bench.experiment
                changed = self._bench.obey(do, value)
                if self._bench.experiment is not before:  # the curve that was zoomed is gone
                    self._stage.view = replace(self._stage.view, zoom=None)
                if changed:
                    self._stage.changed()

    def _draw(self, view: View) -> list[str]:
        bench = self._bench
        board = bench.experiment.read()
        board.status = "diverged" if board.fault else "running" if self._thread else "paused"
        with np.errstate(all="ignore"):
            return page.pieces(bench.sight(), bench.choices, board, view)
