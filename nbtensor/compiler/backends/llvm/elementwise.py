"""The elementwise ops on vectors, each with NumPy's answers for NaN and the infinities."""

import math
import operator
from collections.abc import Callable
from typing import Any

from nbtensor.compiler.backends.llvm import bfloat16, functions, libm
from nbtensor.compiler.backends.llvm.vector import Vector
from nbtensor.graph.dtypes import DType, float32, float64, int32, int64, uint32, uint64
from nbtensor.ops.random import GOLDEN, MIX32, MIX64

Rule = Callable[..., Vector]


def _maximum(a: Vector, b: Vector) -> Vector:
    return _nan_wins(b, (a < b).select(b, a))


def _minimum(a: Vector, b: Vector) -> Vector:
    return _nan_wins(b, (a > b).select(b, a))


def _nan_wins(x: Vector, otherwise: Vector) -> Vector:
    if x.dtype.kind != "f" or (x.known is not None and not math.isnan(x.known)):
        return otherwise
    return x.ne(x).select(x, otherwise)


def _absolute(x: Vector) -> Vector:
    if x.dtype.kind == "f":
        return x.intrinsic("fabs")
    return (x < 0).select(-x, x) if x.dtype.kind == "i" else x


def _sign(x: Vector) -> Vector:
    negative = x if x.dtype.kind == "u" else (x < 0).select(-1, x)
    return (x > 0).select(1, x.eq(0).select(0, negative))


def _floor_divide(a: Vector, b: Vector) -> Vector:
    # The processor traps on these divisors. NumPy gives 0 for the first and wraps for the second.
    negated = b.eq(-1) if b.dtype.kind == "i" else b.eq(0)
    safe = (b.eq(0) | negated).select(1, b)
    whole = a.quotient(safe)
    rest = a - whole * safe
    rounded_up = rest.ne(0) & ((rest ^ safe) < 0)
    return b.eq(0).select(0, negated.select(-a, whole - rounded_up.astype(a.dtype)))


def _remainder(a: Vector, b: Vector) -> Vector:
    return b.eq(0).select(0, a - _floor_divide(a, b) * b)


def _mix(x: Vector, rounds: tuple[tuple[int, int], ...]) -> Vector:
    for shift, factor in rounds:
        x = (x ^ x >> shift) * factor
    return x


def _random_key(seed: Vector, draw: Vector) -> Vector:
    return _mix(_mix(seed + GOLDEN, MIX64) + draw * GOLDEN, MIX64)


def _uniform(low: Vector, high: Vector, position: Vector, dtype: DType) -> Vector:
    def word(low: Vector, high: Vector) -> Vector:
        return _mix(_mix(position + low, MIX32) ^ high, MIX32)

    leading = ((word(low, high) >> 8).view(int32).astype(float32) * 2.0**-24).astype(dtype)
    if dtype == float32:
        return leading
    return leading + (word(~low, ~high) >> 3).view(int32).astype(float64) * 2.0**-53


def _where(condition: Vector, a: Vector, b: Vector) -> Vector:
    return condition.select(a, b)


def _intrinsic(name: str) -> Rule:
    return lambda x, *others: x.intrinsic(name, *others)


# By name: the kinds of dtype that it takes, and the rule.
_RULES: dict[str, tuple[str, Rule]] = {
    "add": ("buif", operator.add),
    "subtract": ("uif", operator.sub),
    "multiply": ("buif", operator.mul),
    "divide": ("f", operator.truediv),
    "negative": ("uif", operator.neg),
    "floor_divide": ("ui", _floor_divide),
    "remainder": ("ui", _remainder),
    "maximum": ("buif", _maximum),
    "minimum": ("buif", _minimum),
    "abs": ("buif", _absolute),
    "sign": ("uif", _sign),
    "sqrt": ("f", _intrinsic("sqrt")),
    "copysign": ("f", _intrinsic("copysign")),
    "equal": ("buif", Vector.eq),
    "not_equal": ("buif", Vector.ne),
    "less": ("buif", operator.lt),
    "less_equal": ("buif", operator.le),
    "greater": ("buif", operator.gt),
    "greater_equal": ("buif", operator.ge),
    "isnan": ("buif", lambda x: x.ne(x)),
    "isinf": ("f", lambda x: _absolute(x).eq(math.inf)),
    "isfinite": ("f", lambda x: _absolute(x) < math.inf),
    "bitwise_and": ("bui", operator.and_),
    "bitwise_or": ("bui", operator.or_),
    "bitwise_xor": ("bui", operator.xor),
    "invert": ("bui", operator.invert),
    "where": ("buif", _where),
    "random_key": ("u", _random_key),
    "bfloat16": ("f", bfloat16.rounded),
    "bfloat16_pair": ("f", bfloat16.pair),
    "high_half": ("u", lambda key: (key >> 32).astype(uint32)),
}


def _in_range(indices: Vector, *, size: int, **_: Any) -> tuple[Vector, Vector]:
    wide = indices.astype(int64)
    counted = wide if indices.dtype == uint64 else (wide < 0).select(wide + size, wide)
    return counted, counted.view(uint64) >= size


def _labels(labels: Vector, *, classes: int, **_: Any) -> tuple[Vector, Vector]:
    whole = labels.astype(int64)
    wrong = whole.view(uint64) >= classes
    if labels.dtype.kind == "f":
        wrong = wrong | whole.astype(labels.dtype).ne(labels)
    return whole, wrong


# Each gives its result and the lanes that are at fault.
CHECKS: dict[str, Any] = {"in_range": _in_range, "labels": _labels}


def has_op(name: str, dtype: DType) -> bool:
    """Whether there is native code for this elementwise op on operands of this dtype."""
    if name in _RULES:
        return dtype.kind in _RULES[name][0]
    if name in ("sin", "cos"):  # whose largest angles go to the C library
        return dtype.kind == "f" and libm.has(name)
    if name == "astype" or name in CHECKS or (name in functions.FLOAT32 and dtype == float32):
        return True
    return dtype.kind == "f" and libm.has(name)


def compute(name: str, operands: list[Vector], attrs: Any = None) -> Vector:
    x = operands[0]
    if name == "copy":
        return x
    if name == "astype":
        return x.astype(attrs["dtype"])
    if name == "uniform":
        return _uniform(x, operands[1], operands[2], attrs["dtype"])
    if name in _RULES:
        return _RULES[name][1](*operands)
    if name in functions.FLOAT32 and x.dtype == float32:
        return functions.FLOAT32[name](x)
    return libm.call(name, operands)
