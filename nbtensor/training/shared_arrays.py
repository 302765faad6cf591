"""Telling the user that another cell has changed an array which a background run's loss reads.

The data can be copied, because it is handed to `fit`. What a function finds in its variables cannot
be: that would take copies of the function and of all it calls, cut off from the caller's state.
"""

import time
from itertools import islice

import numpy as np

from nbtensor.capture.references import Walker
from nbtensor.core.tensor import Tensor
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training.learner import Learner
from nbtensor.training.run import Run, log

_SECONDS = 0.25  # between checks
_MOST_OBJECTS = 1_000
_MOST_BYTES = 1 << 20  # in one array


class LossArrays:
    """The small arrays and tensors that the loss refers to, but for the model's."""

    def __init__(self, learner: Learner, run: Run) -> None:
        self._learner, self._run = learner, run
        self._values, self._checked = self._read(), time.perf_counter()

    def forget_changed(self) -> list[str]:
        """The paths of those that have changed. They are no longer watched."""
        now = self._read() if self._values else {}
        changed = [path for path, value in self._values.items() if now.get(path, value) != value]
        for path in changed:
            del self._values[path]
        self._checked = time.perf_counter()
        return changed

    def warn_of_changes(self, *, now: bool = False) -> None:
        if now or time.perf_counter() - self._checked > _SECONDS:
            for path in self.forget_changed():
                log.warning(
                    "nbtensor: `%s`, which the loss of a run in the background refers to, was "
                    "changed by step %s, and the run sees the new values. If that was not meant, "
                    "give the loss a copy of its own and train again.",
                    path.removeprefix("loss.").replace(".cell_contents", ""),
                    f"{self._run.steps:,}",
                )

    def _read(self) -> dict[str, bytes]:
        learner, values = self._learner, {}
        trained = {x._storage for x in (*learner.weights.values(), *learner.params)}
        modules = set(map(id, learner.modules.values()))
        walker = Walker({"loss": learner.step or learner.loss or learner.model})
        for found in islice(walker, _MOST_OBJECTS):
            value = found.value
            if issubclass(type(value), Tensor) and value._storage not in trained:
                value = value._data
            if issubclass(kind := type(value), np.ndarray):
                if value.nbytes <= _MOST_BYTES:
                    values[found.path] = np.ndarray.tobytes(value)
            elif id(value) not in modules and not issubclass(kind, Optimizer | Run):
                walker.follow(found)
        return values
