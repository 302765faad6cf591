"""A part of a training step, which is compiled, or falls back, as a whole step would."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.cluster.fitting.messages import Arrays, Job
from nbtensor.data.batching import as_tensors
from nbtensor.data.checks import Columns
from nbtensor.training.stepping import StepCompiler

_ONE_ROW = np.zeros(1, np.int64)


class StepPart(StepCompiler):
    """Calls `function`, from tensors to a tuple of tensors."""

    at_once = 16  # the shards of a Dask array come in several sizes
    sizes_wait = False

    def __init__(self, function: Callable[..., Any], job: Job) -> None:
        roots: dict[str, object] = {
            "model": job.model,
            "loss": job.loss,
            "optimizer": job.optimizer,
        }
        super().__init__(roots, [job.optimizer], job.compile, job.threads)
        self.function = function

    def on_rows(self, columns: Columns, rows: NDArray[Any]) -> Arrays:
        """Call it with `column[rows]` for each column."""
        return self.on_batches(columns, rows[None])[0]

    def on_batches(self, columns: Columns, batches: NDArray[Any]) -> list[Arrays]:
        """`on_rows` for each row of `batches`."""
        found, like = [], self._optimizer.params[0]
        if loop := self.loop_for(self.function, columns, [batches.shape[1]]):
            with loop.running():
                outputs = loop.run(0, columns, batches)
            found = [[output[step] for output in outputs] for step in range(len(outputs[0]))]
        with np.errstate(all="ignore"):  # compiled code stops where it fails, and this says why
            for rows in batches[len(found) :]:
                batch = as_tensors([column[rows] for column in columns], like.dtype, like.device)
                found.append([x.numpy() for x in self.function(*batch)])
        return found

    def on_arrays(self, arrays: Arrays) -> Arrays:
        """Call it with `array[None]` for each array, whatever their lengths."""
        return self.on_rows([np.asarray(array, order="C")[None] for array in arrays], _ONE_ROW)
