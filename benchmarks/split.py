"""A training step of a graph that is split over worker processes, beside the same in one process.

Usage: python -m benchmarks.split
"""

import timeit
from functools import partial

import numpy as np

import nbtensor as nbt
from benchmarks.cluster import cluster_of  # it also lets this process and its workers use all cores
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
    with cluster_of(2) as client:
        sessions = {
            "no cluster": nbt.Session(two_layers((0, 1)), threads=1),
            "one worker": nbt.Session(two_layers((0, 0)), threads=1, cluster=client),
            "two workers": nbt.Session(two_layers((0, 1)), threads=1, cluster=client),
        }
        for batch in (8, 1024):
            feed = {"x": np.random.default_rng(0).normal(size=(batch, WIDTH)).astype("float32")}
            jobs = [partial(session.run, "step", feed) for session in sessions.values()]
            # By the wall clock, as the work is done in other processes.
            rounds = [[timeit.timeit(job, number=1) for job in jobs] for _ in range(10)]
            for name, seconds in zip(sessions, np.min(rounds, 0), strict=True):
                print(f"batch {batch:<6}{name:<14}{seconds * 1e3:>8.1f} ms a step")
        for session in sessions.values():
            session.close()


if __name__ == "__main__":
    main()
