"""Stopping at the first step that is not finite, with the weights from before it.

Steps go unchecked, for speed. A chunk that turns out bad is undone, and taken again by halves.
Compiled steps work on a copy of the state, so they need no other until a chunk has gone wrong.
"""

import math
from typing import Any

import numpy as np

from nbtensor.capture.undo import Backup, overwrite, restoring
from nbtensor.compiler.loop import CompiledLoop
from nbtensor.core import generator
from nbtensor.core.modes import Switch
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.debug.find_nan import Fault, find_nan
from nbtensor.graph.devices import Array, array_module, copied, device_of, using
from nbtensor.training.feeds import Chunk
from nbtensor.training.learner import Learner
from nbtensor.training.named_losses import losses_among
from nbtensor.training.run import Run
from nbtensor.training.stepping import Stepper

_ADVICE = "Lower the learning rate, or scale the data to about ±1."


class _StepBackup(Backup):
    """Of all that steps change. It copies at once, as they write to nearly all of it."""

    def __init__(self, learner: Learner) -> None:
        self._states = {optimizer: dict(optimizer._states) for optimizer in learner.optimizers}
        self._weights = _copies(learner.changing())
        rest = [optimizer._steps for optimizer in self._states]
        rest += [x for states in self._states.values() for xs in states.values() for x in xs]
        self._rest = _copies(rest)
        self._random = generator.get_state()

    def non_finite(self) -> Tensor | None:
        """A parameter or buffer that was finite, and no longer is."""
        return next((x for x, old in self._weights if _is_spoilt(old, x._data)), None)

    def restore(self) -> None:
        for optimizer, states in self._states.items():
            for param in optimizer._states.keys() - states.keys():
                del optimizer._states[param]
        for tensor, old in (*self._weights, *self._rest):
            overwrite(tensor, old)
        generator.set_state(self._random)


def _is_spoilt(old: Array, new: Array) -> bool:
    if old.dtype.kind != "f":
        return False
    with using(device := device_of(old)):
        isfinite = array_module(device).isfinite
        return bool(not isfinite(new).all() and isfinite(old).all())


def _copies(tensors: list[Tensor]) -> list[tuple[Tensor, Array]]:
    arrays: list[Array] = [tensor._data for tensor in tensors]
    return list(zip(tensors, map(copied, arrays), strict=True))


class DivergenceCheck:
    def __init__(self, learner: Learner, stepper: Stepper, run: Run) -> None:
        self._learner, self._stepper, self._run = learner, stepper, run
        self._accepted = 0  # steps that are known to be finite

    def take(self, chunk: Chunk, loop: CompiledLoop | None) -> str | None:
        """Take the chunk's steps. If one goes wrong, undo it, stop there and say what happened.

        That step still counts, so that its loss is in the history.
        """
        run = self._run
        if loop is not None and loop.backend == "llvm":
            start = self._accepted = run.steps
            self._stepper.take(chunk, loop, self._accepts)
            if run.steps - start == chunk.steps:
                return None
            if run.steps > start:
                chunk = chunk.part(run.steps - start, chunk.steps)
        start, backup = run.steps, _StepBackup(self._learner)
        self._stepper.take(chunk, loop)
        if self._is_finite(start, backup):
            return None
        curves = {name: run.history[name][start:] for name in run._per_step}
        count, unused = run.steps - start, self._stepper.bad_loss
        is_intact = not self._learner.buffers and backup.non_finite() is None
        if unused is not None and self._stepper.is_divisible and is_intact:
            # An eager step stops at its bad loss. Such code may not do the same thing twice.
            fault = find_nan(unused)
            if fault is None or not (fault.certain and fault.inputs):  # its graph does not tell
                fault = self._retrace(chunk.part(count - 1, count))[0] or fault
            return self._report(self._bad_loss(), fault)
        for name in losses_among(run._per_step):
            bad = (n for n, x in enumerate(curves[name], 1) if not math.isfinite(x))
            count = min(count, next(bad, count))
        self._undo(start, backup)
        bad_step = self._advance(chunk.part(0, count), loop)
        self._stepper.note({name: [values[run.steps - start]] for name, values in curves.items()})
        return self._explain(bad_step)

    def _accepts(self, new: dict[Storage, Array]) -> bool:
        """Whether compiled steps have stayed finite. If not, they are struck from the history."""
        storages = (x._storage for x in self._learner.changing())
        is_spoilt = any(_is_spoilt(x.buffer, new[x]) for x in storages if x in new)
        if is_spoilt or not self._losses_are_finite(self._accepted):
            self._run._undo_steps(self._accepted)
            return False
        self._accepted = self._run.steps
        return True

    def _is_finite(self, start: int, backup: _StepBackup) -> bool:
        return self._losses_are_finite(start) and backup.non_finite() is None

    def _losses_are_finite(self, start: int) -> bool:
        for name in losses_among(self._run._per_step):
            losses = self._run.history[name][start:]
            # A sum is quick, but can overflow.
            if not (math.isfinite(sum(losses)) or all(map(math.isfinite, losses))):
                return False
        return True

    def _undo(self, start: int, backup: _StepBackup) -> None:
        backup.restore()
        self._run._undo_steps(start)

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
            batch = stepper.batch(bad_step.columns, bad_step.runs[0][0])
            losses = stepper.forward(*batch)
            faults = (_fault_behind(losses[name]) for name in losses_among(stepper.names))
            fault = next(filter(None, faults), None)
            in_forward = backup.non_finite() if self._learner.step is None else None
            stepper.learn(losses[stepper.names[0]], batch)
            if in_forward is not None:
                return fault, in_forward, True
            return fault, backup.non_finite(), False

    def _bad_loss(self) -> str:
        """Words for a loss of the last step that is not finite, if there is one."""
        for name in losses_among(self._run._per_step):
            if not math.isfinite(value := self._run.history[name][-1]):
                return f"{'the loss' if name == 'loss' else name} is {_word(value)}"
        return ""

    def _explain(self, bad_step: Chunk) -> str:
        learner = self._learner
        fault, non_finite, in_forward = self._retrace(bad_step)
        if what := self._bad_loss():
            return self._report(what, fault)
        name = "a weight" if non_finite is None else learner.name_of(non_finite)
        cause = None
        if non_finite is not None:
            update = "the step" if learner.step else f"{type(learner.optimizer).__name__}'s update"
            cause = f"It overflowed in {'the forward pass' if in_forward else update}"
        return self._report(f"{name} is no longer finite", fault, cause)

    def _report(self, what: str, fault: Fault | None, cause: str | None = None) -> str:
        if fault is not None:
            cause = fault.headline + (f", in {fault.place}" if fault.place else "")
            cause += f" ({fault.source.place})" if fault.source else ""
            cause += f": {fault.example}" if fault.example else ""
        cause = cause or "Taken again eagerly, the step stays finite, so no op can be named"
        return f"At step {self._run.steps:,} {what}. {cause}. {fault.advice if fault else _ADVICE}"


def _fault_behind(loss: Any) -> Fault | None:
    """A step of the user's own may return a plain number, which has no graph to search."""
    is_recorded = isinstance(loss, Tensor) and loss._storage.has_history()
    return find_nan(loss) if is_recorded else None


def _word(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"
