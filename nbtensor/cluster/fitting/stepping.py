"""The client's side of a training step.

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
from nbtensor.cluster.fitting import messages
from nbtensor.cluster.fitting.messages import Gradient, Result, Share, Weights
from nbtensor.cluster.fitting.model_sync import Briefing, changed_state
from nbtensor.cluster.fitting.shares import Sharer
from nbtensor.cluster.fitting.step_parts import StepPart
from nbtensor.cluster.fitting.worker_pool import Crew
from nbtensor.cluster.fitting.worker_stats import Roster
from nbtensor.compiler.loop import CompiledLoop
from nbtensor.core import generator
from nbtensor.core.modes import record
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import move
from nbtensor.training.evaluation.outputs import TRIAL_ROWS, with_tensors
from nbtensor.training.feeds import Chunk, Feed
from nbtensor.training.logs import log
from nbtensor.training.run import Run
from nbtensor.training.state import Learner
from nbtensor.training.stepping import Stepper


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
        crew: Crew,
        sharer: Sharer,
        stride: int,
    ) -> None:
        super().__init__(
            learner.model, learner.loss, learner.optimizer, compile, run, labels, threads
        )
        self._learner, self._feed, self._crew, self._sharer = learner, feed, crew, sharer
        self.stride = stride
        self._roster = Roster(run, crew)
        self._briefing: Briefing | None = None
        self._updates: dict[bytes, StepPart] = {}  # by the parameters that have a gradient
        self._ready: tuple[Chunk, Callable[[CompiledLoop | None], None]] | None = None
        self._alone = False  # the model cannot be shared, so the client takes the steps
        run._fallback_reason = "it ran on a cluster, whose workers keep their compiled code"

    def prepare(self, chunk: Chunk) -> CompiledLoop | None:
        usual, self._crew.heed = self._crew.heed, self._run._controls.heed_stop
        try:
            self._fetch(chunk)
        finally:
            self._crew.heed = usual
        return super().prepare(chunk) if self._alone else None

    def _fetch(self, chunk: Chunk) -> None:
        briefing, given = self._briefed(), chunk
        if self._sharer.blocks and not (briefing and self._sharer.owning):
            chunk = chunk.in_memory(self._optimizer.params[0].dtype)
        if briefing is None:
            self._ready = given, partial(super().take, chunk)
            return
        apply = (self._averaged if self.stride > 1 else self._synchronous)(chunk, briefing)

        def adopt(_: CompiledLoop | None) -> None:
            self._roster.note_steps(chunk.steps)
            apply()

        self._ready = given, adopt

    def take(self, chunk: Chunk, loop: CompiledLoop | None) -> None:
        if self._ready is None or self._ready[0] is not chunk:  # the guard is looking for a NaN
            self._fetch(chunk)
        assert self._ready is not None
        (_, finish), self._ready = self._ready, None
        finish(loop)

    def _briefed(self) -> Briefing | None:
        """Send the model out, at the start and after each change. None if it cannot be shared."""
        if not self._alone and (self._briefing is None or self._briefing.is_stale()):
            start = time.perf_counter()
            if why := self._brief():
                log.warning("nbtensor: fit trains in this process, not on the cluster: %s", why)
                self._alone, self._briefing, self._run._fallback_reason = True, None, None
            self._run.compile_seconds += time.perf_counter() - start
        return self._briefing

    def _brief(self) -> str | None:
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
        trial, settings = self.batch(sample, rows), (self._compile, self._threads)
        new = Briefing(self._learner, trial, *settings, optimizes=self.stride > 1)
        if new.mixes_rows:
            return (
                "the model's result for a row depends on the other rows of its batch, and a worker "
                "would see only its share. Compare the rows in the loss."
            )
        self._briefing, self._updates = new, {}
        self._crew.briefing["job"] = "hold_job", new.pickled
        self._sharer.has_statistics = new.has_batch_statistics
        return None

    def _ask(self, kind: str, shares: dict[int, Share], weights: Weights) -> dict[int, Result]:
        start = time.perf_counter()
        results = self._crew.ask("work", shares, kind, weights)
        self._roster.hear(shares, results, time.perf_counter() - start)
        return results

    # One step on all the workers together

    def _synchronous(self, chunk: Chunk, briefing: Briefing) -> Callable[[], None]:
        shares, order = self._sharer.of_batch(chunk)
        weights, rule = briefing.weights(), briefing.job.rule
        if rule != "whole":
            results = self._ask("gradient", shares, weights)
            gradient = _sum([result.value for result in results.values()])
            divisor = 1.0 if rule == "sum" else sum(gradient.weights)
        # Rows that weigh nothing have no mean, so their loss does not tell what they add.
        if rule == "whole" or min(gradient.weights) <= 0:
            results, gradient = self._with_loss_here(shares, order, weights, briefing)
            divisor = 1.0
        with np.errstate(all="ignore"):
            values = np.divide(gradient.values, divisor, out=gradient.values)
        update = self._update_for(gradient.reached, values, briefing)

        def apply() -> None:
            self._adopt(shares, results, briefing)
            update.on_arrays([values])
            self.note([gradient.loss / divisor])

        return apply

    def _with_loss_here(
        self, shares: dict[int, Share], order: NDArray[Any], weights: Weights, briefing: Briefing
    ) -> tuple[dict[int, Result], Gradient]:
        """Two exchanges: the outputs come here, and their gradients go back."""
        params, layout = briefing.job.params, briefing.layout
        results = self._ask("outputs", shares, weights)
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
        heads = ([_gradient_of(x) for x in part] for part in parts)
        shares = {n: s._replace(heads=[next(heads) for _ in s.pieces]) for n, s in shares.items()}
        results = self._ask("pulled_back", shares, weights)
        gradient = _sum([own, *(result.value for result in results.values())])
        return {n: result._replace(draws=draws) for n, result in results.items()}, gradient

    def _update_for(
        self, reached: NDArray[Any], values: NDArray[Any], briefing: Briefing
    ) -> StepPart:
        """The optimiser's step, compiled. It skips a parameter that no gradient has reached."""
        params, optimizer = briefing.job.params, self._optimizer

        def update(values: Tensor) -> tuple[Tensor]:
            parts = messages.cut_like(values[0], params)
            for param, part, is_reached in zip(params, parts, reached, strict=True):
                if is_reached:
                    param.grad = part.copy()
            optimizer.step()
            return (values[0, 0],)  # a compiled step shows by an output that it has succeeded

        if (stage := self._updates.get(reached.tobytes())) is None:
            job = briefing.job._replace(model=None, loss=None, threads=None)
            stage = self._updates[reached.tobytes()] = StepPart(update, job)
            stage.prepare(Chunk([values[None]], [], [1]))
            self._run.compile_seconds += stage.record.compile_seconds
        return stage

    # Several steps on each worker by itself

    def _averaged(self, chunk: Chunk, briefing: Briefing) -> Callable[[], None]:
        job = briefing.job
        shares = self._sharer.of_round(chunk, summed=job.rule == "sum")
        state = {name: x.numpy() for name, x in job.optimizer.state_dict().items()}
        results = self._ask("steps", shares, briefing.weights()._replace(optimizer=state))
        losses, weights, states = zip(*(result.value for result in results.values()), strict=True)
        average = partial(messages.average, weights=_sizes(shares))

        def apply() -> None:
            self._adopt(shares, results, briefing)
            values = messages.cut_like(average(weights), job.params)
            for param, value in zip(job.params, values, strict=True):
                overwrite(param, value)
            for name, part in job.optimizer._named_tensors().items():
                overwrite(part, average([state[name] for state in states]))
            self.note(np.average(losses, axis=0, weights=_sizes(shares)).tolist())

        return apply

    def _adopt(
        self, shares: dict[int, Share], results: dict[int, Result], briefing: Briefing
    ) -> None:
        """Take over the buffers, such as running statistics, and the count of random draws."""
        for number, buffer in enumerate(briefing.job.buffers):
            values = [result.buffers[number] for result in results.values()]
            overwrite(buffer, messages.average(values, _sizes(shares)))
        _set_draws(max(result.draws for result in results.values()))


def _sizes(shares: dict[int, Share]) -> list[float]:
    return [sum(map(len, share.pieces)) for share in shares.values()]


def _sum(gradients: list[Gradient]) -> Gradient:
    """Always in the order of the shares, so that the rounding is the same whoever took them."""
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
