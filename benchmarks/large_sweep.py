"""`fit` against PyTorch on random models: python -m benchmarks.large_sweep [--models N]

They take 1 to 50 GFLOP a step, and are timed as in `benchmarks.training`.
"""

import argparse
import random
from itertools import cycle, islice
from statistics import geometric_mean, median

from benchmarks import THREADS
from benchmarks.random_models import KINDS, draw
from benchmarks.training import lead, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--models", type=int, default=20)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="of a round, for each library")
    parser.add_argument("--threads", type=int, default=THREADS, help="for each library")
    options = parser.parse_args()
    choices = {kind: random.Random(f"{kind} {options.seed}") for kind in KINDS}
    print("| Model | Batch | GFLOP | PyTorch, ms | `fit`, ms | Lead | Compiling, s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    leads = []
    for kind in islice(cycle(options.kinds), options.models):
        name, problem, operations = draw(kind, choices[kind])
        theirs, ours = measure(problem, ["torch", "fit"], options.rounds, options.seconds).values()
        leads.append(lead(ours, [theirs]))
        times = " | ".join(f"{median(result.times) * 1e3:.1f}" for result in (theirs, ours))
        print(
            f"| {name} | {problem.batch} | {operations / 1e9:.1f} | {times} | {leads[-1]:.2f}x "
            f"| {ours.compile_seconds:.1f} |",
            flush=True,
        )
    print(f"\nLead: geometric mean {geometric_mean(leads):.2f}x, least {min(leads):.2f}x")


if __name__ == "__main__":
    main()
