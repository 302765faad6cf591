"""A part of a training step, which is compiled, or falls back, as a whole step would."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.cluster.fitting.messages import Arrays, Job
from nbtensor.core.tensor import Tensor
from nbtensor.data.checks import Columns
from nbtensor.training.feeds import Chunk
from nbtensor.training.run import Run
from nbtensor.training.stepping import Stepper

_ONE_ROW = np.zeros(1, np.int64)


class StepPart(Stepper):
    """Calls `function`, from tensors to a tuple of tensors. `record` tells how that went."""

    most_compilations = 16  # the shards of a Dask array come in several sizes

    def __init__(self, function: Callable[..., Any], job: Job) -> None:
        self.record, self._function = Run(), function
        super().__init__(
            job.model, job.loss, job.optimizer, job.compile, self.record, {}, job.threads
        )

    def step(self, *batch: Tensor) -> Any:
        return self._function(*batch)

    def on_rows(self, columns: Columns, rows: NDArray[Any]) -> Arrays:
        """Call it with `column[rows]` for each column."""
        return self.on_batches(columns, rows[None])[0]

    def on_batches(self, columns: Columns, batches: NDArray[Any]) -> list[Arrays]:
        """`on_rows` for each row of `batches`."""
        found = []
        if loop := self.prepare(Chunk(columns, [batches], [batches.shape[1]])):
            with loop.running():
                outputs = loop.run(0, columns, batches)
            found = [[output[step] for output in outputs] for step in range(len(outputs[0]))]
        with np.errstate(all="ignore"):  # compiled code stops where it fails, and this says why
            for rows in batches[len(found) :]:
                found.append([x.numpy() for x in self.step(*self.batch(columns, rows))])
        return found

    def on_arrays(self, arrays: Arrays) -> Arrays:
        """Call it with `array[None]` for each array, whatever their lengths."""
        return self.on_rows([np.asarray(array, order="C")[None] for array in arrays], _ONE_ROW)
