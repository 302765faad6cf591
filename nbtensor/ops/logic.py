"""Comparing, choosing and converting."""

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import DType, bool_
from nbtensor.graph.op import Spec, Value
from nbtensor.ops.elementwise import Elementwise


class Predicate(Elementwise):
    """True or False for each element."""

    gives = bool_


class Test(Predicate):
    """A predicate that needs no order, and so takes complex numbers too."""

    takes = "buifc"


class SignBit(Predicate):
    """Whether the sign is minus, as it also is for -0.0."""

    floating = True


class Bitwise(Elementwise):
    """Logic on booleans, or on each bit of integers."""

    takes = "bui"


class Shift(Elementwise):
    """The bits of an integer, moved by that many places."""

    takes = "ui"
    checks_itself = False  # NumPy takes booleans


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
        return astype(g, dtype=x.dtype)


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


equal = Test("equal")
not_equal = Test("not_equal")
less = Predicate("less")
less_equal = Predicate("less_equal")
greater = Predicate("greater")
greater_equal = Predicate("greater_equal")
isnan = Test("isnan")
isfinite = Test("isfinite")
isinf = Test("isinf")
signbit = SignBit("signbit")
bitwise_and = Bitwise("bitwise_and")
bitwise_or = Bitwise("bitwise_or")
bitwise_xor = Bitwise("bitwise_xor")
invert = Bitwise("invert")
left_shift = Shift("left_shift")
right_shift = Shift("right_shift")
where = Where("where")
astype = Cast("astype")
detach = Detach("detach")
copy = Copy("copy")
