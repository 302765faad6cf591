"""The model as it is sent to the workers, and telling when it must be sent again."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from nbtensor.arrays import generator
from nbtensor.arrays.tensor import Tensor
from nbtensor.cluster.fitting import messages
from nbtensor.cluster.fitting.messages import Job, Weights
from nbtensor.cluster.fitting.reduction import study
from nbtensor.compiler.guards import Snapshot
from nbtensor.graph.errors import ClusterError, CompileError, GradientError
from nbtensor.training.health import no_trace
from nbtensor.training.state import Learner


class Briefing:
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
        params, buffers = [p for p in optimizer.params if p._cell.attached], learner.buffers
        if not params:
            raise GradientError("fit: every parameter of the optimiser is frozen. Unfreeze some.")
        before = [buffer.numpy() for buffer in buffers]
        with no_trace(learner, eager=True), np.errstate(all="ignore"):
            rule, self.layout = study(model, loss, trial)
            moved = not all(map(np.array_equal, before, messages.on_host(buffers)))
        kinds = (kind for module in learner.modules.values() for kind in type(module).__mro__)
        self.has_batch_statistics = moved or any("BatchNorm" in kind.__name__ for kind in kinds)
        self.job = Job(model, loss, optimizer, params, buffers, rule, compile, threads)
        self.pickled = _pickled(self.job)
        self._snapshot: Snapshot | None = None
        self._held = len(optimizer.params)
        roots = {"model": model, "loss": loss, "optimizer": optimizer if optimizes else params}
        with suppress(CompileError):  # some code cannot be watched
            self._snapshot = Snapshot(roots)

    def is_stale(self) -> bool:
        """Whether something has changed that does not travel with each step."""
        if len(self.job.optimizer.params) != self._held:
            return True
        return self._snapshot is not None and not self._snapshot.holds()

    def weights(self) -> Weights:
        params = messages.end_to_end(messages.on_host(self.job.params))
        return Weights(params, [x.numpy() for x in self.job.buffers], generator.get_state()[1])


def _pickled(job: Job) -> bytes:
    """Classes and functions from a notebook or from `__main__` go along by value."""
    from cloudpickle import dumps

    try:
        return dumps(job)
    except Exception as error:
        raise ClusterError(
            f"The model, the loss and the optimiser cannot be sent to the workers: {error}. Keep "
            "open files, locks and the client out of them, and out of the globals that they use."
        ) from error
