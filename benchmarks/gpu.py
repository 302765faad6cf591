"""Training on a GPU, beside PyTorch's eager code and its CUDA graphs. `make test-gpu` runs this.

It needs only NumPy, CuPy and PyTorch, and writes each row as soon as it has it.

A step's time is by the wall clock: what a long call takes beyond a call of one epoch, over the
further steps. So it leaves out what `fit` spends on each call, which has a column of its own.
PyTorch keeps its data on the GPU, and its defaults, so its convolutions and recurrent layers
multiply in TF32. We send the data from the host, and multiply in float32.
"""

import argparse
import math
import statistics
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import torch

import nbtensor as nbt
from benchmarks import models, torch_models
from benchmarks.real_models import REAL_MODELS
from benchmarks.workloads import WORKLOADS

NAMES = [*REAL_MODELS, *list(WORKLOADS)[1:]]
STEPS = 20  # in an epoch
Train = Callable[[int], None]  # for so many epochs


def _data(name: str) -> tuple[Any, Any]:
    """Inputs and targets, both shaped (steps, batch, ...)."""
    if name in WORKLOADS:
        x, y = (part[:STEPS] for part in WORKLOADS[name].batches())
    else:
        real = REAL_MODELS[name]
        rows = real.data(STEPS * real.batch)
        x, y = (part.reshape(STEPS, real.batch, *part.shape[1:]) for part in rows)
    return x, y


def with_nbtensor(name: str, compile: bool) -> Train:
    if name in WORKLOADS:
        model, loss, optimizer = models.build(WORKLOADS[name])
    else:
        model, loss = REAL_MODELS[name].model(nbt), REAL_MODELS[name].loss(nbt)
        optimizer = nbt.optim.AdamW(model.parameters())
    model.to(nbt.gpu())
    x, y = _data(name)
    data = tuple(part.reshape(-1, *part.shape[2:]) for part in (x, y))
    options = {"batch_size": x.shape[1], "shuffle": False, "compile": compile, "live": False}

    def train(epochs: int) -> None:
        run = nbt.fit(model, data, loss=loss, optimizer=optimizer, epochs=epochs, **options)
        assert run.steps == epochs * STEPS and math.isfinite(run.history["loss"][-1])

    return train


def with_pytorch(name: str, graph: bool) -> Train:
    if name in WORKLOADS:
        model, loss, optimizer = torch_models.build(WORKLOADS[name], "cuda", capturable=graph)
        parts = [part[:STEPS] for part in torch_models.batches_for_peers(WORKLOADS[name])]
    else:
        model, loss = REAL_MODELS[name].model(torch).cuda(), REAL_MODELS[name].loss(torch)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=graph)
        parts = list(_data(name))
    batches = list(zip(*(torch.from_numpy(part).cuda() for part in parts), strict=True))
    if batches[0][0].ndim == 4:
        model.to(memory_format=torch.channels_last)
        batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in batches]

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()

    take = _captured(step, *batches[0]) if graph else step

    def train(epochs: int) -> None:
        for x, y in batches * epochs:
            take(x, y)

    return train


def _captured(step: Callable[..., None], *example: torch.Tensor) -> Callable[..., None]:
    places, graph = [x.clone() for x in example], torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step(*places)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step(*places)

    def replay(*batch: torch.Tensor, owner: object = step) -> None:  # which holds the model
        for place, part in zip(places, batch, strict=True):
            place.copy_(part)
        graph.replay()

    return replay


CONTENDERS: dict[str, Callable[[str], Train]] = {
    "fit": partial(with_nbtensor, compile=True),
    "our eager": partial(with_nbtensor, compile=False),
    "PyTorch": partial(with_pytorch, graph=False),
    "its graphs": partial(with_pytorch, graph=True),
}


def seconds_of(train: Train, epochs: int) -> float:
    start = time.perf_counter()
    train(epochs)
    cupy.cuda.runtime.deviceSynchronize()
    return time.perf_counter() - start


def measure(trains: dict[str, Train], rounds: int, seconds: float) -> dict[str, list[float]]:
    """The seconds of a step in each round. The contenders take turns, for about equally long."""
    lengths, steps = {}, {who: list[float]() for who in trains}
    for who, train in trains.items():
        short, epochs = seconds_of(train, 1), 1
        while (more := seconds_of(train, 1 + epochs) - short) < seconds / 5:
            epochs *= 5
        lengths[who] = math.ceil(epochs * seconds / more)
    for _ in range(rounds):
        for who, train in trains.items():
            short, long = seconds_of(train, 1), seconds_of(train, 1 + lengths[who])
            steps[who].append((long - short) / (lengths[who] * STEPS))
    return steps


def row(name: str, trains: dict[str, Train], first: float, rounds: int, seconds: float) -> str:
    steps = measure(trains, rounds, seconds)
    times = {who: statistics.median(own) for who, own in steps.items()}
    cells = [f"{1e3 * each:.3g}" for each in times.values()]
    for peer in ("PyTorch", "its graphs"):
        pairs = zip(steps[peer], steps["fit"], strict=True)
        cells.append(f"{statistics.median(theirs / ours for theirs, ours in pairs):.2f}x")
    each_call = seconds_of(trains["fit"], 1) - STEPS * times["fit"]
    return f"| {' | '.join([name, *cells, f'{first:.1f}', f'{each_call:.2f}'])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.4, help="of each contender in a round")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.md"))
    options = parser.parse_args()
    with options.output.open("w") as file:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=file, flush=True)

        versions = f"CuPy {cupy.__version__}, PyTorch {torch.__version__}"
        say(f"{torch.cuda.get_device_name()}, {versions}. Milliseconds a step.\n")
        heads = [
            "",
            *CONTENDERS,
            "fit over PyTorch",
            "over its graphs",
            "first call, s",
            "a call, s",
        ]
        say(f"| {' | '.join(heads)} |\n|---|{'--:|' * (len(heads) - 1)}")
        failed = []
        for name in options.names:
            try:
                trains = {who: build(name) for who, build in CONTENDERS.items()}
                first, *_ = (seconds_of(train, 1) for train in trains.values())
                say(row(name, trains, first, options.rounds, options.seconds))
            except Exception as error:  # time on a GPU is scarce, so the other rows go on
                traceback.print_exc()
                say(f"| {name} | failed: {type(error).__name__} |")
                failed.append(name)
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
