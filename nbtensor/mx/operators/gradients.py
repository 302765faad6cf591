"""Ops with MXNet's gradients, where those differ from ours: at a tie, and where there is none.

In MXNet a comparison, `argmax` or `stop_gradient` stays in the graph, with a gradient of 0. That
differs from having none: the inputs are reached, so their old gradients are overwritten, and a
trainer finds them fresh. All compile and export as the ops that they rest on.
"""

from collections.abc import Iterable
from typing import Any

from nbtensor.core.modes import MODE
from nbtensor.core.tensor import Tensor
from nbtensor.graph.op import OUT, Kind, Mapped, Op, Spec, Value
from nbtensor.mx.gradients import is_in_graph
from nbtensor.ops import arithmetic, reductions
from nbtensor.ops.elementwise import Elementwise
from nbtensor.ops.logic import astype, copy, where
from nbtensor.ops.movement import broadcast_to
from nbtensor.ops.reductions import Axes, Selection, unreduced


class ZeroGradient(Op):
    """A copy of `value`, which is flat as a function of the `sources` that it came from."""

    kind = Kind.ELEMENTWISE
    built_in = False
    promoted = slice(1)

    def infer(self, value: Spec, *sources: Spec) -> Spec:
        return Spec(value.shape, value.dtype)

    def define(self, value: Value, *sources: Value) -> Value:
        return copy(value)

    def vjp(self, wrt: int, g: Value, out: Value, *inputs: Value) -> Value:
        zero = where(g < g, g, 0).sum()  # on the device of g; 0 * g would pass a NaN on
        return broadcast_to(astype(zero, dtype=inputs[wrt].dtype), shape=inputs[wrt].shape)

    def batch(self, mapped: Mapped, value: Value, *sources: Value) -> Value:
        return self(value, *sources)


zero_gradient = ZeroGradient("zero_gradient")


def kept_in_graph(result: Tensor, operands: Iterable[Any]) -> Tensor:
    """An operator's result, joined to its recorded operands if no gradient joins it already."""
    if result._storage.tracked or not MODE.get().recording or result.dtype.kind != "f":
        return result
    sources = [x for x in operands if isinstance(x, Tensor) and is_in_graph(x)]
    return zero_gradient(result, *sources) if sources else result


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
