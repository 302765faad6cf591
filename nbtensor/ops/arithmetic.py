"""The arithmetic operators. In each rule, `g` is the gradient of the result `out`."""

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.op import OUT, Builder, Value
from nbtensor.ops import kernels
from nbtensor.ops.elementwise import Analytic, Elementwise
from nbtensor.ops.functions import log
from nbtensor.ops.logic import astype, isinf, where


class Add(Elementwise):
    """a + b"""

    takes = "buifc"

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        return g


class Subtract(Elementwise):
    """a - b"""

    takes = "uifc"

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        return g if wrt == 0 else -g


class Multiply(Elementwise):
    """a * b"""

    takes = "buifc"
    reads = ((1,), (0,))

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        return g * b if wrt == 0 else g * a


class Divide(Analytic):
    """a / b"""

    reads = ((1,), (1, OUT))

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        return g / b if wrt == 0 else -g * out / b


class Negative(Elementwise):
    """-x"""

    takes = "uifc"

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return -g


class Power(Elementwise):
    """a ** b"""

    takes = "uifc"
    checks_itself = False  # NumPy takes booleans
    reads = ((0, 1), (0, OUT))

    def compute(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        if xp is not np and xp.result_type(a, b).kind == "i" and (xp.asarray(b) < 0).any():
            np.power(1, -1)  # for NumPy's own error, where CuPy would give 0
        return xp.power(a, b)

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        # At a = 0 the textbook rules would give 0 * inf where the slope is plainly 0.
        if wrt == 0:
            return g * b * power(a, where(b == 0, 0, b - 1))
        return g * out * log(where(a == 0, 1, a))


def _overshot(rest: Value, b: Value) -> Value:
    """Whether dividing towards zero, which left `rest`, ended above the floor."""
    return (rest != 0) & ((rest < 0) ^ (b < 0))


class FloorDivide(Elementwise):
    """a // b"""

    takes = "uif"
    checks_itself = False

    def compute(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        return kernels.floor_divide(xp, a, b)

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        return 0 * g

    def onnx(self, builder: Builder, a: Value, b: Value) -> Value:
        if a.dtype.kind == "f":
            rest = builder.Mod(a, b, fmod=1)
            whole = builder.Round((a - rest) / b) - _overshot(rest, b)
            return where(isinf(a) | isinf(b) | (b == 0), a / b, whole)
        whole = builder.Div(a, where(b == 0, 1, b))
        return where(b == 0, 0, whole - _overshot(a - whole * b, b))


class Remainder(Elementwise):
    """a % b, with the sign of b."""

    takes = "uif"
    checks_itself = False
    reads = ((), (0, 1))

    def compute(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        return kernels.remainder(xp, a, b)

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        return g if wrt == 0 else -g * floor_divide(a, b)

    def onnx(self, builder: Builder, a: Value, b: Value) -> Value:
        if a.dtype.kind != "f":
            return builder.Mod(a, where(b == 0, 1, b))
        rest = builder.Mod(a, b, fmod=1)
        return where(_overshot(rest, b), rest + b, rest)


class Extreme(Elementwise):
    """The larger, or the smaller, of a and b. NaN wins, and a tie shares the gradient evenly."""

    reads = ((0, 1, OUT), (0, 1, OUT))

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        chosen = (a if wrt == 0 else b) == out
        return where(chosen, g / (1 + astype(a == b, dtype=g.dtype)), 0)


add = Add("add", onnx="Add")
subtract = Subtract("subtract", onnx="Sub")
multiply = Multiply("multiply", onnx="Mul")
divide = Divide("divide", onnx="Div")
negative = Negative("negative", onnx="Neg")
power = Power("power", onnx="Pow")
floor_divide = FloorDivide("floor_divide")
remainder = Remainder("remainder")
maximum = Extreme("maximum", onnx="Max")
minimum = Extreme("minimum", onnx="Min")
