"""`nbt.fit` on PyTorch's models: python -m benchmarks.pytorch [R1 ... W2 W3] [--losses]

Each model is trained three ways, in turns: written in PyTorch and given to `fit`, written in our
layers, and by PyTorch's own loop. Times are CPU time, and the shortest of the rounds. That of a
step is taken inside a call, once it is under way. A call for one step has a column of its own.
With --losses it compares ten steps with PyTorch's instead.
"""

import argparse
import copy
import gc
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import nbtensor as nbt
from benchmarks import THREADS, models, torch_models
from benchmarks.real_models import REAL_MODELS
from benchmarks.timing import best_times
from benchmarks.workloads import WORKLOADS

NAMES = [*REAL_MODELS, "W2", "W3"]
STEPS = 10


class Setup(NamedTuple):
    model: Any
    loss: Callable[..., Any]
    optimizer: Any


def setup(name: str, library: Any) -> Setup:
    if name in WORKLOADS:
        return Setup(*(models if library is nbt else torch_models).build(WORKLOADS[name]))
    model = REAL_MODELS[name].model(library)
    options = {} if library is nbt else {"fused": True}
    optimizer = library.optim.AdamW(model.parameters(), **options)
    return Setup(model, REAL_MODELS[name].loss(library), optimizer)


def data_of(name: str) -> tuple[tuple[Any, ...], int]:
    """An epoch as PyTorch's tensors, and the rows in a batch."""
    if name in WORKLOADS:
        arrays = tuple(part.reshape(-1, *part.shape[2:]) for part in WORKLOADS[name].batches())
        return tuple(map(torch.from_numpy, arrays)), WORKLOADS[name].batch
    return tuple(map(torch.from_numpy, REAL_MODELS[name].data())), REAL_MODELS[name].batch


def fit(parts: Setup, data: Any, batch: int, **more: Any) -> nbt.Run:
    options = {"batch_size": batch, "shuffle": False, "compile": True, "threads": THREADS}
    return nbt.fit(
        parts.model,
        data,
        loss=parts.loss,
        optimizer=parts.optimizer,
        live=False,
        **options,
        **more,
    )


def plain_loop(parts: Setup, data: Any, batch: int, steps: int) -> list[Any]:
    batches, losses = list(zip(*(column.split(batch) for column in data), strict=True)), []
    for step in range(steps):
        x, y = batches[step % len(batches)]
        parts.optimizer.zero_grad()
        losses.append(loss := parts.loss(parts.model(x), y))
        loss.backward()
        parts.optimizer.step()
    return losses


def step_time(train: Callable[..., nbt.Run], count: int) -> float:
    """Between the first two of a run's evaluations. What a call costs besides varies too much."""
    times = []

    def note(run: nbt.Run) -> None:
        times.append(time.process_time())
        if len(times) == 2:
            run.stop()

    first, second = train(steps=50 * count, on_evaluation=note).evaluated_at[:2]
    return (times[1] - times[0]) / (second - first)


def speeds(name: str, rounds: int, seconds: float) -> str:
    data, batch = data_of(name)
    translated, ours, theirs = setup(name, torch), setup(name, nbt), setup(name, torch)
    arrays, its_data = tuple(column.numpy() for column in data), data
    if data[0].ndim == 4:  # the order in which PyTorch convolves fastest
        theirs.model.to(memory_format=torch.channels_last)
        its_data = data[0].contiguous(memory_format=torch.channels_last), data[1]
    trainers = [
        partial(fit, translated, data, batch),
        partial(fit, ours, arrays, batch),
        partial(plain_loop, theirs, its_data, batch),
    ]
    (first,) = best_times(partial(trainers[0], steps=1), rounds=1)
    for train in trainers[1:]:
        train(steps=1)
    gc.freeze()  # a collection among PyTorch's objects takes as long as a round
    steps, took = 1, 0.0
    while took < seconds / 4:
        (took,) = best_times(partial(trainers[2], steps=(steps := 2 * steps)), rounds=1)
    its_count = max(math.ceil(steps * seconds / took), 3)
    count, found = its_count * (10 if name in WORKLOADS else 1), []
    for _ in range(rounds):
        (plain,) = best_times(partial(trainers[2], steps=its_count), rounds=1)
        found.append([*(step_time(train, count) for train in trainers[:2]), plain / its_count])
    each = [1e3 * min(column) for column in zip(*found, strict=True)]
    later = best_times(*(partial(train, steps=1) for train in trainers[:2]), rounds=1)
    cells = [*(f"{ms:.3g}" for ms in each), *(f"{ms / each[0]:.2f}x" for ms in each[1:])]
    return " | ".join([*cells, f"{first:.1f}", f"{later[0]:.2f} ({later[1]:.2f})"])


def largest_error(name: str) -> str:
    """Of the loss over ten steps, as a share of PyTorch's."""
    (data, batch), parts = data_of(name), setup(name, torch)
    for layer in parts.model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    reordered = copy.deepcopy(parts._replace(optimizer=None))
    reordered.model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(reordered.model.parameters(), fused=True)
    expected = [x.item() for x in plain_loop(copy.deepcopy(parts), data, batch, STEPS)]
    found = [fit(parts, data, batch, steps=STEPS).history["loss"]]
    if data[0].ndim == 4:  # how far rounding alone takes PyTorch from itself
        losses = plain_loop(reordered._replace(optimizer=optimizer), data, batch, STEPS)
        found.append([x.item() for x in losses])
    errors = [max(abs(a / b - 1) for a, b in zip(x, expected, strict=True)) for x in found]
    return " | ".join([*(f"{error:.0e}" for error in errors), ""][:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"from {', '.join(NAMES)}; all by default")
    parser.add_argument("--losses", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.8, help="of a round in PyTorch")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no model {', '.join(sorted(unknown))}")
    headings = ["Translated, ms", "Our layers, ms", "PyTorch, ms", "Against our layers"]
    headings += ["Against PyTorch", "First call, s", "Later call, s (our layers)"]
    measure = partial(speeds, rounds=options.rounds, seconds=options.seconds)
    if options.losses:
        headings = ["Largest error of the loss", "PyTorch's own, with channels last"]
        measure = partial(largest_error)
    print(f"| | {' | '.join(headings)} |\n|---{'|--:' * len(headings)}|")
    for name in options.names or NAMES:
        torch.manual_seed(0)
        print(f"| {name} | {measure(name)} |", flush=True)


if __name__ == "__main__":
    main()
