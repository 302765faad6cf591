"""Ops that combine the elements along some axes into one, or into running totals and products.

The gradients of products never divide, so they are right at zeros too, to any order.
"""

import math
from typing import Any

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import DType, float16, float32, int64
from nbtensor.graph.errors import DTypeError, ShapeError
from nbtensor.graph.op import OUT, Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.sizes import Shape, Size
from nbtensor.ops.batching import TakesStacks
from nbtensor.ops.kernels import running_sums, summed
from nbtensor.ops.logic import astype, isnan, where
from nbtensor.ops.movement import broadcast_to, concat, reshape, transpose
from nbtensor.ops.sources import positions

Axes = tuple[int, ...]


def reduced(shape: Shape, axes: Axes, keepdims: bool) -> Shape:
    if keepdims:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def unreduced(result: Value, x: Spec, axes: Axes) -> Value:
    """A reduction's result with its axes of size 1 in place, so that it lines up with `x`."""
    return reshape(result, shape=reduced(x.shape, axes, keepdims=True))


def counting(x: Spec) -> DType:
    """The dtype to count the elements of `x` in: float16 ends at 65,504."""
    return float32 if x.dtype == float16 else x.dtype


def divided(x: Value, count: Size | Value) -> Value:
    """x / count, where the count may be too large for the dtype of `x`."""
    if x.dtype == float16:
        return astype(astype(x, dtype=float32) / count, dtype=float16)
    return x / count


