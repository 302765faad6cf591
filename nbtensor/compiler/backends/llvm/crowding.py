"""Using fewer threads while other work keeps the cores busy.

A thread that has lost its core holds up all the others at the next barrier, so two threads on a
busy machine can take several times as long as one. Linux tells how long each thread has waited for
a core, and how long each core has been idle. Elsewhere all threads always run.
"""

import math
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_WINDOW = 0.1  # seconds in calls, after which the count is looked at again
_WAKING = 1e-4  # seconds that a thread may take to wake on an idle core
_CROWDED = 0.4  # threads without a core, on average, from which on half as many are faster
_FREE = 0.7  # of a core's time, if it is to count as idle


def seconds_waited(thread: int) -> float:
    with suppress(OSError, ValueError, IndexError):
        return int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0


def seconds_idle() -> float:
    """Of all the cores that this thread may use."""
    with suppress(OSError, ValueError, IndexError, AttributeError):
        names = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
        return sum(int(row[4]) for row in rows if row[0] in names) / os.sysconf("SC_CLK_TCK")
    return math.nan


class _Reading(NamedTuple):
    time: float
    waited: dict[int, float]  # by thread
    idle: float


class Crowding:
    """Watches the calls of one set of threads. What it learns holds for the whole process."""

    free_cores: float = math.inf

    def __init__(self, helpers: Sequence[int]) -> None:
        self._helpers = helpers
        self._calls, self._busy, self._last = 0, 0.0, self._read()

    def threads_for(self, pieces: int) -> int:
        """As many as there is room for, if they help: 15 do 16 pieces no sooner than 8."""
        most = int(min(len(self._helpers) + 1, Crowding.free_cores))
        return math.ceil(pieces / math.ceil(pieces / most))

    def note(self, running: int, seconds: float) -> None:
        """A call on so many threads has taken so long."""
        self._calls, self._busy = self._calls + 1, self._busy + seconds
        if self._busy < _WINDOW:
            return
        calls, busy, before, now = self._calls, self._busy, self._last, self._read()
        self._calls, self._busy, self._last = 0, 0.0, now
        elapsed, caller = max(now.time - before.time, busy), threading.get_native_id()
        # The caller also waits between the calls.
        waiting = sum(
            (waited - before.waited.get(thread, waited)) / (elapsed if thread == caller else busy)
            for thread, waited in now.waited.items()
        )
        if (lacking := waiting - calls * (running - 1) * _WAKING / busy) > _CROWDED:
            if running > 1:
                Crowding.free_cores = max(running - math.ceil(lacking - _CROWDED), 1)
        elif (spare := (now.idle - before.idle) / elapsed) >= _FREE:
            Crowding.free_cores = max(Crowding.free_cores, running + int(spare + 1 - _FREE))

    def _read(self) -> _Reading:
        waited = {n: seconds_waited(n) for n in (threading.get_native_id(), *self._helpers)}
        # Most processes are never short of cores, and need not read a row for each.
        idle = seconds_idle() if math.isfinite(Crowding.free_cores) else math.nan
        return _Reading(time.perf_counter(), waited, idle)
