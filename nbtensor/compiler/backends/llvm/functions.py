"""exp, log and their kin on vectors of float32, within a few units in the last place.

They are right for NaN, the infinities and denormals too. `scripts/fit_polynomials.py` fits the
coefficients, which are listed from the lowest power up.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from nbtensor.compiler.backends.llvm import libm
from nbtensor.compiler.backends.llvm.vector import Vector, joined
from nbtensor.graph.dtypes import float32, float64, int32, int64

EXP = (0.49999997, 0.16666543, 0.0416672, 0.008366514, 0.0013882522)
LOG = (0.66666776, 0.39977574, 0.29870936)
TANH_TOP = (1.0, 0.13383976, 0.0034989903, 2.0661166e-05, 1.341969e-08)
TANH_BOTTOM = (1.0, 0.46717298, 0.025890185, 0.00032910288, 7.804675e-07)
ERF_TOP = (1.1283792, 0.19293493, 0.053019408, 0.0038563947, 0.0002838227, 1.9898714e-06)
ERF_BOTTOM = (1.0, 0.5043169, 0.11509608, 0.0151538905, 0.0011787519, 3.7412883e-05)

# ln 2 in two parts. The first has so few bits that n times it is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, and leaves that in the low bits
_ROOT_HALF_BITS = 0x3F3504F3

# The same for π, in float64. The sine of the float π is how far that is from the true one.
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_WIDE_ROUNDER = 1.5 * 2**52
_LARGEST_ANGLE = 2.0**22  # for which the multiple of `_PI_HIGH` is exact
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))  # Taylor's series


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def clamp(x: Vector, low: float, high: float) -> Vector:
    """NaN passes through."""
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """(n + _ROUNDER, r) such that x = n ln 2 + r, with n whole and r small."""
    x = (x > 89.0).select(89.0, x)  # just past where exp gives infinity
    shifted = x.times_plus(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    return shifted, n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))


def _scaled(x: Vector, shifted: Vector) -> Vector:
    """x * 2**n, where 2**n by itself may be out of range."""
    function = x.function
    if x.lanes > 16:
        return joined([_scaled(*pair) for pair in zip(x.split(16), shifted.split(16), strict=True)])
    if x.lanes == 16 and function.machine.has("avx512f"):
        operands = (str(x), str(shifted - _ROUNDER), str(x), "i16 -1", "i32 4")
        return x.named(function.call(x.type, "llvm.x86.avx512.mask.scalef.ps.512", *operands))
    both = shifted.view(int32) + 2 * 127  # two biased exponents; _ROUNDER's bits are shifted out
    half = both >> 1
    return x * (half << 23).view(float32) * ((both - half) << 23).view(float32)


def exp(x: Vector) -> Vector:
    # A masked softmax is half zeros, and reaching each by underflow is slow on Intel's processors.
    vanishes = x < -104.0
    shifted, r = _reduced(vanishes.select(0, x))
    return vanishes.select(0, _scaled(polynomial(r, (1.0, 1.0, *EXP)), shifted))


def expm1(x: Vector) -> Vector:
    near_zero = polynomial(x, (1.0, *EXP)) * x
    return (x.intrinsic("fabs") < math.log(2) / 2).select(near_zero, exp(x) - 1)


def log(x: Vector) -> Vector:
    """n ln 2 + log(m), for m near 1. With s = (m - 1) / (m + 1), log(m) = 2 atanh(s)."""
    denormal = x < 2.0**-126
    bits = denormal.select(x * 2.0**23, x).view(int32) - _ROOT_HALF_BITS
    n = (bits >> 23).astype(float32)
    n = denormal.select(n - 23, n)
    m = ((bits & 0x7FFFFF) + _ROOT_HALF_BITS).view(float32)
    s = (m - 1) / (m + 1)
    result = n.times_plus(math.log(2), s * polynomial(s * s, (2.0, *LOG)))
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Vector) -> Vector:
    """The factor x / (u - 1) makes up for the rounding of u = 1 + x."""
    u = x + 1
    return (u.eq(1) | u.eq(math.inf)).select(x, log(u) * (x / (u - 1)))


def _odd_ratio(x: Vector, top: Sequence[float], bottom: Sequence[float], end: float) -> Vector:
    """A function that levels off at ±1. By `end` the ratio has passed that, and is cut back."""
    x = clamp(x, -end, end)
    square = x * x
    return clamp(x * polynomial(square, top) / polynomial(square, bottom), -1.0, 1.0)


def tanh(x: Vector) -> Vector:
    return _odd_ratio(x, TANH_TOP, TANH_BOTTOM, 12.0)


def erf(x: Vector) -> Vector:
    return _odd_ratio(x, ERF_TOP, ERF_BOTTOM, 5.0)


def _wave(name: str, x: Vector) -> Vector:
    """sin(x) = ±sin(x - nπ), and cos(x) is half a step on. In float64, few digits are lost."""
    wide = x.astype(float64)
    if name == "sin":
        shifted = wide.times_plus(1 / math.pi, _WIDE_ROUNDER)
        n = shifted - _WIDE_ROUNDER
    else:
        shifted = wide.times_plus(1 / math.pi, 0.5) + _WIDE_ROUNDER
        n = shifted - _WIDE_ROUNDER - 0.5
    r = n.times_plus(-_PI_LOW, n.times_plus(-_PI_HIGH, wide))
    signed, square = (r.view(int64) ^ shifted.view(int64) << 63).view(float64), r * r
    # The even and the odd powers do not wait for each other, which counts in a solver's loop.
    even, odd = (polynomial(square * square, _SINE[start::2]) for start in (0, 1))
    near = (odd.times_plus(square, even) * signed).astype(float32)
    far = x.intrinsic("fabs") > _LARGEST_ANGLE
    return x.function.unless(far.any(), near, lambda: far.select(libm.call(name, [x]), near))


FLOAT32: dict[str, Callable[[Vector], Vector]] = {
    "exp": exp, "expm1": expm1, "log": log, "log1p": log1p, "tanh": tanh, "erf": erf,
    "sin": partial(_wave, "sin"), "cos": partial(_wave, "cos"),
}  # fmt: skip
