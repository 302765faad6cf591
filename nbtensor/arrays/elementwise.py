"""Functions that work element by element. Their operands broadcast."""

import math
import operator
from typing import Any, Protocol

import numpy as np

from nbtensor.arrays.creation import asarray, promote_operands, zeros_like
from nbtensor.arrays.writing import into
from nbtensor.core.tensor import Tensor, apply
from nbtensor.graph.dtypes import bool_
from nbtensor.graph.op import Op
from nbtensor.ops import arithmetic, functions, logic, piecewise
from nbtensor.ops import matmul as products

FORWARDS_OPERANDS = True  # see core/shape_warnings.py


class Unary(Protocol):
    def __call__(self, x: Any, /, *, out: Tensor | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: Any, x2: Any, /, *, out: Tensor | None = None) -> Tensor: ...


def _named(function: Any, name: str, doc: str | None) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def unary(op: Op, name: str = "", doc: str = "") -> Unary:
    """The public function for an op of one operand."""

    def function(x: Any, /, *, out: Tensor | None = None) -> Tensor:
        result = apply(op, (x,), {})
        return result if out is None else into(out, result)

    return _named(function, name or op.name, doc or op.__doc__)


def binary(op: Op, name: str = "", doc: str = "") -> Binary:
    """The public function for an op of two operands."""

    def function(x1: Any, x2: Any, /, *, out: Tensor | None = None) -> Tensor:
        result = apply(op, (x1, x2), {})
        return result if out is None else into(out, result)

    return _named(function, name or op.name, doc or op.__doc__)


def _logical(op: Op, name: str, doc: str) -> Binary:
    def function(x1: Any, x2: Any, /, *, out: Tensor | None = None) -> Tensor:
        return into(out, apply(op, (_truth(x1), _truth(x2)), {}))

    return _named(function, name, doc)


def _truth(x: Any) -> Any:
    return bool(x) if isinstance(x, int | float | complex) else asarray(x, bool_)


add = binary(arithmetic.add, doc="x1 + x2")
subtract = binary(arithmetic.subtract, doc="x1 - x2")
multiply = binary(arithmetic.multiply, doc="x1 * x2")
divide = binary(arithmetic.divide, doc="x1 / x2")
floor_divide = binary(arithmetic.floor_divide, doc="x1 // x2")
remainder = binary(arithmetic.remainder, doc="x1 % x2, with the sign of x2.")
pow = binary(arithmetic.power, "pow", "x1 ** x2")
negative = unary(arithmetic.negative)
positive = unary(logic.copy, "positive")
maximum = binary(arithmetic.maximum, doc="The larger of each pair. A tie shares the gradient.")
minimum = binary(arithmetic.minimum, doc="The smaller of each pair. A tie shares the gradient.")
matmul = binary(products.matmul)

sqrt = unary(functions.sqrt)
exp = unary(functions.exp)
expm1 = unary(functions.expm1)
log = unary(functions.log)
log1p = unary(functions.log1p)
log2 = unary(functions.log2, doc="The logarithm to base 2.")
log10 = unary(functions.log10, doc="The logarithm to base 10.")
logaddexp = binary(functions.logaddexp, doc="log(exp(x1) + exp(x2)), without overflow.")
erf = unary(functions.erf)

sin = unary(functions.sin)
cos = unary(functions.cos)
tan = unary(functions.tan)
asin = unary(functions.arcsin, "asin")
acos = unary(functions.arccos, "acos")
atan = unary(functions.arctan, "atan")
atan2 = binary(functions.arctan2, "atan2")
hypot = binary(functions.hypot, doc="sqrt(x1**2 + x2**2), without overflow on the way.")
sinh = unary(functions.sinh)
cosh = unary(functions.cosh)
tanh = unary(functions.tanh)
asinh = unary(functions.arcsinh, "asinh")
acosh = unary(functions.arccosh, "acosh")
atanh = unary(functions.arctanh, "atanh")

abs = unary(functions.absolute)
sign = unary(functions.sign)
floor = unary(piecewise.floor, doc="Rounded down to a whole number.")
ceil = unary(piecewise.ceil, doc="Rounded up to a whole number.")
trunc = unary(piecewise.trunc, doc="Rounded towards zero, to a whole number.")
copysign = binary(piecewise.copysign)
nextafter = binary(piecewise.nextafter)

equal = binary(logic.equal, doc="x1 == x2")
not_equal = binary(logic.not_equal, doc="x1 != x2")
less = binary(logic.less, doc="x1 < x2")
less_equal = binary(logic.less_equal, doc="x1 <= x2")
greater = binary(logic.greater, doc="x1 > x2")
greater_equal = binary(logic.greater_equal, doc="x1 >= x2")
isnan = unary(logic.isnan, doc="Whether each element is NaN.")
isinf = unary(logic.isinf, doc="Whether each element is infinite.")
isfinite = unary(logic.isfinite, doc="Whether each element is neither infinite nor NaN.")
signbit = unary(logic.signbit)

