"""A sweep on two single-threaded worker processes against one: python -m benchmarks.trials"""

import statistics
import time
from typing import Any

import numpy as np

import nbtensor as nbt
from benchmarks.cluster import cluster_of  # it also lets this process and its workers use all cores
from nbtensor import nn, optim

GOAL = 1.6
ROUNDS = 3
GRID = {"lr": [0.003, 0.01, 0.03, 0.1], "momentum": [0.0, 0.5, 0.9]}
STEPS = 2000


def main() -> None:
    random = np.random.default_rng(0)
    X = random.normal(size=(8192, 256)).astype(np.float32)
    y = (X @ random.normal(size=(256, 10))).argmax(1)

    def train(lr: float, momentum: float, steps: int = STEPS) -> None:
        model = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
        optimizer = optim.SGD(model.parameters(), lr=lr, momentum=momentum)
        settings: dict[str, Any] = {"steps": steps, "batch_size": 64, "threads": 1}
        nbt.fit(model, (X, y), loss=nn.cross_entropy, optimizer=optimizer, compile=True, **settings)

    with cluster_of(1) as one, cluster_of(2) as two:
        clients = {"no cluster": None, "one worker": one, "two workers": two}
        times: dict[str, list[float]] = {name: [] for name in clients}
        histories = []
        for client in clients.values():  # each process imports and compiles once
            nbt.sweep(train, GRID | {"steps": [2]}, cluster=client, live=False)
        for _ in range(ROUNDS):  # in turns, so that a busy moment hits them alike
            for name, client in clients.items():
                start = time.perf_counter()
                results = nbt.sweep(train, GRID, cluster=client, live=False)
                times[name].append(time.perf_counter() - start)
                histories.append([trial.history for trial in results])
                if len(results.ranked()) != len(results) or histories[-1] != histories[0]:
                    raise SystemExit(f"With {name} the results differ: {results}")
        empty = nbt.sweep(lambda n: n, {"n": range(200)}, cluster=two, live=False)

    seconds = {name: statistics.median(values) for name, values in times.items()}
    for name, value in seconds.items():
        print(f"{len(results)} trials, {name}: {value:.2f} s")
    one_worker, alone = (seconds[n] / seconds["two workers"] for n in ("one worker", "no cluster"))
    print(f"Two workers against one: {one_worker:.2f}x (goal {GOAL}x); against none: {alone:.2f}x")
    print(f"A trial that does nothing: {1e3 * empty.seconds / len(empty):.1f} ms")


if __name__ == "__main__":
    main()
