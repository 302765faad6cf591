"""Constants, and the ops that read a shape or rearrange elements."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from nbtensor.arrays import matrices, rearranging, shaping
from nbtensor.arrays.creation import full
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float32, int64
from nbtensor.graph.shapes import as_shape, broadcast
from nbtensor.graph.sizes import Size, Symbol
from nbtensor.io.onnx.importing.folding import as_constant
from nbtensor.io.onnx.importing.rules import (
    Ints,
    Maybe,
    NodeContext,
    cast,
    chosen,
    counting,
    dtype_of,
    only,
    part,
    rounds,
    rule,
)


@rule("Constant")
def _constant(at: NodeContext, **given: Any) -> Tensor:
    name, value = only(list(given.items()))
    chosen("its attribute", name, "value", "value_float", "value_floats", "value_int", "value_ints")
    dtype = value.dtype if name == "value" else float32 if "float" in name else int64
    return as_constant(value, dtype)


@rule("ConstantOfShape")
def _constant_of_shape(at: NodeContext, shape: Tensor, *, value: Any = None) -> Tensor:
    return full(at.sizes(shape), np.float32(0) if value is None else value.reshape(())[()])


@rule("EyeLike")
def _eye_like(at: NodeContext, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    ones = counting(columns) - counting(rows)[:, None] == k
    return cast(ones, x.dtype if dtype is None else dtype_of(dtype))


@rule("Range")
def _range(
    at: NodeContext, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    first, last, step = only(at.sizes(start)), only(at.sizes(limit)), at.number(delta)
    if step == 0 or not all(isinstance(n, Symbol) or math.isfinite(n) for n in (first, last, step)):
        raise ValueError(f"a step of {step} never gets from {first} to {last}")
    if all(isinstance(n, Symbol) or n == int(n) for n in (first, last, step)):
        first, last = (n if isinstance(n, Symbol) else int(n) for n in (first, last))
        step = int(step)
        count = ((last - first) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)
    else:
        count = math.ceil((at.number(limit) - at.number(start)) / step)
    numbers = counting(count if isinstance(count, Symbol) else max(count, 0))
    if start.dtype.kind == "f":
        numbers = cast(numbers, np.result_type(start.dtype, float32))
    numbers = numbers if step == 1 else numbers * step
    return cast(numbers if first == 0 else numbers + first, start.dtype)


@rule("Shape")
def _shape(at: NodeContext, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    shape = x.shape[start:end]
    if not any(isinstance(size, Symbol) for size in shape):
        return as_constant(shape, int64)
    return shaping.concat([as_constant(size, int64).reshape(1) for size in shape])


@rule("Size")
def _size(at: NodeContext, x: Tensor) -> Tensor:
    return as_constant(x.size, int64)


def reshaped(x: Tensor, shape: Any) -> Tensor:
    return x if tuple(shape) == x.shape else x.reshape(tuple(shape))


@rule("Reshape")
def _reshape(at: NodeContext, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = at.sizes(shape)
    if not allowzero:
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1 and isinstance(x.size, Symbol):
        # Sizes on both sides cancel first, as one formula is not easily divided by another.
        old, new = list(x.shape), [size for size in sizes if size != -1]
        for size in list(new):
            if size in old:
                old.remove(size)
                new.remove(size)
        sizes[sizes.index(-1)] = math.prod(old) // math.prod(new)
    return reshaped(x, sizes)


@rule("Flatten")
def _flatten(at: NodeContext, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else at.axis(axis, x)
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze")
def _squeeze(at: NodeContext, x: Tensor, given: Maybe = None, *, axes: Ints = None) -> Tensor:
    if given is None and axes is None:
        return shaping.squeeze(x)
    gone = [at.axis(axis, x) for axis in at.numbers(axes if given is None else given)]
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@rule("Unsqueeze")
def _unsqueeze(at: NodeContext, x: Tensor, given: Maybe = None, *, axes: Ints = None) -> Tensor:
    return shaping.expand_dims(x, at.numbers(axes if given is None else given))


@rule("Transpose")
def _transpose(at: NodeContext, x: Tensor, *, perm: Ints = None) -> Tensor:
    return shaping.transpose(x, perm)


@rule("Expand")
def _expand(at: NodeContext, x: Tensor, shape: Tensor) -> Tensor:
    sizes = broadcast("Expand", x.shape, as_shape(at.sizes(shape)))
    return x if sizes == x.shape else shaping.broadcast_to(x, sizes)


@rule("Tile")
def _tile(at: NodeContext, x: Tensor, repeats: Tensor) -> Tensor:
    return rearranging.tile(x, at.sizes(repeats))


@rule("Concat")
def _concat(at: NodeContext, *parts: Tensor, axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else shaping.concat(parts, axis)


def pieces(x: Tensor, axis: int, lengths: list[Size]) -> list[Tensor]:
    """`x` cut along `axis` into parts of these lengths."""
    total = sum(as_shape(lengths))
    if total != x.shape[axis] and isinstance(total - x.shape[axis], int):
        raise ValueError(f"parts of {lengths} do not make up axis {axis} of shape {x.shape}")
    rounds(len(lengths), "parts")
    return [part(x, axis, slice(*ends)) for ends in pairwise(accumulate([0, *lengths]))]


@rule("Split")
def _split(
    at: NodeContext,
    x: Tensor,
    given: Maybe = None,
    *,
    axis: int = 0,
    split: Ints = None,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    axis = at.axis(axis, x)
    if given is not None or split is not None:
        return tuple(pieces(x, axis, at.sizes(split if given is None else given)))
    count, size = len(rounds(num_outputs or at.outputs, "parts")), x.shape[axis]
    each = (size + count - 1) // count
    if isinstance(size, Symbol):
        return tuple(pieces(x, axis, [*[each] * (count - 1), size - each * (count - 1)]))
    return tuple(pieces(x, axis, [max(0, min(each, size - i * each)) for i in range(count)]))


@rule("DepthToSpace")
def _depth_to_space(at: NodeContext, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, depth, height, width), n = x.shape, blocksize
    channels = depth // (n * n)
    if chosen("mode", mode, "DCR", "CRD") == "DCR":
        x = x.reshape(batch, n, n, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels, n, n, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels, height * n, width * n)


@rule("SpaceToDepth")
def _space_to_depth(at: NodeContext, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    order = (3, 5, 1) if chosen("mode", mode, "DCR", "CRD") == "DCR" else (1, 3, 5)
    x = x.reshape(batch, channels, height // n, n, width // n, n).transpose(0, *order, 2, 4)
    return x.reshape(batch, channels * n * n, height // n, width // n)


@rule("Trilu")
def _triangle(at: NodeContext, x: Tensor, k: Maybe = None, *, upper: int = 1) -> Tensor:
    diagonal: Any = 0 if k is None else reshaped(k, ())
    return matrices.triu(x, diagonal) if upper else matrices.tril(x, diagonal)
