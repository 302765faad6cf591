"""Training against PyTorch and JAX: python -m benchmarks.training [R1 ... W1 ...]

The contenders take turns, in rounds of equal length, so that a busy spell on the machine hits them
all. A time is the median of the rounds, and a lead is the median of the ratios within each round.
Ours is a whole warm call of `fit`, with its checks of the data, its tracing and its history, on the
same batches as the peers'.
"""

import argparse
import gc
import platform
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import THREADS
from benchmarks.contenders import CONTENDERS, Problem, take_turns
from benchmarks.real_models import REAL_MODELS
from benchmarks.workloads import WORKLOADS

PROBLEMS: dict[str, Problem] = {**REAL_MODELS, **WORKLOADS}
USUAL = ["torch", "torch-compile", "jax-jit", "jax-scan", "fit", "jit"]
# Each lead is over the faster of its rivals.
LEADS = [
    ("`fit` against PyTorch", "fit", ["torch"]),
    ("`fit` against `torch.compile`", "fit", ["torch-compile"]),
    ("`fit` against the faster JAX row", "fit", ["jax-jit", "jax-scan"]),
    ("`fit` against itself on one thread", "fit", ["fit-one-thread"]),
    ("bfloat16 against PyTorch's autocast", "fit-bfloat16", ["torch-bfloat16"]),
    ("bfloat16 against float32", "fit-bfloat16", ["fit"]),
    ("`jit` against `fit`", "jit", ["fit"]),
    ("`jit` against JAX jit", "jit", ["jax-jit"]),
    ("Eager against PyTorch", "eager", ["torch"]),
]
_STATUS = Path("/proc/self/status")


class Result(NamedTuple):
    times: list[float]  # seconds a step, in each round
    compile_seconds: float


def measure(
    problem: Problem, names: Sequence[str], rounds: int, seconds: float, fewest: int = 1
) -> dict[str, Result]:
    trainers = {name: CONTENDERS[name].make(problem) for name in names}
    gc.collect()
    gc.freeze()  # a collection among one library's objects would be charged to another
    times = take_turns(trainers, rounds, seconds, fewest)
    gc.unfreeze()
    return {name: Result(times[name], trainers[name].compile_seconds) for name in names}


def lead(ours: Result, rivals: Sequence[Result]) -> float:
    return min(
        median(theirs / own for theirs, own in zip(rival.times, ours.times, strict=True))
        for rival in rivals
    )


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", _STATUS.read_text())[0]) * 1024 / 1e6


def _growth(model: str, contender: str) -> float:
    CONTENDERS[contender].make(WORKLOADS["W3"])  # libraries load much of their code on first use
    Path("/proc/self/clear_refs").write_text("5")  # the peak so far is forgotten
    before, trainer = _megabytes("VmRSS"), CONTENDERS[contender].make(PROBLEMS[model])
    trainer.train(3 * trainer.unit)
    return _megabytes("VmHWM") - before


def peak_memory(model: str, contender: str) -> float:
    """The most megabytes that training adds to a new process, which has loaded the library."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_growth, model, contender).result()


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()


def _table(title: str, columns: Sequence[str], rows: dict[str, Callable[[str], str]]) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    for name, cell in rows.items():
        if any(cells := list(map(cell, columns))):
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def report(results: dict[str, dict[str, Result]], unit: str, scale: float) -> None:
    def time(name: str, model: str) -> str:
        if (result := results[model].get(name)) is None:
            return ""
        step = median(result.times) * scale
        text = f"{step:,.0f}" if step >= 100 else f"{step:.3g}"
        return f"{text} ({result.compile_seconds:.1f})" if result.compile_seconds else text

    def ratio(name: str, rivals: list[str], model: str) -> str:
        found = results[model]
        others = [found[rival] for rival in rivals if rival in found]
        return f"{lead(found[name], others):.3g}x" if name in found and others else ""

    rows = {entry.title: partial(time, name) for name, entry in CONTENDERS.items()}
    rows |= {title: partial(ratio, name, rivals) for title, name, rivals in LEADS}
    _table(f"{unit} a step (seconds to compile)", list(results), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", nargs="*", help=f"from {', '.join(PROBLEMS)}; all by default")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=USUAL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3.0, help="of a round, for each contender")
    parser.add_argument("--threads", type=int, default=THREADS, help="for each contender")
    parser.add_argument("--memory", action="store_true", help="measure peak memory, and not time")
    options = parser.parse_args()
    if unknown := set(options.models) - set(PROBLEMS):
        parser.error(f"no model {', '.join(sorted(unknown))}")
    if options.memory and not _STATUS.exists():
        parser.error("--memory needs Linux")
    models = options.models or list(PROBLEMS)

    def entered(model: str) -> list[str]:
        return [c for c in options.contenders if isinstance(PROBLEMS[model], CONTENDERS[c].takes)]

    def memory(name: str, model: str) -> str:
        return f"{peak_memory(model, name):,.0f}" if name in entered(model) else ""

    packages = ("nbtensor", "numpy", "llvmlite", "torch", "jax")
    print(f"{processor()}, threads: {THREADS}; Python {platform.python_version()}, ", end="")
    print(", ".join(f"{name} {version(name)}" for name in packages))
    if options.memory:
        rows = {entry.title: partial(memory, name) for name, entry in CONTENDERS.items()}
        return _table("Peak memory, MB", models, rows)
    for family, unit, scale in ((REAL_MODELS, "ms", 1e3), (WORKLOADS, "µs", 1e6)):
        if chosen := [model for model in models if model in family]:
            length = options.rounds, options.seconds
            report({m: measure(PROBLEMS[m], entered(m), *length) for m in chosen}, unit, scale)


if __name__ == "__main__":
    main()
