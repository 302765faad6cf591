"""A training step of a graph that is split over worker processes, beside the same in one process.

Usage: python -m benchmarks.split
"""

import logging
from functools import partial

import numpy as np
from distributed import Client

import nbtensor as nbt
from benchmarks.eager import best_times
from nbtensor import nn, optim

WIDTH = 1024


def two_layers(workers: tuple[int, int]) -> nbt.Graph:
    layers = [nn.Linear(WIDTH, WIDTH) for _ in workers]
    with nbt.Graph() as g:
        x = g.placeholder("x", (None, WIDTH))
        for worker, layer in zip(workers, layers, strict=True):
            with g.worker(worker):
                x = layer(x).tanh()
        weights = [weight for layer in layers for weight in layer.parameters()]
        optim.SGD(weights, lr=0.01).minimize((x * x).mean(), name="step")
    return g


def main() -> None:
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
    with Client(n_workers=2, threads_per_worker=1, **local) as client:
        sessions = {
            "no cluster": nbt.Session(two_layers((0, 1)), threads=1),
            "one worker": nbt.Session(two_layers((0, 0)), threads=1, cluster=client),
            "two workers": nbt.Session(two_layers((0, 1)), threads=1, cluster=client),
        }
        for batch in (8, 1024):
            feed = {"x": np.random.default_rng(0).normal(size=(batch, WIDTH)).astype("float32")}
            jobs = [partial(session.run, "step", feed) for session in sessions.values()]
            for name, seconds in zip(sessions, best_times(*jobs, rounds=10), strict=True):
                print(f"batch {batch:<6}{name:<14}{seconds * 1e3:>8.1f} ms a step")
        for session in sessions.values():
            session.close()


if __name__ == "__main__":
    main()
