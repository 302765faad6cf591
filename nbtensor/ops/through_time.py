"""Backpropagation through a recurrent layer whose number of steps is not known yet."""

from typing import Any

from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import OPS, Kind, Op, Spec, Value


def _apart(layer: str, values: tuple[Any, ...]) -> tuple[Any, Any, tuple[Any, ...]]:
    results = 3 if layer == "lstm" else 2
    return values[:results], values[results : 2 * results], values[2 * results :]


class ThroughTime(Op):
    """(*gradients of a layer's results, *those results, *its inputs) -> each input's gradient.

    The loop over the steps is written out once their number is bound.
    """

    kind = Kind.MATMUL
    floating = True

    def infer(self, *values: Spec, layer: str, **attrs: str) -> list[Spec]:
        gradients, results, inputs = _apart(layer, values)
        wanted = [spec.shape for spec in OPS[layer].infer(*inputs, **attrs)]  # type: ignore[union-attr]
        last = inputs[1].shape[:1] if layer == "gru" else inputs[2].shape
        if [x.shape for x in (*gradients, *results)] != wanted * 2 or inputs[-1].shape != last:
            raise ShapeError(f"{self}: shapes {[x.shape for x in values]} do not fit {layer}.")
        # The gradient of a GRU's bias comes for each step and sample, to be summed.
        like = (*inputs[:3], inputs[0]) if layer == "gru" else inputs
        return [Spec(x.shape, x.dtype) for x in like]

    def define(self, *values: Value, layer: str, **attrs: str) -> Value:
        gradients, results, inputs = _apart(layer, values)
        recurrence: Any = OPS[layer]
        return tuple(recurrence.through_time(gradients, results, *inputs, **attrs))


through_time = ThroughTime("through_time")
