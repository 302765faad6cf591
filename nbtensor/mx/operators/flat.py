"""In MXNet a comparison, `argmax` or `stop_gradient` stays in the graph, with a gradient of 0.

That differs from having none: the inputs are reached, so their old gradients are overwritten, and a
trainer finds them fresh.
"""

from collections.abc import Iterable
from typing import Any

from nbtensor.core.modes import MODE
from nbtensor.core.tensor import Tensor
from nbtensor.graph.op import Kind, Op, Spec, Value
from nbtensor.mx.gradients import is_recorded
from nbtensor.ops.logic import astype, copy, where
from nbtensor.ops.movement import broadcast_to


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


zero_gradient = ZeroGradient("zero_gradient")


def kept_in_graph(result: Tensor, operands: Iterable[Any]) -> Tensor:
    """An operator's result, joined to its recorded operands if no gradient joins it already."""
    if result._storage.tracked or not MODE.get().recording or result.dtype.kind != "f":
        return result
    sources = [x for x in operands if isinstance(x, Tensor) and is_recorded(x)]
    return zero_gradient(result, *sources) if sources else result
