"""Taking training steps: one Python function, called eagerly or compiled."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.arrays.creation import zeros
from nbtensor.capture.checked import reason_for
from nbtensor.compiler.loop import CompiledLoop
from nbtensor.core.modes import Switch, record
from nbtensor.core.tensor import Tensor
from nbtensor.data.batching import Rows, as_tensors
from nbtensor.data.checks import Columns
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import CompileError, GradientError, LabelError, ShapeError
from nbtensor.graph.op import Spec
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training.feeds import Chunk
from nbtensor.training.run import Run, warn_eager


class Stepper:
    """Takes the steps of one run, and adds their losses to its history."""

    most_compilations = 8  # in one run, unless the user insists
    stride: int | None = None  # steps in a chunk, if that is not for the clock to decide

    def __init__(
        self,
        model: Callable[..., Any],
        loss: Callable[..., Any],
        optimizer: Optimizer,
        compile: bool | str,
        run: Run,
        labels: dict[str, Any],
        threads: int | None = None,
    ) -> None:
        self._threads = threads
        self._model, self._loss, self._optimizer = model, loss, optimizer
        self._compile, self._run = compile, run
        self._labels = labels  # all the targets, by name, until they have been checked
        self._loops: dict[tuple[tuple[Spec, ...], ...], CompiledLoop] = {}
        self._compilations = 0
        self._fallback_reason: str | None = None
        self.check_first_loss: Callable[[Tensor], None] | None = None  # given its whole graph
        self.bad_loss: Tensor | None = None  # not finite: an eager `take` ended at it, unused

    def step(self, *batch: Tensor) -> Tensor:
        loss = self.forward(*batch)
        self.learn(loss)
        return loss

    def forward(self, *batch: Tensor) -> Tensor:
        *inputs, target = batch
        with record():
            output = self._model(*inputs)
            if self._labels:
                self._check_labels(output, target)
            loss = self._loss(output, target)
        if not isinstance(loss, Tensor):
            raise GradientError(
                f"The loss function returned a {type(loss).__name__}, which has no gradient. "
                "Compute it with nbtensor's functions, and return the tensor."
            )
        if loss.size != 1:
            raise ShapeError(f"The loss has shape {loss.shape}, not one value. Return its .mean().")
        if self.check_first_loss:
            self.check_first_loss(loss)
            self.check_first_loss = None
        return loss

    def learn(self, loss: Tensor) -> None:
        loss.backward()
        self._optimizer.step()

    def batch(self, columns: Columns, rows: Rows) -> tuple[Tensor, ...]:
        like = self._optimizer.params[0]
        return as_tensors([column[rows] for column in columns], like.dtype, like.device)

    def prepare(self, chunk: Chunk) -> CompiledLoop | None:
        """The compiled loop for this chunk, or None to run it eagerly."""
        if self._compile == "auto" and self._optimizer.params[0].device is not CPU:
            self._compile, self._run._fallback_reason = (
                False,
                "on a GPU, only compile=True compiles",
            )
        if not self._compile:
            return None
        feeds = tuple(
            tuple(Spec((size, *column.shape[1:]), column.dtype) for column in chunk.columns)
            for size in chunk.sizes
        )
        loop = self._loops.get(feeds)
        if loop is not None and not loop.is_stale():
            return loop
        start = time.perf_counter()
        try:
            loop = self._loops[feeds] = self._new_loop(feeds)
        except Exception as error:
            self._give_up(error)
            return None
        finally:
            self._run.compile_seconds += time.perf_counter() - start
        self._run.backend, self._run.threads = loop.backend, loop.threads
        return loop

    def _new_loop(self, feeds: tuple[tuple[Spec, ...], ...]) -> CompiledLoop:
        self._compilations += 1
        if self._compilations > self.most_compilations and self._compile is not True:
            raise CompileError("its batch shapes or its settings keep changing")
        optimizer = self._optimizer
        optimizer._fixed_settings()  # this makes the state
        roots = {"model": self._model, "loss": self._loss, "optimizer": optimizer}
        state = [part for parts in optimizer._states.values() for part in parts if part.ndim]
        patient, device = self._compile is True, optimizer.params[0].device
        return CompiledLoop(self.step, feeds, roots, state, self._threads, patient, device)

    def _give_up(self, error: Exception) -> None:
        why = reason_for(error)
        if self._compile is True:
            raise CompileError(
                f"The training step cannot be compiled: {why}. With compile='auto' it runs eagerly."
            ) from error
        self._compile, self._run.backend, self._fallback_reason = False, "eager", why
        self._run.threads, self._run._fallback_reason = 1, why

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
                loss = self.forward(*self.batch(columns, rows))
                if math.isfinite(value := loss.item()):
                    self.learn(loss)
                else:
                    self.bad_loss = loss
                self.note([value])
                if self.bad_loss is not None:
                    break
        if self._fallback_reason:  # only now is it clear that the code works at all
            warn_eager(self._fallback_reason)
            self._fallback_reason = None

    def note(self, losses: list[float]) -> None:
        self._run.history["loss"] += losses
        self._run.steps += len(losses)

    def _check_labels(self, scores: Any, target: Tensor) -> None:
        """Find a label that a built-in loss would refuse now, not in the middle of training."""
        labels, self._labels = self._labels, {}
        ours = getattr(self._loss, "__module__", "").startswith("nbtensor.")
        if not ours or not isinstance(scores, Tensor) or scores.shape[:-1] != target.shape:
            return
        classes = scores.shape[-1]
        for name, y in labels.items():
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
