"""The two kinds of value that gradient rules run on. Each is a `Values` for `backpropagate`."""

from typing import Any

import numpy as np

from nbtensor.arrays.creation import zeros
from nbtensor.core.recording import pick_node
from nbtensor.core.tensor import Tensor, symbolic, wrap
from nbtensor.graph.devices import CPU, Array
from nbtensor.graph.node import Node
from nbtensor.graph.op import OUT, Spec


class OnArrays:
    """Runs the rules on bare arrays: fastest, but the gradient has no graph."""

    in_place = True

    def recall(self, node: Node, wrts: list[int], known: list[Any]) -> None:
        assert node.saved is not None
        for position, saved in node.saved.items():
            known[position + 2] = saved.array  # OUT is -1, so the result lands in place 1

    def zeros(self, spec: Spec, like: Node) -> Array:
        if like.device is CPU:
            return np.zeros(spec.shape, spec.dtype)
        return zeros(spec.shape, spec.dtype, device=like.device)._data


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
        return zeros(spec.shape, spec.dtype, device=like.device)

    def _tensor(self, node: Node, array: Array | None) -> Tensor:
        if array is None:
            return symbolic(node)
        tensor = wrap(array)
        tensor._storage.become(node)
        tensor._storage.shared = (
            True  # the array may still be lent by a tensor that is written later
        )
        return tensor
