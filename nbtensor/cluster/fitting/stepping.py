"""The client's side of training.

The client has the only state that counts. It sends the weights out, gets gradients back and
applies the optimiser, so a step either happens whole or leaves no mark, whatever is lost.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.capture.undo import overwrite
from nbtensor.cluster import connection
from nbtensor.cluster.fitting import messages
from nbtensor.cluster.fitting.blocks import DaskBatches, DaskData, dask_arrays
from nbtensor.cluster.fitting.messages import Gradient, Shard, ShardResult, Weights
from nbtensor.cluster.fitting.model_sync import SentModel, changed_state, reads_step_count
from nbtensor.cluster.fitting.shards import Sharder
from nbtensor.cluster.fitting.step_parts import StepPart
from nbtensor.cluster.fitting.worker_pool import WorkerPool, WorkerStats
from nbtensor.compiler.loop import Accepts, CompiledLoop
from nbtensor.core import generator
from nbtensor.core.modes import record
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.data.batching import RowOrder
from nbtensor.debug.probe.structures import with_tensors
from nbtensor.graph.devices import move
from nbtensor.graph.dtypes import DType
from nbtensor.training.evaluation.outputs import TRIAL_ROWS
from nbtensor.training.feeds import ArrayFeed, Chunk, Feed
from nbtensor.training.learner import Learner
from nbtensor.training.run import Run, log
from nbtensor.training.stepping import Stepper
from nbtensor.training.strategy import Batching, Strategy


class ClusterStrategy(Strategy):
    """The workers of a Dask client share each batch. They are left alone until `stepper`."""

    def __init__(self, cluster: Any, average_every: int) -> None:
        self._client = connection.checked_client(cluster, "fit")
        self._pool, self._sharder, self._stride = WorkerPool(self._client), Sharder(), average_every

    def feed(
        self, data: Any, dtype: DType, batching: Batching, *, resumable: bool, target: bool = True
    ) -> Feed:
        if (arrays := dask_arrays(data, "The data")) is None:
            return super().feed(data, dtype, batching, resumable=resumable, target=target)
        self._sharder.blocks = blocks = DaskData(self._pool, arrays, dtype)
        columns: list[Any] = blocks.columns
        rows = RowOrder(len(arrays[0]), *batching, False)
        return ArrayFeed(columns, rows, dtype, remote=blocks.checksum)

    def validation(self, data: Any, dtype: DType) -> Any:
        arrays = dask_arrays(data, "The validation data")
        return data if arrays is None else DaskBatches(self._client, arrays, dtype)

    def stepper(
        self,
        learner: Learner,
        feed: Feed,
        compile: bool | str,
        run: Run,
        labels: dict[str, Any],
        threads: int | None,
    ) -> Stepper:
        pool, sharder = self._pool, self._sharder
        if self._stride > 1 and not isinstance(feed, ArrayFeed):
            raise ValueError(
                f"fit: average_every={self._stride} needs the data as arrays, (X, y): an iterable "
                "or a dataset makes its batches on the client, one at a time."
            )
        names = connection.some_workers(self._client)
        sharder.count = len(names)
        pool.open(names)
        if sharder.blocks:
            sharder.blocks.assign(list(names))
            labels.pop("y")  # they are not at hand to be checked
        elif isinstance(feed, ArrayFeed) and not feed.on_disk:
            sharder.resident = feed.columns
            pool.setup["data"] = "set_arrays", feed.columns
        parts: dict[str, Any] = {"feed": feed, "pool": pool, "sharder": sharder}
        return ClusterStepper(learner, compile, run, labels, threads, **parts, stride=self._stride)

    def close(self) -> None:
        try:
            self._pool.close()
        finally:
            if self._sharder.blocks:
                self._sharder.blocks.close()


class ClusterStepper(Stepper):
    """`prepare` waits for the workers and changes nothing. `take` applies what they sent."""

    stride: int

    def __init__(
        self,
        learner: Learner,
        compile: bool | str,
        run: Run,
        labels: dict[str, Any],
        threads: int | None,
        *,
        feed: Feed,
        pool: WorkerPool,
        sharder: Sharder,
        stride: int,
    ) -> None:
        super().__init__(learner, compile, run, labels, threads)
        self._feed, self._pool, self._sharder = feed, pool, sharder
        self.stride = stride
        self._stats = WorkerStats(run, pool)
        self._sent: SentModel | None = None
        self._updates: dict[bytes, StepPart] = {}  # by the parameters that have a gradient
        self._ready: tuple[Chunk, Callable[[CompiledLoop | None], None]] | None = None
        self._is_local = False  # the model cannot be shared, so the client takes the steps
        run._fallback_reason = "it ran on a cluster, whose workers keep their compiled code"

    def prepare(self, chunk: Chunk) -> CompiledLoop | None:
        usual, self._pool.check_stop = self._pool.check_stop, self._run._controls.heed_stop
        try:
            self._fetch(chunk)
        finally:
            self._pool.check_stop = usual
        return super().prepare(chunk) if self._is_local else None

    def _fetch(self, chunk: Chunk) -> None:
        sent, given = self._sent_model(), chunk
        if self._sharder.blocks and not (sent and self._sharder.owning):
            chunk = chunk.in_memory(self._optimizer.params[0].dtype)
        if sent is None:
            self._ready = given, partial(super().take, chunk)
            return
        apply = (self._averaged if self.stride > 1 else self._synchronous)(chunk, sent)

        def adopt(_: CompiledLoop | None) -> None:
            self._stats.record_steps(chunk.steps)
            apply()

        self._ready = given, adopt

    def take(self, chunk: Chunk, loop: CompiledLoop | None, accepts: Accepts | None = None) -> None:
        if accepts:  # the chunk's rows may not be here
            return
        if (
            self._ready is None or self._ready[0] is not chunk
        ):  # a chunk with a NaN is being taken again
            self._fetch(chunk)
        assert self._ready is not None
        (_, finish), self._ready = self._ready, None
        finish(loop)

    def _sent_model(self) -> SentModel | None:
        """Send the model out, at the start and after each change. None if it cannot be shared."""
        if not self._is_local and (self._sent is None or self._sent.is_stale()):
            start = time.perf_counter()
            if why := self._send_model():
                log.warning("nbtensor: fit trains in this process, not on the cluster: %s", why)
                self._is_local, self._sent, self._run._fallback_reason = True, None, None
            self._run.compile_seconds += time.perf_counter() - start
        return self._sent

    def _send_model(self) -> str | None:
        """Why the workers would compute something else than one process does, if they would."""
        sample = self._feed.sample()[0]
        rows = np.linspace(0, len(sample[0]) - 1, TRIAL_ROWS).astype(np.int64)
        self._learner.refresh()
        # Mistakes are clearest in this pass.
        if name := changed_state(self._learner, lambda: self.forward(*self.batch(sample, rows))):
            return (
                f"each pass changes {name}, of which every worker would have its own. Keep state "
                "in buffers, draw from nbt.random, and return what the loss needs."
            )
        if reads_step_count(self._learner, self.batch(sample, rows)):
            return "the model or the loss reads optimizer.steps, which no worker's copy counts."
        trial, settings = self.batch(sample, rows), (self._compile, self._threads)
        new = SentModel(self._learner, trial, *settings, optimizes=self.stride > 1)
        if new.mixes_rows:
            return (
                "the model's result for a row depends on the other rows of its batch, and a worker "
                "would see only its share. Compare the rows in the loss."
            )
        self._sent, self._updates = new, {}
        self._pool.setup["job"] = "set_job", new.pickled
        self._sharder.has_statistics = new.has_batch_statistics
        return None

    def _ask(self, kind: str, shards: dict[int, Shard], weights: Weights) -> dict[int, ShardResult]:
        start = time.perf_counter()
        results = self._pool.ask("work", shards, kind, weights)
        self._stats.record_exchange(shards, results, time.perf_counter() - start)
        return results

    # One step on all the workers together

    def _synchronous(self, chunk: Chunk, sent: SentModel) -> Callable[[], None]:
        shards, order = self._sharder.of_batch(chunk)
        weights, rule = sent.weights(), sent.job.rule
        if rule != "whole":
            results = self._ask("gradient", shards, weights)
            gradient = _sum([result.value for result in results.values()])
            divisor = 1.0 if rule == "sum" else sum(gradient.weights)
        # Rows that weigh nothing have no mean, so their loss does not tell what they add.
        if rule == "whole" or min(gradient.weights) <= 0:
            results, gradient = self._with_loss_here(shards, order, weights, sent)
            divisor = 1.0
        with np.errstate(all="ignore"):
            values = np.divide(gradient.values, divisor, out=gradient.values)
        update = self._update_for(gradient.reached, values, sent)

        def apply() -> None:
            self._adopt(shards, results, sent)
            update.on_arrays([values])
            self.note({"loss": [gradient.loss / divisor]})

        return apply

    def _with_loss_here(
        self, shards: dict[int, Shard], order: NDArray[Any], weights: Weights, sent: SentModel
    ) -> tuple[dict[int, ShardResult], Gradient]:
        """Two exchanges: the outputs come here, and their gradients go back."""
        params, layout = sent.job.params, sent.layout
        results = self._ask("outputs", shards, weights)
        pieces = [piece for result in results.values() for piece in result.value]
        parts = [[_leaf(array, params[0]) for array in piece[:-1]] for piece in pieces]
        rows = np.argsort(order)  # back in the order of the batch
        (target,) = self.batch([np.concatenate([piece[-1] for piece in pieces])], rows)
        with generator.preserved(), np.errstate(all="ignore"):
            _set_draws(max(result.draws for result in results.values()))
            with record():
                joined = layout.joined(parts, [len(piece[-1]) for piece in pieces])
                outputs = map(partial(_rows_of, rows, len(order)), joined, layout.axes)
                loss = self._loss(with_tensors(layout.example, list(outputs)), target)
            self._learner.forget_gradients()
            loss.backward()
            draws = generator.get_state()[1]
        reached = np.array([param.grad is not None for param in params])
        own = Gradient(
            messages.end_to_end(list(map(_gradient_of, params))), reached, loss.item(), []
        )
        self._learner.forget_gradients()
        output_grads = ([_gradient_of(x) for x in part] for part in parts)
        shards = {
            n: s._replace(output_grads=[next(output_grads) for _ in s.pieces])
            for n, s in shards.items()
        }
        results = self._ask("backward", shards, weights)
        gradient = _sum([own, *(result.value for result in results.values())])
        return {n: result._replace(draws=draws) for n, result in results.items()}, gradient

    def _update_for(self, reached: NDArray[Any], values: NDArray[Any], sent: SentModel) -> StepPart:
        """The optimiser's step, compiled. It skips a parameter that no gradient has reached."""
        params, optimizer = sent.job.params, self._optimizer

        def update(values: Tensor) -> tuple[Tensor]:
            parts = messages.cut_like(values[0], params)
            for param, part, is_reached in zip(params, parts, reached, strict=True):
                if is_reached:
                    param.grad = part.copy()
            optimizer.step()
            return (values[0, 0],)  # a compiled step shows by an output that it has succeeded

        if (part := self._updates.get(reached.tobytes())) is None:
            job = sent.job._replace(model=None, loss=None, threads=None)
            part = self._updates[reached.tobytes()] = StepPart(update, job)
            part.loop_for(update, [values[None]], [1])
            self._run.compile_seconds += part.seconds
        return part

    # Several steps on each worker by itself

    def _averaged(self, chunk: Chunk, sent: SentModel) -> Callable[[], None]:
        job = sent.job
        shards = self._sharder.of_round(chunk, summed=job.rule == "sum")
        state = {name: x.numpy() for name, x in job.optimizer.state_dict().items()}
        results = self._ask("steps", shards, sent.weights()._replace(optimizer=state))
        losses, weights, states = zip(*(result.value for result in results.values()), strict=True)
        average = partial(messages.average, weights=_sizes(shards))

        def apply() -> None:
            self._adopt(shards, results, sent)
            values = messages.cut_like(average(weights), job.params)
            for param, value in zip(job.params, values, strict=True):
                overwrite(param, value)
            for name, part in job.optimizer._named_tensors().items():
                overwrite(part, average([state[name] for state in states]))
            self.note({"loss": np.average(losses, axis=0, weights=_sizes(shards)).tolist()})

        return apply

    def _adopt(
        self, shards: dict[int, Shard], results: dict[int, ShardResult], sent: SentModel
    ) -> None:
        """Take over the buffers, such as running statistics, and the count of random draws."""
        for number, buffer in enumerate(sent.job.buffers):
            values = [result.buffers[number] for result in results.values()]
            overwrite(buffer, messages.average(values, _sizes(shards)))
        _set_draws(max(result.draws for result in results.values()))


