"""A worker's copy of the model. Each call brings the state that it needs, so none can go stale."""

import threading
import time
from collections.abc import Callable
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray, zeros_like
from nbtensor.capture.undo import overwrite
from nbtensor.cluster.fitting import messages
from nbtensor.cluster.fitting.messages import Arrays, Gradient, Job, Result, Share, Weights
from nbtensor.cluster.fitting.reduction import LossGraph
from nbtensor.cluster.fitting.step_parts import StepPart
from nbtensor.core import generator
from nbtensor.core.modes import record
from nbtensor.core.tensor import Tensor
from nbtensor.data.checks import Columns
from nbtensor.graph.errors import GradientError
from nbtensor.graph.locks import fork_safe
from nbtensor.graph.op import Spec
from nbtensor.optim.clipping import fresh_gradients
from nbtensor.training.evaluation.outputs import tensors_in, with_tensors

Finder = Callable[[Share, NDArray[Any]], tuple[Columns, NDArray[Any]]]

_STEPS_A_CALL = 8  # after which it hears that the run is over

# Workers that are threads of one process share Python's and NumPy's random generators.
_turn = fork_safe(threading.Lock())


class Trainee:
    """`find` gives the arrays that hold a piece, and the numbers of its rows in them."""

    def __init__(self, job: Job, find: Finder, dismissed: threading.Event) -> None:
        self._job, self._find, self._dismissed = job, find, dismissed
        self._generator = generator.Generator()
        self._stages = {
            "gradient": StepPart(self._gradient, job),
            "outputs": StepPart(self._outputs, job),
            "pulled_back": StepPart(self._pulled_back, job),
            "steps": StepPart(self._step, job),
        }
        self._scale = asarray(1, job.params[0].dtype, device=job.params[0].device)
        self._width = 0  # how many of the arguments of `_pulled_back` are the model's inputs
        self._forms: dict[Any, tuple[Any, list[Spec]]] = {}  # of the output, by the batch's shapes
        self._graphs: dict[Any, LossGraph] = {}

    def work(self, kind: str, weights: Weights, share: Share) -> Result:
        """Do the work of the method `kind` on one share."""
        stage, job = self._stages[kind], self._job
        with _turn, generator.using(self._generator):
            start, compiling = time.perf_counter(), stage.record.compile_seconds
            values = [*messages.cut_like(weights.params, job.params), *weights.buffers]
            for tensor, value in zip((*job.params, *job.buffers), values, strict=True):
                overwrite(tensor, value)
            if weights.optimizer is not None:
                job.optimizer.load_state_dict(weights.optimizer)
            generator.set_state((share.seed, weights.draws, 0))
            value = getattr(self, kind)(stage, share)
            draws, run = generator.get_state()[1], stage.record
        compiling = run.compile_seconds - compiling
        seconds = time.perf_counter() - start - compiling
        buffers = [buffer.numpy() for buffer in job.buffers]
        return Result(
            value,
            buffers,
            draws,
            seconds,
            compiling,
            run.backend,
            run.threads,
            run._fallback_reason,
        )

    # A loss that is taken on the worker

    def gradient(self, stage: StepPart, share: Share) -> Gradient:
        found = []
        for piece in share.pieces:
            columns, rows = self._find(share, piece)
            loss, *rest = stage.on_rows(columns, rows)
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

    def outputs(self, stage: StepPart, share: Share) -> list[Arrays]:
        """For each piece, the model's outputs and then the target."""
        found = []
        for piece in share.pieces:
            columns, rows = self._find(share, piece)
            found.append([*stage.on_rows(columns[:-1], rows), columns[-1][rows]])
        return found

    def _outputs(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with record():
            output = self._job.model(*inputs)
        return tuple(x.detach() for x in tensors_in(output))

    def pulled_back(self, stage: StepPart, share: Share) -> Gradient:
        """It runs the model again, with the same random numbers, and then backwards."""
        found = []
        for piece, heads in zip(share.pieces, share.heads or (), strict=True):
            columns, rows = self._find(share, piece)
            self._width = len(columns) - 1
            found.append((1.0, 0.0, stage.on_arrays([*(c[rows] for c in columns[:-1]), *heads])))
        return _total(found)

    def _pulled_back(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        given = [array[0] for array in arrays]
        with record():
            outputs = tensors_in(self._job.model(*given[: self._width]))
            pairs = zip(outputs, given[self._width :], strict=True)
            first, *others = ((x * head).sum() for x, head in pairs if x.dtype.kind == "f")
            total = sum(others, first)
        total.backward()
        return tuple(self._taken_gradients())

    # Whole steps, between averages

    def steps(self, stage: StepPart, share: Share) -> tuple[Any, ...]:
        """A step for each piece. Gives their losses, the weights, and the optimiser's state."""
        job, losses = self._job, []
        overwrite(self._scale, np.asarray(share.scale, self._scale.dtype))
        for _, alike in groupby(share.pieces, len):
            while not self._dismissed.is_set() and (pieces := list(islice(alike, _STEPS_A_CALL))):
                columns, rows = self._find(share, np.concatenate(pieces))
                outputs = stage.on_batches(columns, rows.reshape(len(pieces), -1))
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
