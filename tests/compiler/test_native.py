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

INTERRUPTED = """
import gc
import llvmlite.binding as llvm
from nbtensor import native

parse = llvm.parse_assembly

def parse_and_be_interrupted(*arguments):
    module = parse(*arguments)
    raise KeyboardInterrupt

llvm.parse_assembly = parse_and_be_interrupted
interrupts = 0
for _ in range(20):
    try:
        native.load("define i32 @f(i32 %x) { ret i32 %x }", native.host_machine())
    except KeyboardInterrupt:
        interrupts += 1
    gc.collect()
assert interrupts == 20
"""


def test_the_garbage_collector_may_free_machine_code():
    done = subprocess.run([sys.executable, "-c", IN_A_CYCLE], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_module_that_an_interrupt_leaves_behind_is_freed_only_once():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
