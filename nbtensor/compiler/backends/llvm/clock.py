"""The clock by which `explain` times kernels. Only the ratios of its ticks matter."""

import ctypes
import time

from nbtensor.compiler.backends.llvm.ir import IRFunction
from nbtensor.compiler.backends.llvm.vector import Vector
from nbtensor.graph.dtypes import int64
from nbtensor.native import Machine

_SYMBOL = "nbtensor.clock_gettime"


def _has_counter(machine: Machine) -> bool:
    """On Arm, LLVM's cycle counter is closed to programs, and its steady counter is always 0."""
    return machine.triple.startswith("x86")


def addresses(machine: Machine) -> dict[str, int]:
    """The outside functions that `now` calls."""
    if _has_counter(machine):
        return {}
    return {_SYMBOL: ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0}


def now(function: IRFunction) -> Vector:
    if _has_counter(function.machine):
        return function.spread(function.call("i64", "llvm.readcyclecounter"), int64, 1)
    place, clock = function.scratch(16), getattr(time, "CLOCK_MONOTONIC_RAW", time.CLOCK_MONOTONIC)
    function.call("i32", _SYMBOL, f"i32 {clock}", f"ptr {place}")
    seconds, nanoseconds = function.load(place, int64, 2).split(1)
    return seconds * 10**9 + nanoseconds
