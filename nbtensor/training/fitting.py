"""`fit`: training in short chunks, between which it evaluates, reports and can be stopped."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from nbtensor import hooks
from nbtensor.arrays.modes import pause
from nbtensor.data.batching import Batches, RowOrder, is_columns, positive
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import DataError
from nbtensor.nn.module import Module
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training.evaluation import Evaluator, Metric, named_metrics
from nbtensor.training.feeds import ArrayFeed, Feed, IterableFeed, checked_columns
from nbtensor.training.interrupts import interrupts_deferred
from nbtensor.training.run import Run, Setup, Watcher
from nbtensor.training.stepping import Stepper, log

_CHUNK_SECONDS = 0.025
_MOST_GROWTH = 16  # from one chunk to the next
_EVALUATIONS = 50  # in a run that is measured in steps
_FRAMES_A_SECOND = 30  # of a paced run


def fit(
    model: Callable[..., Any],
    data: Any,
    *,
    loss: Callable[..., Any],
    optimizer: Optimizer,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = 32,
    shuffle: bool = True,
    replacement: bool = False,
    validation: Any = None,
    metrics: Any = (),
    compile: bool | Literal["auto"] = "auto",
    live: bool | Literal["auto"] = "auto",
    pace: float | None = None,
) -> Run:
    """Train `model`, and return the record of the run.

    Each step computes `loss(model(x), y)` on a batch, differentiates it and calls the optimiser.
    An interrupt leaves the model at a whole step. Afterwards every `.grad` is None.

    Args:
        model: A module, or any function of the inputs.
        data: (X, y), (X1, X2, ..., y), or an iterable of such batches. Floats are cast to suit.
        loss: A function of (prediction, target) that gives one value.
        optimizer: It holds the parameters to train.
        epochs: Passes over the data. One, if neither this nor `steps` is given.
        steps: Batches to train on, in place of `epochs`.
        batch_size: Rows in a batch; None means all. Not used for an iterable of batches.
        shuffle: Take the rows in a new random order each epoch.
        replacement: Draw every row of every batch afresh.
        validation: Held-out data, evaluated after each epoch, or 50 times in a run of `steps`.
        metrics: What to measure there beside the loss: "accuracy", "mse", "mae" or functions.
        compile: "auto" compiles if it can, True raises if it cannot, and False runs eagerly.
        live: "auto" shows a dashboard in a notebook and a progress bar in a terminal.
        pace: Take at least this many seconds while the run is shown, so that it can be watched.
    """
    _check_arguments(model, loss, optimizer, compile, live, pace)
    if epochs is not None and steps is not None:
        raise ValueError(f"fit got both epochs={epochs} and steps={steps}. Give one of them.")
    steps = None if steps is None else positive("steps", steps)
    epochs = None if steps else positive("epochs", 1 if epochs is None else epochs)
    if (epochs or 1) > 1 and isinstance(data, Iterator):
        raise DataError(
            f"epochs={epochs}, but a {type(data).__name__} can be gone through once only. Pass a "
            "list of batches, or nbt.batches(...)."
        )
    measures = named_metrics(metrics)
    if measures and validation is None:
        raise ValueError(f"The metrics {list(measures)} need data: pass validation=(X_val, y_val).")

    like = optimizer.params[0]
    feed = _feed(data, like.dtype, batch_size, shuffle, replacement)
    evaluator = Evaluator(model, like, validation)
    run = Run(total_steps=steps or (feed.per_epoch and epochs and feed.per_epoch * epochs))
    labelled = {"y": feed.columns, "The validation data's y": evaluator.columns}
    labels = {name: columns[-1] for name, columns in labelled.items() if columns}
    trainer = _Trainer(run, feed, Stepper(model, loss, optimizer, compile, run, labels), epochs)
    if validation is not None:
        trainer.evaluate_with(evaluator, {"loss": loss, **measures})
    if live and (watcher := hooks.find("watcher")(live)):
        count = sum(param.size for param in optimizer.params)
        preview = evaluator.preview(feed.columns)
        trainer.show(watcher, Setup(repr(optimizer), str(like.device), count, preview), pace)

    def forget_gradients() -> None:
        # Compiled steps leave none, and one left from before must not be taken for fresh.
        optimizer.zero_grad()
        if isinstance(model, Module):
            model.zero_grad()

    with pause():
        forget_gradients()
        try:
            trainer.train()
        finally:
            forget_gradients()
    return run


def _check_arguments(
    model: Any, loss: Any, optimizer: Any, compile: Any, live: Any, pace: Any
) -> None:
    for name, value, example in (("model", model, "a module"), ("loss", loss, "nn.mse_loss")):
        if isinstance(value, type) or not callable(value):
            raise TypeError(
                f"fit: {name} is {value!r}. Pass a function or an instance, like {example}."
            )
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"fit: optimizer is {optimizer!r}. Pass optim.Adam(model.parameters()).")
    for name, value in (("compile", compile), ("live", live)):
        if not isinstance(value, bool) and value != "auto":
            raise ValueError(f"fit: {name} is {value!r}. Choose 'auto', True or False.")
    if pace is not None and not 0 <= pace < math.inf:
        raise ValueError(f"fit: pace is {pace}. Give a number of seconds, or None.")


def _feed(data: Any, dtype: DType, size: int | None, shuffle: bool, replacement: bool) -> Feed:
    if isinstance(data, Batches):
        return ArrayFeed(checked_columns(data.columns, "The data", dtype), data.new_order(), dtype)
    if isinstance(data, Iterable) and not (is_columns(data) or hasattr(data, "shape")):
        return IterableFeed(data, dtype)
    columns = checked_columns(data, "The data", dtype)
    return ArrayFeed(columns, RowOrder(len(columns[0]), size, shuffle, replacement, False), dtype)


class _Trainer:
    def __init__(self, run: Run, feed: Feed, stepper: Stepper, epochs: int | None) -> None:
        self._run, self._feed, self._stepper, self._epochs = run, feed, stepper, epochs
        self._evaluate: Callable[[], dict[str, float]] | None = None
        self._every: int | None = None  # steps between evaluations; None means each epoch
        self._watcher: Watcher | None = None
        self._pace = 0.0
        self._finite = True

    def evaluate_with(self, evaluator: Evaluator, metrics: dict[str, Metric]) -> None:
        self._evaluate = lambda: evaluator.measure(metrics)
        self._run.history.update({f"val_{name}": [] for name in metrics})
        if self._epochs is None:
            self._every = -(-(self._run.total_steps or 1) // _EVALUATIONS)
        elif isinstance(self._feed, ArrayFeed):
            self._every = self._feed.per_epoch

    def show(self, watcher: Watcher, setup: Setup, pace: float | None) -> None:
        self._watcher, self._setup = watcher, setup
        self._pace = pace if pace and self._run.total_steps else 0.0

    def train(self) -> None:
        run, watcher = self._run, self._watcher
        try:
            if watcher:
                watcher.start(run, self._setup)
            self._take_chunks()
            run.status = "finished"
        except BaseException as error:
            run.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            raise
        finally:
            if watcher:
                watcher.finish(run)

    def _take_chunks(self) -> None:
        run, wanted, began = self._run, 1, time.perf_counter()
        while (
            self._feed.epochs < self._epochs if self._epochs else run.steps < (run.total_steps or 0)
        ):
            start, compiling, before = time.perf_counter(), run.compile_seconds, run.steps
            if chunk := self._feed.take(min(wanted, *self._limits())):
                loop = self._stepper.prepare(chunk)
                start += run.compile_seconds - compiling
                with interrupts_deferred():
                    self._stepper.take(chunk, loop)
                rate = (run.steps - before) / max(time.perf_counter() - start, 1e-9)
                wanted = max(1, min(int(rate * _CHUNK_SECONDS), wanted * _MOST_GROWTH))
                self._report_bad_loss(before)
            if self._evaluate and self._is_time_to_evaluate(epoch_ended=chunk is None):
                for name, value in self._evaluate().items():
                    run.history[f"val_{name}"].append(value)
                run.evaluated_at.append(run.steps)
            run.seconds += time.perf_counter() - start
            if self._watcher:
                self._watcher.update(run)
            if self._pace and run.total_steps:
                due = began + run.compile_seconds + self._pace * run.steps / run.total_steps
                time.sleep(max(0.0, due - time.perf_counter()))

    def _limits(self) -> Iterator[int]:
        """The most steps that the next chunk may have, for one reason or another."""
        run = self._run
        total = run.total_steps or 1
        yield max(total - run.steps, 1)
        if self._every:
            yield self._every - run.steps % self._every
        if self._pace:
            yield max(1, int(total / self._pace / _FRAMES_A_SECOND))

    def _is_time_to_evaluate(self, epoch_ended: bool) -> bool:
        if self._every is None:
            return epoch_ended
        run = self._run
        return not epoch_ended and (run.steps % self._every == 0 or run.steps == run.total_steps)

    def _report_bad_loss(self, since: int) -> None:
        losses = self._run.history["loss"][since:]
        if self._finite and not math.isfinite(sum(losses)):
            for step, value in enumerate(losses, since + 1):
                if not math.isfinite(value):
                    self._finite = False
                    return log.warning(
                        "nbtensor: the loss is %s at step %d. Lower the learning rate, or scale "
                        "the data to about ±1.",
                        value,
                        step,
                    )
