"""The ways to train a model that are timed against each other, each at its fastest settings."""

import math
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

import nbtensor as nbt
from benchmarks import THREADS, models, torch_models
from benchmarks.real_models import RealModel
from benchmarks.workloads import Workload

Problem = RealModel | Workload
# On one thread, CPU time leaves out the moments in which another process had the core.
clock = time.process_time if THREADS == 1 else time.perf_counter


class Trainer(NamedTuple):
    train: Callable[[int], float]  # takes so many steps, and returns the last loss
    compile_seconds: float = 0.0
    unit: int = 1  # it can take only multiples of so many steps


def _ours(problem: Problem) -> tuple[Any, Any, Any, tuple[Any, ...]]:
    """The model, the loss, the optimiser and the data."""
    if isinstance(problem, Workload):
        data = tuple(part.reshape(-1, *part.shape[2:]) for part in problem.batches())
        return *models.build(problem), data
    nbt.random.seed(0)
    model = problem.model(nbt)
    return model, problem.loss(nbt), nbt.optim.AdamW(model.parameters()), problem.data()


def _looped(step: Callable[..., Any], batches: list[Any], compiles: bool) -> Trainer:
    endless = cycle(batches)

    def train(steps: int) -> float:
        for batch in islice(endless, steps):
            loss = step(*batch)
        return float(loss.item())

    start = clock()
    train(1)
    return Trainer(train, clock() - start if compiles else 0.0)


def fit(problem: Problem, **settings: Any) -> Trainer:
    model, loss, optimizer, data = _ours(problem)
    options = {"batch_size": problem.batch, "shuffle": False, "compile": True, "live": False}
    options |= {"threads": THREADS, **settings}

    def train(steps: int) -> float:
        run = nbt.fit(model, data, loss=loss, optimizer=optimizer, steps=steps, **options)
        return run.history["loss"][-1]

    start = clock()
    train(1)
    return Trainer(train, clock() - start if options["compile"] else 0.0)


def jit(problem: Problem) -> Trainer:
    model, loss_of, optimizer, data = _ours(problem)
    columns = (part.reshape(-1, problem.batch, *part.shape[1:]) for part in data)

    @nbt.jit(threads=THREADS, strict=True)
    def step(x: nbt.Tensor, y: nbt.Tensor) -> nbt.Tensor:
        with nbt.record():
            loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return _looped(step, [tuple(map(nbt.tensor, b)) for b in zip(*columns, strict=True)], True)


def pytorch(problem: Problem, compile: bool = False, autocast: bool = False) -> Trainer:
    torch.set_num_threads(THREADS)
    if isinstance(problem, Workload):
        model, loss_of, optimizer = torch_models.build(problem)
        columns = list(map(torch.from_numpy, torch_models.batches_for_peers(problem)))
    else:
        torch.manual_seed(0)
        model, loss_of, data = problem.model(torch), problem.loss(torch), problem.data()
        tensors = list(map(torch.from_numpy, data))
        if tensors[0].ndim == 4:
            model.to(memory_format=torch.channels_last)
            tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        columns = [tensor.split(problem.batch) for tensor in tensors]

    def forward(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return loss_of(model(x), y)

    if autocast:
        forward = torch.autocast("cpu", torch.bfloat16)(forward)
    if compile:
        torch.compiler.reset()  # or the next model would count as the same function, recompiled
        forward = torch.compile(forward)

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := forward(x, y)).backward()
        optimizer.step()
        return loss

    start = time.perf_counter()  # its compiler runs in other processes
    looped = _looped(step, list(zip(*columns, strict=True)), False)

    def train(steps: int) -> float:
        torch.set_flush_denormal(True)  # as XLA does
        loss = looped.train(steps)
        torch.set_flush_denormal(False)  # it would hold for the next contender too
        return loss

    return Trainer(train, time.perf_counter() - start if compile else 0.0)


def _jax(name: str, problem: Problem) -> Trainer:
    from benchmarks import peers  # JAX takes seconds to import

    assert isinstance(problem, Workload)
    contender = getattr(peers, name)(problem)

    def train(steps: int) -> float:
        return [contender.run() for _ in range(steps // problem.steps)][-1]

    return Trainer(train, contender.compile_seconds, problem.steps)


class Entry(NamedTuple):
    title: str
    make: Callable[[Problem], Trainer]
    takes: Any = Problem


CONTENDERS = {
    "torch": Entry("PyTorch eager", pytorch),
    "torch-compile": Entry("`torch.compile`", partial(pytorch, compile=True), RealModel),
    "torch-bfloat16": Entry("PyTorch, bfloat16 autocast", partial(pytorch, autocast=True)),
    "jax-jit": Entry("JAX jit", partial(_jax, "jax_jit"), Workload),
    "jax-scan": Entry("JAX scan", partial(_jax, "jax_scan"), Workload),
    "fit": Entry("nbtensor `fit`", fit),
    "fit-bfloat16": Entry("nbtensor `fit`, bfloat16", partial(fit, precision="bfloat16")),
    "fit-one-thread": Entry("nbtensor `fit`, one thread", partial(fit, threads=1)),
    "jit": Entry("nbtensor `jit`, called for each step", jit),
    "eager": Entry("nbtensor eager", partial(fit, compile=False)),
}


def _timed(name: str, trainer: Trainer, steps: int) -> float:
    start = clock()
    loss = trainer.train(steps)
    seconds = clock() - start
    if not math.isfinite(loss):
        raise SystemExit(f"{name} reached a loss of {loss}.")
    return seconds


def _steps_in(seconds: float, name: str, trainer: Trainer) -> int:
    """How many it takes in that time. Finding out warms it up."""
    unit = steps = trainer.unit
    fixed = took = _timed(name, trainer, steps)  # a call of `fit` has a cost of its own
    while steps == unit or took - fixed < seconds / 8:
        took = _timed(name, trainer, steps := 3 * steps)
    each = (took - fixed) / (steps - unit)
    return unit * max(1, round((steps + (seconds - took) / each) / unit))


def take_turns(
    trainers: dict[str, Trainer], rounds: int, seconds: float, fewest: int = 1
) -> dict[str, list[float]]:
    """The seconds that a step took each of them, round by round.

    All rounds are equally long, unless the `fewest` steps take longer.
    """
    steps = {name: max(_steps_in(seconds, name, each), fewest) for name, each in trainers.items()}
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for number in range(rounds):
        for name in reversed(trainers) if number % 2 else trainers:
            times[name].append(_timed(name, trainers[name], steps[name]) / steps[name])
    return times
