"""Taking training steps: one Python function, called eagerly or compiled."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nbtensor.arrays.creation import zeros
from nbtensor.compiler.cache import CompileCache, NewGuard
from nbtensor.compiler.loop import CompiledLoop, TracedLoop
from nbtensor.core.modes import Switch, record
from nbtensor.core.tensor import Tensor
from nbtensor.data.batching import Rows, as_tensors
from nbtensor.data.checks import Columns
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import GradientError, LabelError, ShapeError
from nbtensor.graph.op import Spec
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training import stale
from nbtensor.training.feeds import Chunk
from nbtensor.training.learner import Learner
from nbtensor.training.run import Run, warn_eager


class StepCompiler:
    """Compiles a training step, or a part of one, for each shape of batches that it meets.

    Attributes:
        backend: What runs the last batches that it was asked about, on so many `threads`.
        seconds: All the time that it has spent compiling.
    """

    at_once = 8  # compilations that need not wait

    def __init__(
        self,
        model: Callable[..., Any] | None,
        loss: Callable[..., Any] | None,
        optimizer: Optimizer,
        compile: bool | str,
        threads: int | None,
    ) -> None:
        self._roots: dict[str, object] = {"model": model, "loss": loss, "optimizer": optimizer}
        self._optimizer, self._wanted_threads = optimizer, threads
        self.backend, self.threads, self.seconds = "eager", 1, 0.0
        refusal = "The training step cannot be compiled: {}. With compile='auto' it runs eagerly."
        kept = math.inf if compile is True else 2 * self.at_once
        self.cache = CompileCache[CompiledLoop](compile, self.at_once, refusal, capacity=kept)

    def loop_for(
        self, step: Callable[..., Any], columns: Columns, sizes: Sequence[int]
    ) -> CompiledLoop | None:
        """The loop that calls `step` on batches of these sizes, or None to call it eagerly."""
        cache = self.cache
        if cache.mode == "auto" and self._optimizer.params[0].device is not CPU:
            cache.mode, cache.reason = False, "on a GPU, only compile=True compiles"
        feeds = tuple(
            tuple(Spec((size, *column.shape[1:]), column.dtype) for column in columns)
            for size in sizes
        )
        loop = cache.find(feeds) or cache.compile(feeds, partial(self._compile, step, feeds))
        self.backend, self.threads = (loop.backend, loop.threads) if loop else ("eager", 1)
        return loop

    def _compile(
        self, step: Callable[..., Any], feeds: Sequence[Sequence[Spec]], new_guard: NewGuard
    ) -> CompiledLoop:
        start, optimizer = time.perf_counter(), self._optimizer
        try:
            optimizer._fixed_settings()  # this makes the state
            state = [part for parts in optimizer._states.values() for part in parts if part.ndim]
            settings = state, self.cache.mode is True, optimizer.params[0].device
            trace = partial(TracedLoop, step, feeds, new_guard(self._roots), *settings)
            return CompiledLoop(trace, self._wanted_threads)
        finally:
            self.seconds += time.perf_counter() - start


class Stepper:
    """Takes the steps of one run, and adds their losses to its history."""

    stride: int | None = None  # steps in a chunk, if that is not for the clock to decide

    def __init__(
        self,
        learner: Learner,
        compile: bool | str,
        run: Run,
        labels: dict[str, Any],
        threads: int | None = None,
    ) -> None:
        model, loss, optimizer = learner.model, learner.loss, learner.optimizer
        self._learner, self._threads = learner, threads
        self._compiler = StepCompiler(model, loss, optimizer, compile, threads)
        self._model, self._loss, self._optimizer = model, loss, optimizer
        self._compile, self._run = compile, run
        self._labels = labels  # all the targets, by name, until they have been checked
        self._last_loss = 0.0  # of the last eager step
        self._optimizer_checked = False  # against the graph of the first loss
        self.bad_loss: Tensor | None = None  # not finite: an eager `take` ended at it, unused

    def step(self, *batch: Tensor) -> Tensor:
        """One step, traced or eager. An eager one learns nothing from a loss that is not finite."""
        loss = self.forward(*batch)
        if loss._data is not None:
            self._last_loss = loss.item()
        if loss._data is None or math.isfinite(self._last_loss):
            self.learn(loss)
        return loss

    def forward(self, *batch: Tensor) -> Tensor:
        *inputs, target = batch
        with record():
            output = self._model(*inputs)
            if self._labels:
                self._check_labels(output, target)
                self._labels = {}
            loss = self._loss(output, target)
        if not isinstance(loss, Tensor):
            raise GradientError(
                f"The loss function returned a {type(loss).__name__}, which has no gradient. "
                "Compute it with nbtensor's functions, and return the tensor."
            )
        if loss.size != 1:
            raise ShapeError(f"The loss has shape {loss.shape}, not one value. Return its .mean().")
        if not self._optimizer_checked:
            stale.check_parameters(self._learner, loss)
            self._optimizer_checked = True
        return loss

    def learn(self, loss: Tensor) -> None:
        loss.backward()
        self._optimizer.step()

    def batch(self, columns: Columns, rows: Rows) -> tuple[Tensor, ...]:
        like = self._optimizer.params[0]
        return as_tensors([column[rows] for column in columns], like.dtype, like.device)

    def prepare(self, chunk: Chunk) -> CompiledLoop | None:
        """The compiled loop for this chunk, or None to run it eagerly."""
        compiler, run, before = self._compiler, self._run, self._compiler.seconds
        loop = compiler.loop_for(self.step, chunk.columns, chunk.sizes)
        run.compile_seconds += compiler.seconds - before
        run.backend, run.threads = compiler.backend, compiler.threads
        run._fallback_reason = compiler.cache.reason
        return loop

    def take(self, chunk: Chunk, loop: CompiledLoop | None) -> None:
        runs, self.bad_loss = chunk.runs[::-1], None  # the next one last
        while runs and self.bad_loss is None:
            if loop is not None:
                self._take_compiled(chunk, loop, runs)
            if runs:  # compiled code stops before a step that fails, and eager code says why
                rows = runs.pop()
                count = len(rows) if loop is None else 1
                self._take_eagerly(chunk.columns, rows[:count])
                runs += [rows[count:]] if count < len(rows) else []

    def _take_compiled(self, chunk: Chunk, loop: CompiledLoop, runs: list[Rows]) -> None:
        with loop.running():
            while runs:
                rows = runs.pop()
                (losses,) = loop.run(chunk.sizes.index(rows.shape[1]), chunk.columns, rows)
                self._run._profile_input = loop.profile_input
                self.note(losses.reshape(-1).tolist())
                if len(losses) < len(rows):
                    return runs.append(rows[len(losses) :])

    def _take_eagerly(self, columns: Columns, run: Rows) -> None:
        with np.errstate(all="ignore"):  # as silent as compiled code; `fit` reports a bad loss
            for rows in run:
                loss = self.step(*self.batch(columns, rows))
                self.note([self._last_loss])
                if not math.isfinite(self._last_loss):
                    self.bad_loss = loss
                    break
        if (cache := self._compiler.cache).mode and (reason := cache.new_reason()):
            warn_eager(reason)

    def note(self, losses: list[float]) -> None:
        self._run.history["loss"] += losses
        self._run.steps += len(losses)

    def _check_labels(self, scores: Any, target: Tensor) -> None:
        """Find a label that a built-in loss would refuse now, not in the middle of training."""
        ours = getattr(self._loss, "__module__", "").startswith("nbtensor.")
        if not ours or not isinstance(scores, Tensor) or scores.shape[:-1] != target.shape:
            return
        classes = scores.shape[-1]
        for name, y in self._labels.items():
            doubtful = (y < 0) | (y >= classes) | (y % 1 != 0 if y.dtype.kind == "f" else False)
            for label in np.unique(y[doubtful])[:2]:  # one may be a label that is to be ignored
                if self._refuses(label, scores):
                    place = [int(i) for i in np.argwhere(y == label)[0]]
                    raise LabelError(
                        f"{name}{place} is {label}, but the model scores {classes} classes, and "
                        f"the labels run from {y.min()} to {y.max()}. Number the classes 0 to "
                        f"{classes - 1}, or give the model one output for each class."
                    )

    def _refuses(self, label: Any, scores: Tensor) -> bool:
        with Switch(trace=None, recording=False), np.errstate(all="ignore"):
            (target,) = as_tensors([np.array([label])], scores.dtype, scores.device)
            try:
                self._loss(zeros((1, scores.shape[-1]), scores.dtype, device=scores.device), target)
            except (LabelError, ShapeError) as error:
                return isinstance(error, LabelError)
        return False
