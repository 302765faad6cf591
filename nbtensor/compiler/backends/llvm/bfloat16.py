"""Rounding to bfloat16, and multiplying lanes that each hold two such numbers."""

import numpy as np

from nbtensor.compiler.backends.llvm.vector import Vector
from nbtensor.graph.dtypes import float32, uint32
from nbtensor.graph.precision import KEPT_BITS, QUIET_BIT


def _nearest(x: Vector) -> Vector:
    """Bits whose upper half is what `graph.precision.rounded` gives."""
    bits = x.view(uint32)
    tiny = x.intrinsic("fabs") < np.finfo(float32).smallest_normal
    return x.ne(x).select(bits | QUIET_BIT, tiny.select(0, bits + 0x7FFF + (bits >> 16 & 1)))


def rounded(x: Vector) -> Vector:
    return (_nearest(x) & KEPT_BITS).view(float32)


def pair(low: Vector, high: Vector) -> Vector:
    return _nearest(low) >> 16 | _nearest(high) & KEPT_BITS


def add_product(a: Vector, b: Vector, total: Vector) -> Vector:
    """total + a * b. Integers that are added to a float are pairs, and give two products."""
    if a.dtype == total.dtype:
        return a.times_plus(b, total)
    function = a.function
    if function.machine.has("avx512bf16") and a.lanes >= 4:
        # LLVM 15 takes the pairs as integers, and later versions still understand that.
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * a.lanes}"
        return total.named(function.call(total.type, name, str(total), str(a), str(b)))
    total = (a & KEPT_BITS).view(float32).times_plus((b & KEPT_BITS).view(float32), total)
    return (a << 16).view(float32).times_plus((b << 16).view(float32), total)
