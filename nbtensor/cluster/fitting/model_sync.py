"""The model as it is sent to the workers, and telling when it must be sent again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np

from nbtensor.capture.guards.snapshot import Snapshot
from nbtensor.capture.references import MOST_OBJECTS, reachable
from nbtensor.capture.undo import overwrite, restoring
from nbtensor.cluster.connection import pickled
from nbtensor.cluster.fitting import messages
from nbtensor.cluster.fitting.messages import Job, Weights
from nbtensor.cluster.fitting.reduction import mixes_rows, study
from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.core import generator
from nbtensor.core.modes import Switch, record
from nbtensor.core.tensor import Tensor, view
from nbtensor.graph.errors import CompileError, GradientError
from nbtensor.graph.op import OPS
from nbtensor.training import randomness
from nbtensor.training.learner import Learner


class SentModel:
    """`trial` is a batch of `TRIAL_ROWS` rows, on which the model is tried.

    `optimizes` says that the workers run the optimiser too.
    """

    def __init__(
        self,
        learner: Learner,
        trial: Sequence[Tensor],
        compile: bool | str,
        threads: int | None,
        *,
        optimizes: bool,
    ) -> None:
        model, loss, optimizer = learner.model, learner.loss, learner.optimizer
        params = [param for param in optimizer.params if param._storage.attached]
        trained = {param._storage for param in params}
        buffers = [
            buffer for buffer in learner.buffers if buffer._storage not in trained
        ]  # no views
        if not params:
            raise GradientError("fit: every parameter of the optimiser is frozen. Unfreeze some.")
        before = [buffer.numpy() for buffer in buffers]
        with learner.dry_run(), np.errstate(all="ignore"):
            rule, self.layout = study(model, loss, trial)
            moved = not all(map(np.array_equal, before, messages.on_host(buffers)))
            kinds = (kind for module in learner.modules.values() for kind in type(module).__mro__)
            self.has_batch_statistics = moved or any("BatchNorm" in k.__name__ for k in kinds)
            modes = [False] if self.has_batch_statistics else [True, False]
            with _zeros_filled(params), Switch(evaluating=self.has_batch_statistics):
                self.mixes_rows = mixes_rows(model, trial, modes)
        self.job = Job(model, loss, optimizer, params, buffers, rule, compile, threads)
        self.pickled, self._fixed = _packed(self.job)
        self._snapshot: Snapshot | None = None
        self._held = len(optimizer.params)
        roots = {"model": model, "loss": loss, "optimizer": optimizer if optimizes else params}
        with suppress(CompileError):  # some code cannot be watched
            self._snapshot = Snapshot(roots)

    def is_stale(self) -> bool:
        """Whether something has changed that does not travel with each step."""
        if len(self.job.optimizer.params) != self._held:
            return True
        if any(_bits(tensor) != bits for tensor, bits in self._fixed):
            return True
        return self._snapshot is not None and not self._snapshot.holds()

    def weights(self) -> Weights:
        params = messages.end_to_end(messages.on_host(self.job.params))
        return Weights(params, [x.numpy() for x in self.job.buffers], generator.get_state()[1])


def reads_step_count(learner: Learner, batch: Sequence[Tensor]) -> bool:
    """Whether the loss depends on how many steps the optimiser has taken."""
    count = learner.optimizer._steps

    def loss_at(steps: int) -> bytes:
        with learner.dry_run(), restoring([count]), record(), np.errstate(all="ignore"):
            overwrite(count, np.array(float(steps)))
            return learner.forward(batch)[1].numpy().tobytes()

    found = islice(reachable(learner.model, learner.loss), MOST_OBJECTS)
    if not any(x is learner.optimizer for x in found):
        return False
    return len(set(map(loss_at, (0, 1, 10**9 + 7)))) > 1


def changed_state(learner: Learner, forward: Callable[[], object]) -> str | None:
    """The name of something in Python that each pass changes, such as a counter or a generator."""

    def snapshot() -> Snapshot:
        with suppress(CompileError):  # some code cannot be watched
            return Snapshot({"model": learner.model, "loss": learner.loss})
        return Snapshot({})

    with learner.dry_run(), restoring([snapshot()]), np.errstate(all="ignore"):
        forward()  # the first pass may fill a cache
        later = snapshot()
        for _ in range(3):  # Dask's own threads draw from `random` too, but not during every pass
            generators = randomness.get_state()
            forward()
            if not (drawn_from := randomness.changed_since(generators)):
                break
        return later.change() or drawn_from


@contextmanager
def _zeros_filled(params: Sequence[Tensor]) -> Iterator[None]:
    """A weight that starts at 0 would hide all that comes before it."""
    zeros, noise = [x for x in params if not x.numpy().any()], np.random.default_rng(0)
    with interrupts_deferred(), restoring(zeros):
        for x in zeros:
            overwrite(x, np.asarray(noise.normal(0, 0.1, x.shape), x.dtype))
        yield


def _packed(job: Job) -> tuple[bytes, list[tuple[Tensor, bytes]]]:
    """The pickled job, and the tensors in it that no step brings anew, such as frozen weights."""
    travelling = {x._storage: x for x in (*job.params, *job.buffers) if x._step is None}
    state = job.optimizer._named_tensors().values()
    changing = {x._storage for x in (*job.params, *job.buffers, *state)}
    fixed = []

    def reducer(x: Any) -> Any:
        if isinstance(x, Tensor):
            # Pickled by itself, a view of a weight would be a constant, with no gradient.
            if (whole := travelling.get(x._storage, x)) is not x:
                steps = x._step.path() if x._step else []
                return _view_of, (whole, [(step.op.name, step.attrs) for step in steps])
            if x._storage not in changing:
                fixed.append((x, _bits(x)))
        return None

    return pickled(job, "The model, the loss and the optimiser", reducer), fixed


def _view_of(x: Tensor, steps: list[tuple[str, dict[str, Any]]]) -> Tensor:
    for name, attrs in steps:
        op: Any = OPS[name]
        x = view(x, op, attrs)
    return x


def _bits(x: Tensor) -> bytes:
    return messages.on_host([x])[0].tobytes()
