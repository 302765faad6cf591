"""Circular and hyperbolic functions beyond sin, cos and tanh. Angles are in radians."""

import math

from nbtensor.graph.op import OUT, Builder, Value
from nbtensor.ops.elementwise import Analytic, FloatFunction
from nbtensor.ops.functions import sqrt
from nbtensor.ops.logic import signbit, where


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
        return g / hypot(x, 1)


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
