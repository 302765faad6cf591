"""Rows that are grouped by a number, as the edges of a graph are by the node that they reach."""

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import int64
from nbtensor.graph.errors import LabelError
from nbtensor.graph.op import OUT, Builder, Kind, Op, Spec, Value
from nbtensor.graph.sizes import Shape, Size
from nbtensor.ops.indexing import ByIndices, gather, onnx_scatter, scatter, scatter_add
from nbtensor.ops.logic import astype, isnan, where
from nbtensor.ops.portable import extremes_at
from nbtensor.ops.reductions import counting, divided


class GroupIds(Op):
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

    def onnx(self, builder: Builder, x: Value, ids: Value, *, shape: Shape) -> Value:
        start = scatter(builder.constant(0, shape, x.dtype), x, ids)  # any row of a segment will do
        return onnx_scatter(builder, start, x, ids, 1, self.kernel[:3])


group_ids = GroupIds("group_ids")
segment_max = SegmentExtreme("segment_max", "maximum")
segment_min = SegmentExtreme("segment_min", "minimum")
