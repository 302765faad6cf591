"""Mathematical functions of real and complex numbers. Angles are in radians."""

import math
from collections.abc import Sequence

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import float32, float64, real_of
from nbtensor.graph.op import OUT, Builder, Spec, Value
from nbtensor.ops.elementwise import Analytic, Elementwise, FloatFunction
from nbtensor.ops.logic import astype, isinf, signbit, where


class Exp(Analytic):
    """e to the power x."""

    reads = ((OUT,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * out


class Expm1(Analytic):
    """exp(x) - 1, accurate for tiny x."""

    reads = ((0,),)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        if x.dtype.kind != "c":
            return xp.expm1(x)
        tiny = (xp.abs(x) < 1) & (x != 0)  # elsewhere the kernel mishandles infinities and zeros
        return xp.where(tiny, xp.expm1(xp.where(tiny, x, 0)), xp.exp(x) - 1)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * exp(x)  # out + 1 would round to 0 for very negative x

    def onnx(self, builder: Builder, x: Value) -> Value:
        half = tanh(x / 2)
        return where(absolute(x) < 1, 2 * half / (1 - half), exp(x) - 1)


class Log(Analytic):
    """The natural logarithm."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / x


class Log1p(Analytic):
    """log(1 + x), accurate for tiny x."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / (1 + x)

    def onnx(self, builder: Builder, x: Value) -> Value:
        near = 1 + x  # the ratio below makes up for what this sum rounds away
        return where(near == 1, x, log(near) * where(x < 1, x / (near - 1), 1))


class LogToBase(Analytic):
    """The logarithm to another base."""

    reads = ((0,),)

    def __init__(self, name: str, base: int) -> None:
        super().__init__(name)
        self.base = base

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / (x * math.log(self.base))

    def onnx(self, builder: Builder, x: Value) -> Value:
        return log(x) / math.log(self.base)


class LogAddExp(FloatFunction):
    """log(exp(a) + exp(b)), without overflow."""

    reads = ((0, 1), (0, 1))

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        tied = isinf(a) & (a == b)  # inf - inf would be NaN
        a, b = where(tied, 0, a), where(tied, 0, b)
        return g * exp(-logaddexp(0, b - a if wrt == 0 else a - b))

    def onnx(self, builder: Builder, a: Value, b: Value) -> Value:
        gap = where(a == b, 0, absolute(a - b))  # inf - inf would be NaN
        return builder.Max(a, b) + log1p(exp(-gap))


class Sqrt(Analytic):
    """The square root."""

    reads = ((OUT,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / (2 * out)


class Sin(Analytic):
    """The sine of an angle in radians."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * cos(x)


class Cos(Analytic):
    """The cosine of an angle in radians."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return -g * sin(x)


class Tanh(Analytic):
    """The hyperbolic tangent."""

    reads = ((OUT,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * (1 - out * out)


# NumPy has no erf, so it is made of three polynomials. Each starts with its constant term.
# fmt: off
# atanh(erf(x)) / x in powers of x**2, for x up to 4: a minimax fit, good to 1e-7. From there to 5
# it climbs steeply, which takes the result to exactly 1.
_ERF_AS_TANH = (
    1.12837927, 0.102769056, -0.000191830914, -0.000619784569, 8.76372952e-05, -5.66847061e-06,
    1.4185195e-07,
)
# erf(x) / x in powers of x**2, for x up to 1: Taylor's series.
_ERF_NEAR = tuple((-1) ** n * 2 / math.pi**0.5 / math.factorial(n) / (2 * n + 1) for n in range(18))
# (1 - erf(x)) * exp(x**2) in powers of (x - 3) / (x + 3), from 1 to 6: a Chebyshev fit.
_ERF_FAR = (
    0.17900115118138893, -0.32623356004299364, 0.24560380171294838, -0.15011593650727997,
    0.0716658371350695, -0.024392499078426083, 0.0042691387137437885, 0.000707744130456484,
    -0.0005971023608958391, 4.523227966851488e-05, 6.43594565441935e-05, -1.2369721581455286e-05,
    -8.654002207479464e-06,
)
# fmt: on


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    return total + coefficients[0]


def _at_most(x: Value, limit: float) -> Value:
    return where(x > limit, limit, where(x < -limit, -limit, x))


class Erf(FloatFunction):
    """The error function: twice the area under exp(-t**2) / sqrt(pi) from 0 to x."""

    reads = ((0,),)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        if x.dtype != float32:
            return self.define(x)
        x = xp.clip(x, -5, 5)  # spares a slow `where`
        return xp.tanh(x * _polynomial(x * x, _ERF_AS_TANH))

    def define(self, x: Value) -> Value:
        if x.dtype != float64:
            near = _at_most(astype(x, dtype=float32), 5)
            return astype(tanh(near * _polynomial(near * near, _ERF_AS_TANH)), dtype=x.dtype)
        x = _at_most(x, 6)
        size, square = absolute(x), x * x
        far = 1 - exp(-square) * _polynomial((size - 3) / (size + 3), _ERF_FAR)
        return where(size < 1, x * _polynomial(square, _ERF_NEAR), sign(x) * far)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        x = _at_most(x, 30)  # the slope is 0 by then, and x * x must not overflow
        return g * (2 / math.pi**0.5) * exp(-x * x)


class Absolute(Elementwise):
    """|x|, with gradient 0 at 0."""

    takes = "buifc"
    reads = ((0,),)
    complex_rule = "own"

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, real_of(x.dtype))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * sign(x)


class Sign(Elementwise):
    """-1, 0 or 1. For a complex number, x / |x|."""

    takes = "uifc"
    reads = ((0,),)
    complex_rule = "own"

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        if x.dtype.kind != "c":
            return 0 * g
        unit = sign(x)  # it stays on the unit circle, so only the part of g along that counts
        return 1j * unit * over_length(imag(g * conjugate(unit)), absolute(x))


exp = Exp("exp", onnx="Exp")
expm1 = Expm1("expm1")
log = Log("log", onnx="Log")
log1p = Log1p("log1p")
log2 = LogToBase("log2", 2)
log10 = LogToBase("log10", 10)
logaddexp = LogAddExp("logaddexp")
sqrt = Sqrt("sqrt", onnx="Sqrt")
sin = Sin("sin", onnx="Sin")
cos = Cos("cos", onnx="Cos")
tanh = Tanh("tanh", onnx="Tanh")
erf = Erf("erf", onnx="Erf")
absolute = Absolute("abs", onnx="Abs")
sign = Sign("sign", onnx="Sign")


class ComplexPart(Elementwise):
    """The real, or the imaginary, part."""

    takes = "c"

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, real_of(x.dtype))

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return getattr(x, self.name).copy()

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return astype(g, dtype=x.dtype) if self is real else g * 1j


class Conjugate(Elementwise):
    """The imaginary part negated."""

    takes = "c"

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return conjugate(g)


real = ComplexPart("real")
imag = ComplexPart("imag")
conjugate = Conjugate("conjugate")


def over_length(x: Value, length: Value) -> Value:
    """x / length, but 0 where the length is 0: a length has no slope there, and we choose 0."""
    return where(length == 0, 0, x / where(length == 0, 1, length))


class Tan(Analytic):
    """The tangent."""

    reads = ((OUT,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * (1 + out * out)


class Arcsin(Analytic):
    """The angle with this sine."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / sqrt((1 - x) * (1 + x))


class Arccos(Analytic):
    """The angle with this cosine."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return -g / sqrt((1 - x) * (1 + x))


class Arctan(Analytic):
    """The angle with this tangent."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        if x.dtype.kind == "c":
            return g / (1 + x * x)
        length = hypot(x, 1)  # 1 + x * x could overflow
        return g / length / length


class Arctan2(FloatFunction):
    """The angle of the point whose y is the first operand and whose x is the second."""

    reads = ((0, 1), (0, 1))

    def vjp(self, wrt: int, g: Value, out: Value, y: Value, x: Value) -> Value:
        length = hypot(y, x)
        return over_length(g * over_length(x if wrt == 0 else -y, length), length)

    def onnx(self, builder: Builder, y: Value, x: Value) -> Value:
        slope = where(abs(y) == abs(x), y != 0, abs(y / x))  # even for 0 / 0 and inf / inf
        angle = where(signbit(x), math.pi - arctan(slope), arctan(slope))
        return where(signbit(y), -angle, angle)


class Hypot(FloatFunction):
    """sqrt(a**2 + b**2), without overflow on the way."""

    reads = ((0, OUT), (1, OUT))

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        return g * over_length(a if wrt == 0 else b, out)

    def onnx(self, builder: Builder, a: Value, b: Value) -> Value:
        long, short = builder.Max(abs(a), abs(b)), builder.Min(abs(a), abs(b))
        ratio = where(long == short, 1, short / long)
        return long * sqrt(1 + ratio * ratio)


class Sinh(Analytic):
    """The hyperbolic sine."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * cosh(x)


class Cosh(Analytic):
    """The hyperbolic cosine."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * sinh(x)


class Arcsinh(Analytic):
    """The inverse of sinh."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / (sqrt(1 + x * x) if x.dtype.kind == "c" else hypot(x, 1))


class Arccosh(Analytic):
    """The inverse of cosh."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / (sqrt(x - 1) * sqrt(x + 1))


class Arctanh(Analytic):
    """The inverse of tanh."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / ((1 - x) * (1 + x))


tan = Tan("tan", onnx="Tan")
arcsin = Arcsin("arcsin", onnx="Asin")
arccos = Arccos("arccos", onnx="Acos")
arctan = Arctan("arctan", onnx="Atan")
arctan2 = Arctan2("arctan2")
hypot = Hypot("hypot")
sinh = Sinh("sinh", onnx="Sinh")
cosh = Cosh("cosh", onnx="Cosh")
arcsinh = Arcsinh("arcsinh", onnx="Asinh")
arccosh = Arccosh("arccosh", onnx="Acosh")
arctanh = Arctanh("arctanh", onnx="Atanh")
