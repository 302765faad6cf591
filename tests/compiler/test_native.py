"""Freeing machine code."""

import subprocess
import sys

IN_A_CYCLE = """
import gc
from nbtensor import native

for _ in range(20):
    cycle = [native.load("define i32 @f(i32 %x) { ret i32 %x }", native.host_machine())]
    cycle.append(cycle)
    del cycle
    gc.collect()
"""


def test_the_garbage_collector_may_free_machine_code():
    done = subprocess.run([sys.executable, "-c", IN_A_CYCLE], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
