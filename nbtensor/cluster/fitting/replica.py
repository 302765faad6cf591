"""A worker's side of training: the Dask actor that holds its data and its copy of the model.

Each call brings the state that it needs, so none can go stale.
"""

import threading
import time
import traceback
from collections.abc import Callable
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray, zeros_like
from nbtensor.capture.undo import overwrite
from nbtensor.cluster.connection import portable, unpickled
from nbtensor.cluster.fitting import messages
from nbtensor.cluster.fitting.messages import (
    Arrays,
    Gradient,
    Job,
    Payload,
    Shard,
    ShardResult,
    Weights,
)
from nbtensor.cluster.fitting.reduction import LossGraph
from nbtensor.cluster.fitting.step_parts import StepPart
from nbtensor.compiler.passes.threads import MOST_THREADS
from nbtensor.core import generator
from nbtensor.core.modes import record
from nbtensor.core.tensor import Tensor
from nbtensor.data.checks import Columns
from nbtensor.debug.probe.structures import tensors_in, with_tensors
from nbtensor.graph.errors import GradientError
from nbtensor.graph.locks import fork_safe
from nbtensor.graph.op import Spec
from nbtensor.optim.clipping import fresh_gradients

Finder = Callable[[Shard, NDArray[Any]], tuple[Columns, NDArray[Any]]]
_STEPS_A_CALL = 8  # after which it checks whether the run is over
# Workers that are threads of one process share Python's and NumPy's random generators.
_turn = fork_safe(threading.Lock())


class MissingBlock(Exception):
    """A block of a Dask array is no longer on the worker that it was put on."""


class Replica:
    def __init__(self) -> None:
        from distributed import get_worker

        self._worker = get_worker()
        self._cancelled = threading.Event()
        self._forget()

    def _forget(self) -> None:
        self._columns: Columns | None = None
        self._starts: NDArray[Any] = np.zeros(0, np.int64)  # the first row of each block
        self._keys: list[Any] = []
        self._model: Any = None

    def do(self, payload: Payload) -> Payload:
        """Call the method that the payload names, on the worker's thread for actors.

        An error comes back as the result, so that it cannot be taken for one of Dask's own.
        """
        name, *arguments = payload.content
        try:
            return Payload(getattr(self, name)(*arguments))
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__)[-6:])  # which do not travel
            copy = portable(error)
            copy.add_note(f"It was raised on worker {self._worker.name}:\n{frames.rstrip()}")
            return Payload(copy)

    async def cancel(self, _: Payload) -> None:
        """A coroutine runs on the worker's event loop, so it can interrupt a long call."""
        self._cancelled.set()

    def close(self) -> None:
        self._forget()

    # What it is sent once

    def set_arrays(self, columns: Columns) -> None:
        self._columns = [np.ascontiguousarray(column) for column in columns]

    def set_blocks(self, starts: NDArray[Any], keys: list[Any]) -> None:
        """The blocks stay in Dask's store, which may spill them."""
        self._starts, self._keys = starts, keys

    def set_job(self, pickled: bytes) -> None:
        job: Job = unpickled(pickled, "the model")
        threads = job.threads or min(self._worker.state.nthreads, MOST_THREADS)
        self._model = WorkerModel(job._replace(threads=threads), self._find, self._cancelled)

    # What it is asked for each step

    def work(self, shards: list[Shard], kind: str, weights: Weights) -> list[ShardResult]:
        return [self._model.work(kind, weights, shard) for shard in shards]

    def read(self, wanted: list[NDArray[Any]], column: int) -> list[NDArray[Any]]:
        return [self._gathered(rows)[column] for rows in wanted]

    def _find(self, shard: Shard, rows: NDArray[Any]) -> tuple[Columns, NDArray[Any]]:
        if columns := shard.columns or self._columns:
            return [np.ascontiguousarray(column) for column in columns], rows
        return self._gathered(rows), np.arange(len(rows))

    def _gathered(self, rows: NDArray[Any]) -> Columns:
        numbers = np.searchsorted(self._starts, rows, "right") - 1
        batch: Columns = []
        for number in np.unique(numbers):
            try:
                block: Any = self._worker.data[self._keys[number]]
            except KeyError:
                raise MissingBlock(number) from None
            batch = batch or [np.empty((len(rows), *c.shape[1:]), c.dtype) for c in block]
            (places,) = np.nonzero(numbers == number)
            for target, column in zip(batch, block, strict=True):
                target[places] = column[rows[places] - self._starts[number]]
        return batch


