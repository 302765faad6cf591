"""Sorting along the last axis, and looking values up. NaN counts as larger than any number."""

import math

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import bool_, int64
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.ops.arithmetic import minimum
from nbtensor.ops.batching import TakesStacks, aligned, all_mapped
from nbtensor.ops.indexing import along, gather, scatter_add
from nbtensor.ops.logic import astype, isnan, where
from nbtensor.ops.movement import broadcast_to, reshape
from nbtensor.ops.reductions import sum_
from nbtensor.ops.sources import positions


def _onnx_sort(builder: Builder, x: Value, descending: bool) -> Value:
    like = [Spec(x.shape, x.dtype), Spec(x.shape, int64)]
    return builder.TopK(x, x.shape[-1:], largest=descending, like=like)


def _count(found: Value) -> Value:
    return sum_(astype(found, dtype=int64), axes=(found.ndim - 1,), keepdims=False)


class Argsort(TakesStacks):
    """The positions that put the elements in order. Equal elements keep theirs."""

    kind = Kind.GATHER
    takes = "buif"

    def infer(self, x: Spec, *, descending: bool) -> Spec:
        return Spec(x.shape, int64)

    def compute(self, xp: ArrayModule, x: Array, *, descending: bool) -> Array:
        if descending:  # reversed before and after, so that the first of equals stays first
            return x.shape[-1] - 1 - self.compute(xp, x[..., ::-1], descending=False)[..., ::-1]
        return xp.argsort(x, axis=-1, kind="stable").astype(int64, copy=False)

    def onnx(self, builder: Builder, x: Value, *, descending: bool) -> Value:
        return _onnx_sort(builder, x, descending)[1]


class Sort(TakesStacks):
    """The elements in order."""

    kind = Kind.GATHER
    takes = "buif"
    reads = ((0,),)

    def infer(self, x: Spec, *, descending: bool) -> Spec:
        return Spec(x.shape, x.dtype)

    def compute(self, xp: ArrayModule, x: Array, *, descending: bool) -> Array:
        out = xp.sort(x, axis=-1)
        return out[..., ::-1].copy() if descending else out

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, descending: bool) -> Value:
        places = argsort(x, descending=descending)
        return scatter_add(g, *along(places, x.ndim - 1, x.shape), shape=x.shape)

    def onnx(self, builder: Builder, x: Value, *, descending: bool) -> Value:
        return _onnx_sort(builder, x, descending)[0]


class SearchSorted(Op):
    """Where each value would go in the rising vector `line`, on that side of its equals."""

    kind = Kind.GATHER
    takes = "buif"
    compares = True

    def infer(self, line: Spec, values: Spec, *, side: str) -> Spec:
        if len(line.shape) != 1:
            raise ShapeError(
                f"searchsorted: the sorted tensor has shape {line.shape}. Pass a vector."
            )
        return Spec(values.shape, int64)

    def compute(self, xp: ArrayModule, line: Array, values: Array, *, side: str) -> Array:
        return xp.searchsorted(line, values, side=side).astype(int64, copy=False)

    def batch(self, mapped: Mapped, line: Value, values: Value, *, side: str) -> Value:
        if not mapped[0]:
            return searchsorted(line, values, side=side)
        # A binary search in all the lines at once, which settles one bit of the answers a round.
        values, length = all_mapped(mapped, (line, values))[1], line.shape[1]
        found = broadcast_to(positions(line, shape=()), shape=values.shape)
        for bit in reversed(range(int(length).bit_length())):
            further = minimum(found + 2**bit, length)
            last = gather.batch((True, True), line, further - 1)
            if side == "left":
                passes = (last < values) | (isnan(values) & ~isnan(last))
            else:
                passes = (last <= values) | isnan(values)
            found = where(passes, further, found)
        return found

    def onnx(self, builder: Builder, line: Value, values: Value, *, side: str) -> Value:
        return _count(line < values[..., None] if side == "left" else line <= values[..., None])


class IsIn(Op):
    """Whether each element is among the `members`."""

    kind = Kind.GATHER
    compares = True

    def infer(self, x: Spec, members: Spec) -> Spec:
        return Spec(x.shape, bool_)

    def compute(self, xp: ArrayModule, x: Array, members: Array) -> Array:
        return xp.isin(x, members)

    def batch(self, mapped: Mapped, x: Value, members: Value) -> Value:
        if not mapped[1]:
            return isin(x, members)
        members = reshape(members, shape=(members.shape[0], math.prod(members.shape[1:])))
        x, members = aligned(mapped, (x[..., None], members))
        return _count(x == members) > 0

    def onnx(self, builder: Builder, x: Value, members: Value) -> Value:
        return _count(x[..., None] == members.reshape(-1)) > 0


argsort = Argsort("argsort")
sort = Sort("sort")
searchsorted = SearchSorted("searchsorted")
isin = IsIn("isin")
