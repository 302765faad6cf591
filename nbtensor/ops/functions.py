"""Mathematical functions of one number."""

from nbtensor.graph.op import OUT, Value
from nbtensor.ops.elementwise import Elementwise, FloatFunction


class Exp(FloatFunction):
    """e to the power x."""

    reads = ((OUT,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * out


class Log(FloatFunction):
    """The natural logarithm."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / x


class Log1p(FloatFunction):
    """log(1 + x), accurate for tiny x."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / (1 + x)


class Sqrt(FloatFunction):
    """The square root."""

    reads = ((OUT,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g / (2 * out)


class Sin(FloatFunction):
    """The sine of an angle in radians."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * cos(x)


class Cos(FloatFunction):
    """The cosine of an angle in radians."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return -g * sin(x)


class Tanh(FloatFunction):
    """The hyperbolic tangent."""

    reads = ((OUT,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * (1 - out * out)


class Absolute(Elementwise):
    """|x|, with gradient 0 at 0."""

    reads = ((0,),)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * sign(x)


class Sign(Elementwise):
    """-1, 0 or 1."""

    takes = "uif"

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return 0 * g


exp = Exp("exp")
log = Log("log")
log1p = Log1p("log1p")
sqrt = Sqrt("sqrt")
sin = Sin("sin")
cos = Cos("cos")
tanh = Tanh("tanh")
absolute = Absolute("abs")
sign = Sign("sign")
