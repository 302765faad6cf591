"""Taking training steps: one Python function, called eagerly or compiled."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray, zeros
from nbtensor.capture.references import MOST_OBJECTS, reachable
from nbtensor.compiler.cache import CompileCache, NewGuard
from nbtensor.compiler.jit import Compiled
from nbtensor.compiler.loop import Accepts, CompiledLoop, TracedLoop
from nbtensor.core.modes import MODE, Switch, record
from nbtensor.core.tensor import Tensor
from nbtensor.data.batching import Rows, as_tensors
from nbtensor.data.checks import Columns
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import float64
from nbtensor.graph.errors import GradientError, LabelError, ShapeError
from nbtensor.graph.op import Spec
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training import named_losses, stale
from nbtensor.training.feeds import Chunk
from nbtensor.training.learner import Learner
from nbtensor.training.run import Run, warn_eager


class StepCompiler:
    """Compiles a training step, or a part of one, for each shape of batches that it meets.

    Attributes:
        backend: What runs the last batches that it was asked about, on so many `threads`.
        seconds: All the time that it has spent compiling.
        announce: Is called before each compilation.
    """

    at_once = 8  # compilations that need not wait
    sizes_wait = True  # beyond the first two, until they have paid for compiling

    def __init__(
        self,
        roots: dict[str, object],
        optimizers: Sequence[Optimizer],
        compile: bool | str,
        threads: int | None,
    ) -> None:
        self._roots, self._optimizers = roots, optimizers
        self._optimizer, self._wanted_threads = optimizers[0], threads
        self.backend, self.threads, self.seconds = "eager", 1, 0.0
        self.announce: Callable[[], None] = lambda: None
        refusal = "The training step cannot be compiled: {}. With compile='auto' it runs eagerly."
        kept = math.inf if compile is True else 2 * self.at_once
        self.cache = CompileCache(
            compile, self.at_once, refusal, capacity=kept, graph_of=CompiledLoop.graph
        )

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
        build = partial(self._compile, step, feeds)
        family = (lambda: len(columns)) if self.sizes_wait else None
        loop = cache.find(feeds) or cache.compile(feeds, build, family=family)
        self.backend, self.threads = (loop.backend, loop.threads) if loop else ("eager", 1)
        return loop

    def _compile(
        self, step: Callable[..., Any], feeds: Sequence[Sequence[Spec]], new_guard: NewGuard
    ) -> CompiledLoop:
        self.announce()
        start, optimizer = time.perf_counter(), self._optimizer
        try:
            state = []
            for each in self._optimizers:
                each._fixed_settings()  # this makes the state
                state += [part for parts in each._states.values() for part in parts if part.ndim]
            settings = state, self.cache.mode is True, optimizer.params[0].device
            trace = partial(TracedLoop, step, feeds, new_guard(self._roots), *settings)
            return CompiledLoop(trace, self._wanted_threads)
        finally:
            self.seconds += time.perf_counter() - start


class Stepper:
    """Takes the steps of one run, and adds their losses to its history."""

    stride: int | None = None  # steps in a chunk, if that is not for the clock to decide
    bfloat16 = False  # is what its products multiply in
    is_divisible = True  # into `forward` and `learn`, so that it can stop before a bad update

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
        self._compiler = StepCompiler(learner.roots, learner.optimizers, compile, threads)
        self._model, self._loss, self._optimizer = model, loss, optimizer
        self._compile, self._run = compile, run
        self._labels = labels  # all the targets, by name, until they have been checked
        self._last: dict[str, float] = {}  # the losses of the last eager step
        self._measured = [name for name in run.history if name != "loss"]
        self._optimizer_checked = False  # against the graph of the first loss
        self.bad_loss: Any = None  # not finite: an eager `take` ended at it

    @property
    def names(self) -> list[str]:
        """Of the numbers that each step gives. With no `loss=`, the first step tells."""
        return self._run._per_step

    @property
    def compiles(self) -> bool:
        """Whether it will try to, before its first step."""
        on_cpu = self._optimizer.params[0].device is CPU
        return self._compile is True or (bool(self._compile) and on_cpu)

    def step(self, *batch: Tensor) -> tuple[Any, ...]:
        """One step, traced or eager. An eager one learns nothing from a loss that is not finite."""
        losses = self.forward(*batch)
        values = self._settled(losses)
        if MODE.get().trace is not None or self._first_bad() is None:
            self.learn(losses["loss"], batch)
        return values

    def forward(self, *batch: Tensor) -> dict[str, Any]:
        """The recorded losses, by name."""
        if self._loss is None:
            with record():
                output, loss = self._learner.forward(batch)
            losses = self._named(output, batch)
        else:
            losses = {"loss": (loss := self._compared(batch))}
        if not self._optimizer_checked:
            stale.check_parameters(self._learner, loss)
            self._optimizer_checked = True
        return losses

    def _compared(self, batch: Sequence[Tensor]) -> Tensor:
        *inputs, target = batch
        with record():
            output = self._model(*inputs)
            if self._labels:
                self._check_labels(output, target)
                self._labels = {}
            loss = self._loss(output, target)
        if isinstance(loss, Mapping):
            raise GradientError(
                f"The loss function returned a dict of {list(loss)!s:.200}. For several named "
                "losses, leave out loss=, and have the model take (x, y) and return that dict."
            )
        if not isinstance(loss, Tensor):
            raise GradientError(
                f"The loss function returned a {type(loss).__name__}, which has no gradient. "
                "Compute it with nbtensor's functions, and return the tensor."
            )
        if loss.size != 1:
            raise ShapeError(f"The loss has shape {loss.shape}, not one value. Return its .mean().")
        return loss

    def learn(self, loss: Tensor, batch: Sequence[Tensor]) -> None:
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

    def take(self, chunk: Chunk, loop: CompiledLoop | None, accepts: Accepts | None = None) -> None:
        """With `accepts`, only the steps that `loop` can take, whose result it has to accept."""
        runs, self.bad_loss = chunk.runs[::-1], None  # the next one last
        while runs and self.bad_loss is None:
            if loop is not None:
                with loop.running(accepts):
                    self._take_compiled(chunk, loop, runs)
            if accepts:
                return
            if runs:  # compiled code stops before a step that fails, and eager code says why
                rows = runs.pop()
                count = len(rows) if loop is None else 1
                self._take_eagerly(chunk.columns, rows[:count])
                runs += [rows[count:]] if count < len(rows) else []

    def _take_compiled(self, chunk: Chunk, loop: CompiledLoop, runs: list[Rows]) -> None:
        while runs:
            rows = runs.pop()
            outputs = loop.run(chunk.sizes.index(rows.shape[1]), chunk.columns, rows)
            self._run._profile_input = loop.profile_input
            curves = (np.asarray(output, float).reshape(-1).tolist() for output in outputs)
            self.note(dict(zip(self.names, curves, strict=True)))
            if (taken := len(outputs[0])) < len(rows):
                return runs.append(rows[taken:])

    def _take_eagerly(self, columns: Columns, run: Rows) -> None:
        with np.errstate(all="ignore"):  # as silent as compiled code; `fit` reports a bad loss
            for rows in run:
                losses = self.step(*self.batch(columns, rows))
                self.note({name: [value] for name, value in self._last.items()})
                if (name := self._first_bad()) is not None:
                    self.bad_loss = losses[self.names.index(name)]
                    break
        if (cache := self._compiler.cache).mode and (reason := cache.new_reason()):
            self._warn_eager(reason)

    def _warn_eager(self, reason: str) -> None:
        warn_eager(reason)

    def before_compiling(self, announce: Callable[[], None]) -> None:
        self._compiler.announce = announce

    def forget_compiled(self) -> None:
        """Free the memory of the compiled steps, and let go of whoever was told of them."""
        self.before_compiling(lambda: None)
        self._compiler.cache.clear()

    def note(self, curves: Mapping[str, list[float]]) -> None:
        """Add some steps to the history: equally many values for each name."""
        self._run._add_steps(curves)

    def _named(self, result: Any, batch: Sequence[Tensor]) -> dict[str, Any]:
        """The numbers in what the model or the step returned, in the order of `names`."""
        learner = self._learner
        who = "The model" if learner.step is None else "The step"
        found = named_losses.numbers_in(result, self.names, learner.rows_of(batch))
        if not found:
            raise TypeError(
                f"{who} returned {_described(result)}, which holds no number to record. Return "
                "the loss, or a dict such as {'d_loss': d_loss, 'g_loss': g_loss}."
            )
        if not self.names:
            taken = [name for name in found if str(name).startswith(named_losses.VALIDATION)]
            named_losses.check_names(list(found), [*taken, *self._measured], who)
            self._run._per_step = list(found)
        if found.keys() != set(self.names):
            raise ValueError(
                f"{who} returned the numbers {list(found)!s:.200}, but at earlier steps "
                f"{self.names!s:.200}. Return the same names every time."
            )
        return {name: found[name] for name in self.names}

    def _settled(self, losses: Mapping[str, Any]) -> tuple[Any, ...]:
        """Their values as they are now, since an update may change one that is a parameter."""
        if MODE.get().trace is None:
            self._last = {name: named_losses.as_float(x) for name, x in losses.items()}
            return tuple(losses.values())
        return tuple(
            x.detach() if isinstance(x, Tensor) else asarray(x, float64) for x in losses.values()
        )

    def _first_bad(self) -> str | None:
        """The name of a loss of the last eager step that is not finite."""
        last = self._last
        if math.isfinite(sum(last.values())):
            return None
        watched = named_losses.losses_among(self.names)
        return next((name for name in watched if not math.isfinite(last[name])), None)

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


class OwnStepper(Stepper):
    """For a step of the user's own, which makes its backward passes and updates itself."""

    is_divisible = False

    def __init__(self, learner: Learner, *others: Any) -> None:
        super().__init__(learner, *others)
        found = islice(reachable(learner.step), MOST_OBJECTS)
        optimizers = (x for x in found if issubclass(type(x), Optimizer))
        self._unlisted = [x for x in optimizers if x not in learner.optimizers]

    def take(self, chunk: Chunk, loop: CompiledLoop | None, accepts: Accepts | None = None) -> None:
        before = [each.steps for each in self._unlisted]
        super().take(chunk, loop, accepts)
        for each, steps in zip(self._unlisted, before, strict=True):
            if each.steps != steps:
                raise ValueError(
                    f"The step uses {each!r}, which fit was not given, and so could neither steer "
                    "nor save. List them all, as in optimizer=[first, second]."
                )

    def step(self, *batch: Tensor) -> tuple[Any, ...]:
        return self._settled(self.forward(*batch))

    def forward(self, *batch: Tensor) -> dict[str, Any]:
        return self._named(self._learner.call(batch), batch)

    def learn(self, loss: Tensor, batch: Sequence[Tensor]) -> None:
        """`forward` has done that."""


