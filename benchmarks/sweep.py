"""The compiler beyond the named workloads: python -m benchmarks.sweep [--models N] [--seed S]

Random models are trained compiled and eagerly, and large matrix products are timed beside NumPy's.
Each figure is the best of three rounds by the wall clock, without compiling.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

import nbtensor as nbt
from benchmarks import THREADS
from benchmarks.random_models import size
from nbtensor import nn, optim

BENDS = [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Softplus]
RULES = [optim.SGD, optim.Adam, optim.AdamW, optim.RMSProp, optim.Adagrad]
PRODUCTS = [(512, 512, 512), (1024, 1024, 1024), (2048, 2048, 2048), (4096, 256, 1024)]
Model = tuple[str, nn.Module, tuple[int, ...], int]  # its name, one sample's shape, its outputs


class Gated(nn.Module):
    """A user's own block: no layer of the library looks like it."""

    def __init__(self, width: int) -> None:
        self.both, self.back = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.gain = nn.Parameter(nbt.ones(width))

    def forward(self, x: nbt.Tensor) -> nbt.Tensor:
        z = self.both(x * self.gain / nbt.sqrt((x**2).mean(-1, keepdims=True) + 1e-5))
        return x + self.back(nbt.tanh(z[:, : x.shape[1]]) * nn.sigmoid(z[:, x.shape[1] :]))


def dense(choice: random.Random) -> Model:
    widths = [size(choice, 2, 700) for _ in range(choice.randint(2, 6))]
    model, extra = nn.Sequential(), choice.choice([None, nn.LayerNorm, lambda _: nn.Dropout(0.1)])
    for inputs, outputs in pairwise(widths):
        model.extend([nn.Linear(inputs, outputs), choice.choice(BENDS)()])
        model.extend([extra(outputs)] if extra else [])
    return f"dense {'-'.join(map(str, widths))}", model, (widths[0],), widths[-1]


def gated(choice: random.Random) -> Model:
    width, depth = size(choice, 4, 300), choice.randint(1, 4)
    return (
        f"own {depth} x {width}",
        nn.Sequential(*(Gated(width) for _ in range(depth))),
        (width,),
        width,
    )


def convolutional(choice: random.Random) -> Model:
    channels = [choice.choice([1, 3]), *(size(choice, 4, 48) for _ in range(choice.randint(1, 3)))]
    side, kernel, model = choice.randint(8, 32), choice.choice([3, 5]), nn.Sequential()
    for inputs, outputs in pairwise(channels):
        stride = choice.choice([1, 2])
        model.append(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2))
        model.extend([nn.BatchNorm2d(outputs)] if choice.random() < 0.4 else [])
        model.append(choice.choice(BENDS)())
        model.extend([choice.choice([nn.MaxPool2d, nn.AvgPool2d])(2)] if stride == 1 else [])
    model.append(lambda x: x.mean((2, 3)))
    name = f"conv {'-'.join(map(str, channels))} on {side}²"
    return name, model, (channels[0], side, side), channels[-1]


def recurrent(choice: random.Random) -> Model:
    kind, length = choice.choice([nn.RNN, nn.GRU, nn.LSTM]), size(choice, 4, 40)
    inputs, hidden = size(choice, 2, 64), size(choice, 8, 160)
    model = nn.Sequential(kind(inputs, hidden, batch_first=True), lambda result: result[0][:, -1])
    return f"{kind.__name__} {hidden} x {length}", model, (length, inputs), hidden


def attending(choice: random.Random) -> Model:
    heads, length = choice.choice([1, 2, 4]), size(choice, 6, 70)
    width = heads * size(choice, 6, 32)
    block = nn.TransformerEncoderLayer(width, heads, 3 * width, batch_first=True)
    return (
        f"attention {width} x {length}",
        nn.Sequential(block, lambda x: x.mean(1)),
        (length, width),
        width,
    )


def best_time(job: Callable[[], Any]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def compare(make: Callable[[random.Random], Model], choice: random.Random) -> float:
    """Print a row for one random model, and return how many times faster it trains compiled."""
    name, model, shape, width = make(choice)
    batch = size(choice, 2, 512 if make in (dense, gated) else 64)
    model.append(nn.Linear(width, 10))
    optimizer = choice.choice(RULES)(model.parameters(), 1e-3)
    rng = np.random.default_rng(0)
    data = rng.normal(size=(8 * batch, *shape)).astype(np.float32), rng.integers(0, 10, 8 * batch)

    def fit(compile: bool, steps: int) -> nbt.Run:
        options = {"batch_size": batch, "compile": compile, "threads": THREADS, "live": False}
        return nbt.fit(
            model, data, loss=nn.cross_entropy, optimizer=optimizer, steps=steps, **options
        )

    first = fit(True, 8)
    steps = {compile: max(8, int(0.15 * 8 / fit(compile, 8).seconds)) for compile in (True, False)}
    ours, eager = (min(fit(c, n).seconds / n for _ in range(3)) for c, n in steps.items())
    fallbacks = ", ".join(nbt.explain(first).fallbacks) or "none"
    print(
        f"| {name} | {batch} | {type(optimizer).__name__} | {eager * 1e6:,.0f} | {ours * 1e6:,.1f} "
        f"| {eager / ours:.1f}x | {first.compile_seconds:.1f} | {fallbacks} |",
        flush=True,
    )
    return eager / ours


def products() -> None:
    print("\n| Product, GFLOP/s | NumPy | `jit` |\n|---|--:|--:|")
    product = nbt.jit(nbt.matmul, threads=THREADS, strict=True)
    for m, k, n in PRODUCTS:
        a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
        x, y = nbt.tensor(a), nbt.tensor(b)
        jobs = (lambda a=a, b=b: a @ b, lambda x=x, y=y: product(x, y))
        times = np.min([[best_time(job) for job in jobs] for _ in range(3)], axis=0)
        print(f"| {m} x {k} x {n} | {' | '.join(f'{2e-9 * m * k * n / t:.0f}' for t in times)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    nbt.random.seed(options.seed)
    choice, kinds = random.Random(options.seed), [dense, convolutional, gated, recurrent, attending]
    if options.models:
        print("| Model | Batch | Rule | Eager, µs | Compiled, µs | Gain | Compile, s | On NumPy |")
        print("|---|--:|---|--:|--:|--:|--:|---|")
        gains = [compare(kinds[n % len(kinds)], choice) for n in range(options.models)]
        least, median, most = min(gains), statistics.median(gains), max(gains)
        print(f"\nGain: least {least:.1f}x, median {median:.1f}x, most {most:.0f}x")
    products()


if __name__ == "__main__":
    main()
