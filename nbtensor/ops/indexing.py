"""Reading and writing an array at arrays of indices: gathers, scatters, embeddings and segments.

They always address the leading axes, one array each; `Tensor` transposes its way there. A segment
is the rows that share a number, as the edges of a graph do that reach one node.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import float16, int64
from nbtensor.graph.errors import DTypeError, LabelError, ShapeError
from nbtensor.graph.op import OUT, Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.shapes import broadcast
from nbtensor.graph.sizes import Shape, Size, is_negative
from nbtensor.ops.activations import masked
from nbtensor.ops.batching import TakesStacks, aligned, all_mapped, count_rows, merged, padded
from nbtensor.ops.elementwise import Elementwise
from nbtensor.ops.kernels import LONGEST_CHAIN, WIDER, extremes_at, flat_places, sums_at, write_at
from nbtensor.ops.logic import astype, detach, isnan, where
from nbtensor.ops.movement import broadcast_to, reshape
from nbtensor.ops.reductions import counting, divided
from nbtensor.ops.sources import positions


def out_of_range(index: Any, axis: int, size: Size) -> IndexError:
    choice = f"Indices run from {-size} to {size - 1}." if size else "That axis is empty."
    return IndexError(f"Index {index} is out of range for axis {axis} of size {size}. {choice}")


class InRange(TakesStacks):
    """Indices into `axis` of length `size`, checked and counted from the left."""

    kind = Kind.ELEMENTWISE

    def infer(self, indices: Spec, *, axis: int, size: Size) -> Spec:
        return Spec(indices.shape, int64)

    def compute(self, xp: ArrayModule, indices: Array, *, axis: int, size: int) -> Array:
        outside = (indices < -size) | (indices >= size)
        if outside.any():
            raise out_of_range(indices[outside][0], axis, size)
        indices = indices.astype(int64)
        return xp.where(indices < 0, indices + size, indices)

    def onnx(self, builder: Builder, indices: Value, *, axis: int, size: Size) -> Value:
        indices = astype(indices, dtype=int64)
        # ONNX has no way to raise. An index that is out of range stays so, for a lookup to refuse.
        return where(indices < -size, size, where(indices < 0, indices + size, indices))


class Labels(TakesStacks):
    """Class numbers, checked to be whole and below `classes`."""

    kind = Kind.ELEMENTWISE

    def infer(self, labels: Spec, *, classes: Size) -> Spec:
        return Spec(labels.shape, int64)

    def compute(self, xp: ArrayModule, labels: Array, *, classes: int) -> Array:
        if labels.dtype == int64 and labels.size and labels.view("uint64").max() < classes:
            return labels.copy()  # seen as unsigned, a negative label would have been too large
        valid = (labels >= 0) & (labels < classes)
        if labels.dtype.kind == "f":
            valid &= labels == xp.floor(labels)
        if not valid.all():
            where_ = [int(axis[0]) for axis in xp.nonzero(xp.atleast_1d(~valid))]
            raise LabelError(
                f"The label {labels[~valid][0]} at position {where_} is not one of the {classes} "
                f"classes that the scores have. Number the classes 0 to {classes - 1}, or give "
                "the model one output for each class."
            )
        return labels.astype(int64)

    def onnx(self, builder: Builder, labels: Value, *, classes: Size) -> Value:
        return astype(labels, dtype=int64)


class Refuse(Elementwise):
    """Booleans that must all be false. This is how traced code checks values."""

    takes = "b"
    checks_itself = False

    def compute(self, xp: ArrayModule, invalid: Array, *, message: str) -> Array:
        if invalid.any():
            raise ValueError(message)
        return invalid.copy()

    def define(self, invalid: Value, *, message: str) -> Value:
        return labels(astype(invalid, dtype=int64), classes=1) != 0  # which every back end checks

    def onnx(self, builder: Builder, invalid: Value, *, message: str) -> Value:
        return builder.Identity(invalid)


def _gathered(x: Spec, indices: tuple[Spec, ...]) -> Shape:
    return (*broadcast("indexing", *(i.shape for i in indices)), *x.shape[len(indices) :])


def along(places: Value, axis: int, shape: Shape) -> list[Value]:
    """Indices into every axis of `shape`: `places` for `axis`, and its own line for the others."""
    return [
        places if i == axis else positions(places, shape=(size, *[1] * (len(shape) - i - 1)))
        for i, size in enumerate(shape)
    ]


def _in_own_row(mapped: Mapped, indices: Sequence[Value], count: Size) -> list[Value]:
    """Indices into a mapped array: the number of each row, and then `indices` for that row."""
    return aligned([True, *mapped], [positions(indices[0], shape=(count,)), *indices])


def onnx_scatter(
    builder: Builder, x: Value, value: Value, places: Value, axes: int, reduction: str = "none"
) -> Value:
    """`x` with `value` put at `places`, which count along its first `axes` axes as one."""
    count, width = math.prod(places.shape), math.prod(x.shape[axes:])
    rows = reshape(x, shape=(math.prod(x.shape[:axes]), width))
    value = reshape(broadcast_to(value, shape=places.shape + x.shape[axes:]), shape=(count, width))
    places = broadcast_to(reshape(places, shape=(count, 1)), shape=value.shape)
    rows = builder.ScatterElements(rows, places, value, reduction=reduction, like=rows)
    return reshape(rows, shape=x.shape)


class ByIndices(Op):
    """The last operands are arrays of indices that have been through `in_range`."""

    kind = Kind.GATHER

    def kept(self, wrt: int, count: int) -> tuple[int, ...]:
        return tuple(range(self.promoted.stop, count))


class Gather(ByIndices):
    """x[indices]"""

    promoted = slice(1)
    fresh_shares = (0,)

    def infer(self, x: Spec, *indices: Spec) -> Spec:
        return Spec(_gathered(x, indices), x.dtype)

    def compute(self, xp: ArrayModule, x: Array, *indices: Array) -> Array:
        out = x[indices]
        return out if any(i.ndim for i in indices) else out.copy()  # 0-d indices give a view

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *indices: Value) -> Value:
        return scatter_add(g, *indices, shape=x.shape)

    def batch(self, mapped: Mapped, x: Value, *indices: Value) -> Value:
        if mapped[0]:
            return gather(x, *_in_own_row(mapped[1:], indices, x.shape[0]))
        return gather(x, *aligned(mapped[1:], indices))

    def onnx(self, builder: Builder, x: Value, *indices: Value) -> Value:
        rows = reshape(x, shape=(math.prod(x.shape[: len(indices)]), *x.shape[len(indices) :]))
        return builder.Gather(rows, flat_places(indices, x.shape))


def _row_sums(xp: ArrayModule, height: int, width: int, rows: Array, values: Array) -> Array:
    # `add.at` is many times quicker on single elements of a vector than on anything else.
    places = rows if width == 1 else (rows[:, None] * width + xp.arange(width)).reshape(-1)
    return sums_at(xp, height * width, places, values).reshape(height, width)


class ScatterAdd(ByIndices):
    """Zeros of `shape`, with `value` added at the indices. Repeated indices add up."""

    promoted = slice(1)

    def infer(self, value: Spec, *indices: Spec, shape: Shape) -> Spec:
        return Spec(shape, value.dtype)

    def compute(self, xp: ArrayModule, value: Array, *indices: Array, shape: Shape) -> Array:
        dtype, rows = value.dtype, flat_places(indices, shape).reshape(-1)
        height, width = math.prod(shape[: len(indices)]), math.prod(shape[len(indices) :])
        value = xp.broadcast_to(value, _gathered(Spec(shape, dtype), indices)).reshape(-1)
        rounds = dtype == float16 or (dtype in WIDER and rows.size > LONGEST_CHAIN)
        if rounds and xp is np:  # on a GPU, counting would make the host wait
            counts = np.bincount(rows.astype(np.intp, copy=False), minlength=1)
            rounds = counts.max() > (1 if dtype == float16 else LONGEST_CHAIN)
            if rounds and height > rows.size:  # a large table is not worth widening as a whole
                used, rows = np.unique(rows, return_inverse=True)
                out = np.zeros((height, width), dtype)
                sums = _row_sums(np, used.size, width, rows, value.astype(WIDER[dtype]))
                out[used] = sums
                return out.reshape(shape)
        sums = _row_sums(xp, height, width, rows, value.astype(WIDER[dtype]) if rounds else value)
        return sums.astype(dtype, copy=False).reshape(shape)

    def vjp(self, wrt: int, g: Value, out: Value, value: Value, *at: Value, shape: Shape) -> Value:
        return gather(g, *at)

    def batch(self, mapped: Mapped, value: Value, *at: Value, shape: Shape) -> Value:
        shape = (count_rows(mapped, (value, *at)), *shape)
        at = tuple(_in_own_row(mapped[1:], at, shape[0]))
        whole = _gathered(Spec(shape, value.dtype), at)
        value = broadcast_to(padded(value, len(whole) - 1) if mapped[0] else value, shape=whole)
        return scatter_add(value, *at, shape=shape)

    def onnx(self, builder: Builder, value: Value, *at: Value, shape: Shape) -> Value:
        zeros = builder.constant(0, shape, value.dtype)
        return onnx_scatter(builder, zeros, value, flat_places(at, shape), len(at), "add")


class Scatter(ByIndices):
    """x with x[indices] replaced by `value`, which has that shape. The last of repeats wins."""

    promoted = slice(2)

    def infer(self, x: Spec, value: Spec, *indices: Spec) -> Spec:
        return Spec(x.shape, x.dtype)

    def compute(self, xp: ArrayModule, x: Array, value: Array, *indices: Array) -> Array:
        out = xp.array(x, order="C")
        write_at(xp, out, indices, value)
        return out

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, value: Value, *at: Value) -> Value:
        if wrt == 0:
            return scatter(g, broadcast_to(positions(g, shape=()), shape=value.shape), *at)
        # Scatter each element's own number, and see whose number is left standing.
        numbers = positions(g, shape=value.shape)
        standing = gather(scatter(positions(g, shape=x.shape), numbers, *at), *at)
        return where(standing == numbers, gather(g, *at), 0)

    def batch(self, mapped: Mapped, *inputs: Value) -> Value:
        x, value, *_ = all_mapped(mapped, inputs)
        return scatter(x, value, *_in_own_row(mapped[2:], inputs[2:], x.shape[0]))

    def onnx(self, builder: Builder, x: Value, value: Value, *at: Value) -> Value:
        # ONNX lets any of repeats win, so all of them are given the value of the last.
        places, rest = flat_places(at, x.shape), x.shape[len(at) :]
        nobody = builder.constant(0, (math.prod(x.shape[: len(at)]),), int64)
        last = onnx_scatter(builder, nobody, positions(x, shape=places.shape), places, 1, "max")
        value = broadcast_to(value, shape=places.shape + rest)
        rows = reshape(value, shape=(math.prod(places.shape), *rest))
        return onnx_scatter(builder, x, gather(rows, gather(last, places)), places, len(at))


class TopK(TakesStacks):
    """The k largest elements along the last axis, largest first, and their positions."""

    kind = Kind.GATHER
    takes = "buif"
    reads = ((OUT,),)

    def infer(self, x: Spec, *, k: Size) -> list[Spec]:
        if is_negative(x.shape[-1] - k) or is_negative(k):
            raise ShapeError(f"topk: k is {k}. Choose from 0 to {x.shape[-1]}, the axis's length.")
        shape = (*x.shape[:-1], k)
        return [Spec(shape, x.dtype), Spec(shape, int64)]

    def compute(self, xp: ArrayModule, x: Array, *, k: int) -> tuple[Array, Array]:
        # Sorting the reversed axis, then reading it backwards, lets the first of equals win.
        backwards = xp.argsort(x[..., ::-1], axis=-1, kind="stable")[..., ::-1][..., :k]
        places = (x.shape[-1] - 1 - backwards).astype(int64)
        return xp.take_along_axis(x, places, axis=-1), places

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, k: int) -> Value:
        return scatter_add(g[0], *along(out[1], x.ndim - 1, x.shape), shape=x.shape)

    def onnx(self, builder: Builder, x: Value, *, k: int) -> Value:
        return builder.TopK(x, (k,))


in_range = InRange("in_range")
labels = Labels("labels")
refuse = Refuse("refuse")
gather = Gather("gather")
scatter_add = ScatterAdd("scatter_add")
scatter = Scatter("scatter")
topk = TopK("topk")


class Embedding(Op):
    """table[ids]: (...) -> (..., width). The row `padding`, if there is one, gets no gradient."""

    kind = Kind.GATHER
    promoted = slice(1)
    reads = ((1,), ())
    fresh_shares = (0,)

    def infer(self, table: Spec, ids: Spec, *, padding: int | None) -> Spec:
        if ids.dtype.kind not in "ui":
            raise DTypeError(
                f"embedding: ids are whole numbers, but these are {ids.dtype}. Convert them with "
                ".astype(nbt.int64)."
            )
        if len(table.shape) != 2:
            raise ShapeError(f"embedding: the weight has shape {table.shape}. Pass (rows, width).")
        return Spec((*ids.shape, table.shape[1]), table.dtype)

    def compute(self, xp: ArrayModule, table: Array, ids: Array, *, padding: int | None) -> Array:
        ids, rows = xp.asarray(ids), table.shape[0]
        if (outside := (ids < 0) | (ids >= rows)).any():
            raise LabelError(
                f"embedding: the id {ids[outside][0]} is not one of the table's {rows} rows. "
                f"Number the tokens 0 to {rows - 1}, or make num_embeddings larger."
            )
        return gather(table, ids)

    def define(self, table: Value, ids: Value, *, padding: int | None) -> Value:
        return gather(table, labels(ids, classes=table.shape[0]))

    def vjp(
        self, wrt: int, g: Value, out: Value, table: Value, ids: Value, *, padding: int | None
    ) -> Value:
        ids = labels(ids, classes=table.shape[0])
        if padding is not None:
            g = masked((ids != padding)[..., None], g)
        return scatter_add(g, ids, shape=table.shape)

    def batch(self, mapped: Mapped, table: Value, ids: Value, *, padding: int | None) -> Value:
        if not mapped[0]:
            return embedding(table, ids, padding=padding)
        ids = labels(ids, classes=table.shape[1])
        out = gather.batch(mapped, table, ids)
        return out if padding is None else where((ids == padding)[..., None], detach(out), out)


embedding = Embedding("embedding")


class GroupIds(TakesStacks):
    """Numbers of groups, checked to be below `count`. `name` says who is asking."""

    kind = Kind.ELEMENTWISE

    def infer(self, ids: Spec, *, count: Size, name: str) -> Spec:
        return Spec(ids.shape, int64)

    def compute(self, xp: ArrayModule, ids: Array, *, count: int, name: str) -> Array:
        outside = (ids < 0) | (ids >= count)
        if outside.any():
            raise LabelError(
                f"{name}: got the number {ids[outside][0]}, but there are {count} groups. Number "
                "them from 0, and pass a count that is above the largest number."
            )
        return ids.astype(int64)

    def onnx(self, builder: Builder, ids: Value, *, count: Size, name: str) -> Value:
        return astype(ids, dtype=int64)


class SegmentExtreme(ByIndices):
    """The largest, or smallest, of the rows with each id; 0 if none. Ties share the gradient."""

    promoted = slice(1)
    takes = "uif"

    def __init__(self, name: str, kernel: str) -> None:
        super().__init__(name)
        self.kernel = kernel

    def infer(self, x: Spec, ids: Spec, *, shape: Shape) -> Spec:
        return Spec(shape, x.dtype)

    def compute(self, xp: ArrayModule, x: Array, ids: Array, *, shape: Shape) -> Array:
        return extremes_at(xp, self.kernel, shape, ids, x)

    def kept(self, wrt: int, count: int) -> tuple[int, ...]:
        return (0, 1, OUT)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, ids: Value, *, shape: Shape) -> Value:
        chosen = (x == gather(out, ids)) | isnan(x)
        ties = scatter_add(astype(chosen, dtype=counting(g)), ids, shape=shape)
        return where(chosen, divided(gather(g, ids), gather(ties, ids)), 0)

    def batch(self, mapped: Mapped, x: Value, ids: Value, *, shape: Shape) -> Value:
        x, ids = all_mapped(mapped, (x, ids))
        count = x.shape[0]
        ids = ids + shape[0] * positions(ids, shape=(count, 1))  # each row has segments of its own
        out = self(merged(x), merged(ids), shape=(count * shape[0], *shape[1:]))
        return reshape(out, shape=(count, *shape))

    def onnx(self, builder: Builder, x: Value, ids: Value, *, shape: Shape) -> Value:
        start = scatter(builder.constant(0, shape, x.dtype), x, ids)  # any row of a segment will do
        return onnx_scatter(builder, start, x, ids, 1, self.kernel[:3])


group_ids = GroupIds("group_ids")
segment_max = SegmentExtreme("segment_max", "maximum")
segment_min = SegmentExtreme("segment_min", "minimum")