def _sizes(shards: dict[int, Shard]) -> list[float]:
    return [sum(map(len, shard.pieces)) for shard in shards.values()]


def _sum(gradients: list[Gradient]) -> Gradient:
    """Always in the order of the shards, so that the rounding is the same whoever took them."""
    values = np.array(gradients[0].values)
    with np.errstate(all="ignore"):
        for gradient in gradients[1:]:
            values += gradient.values
    return Gradient(
        values,
        np.logical_or.reduce([gradient.reached for gradient in gradients]),
        sum(gradient.loss for gradient in gradients),
        [weight for gradient in gradients for weight in gradient.weights],
    )


def _set_draws(draws: int) -> None:
    seed, _, shuffles = generator.get_state()
    generator.set_state((seed, draws, shuffles))


def _leaf(array: NDArray[Any], like: Tensor) -> Tensor:
    tensor = wrap(move(np.array(array), like.device))
    if tensor.dtype.kind == "f":
        tensor.attach_grad()
    return tensor


def _gradient_of(x: Tensor) -> NDArray[Any]:
    return np.zeros(x.shape, x.dtype) if x.grad is None else x.grad.numpy()


def _rows_of(rows: NDArray[Any], count: int, output: Tensor, axis: int | str) -> Tensor:
    """Some of the `count` rows of an output, in which each may take several places on `axis`."""
    if isinstance(axis, str) or np.array_equal(rows, np.arange(count)):
        return output
    places = np.arange(output.shape[axis]).reshape(count, -1)[rows].reshape(-1)
    return output[(*[slice(None)] * axis, places)]
