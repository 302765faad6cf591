"""Eager speed and memory, beside PyTorch in the same run.

Usage: python -m benchmarks.eager [import] [growth] [memory] [add] [steps]

Times are process time on one core: the best of several rounds, in which the contenders take turns.
"""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import nbtensor as nbt
from benchmarks.models import build
from benchmarks.timing import Job, best_times
from benchmarks.workloads import WORKLOADS, Workload


def row(name: str, ours: float, other: float, unit: str, target: float) -> str:
    verdict = "met" if ours <= target * other else "MISSED"
    return (
        f"{name:<36}{ours:>10.2f}{other:>10.2f} {unit:<3}"
        f"{ours / other:>6.2f}x  (at most {target}x: {verdict})"
    )


def eager_loop(workload: Workload) -> Job:
    """One pass over the batches, written as a user would write it."""
    model, loss_of, optimizer = build(workload)
    batches = [(nbt.tensor(x), nbt.tensor(y)) for x, y in zip(*workload.batches(), strict=True)]

    def run() -> float:
        for x, y in batches:
            with nbt.record():
                loss = loss_of(model(x), y)
            loss.backward()
            optimizer.step()
        return float(loss)

    return run


def training_steps() -> Iterator[str]:
    from benchmarks.peers import torch_eager

    yield "nbtensor, then PyTorch eager"
    # Short passes, so that some escape whatever else the machine is doing.
    targets = {"W1": 1, "W2": 1, "W3": 1, "W4": 1.5, "W5": 2.5, "W6": 2.5}
    for name, target in targets.items():
        steps, rounds = (32, 100) if target == 1 else (8, 15)
        workload = replace(WORKLOADS[name], steps=steps)
        times = best_times(eager_loop(workload), torch_eager(workload).run, rounds=rounds)
        ours, theirs = (seconds / steps * 1e6 for seconds in times)
        yield row(f"  a step of {name}", ours, theirs, "µs", target)


def small_add(count: int = 2_000) -> Iterator[str]:
    import torch

    x, y = nbt.ones((3, 2)), nbt.ones((3, 2))
    x.attach_grad()
    y.attach_grad()
    p, q = torch.ones(3, 2, requires_grad=True), torch.ones(3, 2, requires_grad=True)

    def in_nbtensor() -> None:
        with nbt.record():
            for _ in range(count):
                x + y

    def in_pytorch() -> None:
        for _ in range(count):
            p + q

    yield "nbtensor, then PyTorch"
    ours, theirs = (t / count * 1e6 for t in best_times(in_nbtensor, in_pytorch, rounds=300))
    yield row("  a recorded 3x2 add", ours, theirs, "µs", 1)


def importing() -> Iterator[str]:
    # Both are timed as they are installed: with their bytecode cached, by the first round.
    cache = tempfile.TemporaryDirectory()
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache.name}

    def seconds(module: str) -> float:
        code = f"from time import process_time as now; t = now(); import {module}; print(now() - t)"
        return float(subprocess.check_output([sys.executable, "-c", code], env=environment))

    yield "nbtensor, then NumPy"
    with cache:
        ours, numpy = np.min([(seconds("nbtensor"), seconds("numpy")) for _ in range(25)], axis=0)
    yield row("  import", ours * 1e3, numpy * 1e3, "ms", 1.5)


def long_training() -> Iterator[str]:
    run = eager_loop(replace(WORKLOADS["W3"], steps=1_000))
    tracemalloc.start()
    held = []
    for _ in range(100):
        run()
        held.append(tracemalloc.get_traced_memory()[0] / 1e3)
    tracemalloc.stop()
    yield "After 100,000 steps of W3, then after 10,000"
    yield row("  memory that the loop holds", held[99], held[9], "kB", 1.1)


def chain(ops: int) -> None:
    x = nbt.ones((3, 2))
    x.attach_grad()
    with nbt.record():
        y = x
        for _ in range(ops // 2):
            y = nbt.tanh(y * x)
    y.backward()


def filling(rows: int) -> None:
    w = nbt.ones(32)
    w.attach_grad()
    with nbt.record():
        h = nbt.ones((rows, 32))
        for t in range(1, rows):
            h[t] = h[t - 1] * w
    h.backward()


def stacking(rows: int) -> None:
    x = nbt.ones((rows, 32))
    x.attach_grad()
    with nbt.record():
        y = nbt.stack([2 * row for row in x])
    y.backward()


def peak_bytes(job: Job) -> int:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth() -> Iterator[str]:
    # Quadratic growth would show as 10x. The larger graph no longer fits in the processor's cache.
    yield "Recording, backward and freeing: at 100,000, then at 10,000"
    for name, job in {"op": chain, "row filled": filling, "row stacked": stacking}.items():
        large, small = partial(job, 100_000), partial(job, 10_000)
        times = best_times(large, small, rounds=3)
        yield row(f"  time for each {name}", times[0] * 10, times[1] * 100, "µs", 2)
        sizes = peak_bytes(large) / 1e8, peak_bytes(small) / 1e7
        yield row(f"  peak memory for each {name}", *sizes, "kB", 1.25)


# Those that need no PyTorch come first, as its objects would weigh on the garbage collector.
SECTIONS = {
    "import": importing,
    "growth": growth,
    "memory": long_training,
    "add": small_add,
    "steps": training_steps,
}


def main(names: list[str]) -> None:
    if not set(names) <= set(SECTIONS):
        sys.exit(__doc__)
    for name, section in SECTIONS.items():
        if name in names or not names:
            for line in section():
                print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
