"""`fit` against PyTorch on random models: python -m benchmarks.large_sweep [NUMBER ...]

They take 1 to 50 GFLOP a step, and are timed as in `benchmarks.training`.
"""

import argparse
from statistics import geometric_mean, median

from benchmarks import THREADS
from benchmarks.random_models import draw
from benchmarks.training import lead, measure

FEWEST_STEPS = 5  # in a round. With fewer, it would time the first touch of a call's memory.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("numbers", type=int, nargs="*", default=range(24), help="of the models")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of a round, for each library")
    parser.add_argument("--threads", type=int, default=THREADS, help="for each library")
    options = parser.parse_args()
    print("| | Model | Batch | GFLOP | PyTorch, ms | `fit`, ms | Lead | Compiling, s |")
    print("|--:|---|--:|--:|--:|--:|--:|--:|")
    leads = []
    for number in options.numbers:
        name, problem, operations = draw(options.seed, number)
        length = options.rounds, options.seconds, FEWEST_STEPS
        theirs, ours = measure(problem, ["torch", "fit"], *length).values()
        leads.append(lead(ours, [theirs]))
        times = " | ".join(f"{median(result.times) * 1e3:.1f}" for result in (theirs, ours))
        print(
            f"| {number} | {name} | {problem.batch} | {operations / 1e9:.1f} | {times} "
            f"| {leads[-1]:.2f}x | {ours.compile_seconds:.1f} |",
            flush=True,
        )
    print(f"\nLead: geometric mean {geometric_mean(leads):.2f}x, least {min(leads):.2f}x")


if __name__ == "__main__":
    main()
