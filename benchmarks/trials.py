"""A sweep on two single-threaded worker processes against one.

Usage: python -m benchmarks.trials [STEPS]
"""

import statistics
import sys
import time
from contextlib import nullcontext
from typing import Any

import numpy as np

import nbtensor as nbt
from benchmarks.cluster import cluster_of  # it also lets this process and its workers use all cores
from nbtensor import nn, optim

GOAL = 1.6
ROUNDS = 3
GRID = {"lr": [0.003, 0.01, 0.03, 0.1], "momentum": [0.0, 0.5, 0.9]}
STEPS = 10_000  # in a trial, unless the command line says otherwise


def main() -> None:
    length = int(sys.argv[1]) if sys.argv[1:] else STEPS
    random = np.random.default_rng(0)
    X = random.normal(size=(8192, 256)).astype(np.float32)
    y = (X @ random.normal(size=(256, 10))).argmax(1)

    def train(lr: float, momentum: float, steps: int = length) -> None:
        model = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
        optimizer = optim.SGD(model.parameters(), lr=lr, momentum=momentum)
        settings: dict[str, Any] = {"steps": steps, "batch_size": 64, "threads": 1}
        nbt.fit(model, (X, y), loss=nn.cross_entropy, optimizer=optimizer, compile=True, **settings)

    counts = {"no cluster": 0, "one worker": 1, "two workers": 2}
    times: dict[str, list[float]] = {name: [] for name in counts}
    histories = []
    for _ in range(ROUNDS):  # in turns, so that a busy moment hits them alike
        for name, workers in counts.items():
            # One cluster at a time: even an idle one would take its share of the two cores.
            with cluster_of(workers) if workers else nullcontext() as client:
                # Each process imports and compiles once.
                nbt.sweep(train, GRID | {"steps": [2]}, cluster=client, live=False)
                start = time.perf_counter()
                results = nbt.sweep(train, GRID, cluster=client, live=False)
                times[name].append(time.perf_counter() - start)
                empty = nbt.sweep(lambda n: n, {"n": range(200)}, cluster=client, live=False)
            histories.append([trial.history for trial in results])
            if len(results.ranked()) != len(results) or histories[-1] != histories[0]:
                raise SystemExit(f"With {name} the results differ: {results}")

    seconds = {name: statistics.median(values) for name, values in times.items()}
    for name, value in seconds.items():
        print(f"{len(results)} trials, {name}: {value:.2f} s")
    one_worker, alone = (seconds[n] / seconds["two workers"] for n in ("one worker", "no cluster"))
    print(f"Two workers against one: {one_worker:.2f}x (goal {GOAL}x); against none: {alone:.2f}x")
    print(f"A trial that does nothing: {1e3 * empty.seconds / len(empty):.1f} ms")


if __name__ == "__main__":
    main()
