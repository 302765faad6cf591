"""Rounding to bfloat16, and multiplying lanes that each hold two such numbers."""

import numpy as np

from nbtensor.compiler.backends.llvm.vector import Vector, joined
from nbtensor.graph.dtypes import float32, uint16, uint32
from nbtensor.graph.precision import KEPT_BITS, QUIET_BIT
from nbtensor.native import is_llvm_15


def _nearest(x: Vector) -> Vector:
    """Bits whose upper half is what `graph.precision.rounded` gives."""
    bits = x.view(uint32)
    tiny = x.intrinsic("fabs") < np.finfo(float32).smallest_normal
    return x.ne(x).select(bits | QUIET_BIT, tiny.select(0, bits + 0x7FFF + (bits >> 16 & 1)))


def _has_conversion(x: Vector) -> bool:
    """The processor rounds in the same way. LLVM 15 gives its instruction another type."""
    return x.function.machine.has("avx512bf16") and x.lanes % 16 == 0 and not is_llvm_15()


def _converted(low: Vector | None, high: Vector) -> Vector:
    """As `pair`. With no `low`, those halves are 0."""
    if high.lanes > 16:
        lows = [None] * (high.lanes // 16) if low is None else low.split(16)
        return joined([_converted(*each) for each in zip(lows, high.split(16), strict=True)])
    function, name = high.function, "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
    both = function.call("<32 x bfloat>", name, str(high), str(low or high))
    words = Vector(
        function, function.emit(f"bitcast <32 x bfloat> {both} to <32 x i16>"), uint16, 32
    )
    order = (n for lane in range(16) for n in (32 if low is None else lane, 16 + lane))
    mixed = words.shuffle(order, words.like(0))
    return high.named(function.emit(f"bitcast {mixed} to <16 x i32>"), uint32)


def rounded(x: Vector) -> Vector:
    if _has_conversion(x):
        return _converted(None, x).view(float32)
    return (_nearest(x) & KEPT_BITS).view(float32)


def pair(low: Vector, high: Vector) -> Vector:
    if _has_conversion(high):
        return _converted(low, high)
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
