"""How many threads a step may have, unless the user says."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may use, less any that would hold the others up.

    Two threads on one core would share its multipliers, which one alone keeps busy.
    """
    limits = [_fast_cores(root), _quota(root)]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(min(limits), 1)


def usable_processors() -> int:
    """More threads than these could only take turns."""
    return max(min(len(_allowed_processors()), _quota(Path("/"))), 1)


def _allowed_processors() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _fast_cores(root: Path) -> int:
    if sys.platform == "darwin":
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
            return int(subprocess.run(command, capture_output=True, check=True).stdout)
    folders = {n: root / f"sys/devices/system/cpu/cpu{n}" for n in _allowed_processors()}
    # Intel's hybrid processors list their efficiency cores, and Arm's give each core's capacity.
    slow = _listed(_read(root / "sys/devices/cpu_atom/cpus"))
    speeds: dict[str, float] = {}
    for number, folder in folders.items():
        core = _read(folder / "topology/thread_siblings_list") or str(number)
        speeds[core] = float(_read(folder / "cpu_capacity") or 1) / (1 + (number in slow))
    # A step goes at the pace of its slowest thread, so many slow cores can beat a few fast ones.
    ranked = sorted(speeds.values(), reverse=True)
    return max(range(1, len(ranked) + 1), key=lambda count: count * ranked[count - 1])


def _listed(text: str) -> set[int]:
    """The numbers in a text such as "0-3,8"."""
    spans = (part.split("-") for part in text.split(",") if part)
    return {number for ends in spans for number in range(int(ends[0]), int(ends[-1]) + 1)}


@cache
def _quota(root: Path) -> int:
    """The whole cores' worth of time that the process's control group and those above it allow."""
    top = root / "sys/fs/cgroup"
    groups = [line.partition("::/")[2] for line in _read(root / "proc/self/cgroup").splitlines()]
    own = Path(max(groups, default=""))
    texts = [_read(top / group / "cpu.max") for group in (own, *own.parents)]
    texts.append(" ".join(_read(top / f"cpu/cpu.cfs_{x}_us") for x in ("quota", "period")))
    least = sys.maxsize
    for text in texts:
        with suppress(ValueError):
            quota, period = map(int, text.split())
            if quota > 0:
                least = min(least, quota // period)
    return least
