"""The cost of a card, beside treescope, lovely-numpy and plain NumPy in the same run.

Usage: python -m benchmarks.cards

Times are process time on one core: the best of several rounds, in which the contenders take turns.
They cover making the output, not its drawing by the browser. A missed budget makes the run fail.
"""

import sys
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass

import lovely_numpy
import numpy as np
import treescope

import nbtensor as nbt
from benchmarks.timing import best_times

Job = Callable[[], str]


@dataclass(frozen=True)
class Cost:
    seconds: float
    size: int  # of the output, in bytes
    memory: int  # the most that was allocated at once
    output: str


def contenders(array: np.ndarray) -> dict[str, Job]:
    tensor = nbt.asarray(array)

    def ours() -> str:
        return "".join(tensor._repr_mimebundle_().values())

    def tree() -> str:
        with treescope.active_autovisualizer.set_scoped(treescope.ArrayAutovisualizer()):
            return treescope.render_to_html(array, compressed=True)

    def reductions() -> str:
        return str((array.min(), array.max(), array.sum(), np.count_nonzero(np.isnan(array))))

    return {
        "nbtensor": ours,
        "treescope": tree,
        "lovely-numpy": lambda: str(lovely_numpy.lovely(array)),
        "NumPy": reductions,
    }


def measure(title: str, array: np.ndarray, rounds: int) -> dict[str, Cost]:
    jobs = contenders(array)
    best = dict(zip(jobs, best_times(*jobs.values(), rounds=rounds), strict=True))
    costs = {}
    print(f"\n{title:<32}{'ms':>10}{'output kB':>12}{'memory MB':>12}")
    for name, job in jobs.items():
        tracemalloc.start()
        output = job()
        memory = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        cost = costs[name] = Cost(best[name], len(output.encode()), memory, output)
        print(
            f"  {name:<30}{cost.seconds * 1e3:>10.2f}{cost.size / 1e3:>12.1f}{memory / 1e6:>12.1f}"
        )
    return costs


def main() -> None:
    random = np.random.default_rng(0)

    def noise(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    small = measure("3 x 2", noise(3, 2), 100)["nbtensor"]
    measure("64 x 3 x 32 x 32 images", random.random((64, 3, 32, 32), np.float32), 5)
    square = noise(4096, 4096)
    square[1234, 2345] = np.nan
    costs = measure("4096 x 4096, one NaN", square, 15)
    large, ratio = costs["nbtensor"], costs["nbtensor"].seconds / costs["NumPy"].seconds
    square[square < -2] = np.nan
    measure("4096 x 4096, 2% NaN", square, 3)
    costs = measure("10000 x 10000", noise(10_000, 10_000), 3)
    huge, share = costs["nbtensor"], costs["nbtensor"].seconds / costs["lovely-numpy"].seconds

    # A card that failed to draw, or that sampled, would be quick for the wrong reason.
    drawn = "nbt-card" in small.output and "[1234, 2345]" in large.output
    if not drawn or "all 100,000,000 values read" not in huge.output:
        sys.exit("A card did not show what it should, so its time means nothing.")
    budgets = [
        ("3 x 2, ms", small.seconds * 1e3, 1),
        ("3 x 2, kB", small.size / 1e3, 6),
        ("4096 x 4096, times NumPy", ratio, 2),
        ("4096 x 4096, kB", large.size / 1e3, 60),
        ("10^8, times lovely-numpy", share, 1),
        ("10^8, MB", huge.memory / 1e6, 100),
    ]
    print()
    for name, value, limit in budgets:
        print(f"{name:<32}{value:>10.2f}  (under {limit}: {'met' if value < limit else 'MISSED'})")
    sys.exit(any(value >= limit for _, value, limit in budgets))


if __name__ == "__main__":
    main()
