"""Comparing, choosing and converting."""

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import DType, bool_, uint64
from nbtensor.graph.op import Builder, Spec, Value
from nbtensor.ops.elementwise import Elementwise


class Predicate(Elementwise):
    """True or False for each element."""

    gives = bool_
    compares = True


class Test(Predicate):
    """A predicate that needs no order, and so takes complex numbers too."""

    takes = "buifc"

    def onnx(self, builder: Builder, x: Value, *other: Value) -> Value:
        if self is not_equal:
            return ~equal(x, *other)
        if self is isfinite:
            return ~(isnan(x) | isinf(x))
        if not other and x.dtype.kind != "f":
            return builder.constant(False, x.shape, bool_)
        return super().onnx(builder, x, *other)


class SignBit(Predicate):
    """Whether the sign is minus, as it also is for -0.0."""

    floating = True

    def onnx(self, builder: Builder, x: Value) -> Value:
        return (x < 0) | (1 / x < 0)


class Bitwise(Elementwise):
    """Logic on booleans, or on each bit of integers."""

    takes = "bui"

    def onnx(self, builder: Builder, *inputs: Value) -> Value:
        prefix = "" if inputs[0].dtype == bool_ else "Bitwise"
        return builder.call(prefix + self.onnx_name, *inputs)


class Shift(Elementwise):
    """The bits of an integer, moved by that many places."""

    takes = "ui"
    checks_itself = False  # NumPy takes booleans

    def onnx(self, builder: Builder, x: Value, places: Value) -> Value:
        # ONNX shifts only unsigned numbers. A negative one goes right with its bits flipped.
        direction, like = "LEFT" if self is left_shift else "RIGHT", Spec(builder.out.shape, uint64)
        flipped = (x < 0) & (self is right_shift)
        bits, places = astype(where(flipped, ~x, x), dtype=uint64), astype(places, dtype=uint64)
        moved = builder.BitShift(bits, places, direction=direction, like=like)
        moved = where(places < 64, astype(moved, dtype=x.dtype), 0)
        return where(flipped, ~moved, moved)


class Where(Elementwise):
    """`a` where the condition holds, `b` elsewhere."""

    takes = "buifc"
    promoted = slice(1, None)
    reads = ((), (0,), (0,))

    def vjp(self, wrt: int, g: Value, out: Value, condition: Value, a: Value, b: Value) -> Value:
        return where(condition, g, 0) if wrt == 1 else where(condition, 0, g)


class Cast(Elementwise):
    """A copy with this dtype."""

    takes = "buifc"

    def infer(self, x: Spec, *, dtype: DType) -> Spec:
        return Spec(x.shape, dtype)

    def compute(self, xp: ArrayModule, x: Array, *, dtype: DType) -> Array:
        return x.astype(dtype, order="C")

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, dtype: DType) -> Value:
        return astype(g if x.dtype.kind == "c" else g.real, dtype=x.dtype)

    def onnx(self, builder: Builder, x: Value, *, dtype: DType) -> Value:
        return builder.cast(x, dtype)


class Detach(Elementwise):
    """A copy through which no gradient flows."""

    takes = "buifc"

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return x.copy()

    def define(self, x: Value) -> Value:
        return x


class Copy(Detach):
    """A copy."""

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g


equal = Test("equal", onnx="Equal")
not_equal = Test("not_equal")
less = Predicate("less", onnx="Less")
less_equal = Predicate("less_equal", onnx="LessOrEqual")
greater = Predicate("greater", onnx="Greater")
greater_equal = Predicate("greater_equal", onnx="GreaterOrEqual")
isnan = Test("isnan", onnx="IsNaN")
isfinite = Test("isfinite")
isinf = Test("isinf", onnx="IsInf")
signbit = SignBit("signbit")
bitwise_and = Bitwise("bitwise_and", onnx="And")
bitwise_or = Bitwise("bitwise_or", onnx="Or")
bitwise_xor = Bitwise("bitwise_xor", onnx="Xor")
invert = Bitwise("invert", onnx="Not")
left_shift = Shift("left_shift")
right_shift = Shift("right_shift")
where = Where("where", onnx="Where")
astype = Cast("astype")
detach = Detach("detach")
copy = Copy("copy")
