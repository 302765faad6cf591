"""Loops and branches: `scan`, `cond` and `while_loop`. Their ops are in `ops/control.py`.

functions  what the user calls. Eager code runs Python's own loop, and traced code makes an op
carries    holds a carry, or the results of two branches, to one structure, shape and dtype
tracing    from a Python function to a body, with all that it uses from outside as operands
gradients  the gradient of a scan is a scan in reverse, and that of a cond is a cond
tangents   `jvp` through a `while_loop`
rows       their rules for `vmap`
"""

from nbtensor.arrays.creation import zeros_like
from nbtensor.transforms.control.functions import cond, scan, while_loop
from nbtensor.transforms.control.gradients import cond_gradients, scan_gradients
from nbtensor.transforms.control.rows import cond_over_rows, scan_over_rows, while_over_rows
from nbtensor.transforms.control.tangents import while_gradients

__all__ = [
    "cond",
    "cond_gradients",
    "cond_over_rows",
    "scan",
    "scan_gradients",
    "scan_over_rows",
    "while_gradients",
    "while_loop",
    "while_over_rows",
    "zeros_like",
]