class Reduction(Op):
    kind = Kind.REDUCTION
    checks_itself = True

    def infer(self, x: Spec, *, axes: Axes, keepdims: bool) -> Spec:
        return Spec(reduced(x.shape, axes, keepdims), x.dtype)

    def batch(self, mapped: Mapped, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return self(x, axes=tuple(axis + 1 for axis in axes), keepdims=keepdims)

    def onnx(self, builder: Builder, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        if not axes:  # to ONNX, that would mean all of them
            return self(x[None], axes=(0,), keepdims=False)
        if not self.onnx_name:
            return self.define(x, axes=axes, keepdims=keepdims)
        return builder.call(self.onnx_name, x, axes, keepdims=keepdims)


class Sum(Reduction):
    """The total, in the input's dtype."""

    def compute(self, xp: ArrayModule, x: Array, *, axes: Axes, keepdims: bool) -> Array:
        total = summed(xp, x, axes, keepdims)
        return total if total.dtype is x.dtype else total.astype(x.dtype)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return broadcast_to(unreduced(g, x, axes), shape=x.shape)


class Mean(Reduction):
    """The average."""

    floating = True

    def compute(self, xp: ArrayModule, x: Array, *, axes: Axes, keepdims: bool) -> Array:
        total = summed(xp, x, axes, keepdims)
        average = total / (x.size // (total.size or 1))
        return average if total.dtype is x.dtype else average.astype(x.dtype)

    def define(self, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return sum_(x, axes=axes, keepdims=keepdims) / math.prod(x.shape[axis] for axis in axes)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        share = divided(g, math.prod([x.shape[axis] for axis in axes]))
        if isinstance(share, np.generic) and x.shape:  # the usual loss: quicker filled than viewed
            filled = np.empty(x.shape, share.dtype)
            filled.fill(share)
            return filled
        return broadcast_to(unreduced(share, x, axes), shape=x.shape)


class Selection(Reduction):
    """Picks one of the elements, so there must be some."""

    takes = "buif"

    def infer(self, x: Spec, *, axes: Axes, keepdims: bool) -> Spec:
        if x.dtype.kind == "c":
            raise DTypeError(f"{self}: complex numbers have no order. Take nbt.abs(x) first.")
        if any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(
                f"{self}: shape {x.shape} has no elements along axes {axes} to choose from. "
                "Check for an empty tensor first."
            )
        return super().infer(x, axes=axes, keepdims=keepdims)


class Extreme(Selection):
    """The largest, or the smallest, element. NaN wins, and ties share the gradient evenly."""

    reads = ((0, OUT),)

    def compute(self, xp: ArrayModule, x: Array, *, axes: Axes, keepdims: bool) -> Array:
        return getattr(x, self.name)(axes, keepdims=keepdims)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        chosen = (x == unreduced(out, x, axes)) | isnan(x)
        ties = sum_(astype(chosen, dtype=counting(g)), axes=axes, keepdims=True)
        return where(chosen, divided(unreduced(g, x, axes), ties), 0)


class PlaceOfExtreme(Selection):
    """The position of the first largest, or smallest, element along one axis."""

    def __init__(self, name: str, extreme: Extreme) -> None:
        super().__init__(name)
        self.extreme = extreme

    def infer(self, x: Spec, *, axes: Axes, keepdims: bool) -> Spec:
        return Spec(super().infer(x, axes=axes, keepdims=keepdims).shape, int64)

    def compute(self, xp: ArrayModule, x: Array, *, axes: Axes, keepdims: bool) -> Array:
        return getattr(x, self.name)(axes[0], keepdims=keepdims).astype(int64, copy=False)

    def define(self, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        length = x.shape[axes[0]]
        places = positions(x, shape=(length, *[1] * (x.ndim - axes[0] - 1)))
        chosen = (x == self.extreme(x, axes=axes, keepdims=True)) | isnan(x)
        return min_(where(chosen, places, length), axes=axes, keepdims=keepdims)

    def onnx(self, builder: Builder, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        name = "ArgMax" if self is argmax else "ArgMin"
        return builder.call(name, x, axis=axes[0], keepdims=keepdims)


def sum_to(g: Value, shape: Shape) -> Value:
    """Undo broadcasting: add up `g` over every axis along which `shape` was stretched."""
    new = g.ndim - len(shape)
    stretched = (new + axis for axis, n in enumerate(shape) if n == 1 and g.shape[new + axis] != 1)
    total: Any = sum_(g, axes=(*range(new), *stretched), keepdims=False)
    return total if total.shape == shape else reshape(total, shape=shape)


sum_ = Sum("sum", onnx="ReduceSum")
mean = Mean("mean", onnx="ReduceMean")
max_ = Extreme("max", onnx="ReduceMax")
min_ = Extreme("min", onnx="ReduceMin")
argmax = PlaceOfExtreme("argmax", max_)
argmin = PlaceOfExtreme("argmin", min_)


def _delayed(x: Value, steps: int, fill: float) -> Value:
    """`x` moved `steps` places along its last axis, with `fill` in the places left empty."""
    turned = concat(x[..., -steps:], x[..., :-steps], axis=x.ndim - 1)
    return where(positions(x, shape=x.shape[-1:]) < steps, fill, turned)


class Scan(TakesStacks):
    kind = Kind.REDUCTION

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)


class Cumsum(Scan):
    """Each element plus all before it."""

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return running_sums(xp, x)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return cumsum(g[..., ::-1])[..., ::-1]

    def onnx(self, builder: Builder, x: Value) -> Value:
        return builder.CumSum(x, int64.type(-1))


class Cumprod(Scan):
    """Each element times all before it."""

    reads = ((0, OUT),)
    complex_rule = "analytic"

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return xp.cumprod(x, axis=-1, dtype=x.dtype)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        # From the end backwards, total[i] = g[i] + x[i + 1] * total[i + 1]. Each round below
        # doubles the number of terms that every total holds.
        total, factor, reach = g[..., ::-1], _delayed(x[..., ::-1], 1, 0), 1
        while reach < x.shape[-1]:
            total = total + factor * _delayed(total, reach, 0)
            factor, reach = factor * _delayed(factor, reach, 0), 2 * reach
        return _delayed(out, 1, 1) * total[..., ::-1]

    def onnx(self, builder: Builder, x: Value) -> Value:
        steps = transpose(x, axes=(x.ndim - 1, *range(x.ndim - 1)))
        ones, zeros = (
            builder.constant(1, x.shape[:-1], x.dtype),
            builder.constant(0, x.shape[-1:], x.dtype),
        )
        return transpose(builder.running(ones, steps, zeros), axes=(*range(1, x.ndim), 0))


class Prod(TakesStacks):
    """The product along the last axis."""

    kind = Kind.REDUCTION
    reads = ((0,),)
    complex_rule = "analytic"

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape[:-1], x.dtype)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return xp.prod(x, axis=-1, dtype=x.dtype)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        before = cumprod(_delayed(x, 1, 1))
        after = cumprod(_delayed(x[..., ::-1], 1, 1))[..., ::-1]
        return g[..., None] * before * after

    def onnx(self, builder: Builder, x: Value) -> Value:
        return builder.ReduceProd(x, (x.ndim - 1,), keepdims=0)


cumsum = Cumsum("cumsum")
cumprod = Cumprod("cumprod")
prod = Prod("prod")