bitwise_and = binary(logic.bitwise_and, doc="x1 & x2")
bitwise_or = binary(logic.bitwise_or, doc="x1 | x2")
bitwise_xor = binary(logic.bitwise_xor, doc="x1 ^ x2")
bitwise_invert = unary(logic.invert, "bitwise_invert", "~x")
bitwise_left_shift = binary(logic.left_shift, "bitwise_left_shift", "x1 << x2")
bitwise_right_shift = binary(logic.right_shift, "bitwise_right_shift", "x1 >> x2")
logical_and = _logical(logic.bitwise_and, "logical_and", "Whether both are true.")
logical_or = _logical(logic.bitwise_or, "logical_or", "Whether either is true.")
logical_xor = _logical(logic.bitwise_xor, "logical_xor", "Whether just one is true.")


def logical_not(x: Any, /, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is false."""
    return into(out, ~asarray(x, bool_))


def square(x: Any, /, *, out: Tensor | None = None) -> Tensor:
    """x * x"""
    return multiply(x, x, out=out)


def reciprocal(x: Any, /, *, out: Tensor | None = None) -> Tensor:
    """1 / x"""
    return divide(1, x, out=out)


def round(x: Any, /, decimals: int = 0, *, out: Tensor | None = None) -> Tensor:
    """The nearest number with that many decimals. A tie goes to the even one."""
    return into(out, apply(piecewise.round_, (x,), {"decimals": operator.index(decimals)}))


def clip(x: Any, /, min: Any = None, max: Any = None, *, out: Tensor | None = None) -> Tensor:
    """x, kept from `min` to `max`. On a bound itself, the gradient still goes to x."""
    x = asarray(x)
    low: Any = -math.inf
    high: Any = math.inf
    if x.dtype.kind in "bui":
        low, high = (False, True) if x.dtype == bool_ else _limits(x)
        # A bound that the dtype cannot reach changes nothing.
        min = None if type(min) is int and min < low else min
        max = None if type(max) is int and max > high else max
    bounds = (low if min is None else min, high if max is None else max)
    return into(out, apply(piecewise.clip, (x, *bounds), {}))


def _limits(x: Tensor) -> tuple[int, int]:
    limits = np.iinfo(x.dtype)
    return limits.min, limits.max


def where(condition: Any, x1: Any, x2: Any, /) -> Tensor:
    """`x1` where the condition holds, `x2` elsewhere."""
    mask = asarray(condition, bool_)
    if not mask.ndim and not isinstance(condition, Tensor):  # a plain bool is at home anywhere
        mask = mask.to(next((x.device for x in (x1, x2) if isinstance(x, Tensor)), mask.device))
    chosen: Tensor = apply(logic.where, (mask, x1, x2), {})
    return chosen


def nan_to_num(
    x: Any, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """x with numbers for NaN and the infinities: by default 0, and the largest there are."""
    x = asarray(x)
    if x.dtype.kind == "c":
        a, b = (nan_to_num(p, nan=nan, posinf=posinf, neginf=neginf) for p in (x.real, x.imag))
        return a + 1j * b
    if x.dtype.kind != "f":
        return x.copy()
    largest = float(np.finfo(x.dtype).max)
    result = where(x == math.inf, largest if posinf is None else posinf, x)
    result = where(x == -math.inf, -largest if neginf is None else neginf, result)
    return where(isnan(x), nan, result)


def isclose(
    a: Any, b: Any, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether |a - b| <= atol + rtol * |b|."""
    a, b = promote_operands("isclose", a, b, comparing=True)
    if a.dtype.kind not in "fc":
        a, b = a.astype("float64"), b.astype("float64")
    finite = isfinite(b)
    bounded = where(finite, b, 0)
    close = (a == b) | (finite & (abs(a - bounded) <= atol + rtol * abs(bounded)))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def allclose(
    a: Any, b: Any, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


def real(x: Any, /) -> Tensor:
    """A copy of the real part."""
    x = asarray(x)
    return functions.real(x) if x.dtype.kind == "c" else x.copy()


def imag(x: Any, /) -> Tensor:
    """A copy of the imaginary part."""
    x = asarray(x)
    return functions.imag(x) if x.dtype.kind == "c" else zeros_like(x)


def conj(x: Any, /, *, out: Tensor | None = None) -> Tensor:
    """The complex conjugate."""
    x = asarray(x)
    return into(out, functions.conjugate(x) if x.dtype.kind == "c" else x.copy())
