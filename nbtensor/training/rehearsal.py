"""Running a step of the user's own with its updates held back, to validate it or to look at it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nbtensor.capture.graphs import capture_steps, new_trace
from nbtensor.capture.guards.guard import Guard
from nbtensor.capture.undo import restoring, tensors_and_generators
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor
from nbtensor.graph.op import Spec
from nbtensor.optim import clipping
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training.checkpoints.python_state import PythonState
from nbtensor.training.learner import Learner

Gradients = dict[Optimizer, dict[Tensor, Tensor]]


@contextmanager
def rehearsing(learner: Learner, *, pure: bool) -> Iterator[Gradients]:
    """In the block no optimiser moves anything, and afterwards all else is undone.

    It gives the gradients that each optimiser would have used first. Unless the step is `pure`,
    its state in Python is put back too, which takes longer.
    """
    seen: Gradients = {}

    def hold_back(optimizer: Optimizer) -> None:
        grads = clipping.fresh_gradients(f"{type(optimizer).__name__}.step()", optimizer.params)
        seen.setdefault(optimizer, grads)
        for param in grads:
            param._storage.fresh = False

    state = [x for each in learner.optimizers for x in each._named_tensors().values()]
    reached = tensors_and_generators(learner.step) if pure else [PythonState(learner)]
    with restoring([*state, *reached]), learner.dry_run(), Switch(rehearsal=hold_back):
        yield seen


def is_pure(learner: Learner, batch: Sequence[Tensor]) -> bool:
    """Whether the step does nothing but compute with tensors, so that no rehearsal can show.

    Any other might print, or move a simulator on. The compiler's guard stops it before it does.
    """

    def step(*feeds: Tensor) -> None:
        learner.call(feeds)

    if learner.step_is_pure is None:
        feeds = [[Spec(x.shape, x.dtype) for x in batch]]
        try:
            with learner.dry_run():
                guard = Guard(learner.roots)
                capture_steps(step, feeds, new_trace(True), guard, batch[0].device)
            learner.step_is_pure = True
        except Exception:  # a mistake is for the first real step to explain
            learner.step_is_pure = False
    return learner.step_is_pure
