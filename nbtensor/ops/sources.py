"""Where values enter a graph, and where they leave it."""

import math
from typing import Any

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule, Device
from nbtensor.graph.dtypes import DType, bool_, int64
from nbtensor.graph.node import Node
from nbtensor.graph.op import Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.sizes import Shape


class SourceOp(Op):
    kind = Kind.SOURCE

    def infer(self, *inputs: Spec, shape: Shape, dtype: DType, **attrs: Any) -> Spec:
        return Spec(shape, dtype)


class Input(SourceOp):
    """A value from outside the graph: (shape, dtype, name)."""


class Constant(SourceOp):
    """A number or an array that is part of the graph: (shape, dtype, value)."""

    def compute(self, xp: ArrayModule, *, shape: Shape, dtype: DType, value: Any) -> Array:
        return xp.array(xp.broadcast_to(xp.asarray(value, dtype), shape), order="C")


class Variable(SourceOp):
    """A value whose gradient is wanted: (shape, dtype, name, owner).

    `owner` is a weak reference to whatever holds the `.grad`. If the value was itself computed
    in the graph, that node is the one input.
    """

    def define(self, x: Value, **attrs: Any) -> Value:
        return x

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, **attrs: Any) -> Value:
        return g


class Positions(Op):
    """Each element's place in row-major order: 0, 1, 2, ... `like` only lends its device."""

    kind = Kind.SOURCE

    def infer(self, like: Spec, *, shape: Shape) -> Spec:
        return Spec(shape, int64)

    def compute(self, xp: ArrayModule, like: Array, *, shape: Shape) -> Array:
        return xp.arange(math.prod(shape), dtype=np.int64).reshape(shape)

    def batch(self, mapped: Mapped, like: Value, *, shape: Shape) -> Value:
        return positions(like, shape=shape)

    def onnx(self, builder: Builder, like: Value, *, shape: Shape) -> Value:
        count = math.prod(shape)
        start, stop, step = (builder.constant(n, (), int64) for n in (0, count, 1))
        return builder.Range(start, stop, step, like=Spec((count,), int64)).reshape(shape)


class Pick(Op):
    """Output number `part` of a node that has several."""

    kind = Kind.MOVEMENT

    def infer(self, node: Any, *, part: int) -> Spec:
        spec: Spec = node.parts[part]
        return spec

    def compute(self, xp: ArrayModule, results: tuple[Array, ...], *, part: int) -> Array:
        return results[part]


class Assign(Op):
    """The value that the input `state` takes when the graph has run. Until then it is unchanged."""

    kind = Kind.ELEMENTWISE

    def infer(self, state: Spec, value: Spec) -> Spec:
        return Spec(state.shape, state.dtype)

    def compute(self, xp: ArrayModule, state: Array, value: Array) -> Array:
        return xp.array(value)


class Group(Op):
    """Has no value to speak of. Whatever needs it needs the nodes in its `after`."""

    kind = Kind.SOURCE

    def infer(self) -> Spec:
        return Spec((), bool_)

    def compute(self, xp: ArrayModule) -> Array:
        return xp.ones((), bool_)


input_ = Input("input")
constant = Constant("constant")
variable = Variable("variable")
positions = Positions("positions")
pick = Pick("pick")
assign = Assign("assign")
group = Group("group")


def constant_node(value: Any, shape: Shape, dtype: DType, device: Device) -> Node:
    """A node for a number, a size or an array on the host, which broadcasts to `shape`."""
    attrs = {"shape": shape, "dtype": dtype, "value": value}
    return Node(constant, (), attrs, shape, dtype, device)
