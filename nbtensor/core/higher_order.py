"""The backward pass on tensors, for a gradient that is to be differentiated again or compiled."""

from typing import Any

from nbtensor.core.backward import OnArrays
from nbtensor.core.modes import MODE
from nbtensor.core.recording import pick_node
from nbtensor.core.tensor import Tensor, symbolic, symbolic_constant, wrap
from nbtensor.graph.devices import Array, move
from nbtensor.graph.node import Node
from nbtensor.graph.op import OUT, Spec
from nbtensor.graph.sizes import symbols_in


class OnTensors:
    """Runs the rules on tensors, so that the gradient is a graph too."""

    in_place = False

    def recall(self, node: Node, wrts: list[int], known: list[Any]) -> None:
        read = {position for wrt in wrts for position in node.op.kept(wrt, len(node.inputs))}
        for position in sorted(read):
            known[position + 2] = self._value(node, position)

    def _value(self, node: Node, position: int) -> Any:
        source = node if position == OUT else node.inputs[position]
        array = None if node.saved is None else node.saved[position].array
        if not source.parts:
            return self._tensor(source, array)
        arrays = array or [None] * len(source.parts)
        return [self._tensor(pick_node(source, part), each) for part, each in enumerate(arrays)]

    def zeros(self, spec: Spec, like: Node) -> Tensor:
        if MODE.get().trace or symbols_in(spec.shape):
            return symbolic_constant(spec.dtype.type(0), spec.shape, spec.dtype, like.device)
        return wrap(OnArrays().zeros(spec, like))

    def _tensor(self, node: Node, array: Array | None) -> Tensor:
        if array is None:
            return symbolic(node)
        tensor = wrap(move(array, node.device))  # a plain number was saved on the host
        tensor._storage.become(node)
        tensor._storage.shared = True  # it may still be lent by a tensor that is written later
        return tensor
