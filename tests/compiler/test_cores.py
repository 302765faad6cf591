"""The default count of threads, on machines that a few files describe."""

import os
import sys

import pytest

from nbtensor.compiler.cores import cores

CPU = "sys/devices/system/cpu/cpu"


def paired(count):
    return {f"{CPU}{n}/topology/thread_siblings_list": f"{n & ~1}-{n | 1}" for n in range(count)}


def capacities(*each):
    return {f"{CPU}{n}/cpu_capacity": str(capacity) for n, capacity in enumerate(each)}


MACHINES = {
    "plain": ({}, 16),
    "two threads a core": (paired(16), 8),
    "six fast cores and four slow": (paired(12) | {"sys/devices/cpu_atom/cpus": "12-15"}, 6),
    "two fast cores and twelve slow": (paired(4) | {"sys/devices/cpu_atom/cpus": "4-9,10-15"}, 14),
    "big and little": (capacities(*[300] * 10, *[1024] * 2, *[900] * 4), 6),
    "no quota": ({"sys/fs/cgroup/cpu.max": "max 100000"}, 16),
    "a quota": ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
    "half a core": ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
    "a quota further up": (
        {"proc/self/cgroup": "0::/hub/ada/lab", "sys/fs/cgroup/hub/ada/cpu.max": "300 100"},
        3,
    ),
    "an old quota": (
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"},
        4,
    ),
}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The files are Linux's.")


@pytest.fixture(autouse=True)
def sixteen_processors(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))


@pytest.mark.parametrize("name", MACHINES)
def test_only_cores_that_help_are_counted(tmp_path, name):
    files, expected = MACHINES[name]
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    assert cores.__wrapped__(tmp_path) == expected


@pytest.mark.parametrize(("setting", "expected"), [("3", 3), ("0", 1), ("99", 16), ("many", 16)])
def test_the_count_keeps_to_omp_num_threads(tmp_path, monkeypatch, setting, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert cores.__wrapped__(tmp_path) == expected
