"""Timing contenders in turns, so that a busy moment hits them alike."""

import time
from collections.abc import Callable

Job = Callable[[], object]


def best_times(*jobs: Job, rounds: int) -> list[float]:
    """The shortest process time of each job, in seconds."""
    best = [float("inf")] * len(jobs)
    for _ in range(rounds):
        for place, job in enumerate(jobs):
            start = time.process_time()
            job()
            best[place] = min(best[place], time.process_time() - start)
    return best
