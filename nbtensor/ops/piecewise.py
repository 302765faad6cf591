"""Functions made of flat or straight pieces."""

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import float64
from nbtensor.graph.op import OUT, Builder, Value
from nbtensor.ops.arithmetic import maximum, minimum
from nbtensor.ops.elementwise import Elementwise, FloatFunction
from nbtensor.ops.functions import sign
from nbtensor.ops.logic import astype, signbit, where


class Staircase(Elementwise):
    """A whole number nearby. The steps are flat, so the gradient is 0."""

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return getattr(xp, self.name)(x) if x.dtype.kind == "f" else x.copy()

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return 0 * g

    def onnx(self, builder: Builder, x: Value) -> Value:
        if x.dtype.kind != "f":
            return x
        return where(x < 0, ceil(x), floor(x)) if self is trunc else super().onnx(builder, x)


class Round(Elementwise):
    """The nearest number with that many decimals. A tie goes to the even one."""

    takes = "buifc"

    def compute(self, xp: ArrayModule, x: Array, *, decimals: int) -> Array:
        whole = x.dtype.kind in "bui" and decimals >= 0
        return x.copy() if whole else xp.around(x, decimals)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, decimals: int) -> Value:
        return 0 * g

    def onnx(self, builder: Builder, x: Value, *, decimals: int) -> Value:
        if x.dtype.kind != "f":
            return (
                x
                if decimals >= 0
                else astype(self(astype(x, dtype=float64), decimals=decimals), dtype=x.dtype)
            )
        if decimals == 0:
            return builder.Round(x)
        unit = 10.0 ** abs(decimals)
        return builder.Round(x * unit) / unit if decimals > 0 else builder.Round(x / unit) * unit


class Clip(Elementwise):
    """x, kept from `low` to `high`. On a bound itself, the gradient still goes to x."""

    reads = ((0, OUT), (0, 2, OUT), (0, 2, OUT))

    def define(self, x: Value, low: Value, high: Value) -> Value:
        return minimum(maximum(x, low), high)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, low: Value, high: Value) -> Value:
        if wrt == 0:
            return where(out == x, g, 0)
        return where(
            out == x, 0, where(out == high, 0, g) if wrt == 1 else where(out == high, g, 0)
        )


class Copysign(FloatFunction):
    """The size of the first operand with the sign of the second."""

    reads = ((0, OUT), ())

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        return g * sign(a) * sign(out) if wrt == 0 else 0 * g

    def onnx(self, builder: Builder, a: Value, b: Value) -> Value:
        return abs(a) * where(signbit(b), -1, 1)


class Nextafter(FloatFunction):
    """The float next to the first operand, in the direction of the second."""

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        return g if wrt == 0 else 0 * g


floor = Staircase("floor", onnx="Floor")
ceil = Staircase("ceil", onnx="Ceil")
trunc = Staircase("trunc")
round_ = Round("round")
clip = Clip("clip")
copysign = Copysign("copysign")
nextafter = Nextafter("nextafter")
