"""What the rules for `vmap` share. A *mapped* value has one more axis, the first: the rows."""

from collections.abc import Sequence
from typing import Any

from nbtensor.graph.op import Mapped, Op, Value
from nbtensor.graph.sizes import Size
from nbtensor.ops.movement import broadcast_to, reshape, transpose


def count_rows(mapped: Mapped, inputs: Sequence[Value]) -> Size:
    count: Size = inputs[mapped.index(True)].shape[0]
    return count


def all_mapped(mapped: Mapped, inputs: Sequence[Value]) -> list[Value]:
    """The inputs, with each one that is not mapped repeated for every row."""
    count = count_rows(mapped, inputs)
    pairs = zip(inputs, mapped, strict=True)
    return [x if has_rows else broadcast_to(x, shape=(count, *x.shape)) for x, has_rows in pairs]


def padded(x: Value, rank: int) -> Value:
    """The mapped `x` with axes of size 1 after the first, so that each row has `rank` axes."""
    missing = rank + 1 - x.ndim
    return reshape(x, shape=(x.shape[0], *[1] * missing, *x.shape[1:])) if missing else x


def aligned(mapped: Mapped, inputs: Sequence[Value]) -> list[Value]:
    """The inputs, shaped so that broadcasting them pairs each row with the same row."""
    pairs = list(zip(inputs, mapped, strict=True))
    rank = max(x.ndim - has_rows for x, has_rows in pairs)
    return [padded(x, rank) if has_rows else x for x, has_rows in pairs]


def swapped(x: Value) -> Value:
    """`x` with its first two axes exchanged."""
    return transpose(x, axes=(1, 0, *range(2, x.ndim)))


def merged(x: Value, axis: int = 0) -> Value:
    """`x` with `axis` and the next as one."""
    shape = x.shape
    return reshape(x, shape=(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


class TakesStacks(Op):
    """An op that treats all leading axes alike, so that the rows are just one more."""

    def batch(self, mapped: Mapped, *inputs: Value, **attrs: Any) -> Value:
        return self(*all_mapped(mapped, inputs), **attrs)
