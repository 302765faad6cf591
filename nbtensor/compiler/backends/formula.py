"""What eager code hands to a back end: one op, one node's gradients or one optimiser's update."""

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Number, Tensor, symbolic
from nbtensor.graph.devices import Array
from nbtensor.graph.dtypes import float64
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import upstream


class Formula:
    """A function, traced for some operands. The arguments are those of `eager.program_for`.

    Attributes:
        graph: Its inputs are the operands that are only read, and then those that are written.
        read: The places of the former among the operands.
        handed_on: For each result that is returned, the place of the operand that it simply is, as
            the gradient of a sum is. That needs no copy. None for an output of the graph.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        operands: Sequence[Any],
        settings: dict[str, Any],
        written: int,
    ) -> None:
        inputs, results = _traced(function, operands, settings)
        self.handed_on = [inputs.index(y) if y in inputs else None for y in results[written:]]
        outputs = [y for y in results[written:] if y not in inputs]
        updates = dict(zip(inputs, results[:written], strict=False))
        used = set(upstream([*outputs, *updates.values()]))
        self.read = [p for p in range(written, len(inputs)) if inputs[p] in used]
        if any(type(operands[p]) is Node for p in self.read) or any(0 in x.shape for x in used):
            raise CompileError("it reads a value that was not kept, or an empty one")
        self.graph = Subgraph([*(inputs[p] for p in self.read), *updates], outputs, updates)


def with_handed_on(
    outputs: list[Array], handed_on: Sequence[int | None], operands: Sequence[Any]
) -> list[Array]:
    """All the results of a call, from the outputs of its graph."""
    if len(outputs) == len(handed_on):
        return outputs
    fresh = iter(outputs)
    return [next(fresh) if place is None else operands[place] for place in handed_on]


def _traced(
    function: Callable[..., Sequence[Any]], operands: Sequence[Any], settings: dict[str, Any]
) -> tuple[list[Node], list[Node]]:
    trace = Trace()
    inputs = [trace.input(getattr(x, "shape", ()), getattr(x, "dtype", float64)) for x in operands]
    kinds = [Number if type(x) is float else Tensor for x in operands]
    for node, x in zip(inputs, operands, strict=True):
        node.attrs["nonzero"] = type(x) is float  # as for an optimiser's settings
    with Switch(trace=trace, recording=False, keep=False, probe=None):
        results = function(*map(symbolic, inputs, kinds), **settings)
        if results is None or trace.captured:
            raise CompileError("it declines")
        return inputs, [y._node() for y in results]
