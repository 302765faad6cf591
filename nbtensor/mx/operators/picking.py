"""Operators that pick or place elements by indices, which may be floats."""

from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import as_shape, one_axis
from nbtensor.mx.base import dtype_of
from nbtensor.mx.operators.operands import places, with_an_axis
from nbtensor.mx.operators.table import operator
from nbtensor.ops.indexing import along, gather, in_range, scatter
from nbtensor.ops.sources import positions


@operator()
def take(a: Tensor, indices: Tensor, axis: int = 0, mode: str = "clip") -> Tensor:
    """The slices at `indices` along `axis`. Those out of range "clip", "wrap" or "raise"."""
    axis = one_axis("take", axis, a.shape)
    return nbt.take(a, places(indices, a.shape[axis], mode), axis)


@operator("pick", "choose_element_0index")
def pick(
    data: Tensor, index: Tensor, axis: int | None = -1, keepdims: bool = False, mode: str = "clip"
) -> Tensor:
    """From each line along `axis`, the element at that line's `index`."""
    data, axis = (data.reshape(-1), 0) if axis is None else (data, axis)
    shape, axis = data.shape, one_axis("pick", axis, data.shape)
    before, after = shape[:axis], shape[axis + 1 :]
    if index.size * shape[axis] != data.size:
        raise ShapeError(
            f"the data has shape {shape} and the index {index.shape}. Pass one index for each "
            f"line along axis {axis}: shape {before + after}."
        )
    at = places(index, shape[axis], mode).reshape(
        (*before, 1, *after) if keepdims else before + after
    )
    if keepdims:
        return gather(data, *along(at, axis, shape))
    lines = along(at, -1, before + after)
    return with_an_axis(gather(data, *lines[:axis], at, *lines[axis:]))


@operator()
def batch_take(a: Tensor, indices: Tensor) -> Tensor:
    """a[i, indices[i]] for each row i."""
    return pick(a, indices, -1)


@operator()
def fill_element_0index(lhs: Tensor, mhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs`, with [i, rhs[i]] replaced by mhs[i] in each row i."""
    return nbt.where(one_hot(rhs, lhs.shape[1]) > 0, mhs[:, None], lhs)


@operator()
def one_hot(
    indices: Tensor, depth: int, on_value: float = 1, off_value: float = 0, dtype: Any = None
) -> Tensor:
    """(...) -> (..., depth): `on_value` at each index. One out of range gives `off_value` only."""
    whole, dtype = indices.astype(nbt.int64, copy=False), dtype_of(dtype)
    hot = whole[..., None] == positions(whole, shape=as_shape(depth))
    if (on_value, off_value) == (1, 0):
        return hot.astype(dtype)
    on, off = (nbt.full((), n, dtype, device=whole.device) for n in (on_value, off_value))
    return nbt.where(hot, on, off)


def _coordinates(indices: Tensor, shape: tuple[int, ...]) -> list[Tensor]:
    if len(indices) > len(shape):
        raise ShapeError(f"there are {len(indices)} rows of indices, too many for shape {shape}.")
    rows = indices.astype(nbt.int64, copy=False)
    return [in_range(row, axis=axis, size=shape[axis]) for axis, row in enumerate(rows)]


@operator()
def gather_nd(data: Tensor, indices: Tensor) -> Tensor:
    """data[indices[0], indices[1], ...]"""
    return with_an_axis(gather(data, *_coordinates(indices, data.shape)))


@operator()
def scatter_nd(data: Tensor, indices: Tensor, shape: Any) -> Tensor:
    """Zeros of `shape`, with `data` at [indices[0], indices[1], ...]."""
    blank = nbt.zeros(shape, data.dtype, device=data.device)
    return scatter(blank, data, *_coordinates(indices, blank.shape))


@operator()
def ravel_multi_index(data: Tensor, shape: Any) -> Tensor:
    """Columns of coordinates in `shape`, as positions in its flattened form."""
    flat = data[0]
    for axis in range(1, len(shape)):
        flat = flat * shape[axis] + data[axis]
    return flat


@operator()
def unravel_index(data: Tensor, shape: Any) -> Tensor:
    """Positions in the flattened form of `shape`, as one row of coordinates for each axis."""
    rest, rows = data.astype(nbt.int64), []
    for size in shape[:0:-1]:
        rest, row = divmod(rest, size)
        rows.append(row)
    return nbt.stack([rest, *rows[::-1]]).astype(data.dtype)