class WorkerModel:
    """`find` gives the arrays that hold a piece, and the numbers of its rows in them."""

    def __init__(self, job: Job, find: Finder, cancelled: threading.Event) -> None:
        self._job, self._find, self._cancelled = job, find, cancelled
        self._generator = generator.Generator()
        self._parts = {
            "gradient": StepPart(self._gradient, job),
            "outputs": StepPart(self._outputs, job),
            "backward": StepPart(self._backward, job),
            "steps": StepPart(self._step, job),
        }
        self._scale = asarray(1, job.params[0].dtype, device=job.params[0].device)
        self._width = 0  # how many of the arguments of `_backward` are the model's inputs
        self._forms: dict[Any, tuple[Any, list[Spec]]] = {}  # of the output, by the batch's shapes
        self._graphs: dict[Any, LossGraph] = {}

    def work(self, kind: str, weights: Weights, shard: Shard) -> ShardResult:
        """Do the work of the method `kind` on one shard."""
        part, job = self._parts[kind], self._job
        with _turn, generator.using(self._generator):
            start, compiling = time.perf_counter(), part.seconds
            values = [*messages.cut_like(weights.params, job.params), *weights.buffers]
            for tensor, value in zip((*job.params, *job.buffers), values, strict=True):
                overwrite(tensor, value)
            if weights.optimizer is not None:
                job.optimizer.load_state_dict(weights.optimizer)
            generator.set_state((shard.seed, weights.draws, 0))
            value = getattr(self, kind)(part, shard)
            draws = generator.get_state()[1]
        compiling = part.seconds - compiling
        seconds = time.perf_counter() - start - compiling
        buffers = [buffer.numpy() for buffer in job.buffers]
        return ShardResult(
            value,
            buffers,
            draws,
            seconds,
            compiling,
            part.backend,
            part.threads,
            part.cache.reason,
        )

    # A loss that is taken on the worker

    def gradient(self, part: StepPart, shard: Shard) -> Gradient:
        found = []
        for piece in shard.pieces:
            columns, rows = self._find(shard, piece)
            loss, *rest = part.on_rows(columns, rows)
            found.append((self._weight(columns, rows), loss.item(), rest))
        return _total(found)

    def _gradient(self, *batch: Tensor) -> tuple[Tensor, ...]:
        loss = self._loss(batch)
        loss.backward()
        return loss.detach(), *self._taken_gradients()

    def _loss(self, batch: tuple[Tensor, ...]) -> Tensor:
        with record():
            output = self._job.model(*batch[:-1])
            if self._job.rule == "weighted":
                specs = [Spec(x.shape, x.dtype) for x in tensors_in(output)]
                form = with_tensors(output, [self._scale] * len(specs))  # it keeps no values
                self._forms[tuple(x.shape for x in batch)] = form, specs
            return self._job.loss(output, batch[-1])

    def _weight(self, columns: Columns, rows: NDArray[Any]) -> float:
        """How much the loss of these rows counts."""
        if self._job.rule != "weighted":
            return 1 if self._job.rule == "sum" else len(rows)
        shapes = tuple((len(rows), *column.shape[1:]) for column in columns)
        target = columns[-1][rows]
        if shapes not in self._graphs:
            spec = Spec(target.shape, target.dtype)
            self._graphs[shapes] = LossGraph(self._job.loss, *self._forms[shapes], spec)
        return self._graphs[shapes].total_weight(target)

    def _taken_gradients(self) -> list[Tensor]:
        """Which parameters have a gradient, and then a gradient for each."""
        params = self._job.params
        try:
            grads = fresh_gradients("fit", params)
        except GradientError:
            raise GradientError(
                "On a worker, no gradient reaches the optimiser's parameters. Check that they are "
                "those of the model. If the model is a function that takes them from the globals "
                "of an imported module, each worker has other ones: make it an nn.Module."
            ) from None
        for param in grads:
            param.grad = None
        reached = asarray([param in grads for param in params], device=params[0].device)
        return [reached, *(grads[p] if p in grads else zeros_like(p) for p in params)]

    # A loss that is taken on the client

    def outputs(self, part: StepPart, shard: Shard) -> list[Arrays]:
        """For each piece, the model's outputs and then the target."""
        found = []
        for piece in shard.pieces:
            columns, rows = self._find(shard, piece)
            found.append([*part.on_rows(columns[:-1], rows), columns[-1][rows]])
        return found

    def _outputs(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with record():
            output = self._job.model(*inputs)
        return tuple(x.detach() for x in tensors_in(output))

    def backward(self, part: StepPart, shard: Shard) -> Gradient:
        """It runs the model again, with the same random numbers, and then backwards."""
        found = []
        for piece, output_grads in zip(shard.pieces, shard.output_grads or (), strict=True):
            columns, rows = self._find(shard, piece)
            self._width = len(columns) - 1
            found.append(
                (1.0, 0.0, part.on_arrays([*(c[rows] for c in columns[:-1]), *output_grads]))
            )
        return _total(found)

    def _backward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        given = [array[0] for array in arrays]
        with record():
            outputs = tensors_in(self._job.model(*given[: self._width]))
            pairs = zip(outputs, given[self._width :], strict=True)
            first, *others = (
                (x * output_grad).sum() for x, output_grad in pairs if x.dtype.kind == "f"
            )
            total = sum(others, first)
        total.backward()
        return tuple(self._taken_gradients())

    # Whole steps, between averages

    def steps(self, part: StepPart, shard: Shard) -> tuple[Any, ...]:
        """A step for each piece. Gives their losses, the weights, and the optimiser's state."""
        job, losses = self._job, []
        overwrite(self._scale, np.asarray(shard.scale, self._scale.dtype))
        for _, alike in groupby(shard.pieces, len):
            while not self._cancelled.is_set() and (pieces := list(islice(alike, _STEPS_A_CALL))):
                columns, rows = self._find(shard, np.concatenate(pieces))
                outputs = part.on_batches(columns, rows.reshape(len(pieces), -1))
                losses += [loss.item() for (loss,) in outputs]
        state = {name: x.numpy() for name, x in job.optimizer._named_tensors().items()}
        return np.array(losses), messages.end_to_end(messages.on_host(job.params)), state

    def _step(self, *batch: Tensor) -> tuple[Tensor, ...]:
        loss = self._loss(batch)
        with record():
            loss = loss * self._scale
        loss.backward()
        self._job.optimizer.step()
        return (loss.detach(),)


def _total(found: list[tuple[float, float, Arrays]]) -> Gradient:
    """From (weight, loss, what `_taken_gradients` gave) for each piece."""
    total: Any = None
    with np.errstate(all="ignore"):
        for weight, _, (_, *grads) in found:
            values = messages.end_to_end(grads)
            values *= weight
            total = values if total is None else np.add(total, values, out=total)
    reached = np.any([arrays[0] for _, _, arrays in found], axis=0)
    loss = sum(weight * loss for weight, loss, _ in found)
    return Gradient(total, reached, loss, [weight for weight, _, _ in found])
