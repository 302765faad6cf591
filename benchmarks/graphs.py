"""The graph explorer against its budgets.

Usage: python -m benchmarks.graphs

A time is the process time, on one core, to read a recorded graph, lay it out, and write both the
static picture and the widget's first view: the best of a few rounds. Recording is timed apart.
"""

import gc
import json
import sys
import time
from collections.abc import Callable

import nbtensor as nbt
from nbtensor import nn

POINTS_PER_PIXEL = 0.75


def mlp() -> nbt.Tensor:
    sizes = [(112, 64), (64, 64), (64, 32)]
    hidden = (layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU()))
    model, x = nn.Sequential(*hidden, nn.Linear(32, 10)), nbt.random.normal(0, 1, shape=(64, 112))
    with nbt.record(keep=True):
        return nn.cross_entropy(model(x), nbt.arange(64) % 10)


def rnn() -> nbt.Tensor:
    read, recall, head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 1)
    x, h = nbt.random.normal(0, 1, shape=(200, 32, 8)), nbt.zeros((32, 16))
    with nbt.record(keep=True):
        for t in range(200):
            h = nbt.tanh(read(x[t]) + recall(h))
        return (head(h) ** 2).mean()


def long_loop() -> nbt.Tensor:
    w, h = nn.Parameter(nbt.tensor(0.9)), nbt.tensor(1.0)
    with nbt.record():
        for _ in range(33_334):
            h = nbt.tanh(h * w + w)
    return h


def no_loop() -> nbt.Tensor:
    """A tree of additions, in which there is no loop to roll up."""

    def total(count: int) -> nbt.Tensor:
        return x if count == 1 else total(count // 2) + total(count - count // 2)

    x = nn.Parameter(nbt.ones(4))
    with nbt.record():
        return total(100_001)


def show(y: nbt.Tensor) -> dict[str, float]:
    gc.collect()  # of the round before
    start = time.process_time()
    view = nbt.show_graph(y)
    picture = view._repr_mimebundle_()["text/html"]
    opening = view._explorer.opening()
    seconds = time.process_time() - start
    first = view._explorer.first
    return {
        "s": seconds,
        "kB saved": len((picture + repr(view)).encode()) / 1000,
        "kB with the widget's data": len((picture + json.dumps(opening)).encode()) / 1000,
        "boxes": len(first.outline.boxes),
        "pt wide": first.drawing.width * POINTS_PER_PIXEL,
    }


CASES: list[tuple[str, Callable[[], nbt.Tensor], int, dict[str, float]]] = [
    ("4-layer MLP", mlp, 5, {"s": 0.2, "kB saved": 40, "kB with the widget's data": 40}),
    ("200-step RNN", rnn, 5, {"s": 1, "boxes": 30, "pt wide": 1200}),
    ("100,000 ops in a loop", long_loop, 2, {"s": 5}),
    ("100,000 ops, no loop", no_loop, 2, {"s": 5}),
]


def main() -> int:
    start = time.process_time()
    show(nbt.ones(1))
    print(f"{'first use, with imports':<24}{time.process_time() - start:>8.3g} s")
    missed = 0
    for name, build, rounds, budgets in CASES:
        start = time.process_time()
        y = build()
        y.backward()
        print(f"{name:<24}{time.process_time() - start:>8.3g} s to record and differentiate")
        best = min((show(y) for _ in range(rounds)), key=lambda found: found["s"])
        for unit, budget in budgets.items():
            verdict = "met" if best[unit] <= budget else "MISSED"
            missed += verdict != "met"
            print(f"{'':<24}{best[unit]:>8.3g} {unit:<27}(at most {budget:,}: {verdict})")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
