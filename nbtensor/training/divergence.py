"""Stopping at the first step that is not finite, with the weights from before it.

Steps go unchecked, for speed. A chunk that turns out bad is undone, and taken again by halves.
"""

import math

import numpy as np

from nbtensor.capture.undo import Backup, overwrite, restoring
from nbtensor.compiler.loop import CompiledLoop
from nbtensor.core import generator
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor
from nbtensor.debug.find_nan import Fault, find_nan
from nbtensor.graph.devices import Array, array_module, copied, using
from nbtensor.training.feeds import Chunk
from nbtensor.training.learner import Learner
from nbtensor.training.run import Run
from nbtensor.training.stepping import Stepper

_ADVICE = "Lower the learning rate, or scale the data to about ±1."


class _StepBackup(Backup):
    """Of all that steps change. It copies at once, as they write to nearly all of it."""

    def __init__(self, learner: Learner) -> None:
        self._optimizer = optimizer = learner.optimizer
        self._states = dict(optimizer._states)
        self._weights = _copies(learner.changing())
        self._rest = _copies([optimizer._steps, *(x for xs in self._states.values() for x in xs)])
        self._random = generator.get_state()

    def non_finite(self) -> Tensor | None:
        """A parameter or buffer that was finite, and no longer is."""
        for tensor, old in self._weights:
            if old.dtype.kind == "f":
                isfinite = array_module(tensor.device).isfinite
                with using(tensor.device):
                    if not isfinite(tensor._data).all() and isfinite(old).all():
                        return tensor
        return None

    def restore(self) -> None:
        for param in self._optimizer._states.keys() - self._states.keys():
            del self._optimizer._states[param]
        for tensor, old in (*self._weights, *self._rest):
            overwrite(tensor, old)
        generator.set_state(self._random)


def _copies(tensors: list[Tensor]) -> list[tuple[Tensor, Array]]:
    arrays: list[Array] = [tensor._data for tensor in tensors]
    return list(zip(tensors, map(copied, arrays), strict=True))


class DivergenceCheck:
    def __init__(self, learner: Learner, stepper: Stepper, run: Run) -> None:
        self._learner, self._stepper, self._run = learner, stepper, run

    def take(self, chunk: Chunk, loop: CompiledLoop | None) -> str | None:
        """Take the chunk's steps. If one goes wrong, undo it, stop there and say what happened.

        That step still counts, so that its loss is in the history.
        """
        run = self._run
        start, backup = run.steps, _StepBackup(self._learner)
        self._stepper.take(chunk, loop)
        if self._is_finite(start, backup):
            return None
        unused, losses = self._stepper.bad_loss, run.history["loss"][start:]
        if unused is not None and not self._learner.buffers and backup.non_finite() is None:
            # An eager step stops at its bad loss. Such code may not do the same thing twice.
            fault = find_nan(unused)
            if fault is None or not (fault.certain and fault.inputs):  # its graph does not tell
                fault = self._retrace(chunk.part(len(losses) - 1, len(losses)))[0] or fault
            return self._report(f"the loss is {_word(losses[-1])}", fault)
        count = next((n for n, x in enumerate(losses, 1) if not math.isfinite(x)), len(losses))
        self._undo(start, backup)
        bad_step = self._advance(chunk.part(0, count), loop)
        self._stepper.note([losses[run.steps - start]])
        return self._explain(bad_step)

    def _is_finite(self, start: int, backup: _StepBackup) -> bool:
        losses = self._run.history["loss"][start:]
        finite = math.isfinite(sum(losses)) or all(map(math.isfinite, losses))  # a sum can overflow
        return finite and backup.non_finite() is None

    def _undo(self, start: int, backup: _StepBackup) -> None:
        backup.restore()
        del self._run.history["loss"][start:]
        self._run.steps = start

    def _advance(self, chunk: Chunk, loop: CompiledLoop | None) -> Chunk:
        """Take the finite steps of a chunk that has a bad one, and return that one."""
        while chunk.steps > 1:
            start, backup = self._run.steps, _StepBackup(self._learner)
            half = chunk.part(0, chunk.steps // 2)
            self._stepper.take(half, loop)
            if self._is_finite(start, backup):
                chunk = chunk.part(half.steps, chunk.steps)
            else:
                self._undo(start, backup)
                chunk = half
        return chunk

    def _retrace(self, bad_step: Chunk) -> tuple[Fault | None, Tensor | None, bool]:
        """Go through the bad step eagerly, with every value kept, and undo it again.

        Gives the op at fault, the tensor that overflows, and whether the forward pass does that.
        """
        stepper, backup = self._stepper, _StepBackup(self._learner)
        with restoring([backup]), Switch(keep=True), np.errstate(all="ignore"):
            loss = stepper.forward(*stepper.batch(bad_step.columns, bad_step.runs[0][0]))
            fault = find_nan(loss)
            in_forward = backup.non_finite()
            stepper.learn(loss)
            if in_forward is not None:
                return fault, in_forward, True
            return fault, backup.non_finite(), False

    def _explain(self, bad_step: Chunk) -> str:
        learner = self._learner
        fault, non_finite, in_forward = self._retrace(bad_step)
        if not math.isfinite(value := self._run.history["loss"][-1]):
            return self._report(f"the loss is {_word(value)}", fault)
        name = "a weight" if non_finite is None else learner.name_of(non_finite)
        cause = None
        if non_finite is not None:
            update = f"{type(learner.optimizer).__name__}'s update"
            cause = f"It overflowed in {'the forward pass' if in_forward else update}"
        return self._report(f"{name} is no longer finite", fault, cause)

    def _report(self, what: str, fault: Fault | None, cause: str | None = None) -> str:
        if fault is not None:
            cause = fault.headline + (f", in {fault.place}" if fault.place else "")
            cause += f" ({fault.source.place})" if fault.source else ""
            cause += f": {fault.example}" if fault.example else ""
        cause = cause or "Taken again eagerly, the step stays finite, so no op can be named"
        return f"At step {self._run.steps:,} {what}. {cause}. {fault.advice if fault else _ADVICE}"


def _word(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"
