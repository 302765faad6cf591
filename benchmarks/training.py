"""`nbt.fit` against PyTorch and JAX: python -m benchmarks.training [W1 W2 ...]

The contenders take turns, so that a busy spell on the machine hits them all. Each figure is the
shortest of the rounds, by the wall clock. Ours is a whole warm call of `fit`, with its checks of
the data, its tracing and its history, on the same batches in the same order as the peers'.
"""

import argparse
import math
import platform
import time
from importlib.metadata import version
from pathlib import Path

import nbtensor as nbt
from benchmarks import THREADS
from benchmarks.models import build
from benchmarks.peers import PEERS, Contender
from benchmarks.workloads import WORKLOADS, Workload

OURS, JIT = "nbtensor `fit`", "nbtensor `jit`, called for each step"
ALONE = "nbtensor `fit`, one thread"
ROUND_SECONDS = 1.0


def ours(workload: Workload, threads: int) -> tuple[Contender, int]:
    """The contender, and how many passes over the batches it makes in one call."""
    model, loss, optimizer = build(workload)
    data = tuple(part.reshape(-1, *part.shape[2:]) for part in workload.batches())

    def fit(epochs: int) -> nbt.Run:
        options = {"batch_size": workload.batch, "shuffle": False, "compile": True, "live": False}
        return nbt.fit(
            model, data, loss=loss, optimizer=optimizer, epochs=epochs, threads=threads, **options
        )

    first = fit(1)
    epochs = math.ceil(ROUND_SECONDS / fit(1).seconds)
    return Contender(lambda: fit(epochs).history["loss"][-1], first.compile_seconds), epochs


def ours_step_by_step(workload: Workload) -> Contender:
    model, loss_of, optimizer = build(workload)
    batches = [(nbt.tensor(x), nbt.tensor(y)) for x, y in zip(*workload.batches(), strict=True)]

    @nbt.jit(threads=THREADS, strict=True)
    def step(x: nbt.Tensor, y: nbt.Tensor) -> nbt.Tensor:
        with nbt.record():
            loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    def run() -> float:
        for x, y in batches:
            loss = step(x, y)
        return float(loss)

    start = time.perf_counter()
    step(*batches[0])
    return Contender(run, time.perf_counter() - start)


def measure(workload: Workload, rounds: int) -> dict[str, tuple[float, float]]:
    """Seconds for a step, and for compiling, by contender."""
    contenders = {name: make(workload) for name, make in PEERS.items()}
    epochs = {}
    for name, threads in [(OURS, THREADS), (ALONE, 1)][: 1 + (THREADS > 1)]:
        contenders[name], epochs[name] = ours(workload, threads)
    contenders[JIT] = ours_step_by_step(workload)
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds + 1):  # the first warms up, and is never the shortest
        for name, contender in contenders.items():
            start = time.perf_counter()
            loss = contender.run()
            steps = workload.steps * epochs.get(name, 1)
            best[name] = min(best[name], (time.perf_counter() - start) / steps)
            if not math.isfinite(loss):
                raise SystemExit(f"{name} reached a loss of {loss} on {workload.name}.")
    return {name: (best[name], contenders[name].compile_seconds) for name in contenders}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()


def report(results: dict[str, dict[str, tuple[float, float]]]) -> None:
    def row(title: str, cells: list[str]) -> None:
        print(f"| {title} | {' | '.join(cells)} |")

    def cell(step: float, compiling: float) -> str:
        micro = f"{step * 1e6:,.0f}" if step >= 1e-4 else f"{step * 1e6:.3g}"
        return f"{micro} ({compiling:.2f})" if compiling else micro

    packages = ("nbtensor", "numpy", "llvmlite", "torch", "jax")
    print(f"{processor()}, threads: {THREADS}; Python {platform.python_version()}, ", end="")
    print(", ".join(f"{name} {version(name)}" for name in packages), end="\n\n")
    row("µs a step (seconds to compile)", list(results))
    print("|---" + "|--:" * len(results) + "|")
    for name in next(iter(results.values())):
        row(name, [cell(*times[name]) for times in results.values()])
    for name, title, start in (
        (OURS, "`fit` against PyTorch", "PyTorch"),
        (OURS, "`fit` against the faster JAX row", "JAX"),
        (JIT, "`jit` against JAX jit", "JAX jit"),
        *[(OURS, "`fit` against itself on one thread", ALONE)] * (THREADS > 1),
    ):
        leads = [
            min(step for peer, (step, _) in times.items() if peer.startswith(start))
            / times[name][0]
            for times in results.values()
        ]
        row(title, [f"{lead:.3g}x" for lead in leads])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(sorted(unknown))}")
    names = options.workloads or list(WORKLOADS)
    report({name: measure(WORKLOADS[name], options.rounds) for name in names})


if __name__ == "__main__":
    main()
