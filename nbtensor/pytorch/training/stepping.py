"""A step that is compiled from the translation if it can be, and is otherwise PyTorch's own."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch

from nbtensor.compiler.loop import Accepts, CompiledLoop
from nbtensor.core.modes import MODE, record
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.errors import GradientError, ShapeError, refusal
from nbtensor.pytorch.training.functions import TorchFunction
from nbtensor.pytorch.training.optimizers import TorchOptimizer
from nbtensor.pytorch.training.schedules import MOST_STEPS
from nbtensor.pytorch.translation import memory
from nbtensor.pytorch.translation.layouts import flattened
from nbtensor.pytorch.translation.module import Translation, reason_for
from nbtensor.training.feeds import Chunk
from nbtensor.training.named_losses import own_loss
from nbtensor.training.run import log
from nbtensor.training.stepping import Stepper


class _NotFiniteError(Exception):
    """Ends a step before its update."""


class TorchStepper(Stepper):
    _model: TorchFunction
    _loss: TorchFunction | None
    _optimizer: TorchOptimizer

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._functions = [x for x in (self._model, self._loss) if x is not None]
        self._theirs = theirs = self._optimizer._link.theirs
        closure = inspect.signature(theirs.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._weights = memory.Weights(
            [layer for x in self._functions for layer in x._source.layers().values()],
            [param for group in theirs.param_groups for param in group["params"]],
        )
        self._weights.forget_gradients()
        self._untold: str | None = None  # why the last steps were PyTorch's

    def tensors(self) -> list[Any]:
        """Those of PyTorch's that a step may change."""
        held = (x for function in self._functions for x in function._source.weights().values())
        return [*held, *(x for group in self._theirs.param_groups for x in group["params"])]

    def agree(self) -> None:
        """Take note of all that PyTorch's code has changed, and tell it what we have."""
        self._weights.share()
        self._optimizer.agree()

    def close(self) -> None:
        self._weights.forget_gradients()
        self._tell()
        if schedule := self._optimizer._link.schedule:
            schedule.rewind(self._optimizer.steps)
        self.agree()

    def prepare(self, chunk: Chunk) -> CompiledLoop | None:
        self.agree()
        if schedule := self._optimizer._link.schedule:
            schedule.forget()
        for function in self._functions:
            function._source.refresh()
        self._theirs._opt_called = True  # or a scheduler warns that it is called too early
        if (loop := super().prepare(chunk)) is None:
            self._tell()
        self._untold = None
        return loop

    def take(self, chunk: Chunk, loop: CompiledLoop | None, accepts: Accepts | None = None) -> None:
        schedule, self.bad_loss = self._optimizer._link.schedule, None
        for start in range(0, chunk.steps, MOST_STEPS if schedule else chunk.steps or 1):
            part = chunk
            if schedule:
                part = chunk.part(start, start + MOST_STEPS)
                schedule.plan(self._optimizer.steps, part.steps)
            goal = self._run.steps + part.steps
            super().take(part, loop, accepts)
            if self.bad_loss is not None or self._run.steps < goal:
                break
        if loop is None:
            self.agree()

    def step(self, *batch: Tensor) -> tuple[Any, ...]:
        if MODE.get().trace is None:
            return self._in_pytorch(batch)
        if reason := self._obstacle(batch):
            raise refusal(reason)
        return super().step(*batch)

    def _obstacle(self, batch: Sequence[Tensor]) -> str | None:
        """All that keeps the step from being translated, and not only the first such thing."""
        model, loss, trace = self._model, self._loss, MODE.get().trace
        assert trace is not None
        found = [Translation(self._optimizer._link.fault)]
        with record():
            inputs = self._inputs(batch)
            found.append(first := model._source.translation(model._call(inputs, {})[1]))
            if loss is not None and first.layout is not None:
                results = [symbolic(trace.input(*spec, batch[0].device)) for spec in first.specs]
                output = first.layout.filled(results, for_pytorch=False)
                call = loss._call((output, batch[-1]), {})[1]
                gradients = (*(x.dtype.kind in "fc" for x in results), False)
                found.append(loss._source.translation(call._replace(gradients=gradients)))
        return reason_for(*found)

    def _inputs(self, batch: Sequence[Any]) -> Sequence[Any]:
        if self._loss is not None:
            return batch[:-1]
        return batch if self._learner.has_data else ()

    def _in_pytorch(self, batch: Sequence[Tensor]) -> tuple[Any, ...]:
        values: list[tuple[Any, ...]] = []

        def loss_and_gradient() -> Any:
            self._weights.forget_gradients()
            with torch.enable_grad():
                with torch.autocast("cpu", torch.bfloat16) if self.bfloat16 else nullcontext():
                    loss, named = self._losses(batch)
                if not values:  # a line search goes on to try other weights
                    values.append(self._settled(named))
                    if self._first_bad() is not None:
                        raise _NotFiniteError
                loss.backward()
            return loss

        def step() -> None:
            if self._needs_closure:
                self._theirs.step(loss_and_gradient)
            else:
                loss_and_gradient()
                self._theirs.step()

        with suppress(_NotFiniteError):
            self._optimizer.step_in_pytorch(step)
        return values[0]

    def _losses(self, batch: Sequence[Tensor]) -> tuple[Any, dict[str, Any]]:
        """PyTorch's loss, and the numbers for the history."""
        given = list(map(memory.theirs, batch))
        args, kwargs = self._model._keywords.arguments(self._inputs(given))
        output = self._model._source.function(*args, **kwargs)
        if self._loss is None:
            theirs, layout = flattened(output, torch.Tensor)
            ours = [memory.ours(x.float() if x.dtype is torch.bfloat16 else x) for x in theirs]
            output = layout.filled(ours, for_pytorch=False)
            own = own_loss(output)
            loss = next(x for x, twin in zip(theirs, ours, strict=True) if twin is own)
            return loss, self._named(output, batch)
        loss = self._loss._source.function(output, given[-1])
        if not isinstance(loss, torch.Tensor):
            raise GradientError(
                f"The loss function returned a {type(loss).__name__}, which has no gradient. "
                "Compute it with PyTorch's functions, and return the tensor."
            )
        if loss.numel() != 1:
            shape = tuple(loss.shape)
            raise ShapeError(f"The loss has shape {shape}, not one value. Return its .mean().")
        return loss, {"loss": memory.ours(loss.detach().double())}

    def _warn_eager(self, reason: str) -> None:
        """Not yet: the first step may only have filled a cache, such as that of a mask."""
        self._untold = reason

    def _tell(self) -> None:
        if self._untold:
            log.warning("nbtensor: the step runs on PyTorch's own kernels, as %s.", self._untold)