class ClosureStepper(Stepper):
    """For an optimiser that searches, such as LBFGS. Only the loss and its gradient compile."""

    is_divisible = False

    def __init__(self, learner: Learner, compile: bool | str, *others: Any) -> None:
        super().__init__(learner, False, *others)

        def loss_and_gradient(*batch: Tensor) -> dict[str, Any]:
            losses = self.forward(*batch)
            losses["loss"].backward()
            return losses

        self._gradient: Callable[..., Any] = loss_and_gradient
        if compile:
            self._gradient = Compiled(
                loss_and_gradient, self._threads, compile is True, learner.roots
            )

    def prepare(self, chunk: Chunk) -> None:
        return None

    def step(self, *batch: Tensor) -> tuple[Any, ...]:
        """The losses are those from before the search."""
        first: list[tuple[Any, ...]] = []

        def closure() -> Tensor:
            losses = self._gradient(*(x.copy() for x in batch))
            if not first:
                first.append(self._settled(losses))
            loss: Tensor = losses["loss"]
            return loss

        search: Callable[..., Any] = self._optimizer.step
        search(closure)
        if isinstance(compiled := self._gradient, Compiled):
            run = self._run
            run.backend, run._fallback_reason = compiled.backend, compiled._fallback_reason
            run._profile_input = compiled._profile_input
        return first[0]

    def learn(self, loss: Tensor, batch: Sequence[Tensor]) -> None:
        self.step(*batch)


def _described(result: Any) -> str:
    if shape := getattr(result, "shape", None):
        return f"shape {tuple(shape)}"
    return "None" if result is None else f"a {type(result).__name__}"
