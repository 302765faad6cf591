"""A training step of W3 through `Session.run`, beside eager code, PyTorch and JAX in the same run.

Usage: python -m benchmarks.sessions
"""

from importlib.util import find_spec

import nbtensor as nbt
from benchmarks.eager import eager_loop
from benchmarks.models import build
from benchmarks.timing import Job, best_times
from benchmarks.workloads import WORKLOADS, Workload


def session_loop(workload: Workload, compile: bool) -> Job:
    model, loss_of, optimizer = build(workload)
    xs, ys = workload.batches()
    with nbt.Graph() as g:
        x = g.placeholder("x", (None, *xs[0].shape[1:]), xs[0].dtype)
        y = g.placeholder("y", (None, *ys[0].shape[1:]), ys[0].dtype)
        loss = loss_of(model(x), y)
        step = optimizer.minimize(loss)
    session = nbt.Session(g, compile=compile)

    def run() -> None:
        for inputs, targets in zip(xs, ys, strict=True):
            session.run([loss, step], feed={x: inputs, y: targets})

    return run


def main() -> None:
    workload = WORKLOADS["W3"]
    jobs = {
        "Session.run": session_loop(workload, True),
        "Session.run, compile=False": session_loop(workload, False),
        "eager": eager_loop(workload),
    }
    if find_spec("torch"):
        from benchmarks.peers import jax_jit, torch_eager

        jobs |= {"PyTorch, eager": torch_eager(workload).run, "JAX, jit": jax_jit(workload).run}
    steps = len(workload.batches()[0])
    for name, seconds in zip(jobs, best_times(*jobs.values(), rounds=7), strict=True):
        print(f"{name:<28}{seconds / steps * 1e6:>8.1f} µs a step")


if __name__ == "__main__":
    main()
