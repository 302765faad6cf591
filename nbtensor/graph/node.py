"""A node is one use of an op. Nodes point only to older nodes, so they form a graph."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from nbtensor.graph.devices import CPU, Array, Device
from nbtensor.graph.dtypes import DType, bool_
from nbtensor.graph.op import Op, Spec
from nbtensor.graph.scopes import SCOPE, CallPath
from nbtensor.graph.sizes import Shape, comparing_formulas

TINY = 16  # values and gradients of at most this many elements stay on the graph, for drawing

_numbers = itertools.count()


class Saved:
    """An array that a gradient rule will read. Its tensor swaps in a copy before any write."""

    __slots__ = ("__weakref__", "array")

    def __init__(self, array: Array) -> None:
        self.array = array


class Node:
    """What was computed, from what. That never changes; only the notes at the end come and go."""

    __slots__ = (
        "__weakref__", "after", "attrs", "calls", "compiled", "delivered", "device", "dtype",
        "freed", "gradients", "inputs", "keep", "number", "op", "parts", "retained", "retainer",
        "saved", "scope", "seconds", "shape", "tracked", "value",
    )  # fmt: skip

    seconds: float  # how long the op took; set only under record(keep=True)
    delivered: list[tuple[Node, weakref.ref[Saved]]]  # the larger gradients; set by backward() here

    def __init__(
        self,
        op: Op,
        inputs: tuple[Node, ...],
        attrs: dict[str, Any],
        shape: Shape,
        dtype: DType,
        device: Device,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.number = next(_numbers)
        self.scope = SCOPE.get()
        self.calls: CallPath | None = None
        self.after: tuple[Node, ...] = ()  # must run first, though no value flows from them
        self.parts: tuple[Spec, ...] = ()  # if there are several outputs; `pick` takes out one
        self.tracked = False  # a gradient can flow through this node

        self.value: Array | None = None  # kept if tiny, or under record(keep=True)
        self.retained: weakref.ref[Array] | None = None  # the value of a leaf that is not tiny
        self.keep = False  # made under record(keep=True)
        self.compiled = False  # in eager code on the CPU: see core/on_cpu.py
        self.saved: dict[int, Saved] | None = None  # for the gradient rule, by position
        self.freed = False  # backward() has passed through and dropped `saved`
        self.gradients: dict[int, Array] | None = None  # from a backward() here, by node number
        self.retainer: Any = None  # weakly, the storage that wants the gradient at this node

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def with_inputs(self, inputs: Sequence[Node], attrs: dict[str, Any] | None = None) -> Node:
        """A new node that does the same to other inputs of the same shapes and dtypes."""
        attrs = self.attrs if attrs is None else attrs
        new = Node(self.op, tuple(inputs), attrs, self.shape, self.dtype, self.device)
        new.parts, new.scope, new.calls = self.parts, self.scope, self.calls
        return new

    def __repr__(self) -> str:
        return f"<{self.op} node {self.shape} {self.dtype}>"


@comparing_formulas
def make_node(
    op: Op,
    inputs: tuple[Node, ...] = (),
    attrs: dict[str, Any] | None = None,
    *,
    device: Device = CPU,
    after: tuple[Node, ...] = (),
) -> Node:
    """A node whose shape and dtype come from its op's rule, with nothing computed."""
    attrs = attrs or {}
    spec = op.infer(*inputs, **attrs)
    if isinstance(spec, list):
        node = Node(op, inputs, attrs, (), bool_, device)
        node.parts = tuple(spec)
    else:
        node = Node(op, inputs, attrs, tuple(spec.shape), spec.dtype, device)
    node.after = after
    return node
