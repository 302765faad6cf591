"""Training on a cluster: python -m benchmarks.cluster [lenet exchange ways]

lenet     LeNet-5 at a global batch of 1,024, on two single-threaded workers against one
exchange  what a step's exchange costs, against the number of parameters
ways      the processor time of one round trip, in each of the ways that Dask offers
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from distributed import Client, LocalCluster

import nbtensor as nbt
from benchmarks.lenet import lenet as make_lenet
from nbtensor import nn, optim

GOAL = 1.4
ROUNDS = 5

# A benchmark starts confined to one core, and its workers would inherit that.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, range(os.cpu_count() or 1))


@contextmanager
def cluster_of(workers: int) -> Iterator[Client]:
    """On loopback, with Dask's own settings. The scheduler shares the client's process."""
    web = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": web}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, **local) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def processor_times(client: Client) -> np.ndarray:
    """Of this process, and of the mean worker."""
    return np.array([time.process_time(), np.mean([*client.run(time.process_time).values()])])


def timed(model: nn.Module, data: Any, steps: int, **options: Any) -> tuple[nbt.Run, np.ndarray]:
    """The run, and a step's wall time and `processor_times`, once it is under way."""
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    settings = {"threads": 1, "live": False, "background": True, "pace": 1e9, "steps": 10**6}
    run = nbt.fit(model, data, optimizer=optimizer, compile=True, **settings, **options)
    client = options.get("cluster")

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), *(processor_times(client) if client else (0, 0))])

    run.step(4, wait=True)
    start = clocks()
    run.step(steps, wait=True)
    spent = (clocks() - start) / steps
    run.stop(wait=True)
    return run.wait(), spent


def lenet() -> None:
    random = np.random.default_rng(0)
    data = random.random((8192, 1, 28, 28), np.float32), random.integers(0, 10, 8192)
    with cluster_of(1) as one, cluster_of(2) as two:
        clients = {"no cluster": None, "one worker": one, "two workers": two}
        times: dict[str, list[float]] = {name: [] for name in clients}
        losses = {}
        for _ in range(ROUNDS):  # in turns, so that a busy moment hits them alike
            for name, client in clients.items():
                nbt.random.seed(0)
                options = {"loss": nn.cross_entropy, "batch_size": 1024, "cluster": client}
                run, spent = timed(make_lenet(), data, 40, **options)
                times[name].append(spent[0])
                losses[name] = run.history["loss"][-1]
    step = {name: statistics.median(values) for name, values in times.items()}
    for name, seconds in step.items():
        print(f"LeNet-5, {name}: {seconds * 1e3:.1f} ms a step, last loss {losses[name]:.5f}")
    one_worker, alone = (step[name] / step["two workers"] for name in ("one worker", "no cluster"))
    print(f"Two workers against one: {one_worker:.2f}x (goal {GOAL}x); against none: {alone:.2f}x")


def exchange() -> None:
    """The batch is so small that nearly all of a step is its exchange and its update."""
    print("Parameters  Step, ms  Exchange, ms  Client CPU, ms  Worker CPU, ms  (two workers)")
    with cluster_of(2) as client:
        for width, steps in ((32, 300), (256, 300), (1024, 60), (3200, 10)):
            rows = np.random.default_rng(0).normal(size=(4, width)).astype(np.float32)
            model, options = nn.Linear(width, width, bias=False), {"loss": nn.mse_loss}
            run, spent = timed(model, (rows, rows), steps, cluster=client, **options)
            waiting = min(worker.waiting for worker in run.workers)
            step, here, there = spent * 1e3
            print(f"{width**2:10,}{step:10.2f}{waiting * 1e3:14.2f}{here:16.2f}{there:16.2f}")


class Echo:
    def echo(self, value: Any) -> Any:
        return value


def ways() -> None:
    weights, echo = np.zeros(61_706, np.float32), Echo().echo
    print("Processor time to send LeNet-5's weights to two workers and back:")
    with cluster_of(2) as client, client.as_current():
        workers = list(client.nthreads())
        futures = [client.submit(Echo, actor=True, workers=[worker]) for worker in workers]
        actors = client.gather(futures)
        for actor in actors:
            actor._client = client  # it would look for a default client

        def by_actors(direct: bool) -> None:
            client.direct_to_workers = direct
            for reply in [actor.echo(weights) for actor in actors]:
                reply.result()

        trips: dict[str, Callable[[], object]] = {
            "tasks": lambda: client.gather(
                [client.submit(echo, weights, workers=[w], pure=False) for w in workers]
            ),
            "client.run": lambda: client.run(echo, weights),
            "actors, through the scheduler": lambda: by_actors(False),
            "actors, directly": lambda: by_actors(True),
        }
        for name, trip in trips.items():
            trip()
            start = processor_times(client)
            for _ in range(100):
                trip()
            here, there = (processor_times(client) - start) * 10
            print(f"  {name}: {here + 2 * there:.1f} ms in all")


def main() -> None:
    parts = {"lenet": lenet, "exchange": exchange, "ways": ways}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
