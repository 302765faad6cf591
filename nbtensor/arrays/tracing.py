"""Running code on symbolic tensors, to get its graph and compute nothing."""

from collections.abc import Callable

import numpy as np

from nbtensor.arrays.cell import Cell
from nbtensor.arrays.operands import Number
from nbtensor.arrays.tensor import Tensor, assemble, symbolic
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.dtypes import DType, float64
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.sizes import Shape
from nbtensor.ops.sources import assign, input_


class Trace:
    """What traced code took from outside. Use it with `Switch(trace=...)`.

    A real tensor that the code touches is left as it is. A symbolic *shadow* of its cell takes
    the reads, the writes and the gradient instead.
    """

    def __init__(self) -> None:
        self.captured: dict[Node, Cell] = {}
        self.settings: dict[Node, Callable[[], float]] = {}
        # Objects that stood in for others, with their attributes as they must stay.
        self.twins: list[tuple[object, dict[str, object]]] = []
        self._shadows: dict[Cell, tuple[Cell, Node]] = {}  # each with its first node
        self._sources: dict[Cell, Node] = {}
        self._slots = 0

    def restart(self) -> None:
        """Forget the writes so far, to trace more code. A captured tensor keeps its slot."""
        self._shadows.clear()

    def input(
        self, shape: Shape, dtype: DType, device: Device = CPU, name: str | None = None
    ) -> Node:
        """A value that is supplied when the graph runs."""
        attrs = {"shape": shape, "dtype": dtype, "name": name, "slot": self._slots}
        self._slots += 1
        return make_node(input_, (), attrs, device=device)

    def setting(self, name: str, read: Callable[[], float], *, nonzero: bool = False) -> Tensor:
        """A Python float that is read again whenever the graph runs."""
        node = self.input((), float64, name=name)
        node.attrs["nonzero"] = nonzero
        self.settings[node] = read
        return symbolic(node, Number)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """The symbolic tensor that takes the place of `tensor`."""
        cell = tensor._cell
        if cell.buffer is None:
            return tensor
        if cell not in self._shadows:
            if cell.tracked and not cell.attached:
                raise CompileError("it uses a tensor that was recorded outside it")
            if (source := self._sources.get(cell)) is None:
                source = self.input(cell.buffer.shape, cell.buffer.dtype, cell.device, cell.name)
                self.captured[source], self._sources[cell] = cell, source
            shadow = Cell(None)
            shadow.device, shadow.name, shadow.attached = cell.device, cell.name, cell.attached
            shadow.restart(source)
            self._shadows[cell] = (shadow, shadow.current())
        return assemble(self._shadows[cell][0], tensor._step, None)

    def assignments(self) -> list[Node]:
        """An `assign` node for each captured tensor that the code wrote to."""
        nodes = []
        for cell, (shadow, first) in self._shadows.items():
            if shadow.current() is not first:
                self._refuse_aliases(cell)
                inputs = (self._sources[cell], shadow.current())
                nodes.append(make_node(assign, inputs, device=cell.device))
        return nodes

    def _refuse_aliases(self, cell: Cell) -> None:
        if cell.device is CPU and not cell.buffer.flags.writeable:  # type: ignore[union-attr]
            raise CompileError("it writes to a read-only tensor")
        if cell.shared and cell.device is CPU:
            for other in self._shadows:
                near = other is not cell and other.shared and other.device is CPU
                if near and np.may_share_memory(cell.buffer, other.buffer):
                    raise CompileError("it writes to a tensor that shares its memory with another")
