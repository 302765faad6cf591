"""One way of calling a function, traced: what it reads, what it returns and what it changes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor.arrays.cell import Cell
from nbtensor.arrays.modes import Switch
from nbtensor.arrays.nests import leaves_of, refilled
from nbtensor.arrays.operands import Number
from nbtensor.arrays.tensor import Tensor, seen_now, wrap
from nbtensor.arrays.tracing import Trace
from nbtensor.compiler.bound import routine_between
from nbtensor.compiler.capture import faithfully, refuse_other_devices
from nbtensor.compiler.guards import Snapshot
from nbtensor.compiler.routine import Routine
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node
from nbtensor.graph.walk import ancestry


class Gradient(NamedTuple):
    """What a call leaves in a cell's `.grad`."""

    cell: Cell
    replaced: bool
    node: Node | None
    fresh: bool


def stand_for(argument: Tensor) -> Cell:
    """A cell of the tracer's own, into which each call copies this argument."""
    cell = wrap(np.zeros(argument.shape, argument.dtype))._cell
    cell.attached = cell.tracked = argument._cell.tracked
    cell.grad, cell.fresh = argument._cell.grad, argument._cell.fresh
    return cell


class TracedCall:
    """`function(*args, **kwargs)`, where `arguments` is (args, kwargs).

    `leaves` are the arguments' leaves, with a cell for each tensor and a float as a function that
    reads it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Any,
        leaves: Sequence[Any],
        snapshot: Snapshot,
    ) -> None:
        self.trace = trace = Trace()
        with Switch(trace=trace, keep=False):
            args, kwargs = refilled(arguments, map(self._symbol, leaves))
            with faithfully(trace, snapshot, Snapshot({"an argument": (args, kwargs)})):
                self.result = function(*args, **kwargs)
            returned = leaves_of(self.result)
            tensors = [seen_now(x) for x in returned if isinstance(x, Tensor)]
            self.outputs = [x._node() for x in tensors]
            self.numbers = [type(x) is Number for x in tensors]
            self.writes = {trace.captured[n.inputs[0]]: n.inputs[1] for n in trace.assignments()}
            self.gradients = [
                Gradient(cell, replaced, None if grad is None else seen_now(grad)._node(), fresh)
                for cell, replaced, grad, fresh in trace.gradients_left()
            ]
        for leaf in returned:
            if not isinstance(leaf, Tensor | int | float | complex | str | None):
                raise CompileError(f"it returns a {type(leaf).__name__}")
        # A training step has used its graph up. Any other recorded result must be differentiable.
        trains = any(gradient.node is not None for gradient in self.gradients)
        self.differentiable = not trains and any(node.tracked for node in self.outputs)

        self.results = [*self.outputs, *self.writes.values()]
        self.results += [g.node for g in self.gradients if g.node is not None]
        refuse_other_devices(self.results)
        used = set(ancestry(self.results))
        sources = (*trace.captured, *trace.settings, *trace.old_gradients)
        self.inputs = [node for node in sources if node in used]

    def _symbol(self, leaf: Any) -> Any:
        if isinstance(leaf, Cell):
            tensor = wrap(leaf.buffer)
            tensor._cell = leaf
            return self.trace.stand_in(tensor)
        return self.trace.setting("argument", leaf.read) if isinstance(leaf, Float) else leaf

    def routine(self, extra: Sequence[Node] = ()) -> Routine:
        return routine_between(self.inputs, [*self.results, *extra])


class Float:
    """Where each call leaves an argument that is a Python float."""

    value = 0.0

    def read(self) -> float:
        return self.value
