"""The gradient of a large table, kept as the few rows that are not zero until someone reads it.

A compiled update takes its gradient straight from those rows. Writing out all the zeros as well,
for a `.grad` that is seldom read, would make the update a third slower.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.capture.graphs import GradientLeft
from nbtensor.compiler.ir import CACHE
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import CPU, Array
from nbtensor.graph.node import Node
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import ancestry
from nbtensor.ops.elementwise import Elementwise
from nbtensor.ops.indexing import scatter_add

_SMALLER = 8  # times, at least, is all that is kept in place of the gradient


def from_rows(gradient: GradientLeft) -> Subgraph | None:
    """How it comes from far smaller values, if it does and an optimiser has already used it."""
    root = gradient.node
    if root is None or gradient.fresh or not gradient.replaced or root.device is not CPU:
        return None
    if (size := math.prod(root.shape)) * root.dtype.itemsize < CACHE:
        return None

    def is_large(node: Node) -> bool:
        return math.prod(node.shape) * _SMALLER > size

    nodes = ancestry([root], is_large)
    small = [node for node in nodes if not is_large(node)]
    ops = {node.op for node in nodes if is_large(node)}
    # Clipping, or a second lookup in the same table, adds elementwise ops.
    is_plain = all(op is scatter_add or isinstance(op, Elementwise) for op in ops)
    is_little = sum(math.prod(node.shape) for node in small) * _SMALLER <= size
    return Subgraph(small, [root]) if scatter_add in ops and is_plain and is_little else None


class TableGradient(Tensor):
    """A tensor that is computed when it is first used."""

    __slots__ = ("_graph", "_inputs")

    def __init__(self, graph: Subgraph, inputs: Sequence[Array]) -> None:
        self._graph, self._inputs = graph, inputs

    def __getattr__(self, name: str) -> Any:
        if name not in ("_storage", "_step", "_data"):
            raise AttributeError(name)
        with np.errstate(all="ignore"):  # as silent as compiled code
            (values,) = self._graph.evaluate(self._inputs)
        whole = wrap(np.ascontiguousarray(values))
        whole._storage.scratch = True  # so that a user is given a plain tensor
        self._storage, self._step, self._data = whole._storage, None, whole._data
        return getattr(self, name)
