"""Looking rows up in a table."""

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.errors import DTypeError, LabelError, ShapeError
from nbtensor.graph.op import Kind, Op, Spec, Value
from nbtensor.ops.activations import masked
from nbtensor.ops.indexing import gather, labels, scatter_add


class Embedding(Op):
    """table[ids]: (...) -> (..., width). The row `padding`, if there is one, gets no gradient."""

    kind = Kind.GATHER
    promoted = slice(1)
    reads = ((1,), ())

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


embedding = Embedding("embedding")
