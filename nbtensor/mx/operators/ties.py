"""Our ops with MXNet's gradient at a tie. They compile and export as the ops that they rest on."""

from nbtensor.graph.op import OUT, Op, Value
from nbtensor.ops import arithmetic, reductions
from nbtensor.ops.elementwise import Elementwise
from nbtensor.ops.logic import where
from nbtensor.ops.reductions import Axes, Selection, unreduced


class FirstWins(Elementwise):
    """The larger, or the smaller, of a and b. In a tie, the whole gradient goes to a."""

    built_in = False
    reads = ((0, OUT), (0, OUT))

    def __init__(self, plain: Op) -> None:
        super().__init__(plain.name)
        self.plain = plain

    def define(self, a: Value, b: Value) -> Value:
        return self.plain(a, b)

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        return where(a == out, g, 0) if wrt == 0 else where(a == out, 0, g)


class AllWin(Selection):
    """The largest, or the smallest, element. Every one of a tie gets the whole gradient."""

    built_in = False
    reads = ((0, OUT),)

    def __init__(self, plain: Op) -> None:
        super().__init__(plain.name)
        self.plain = plain

    def compute(self, xp: Value, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return self.plain.compute(xp, x, axes=axes, keepdims=keepdims)

    def define(self, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return self.plain(x, axes=axes, keepdims=keepdims)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return where(x == unreduced(out, x, axes), unreduced(g, x, axes), 0)


maximum, minimum = FirstWins(arithmetic.maximum), FirstWins(arithmetic.minimum)
max_, min_ = AllWin(reductions.max_), AllWin(reductions.min_)
