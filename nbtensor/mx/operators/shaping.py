"""Operators that rearrange elements."""

import math
from operator import index
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.graph.shapes import one_axis, some_axes
from nbtensor.graph.sizes import Shape, Symbol, comparing_formulas, same_size, symbols_in
from nbtensor.mx.operators.operands import as_tuple, one_of, same_dtype, with_an_axis
from nbtensor.mx.operators.table import operator


@comparing_formulas
def decoded(old: Shape, codes: Any, reverse: bool = False) -> Shape:
    """The shape that MXNet's codes ask for.

    0 keeps a size, -1 takes what is left, -2 copies the rest, -3 merges two sizes, and -4 splits
    one into the next two codes. With `reverse`, they are matched from the right.
    """
    codes = [n if type(n) is int or isinstance(n, Symbol) else index(n) for n in as_tuple(codes)]
    step = -1 if reverse else 1
    sizes, waiting = list(old[::step]), codes[::step]
    new: list[Any] = []
    try:
        while waiting:
            code = waiting.pop(0)
            if code == 0:
                new.append(sizes.pop(0))
            elif code == -2:
                new, sizes = new + sizes, []
            elif code == -3:
                new.append(sizes.pop(0) * sizes.pop(0))
            elif code == -4:
                size, a, b = sizes.pop(0), waiting.pop(0), waiting.pop(0)
                new += [size // b if a == -1 else a, size // a if b == -1 else b]
                if new[-2] * new[-1] != size:
                    raise IndexError
            else:
                new.append(code)
                del sizes[:1]
    except (IndexError, ZeroDivisionError):
        raise ShapeError(
            f"reshape: the codes {tuple(codes)} do not fit shape {old}. 0 and -4 each need a size "
            "to work on, and -3 two; the two codes after -4 must multiply to that size.",
            mismatch=ShapeMismatch("reshape", "reshape", (old, tuple(codes))),
        ) from None
    return tuple(new[::step])


def reshape(data: Tensor, shape: Any, reverse: bool = False) -> Tensor:
    """The same elements under another shape, which may hold the codes 0 and -1 to -4."""
    return nbt.reshape(data, decoded(data.shape, shape, reverse))


@operator("reshape", "Reshape")
def reshape_or_cut(data: Tensor, shape: Any, reverse: bool = False) -> Tensor:
    """The elements under another shape, which may hold the codes 0 and -1 to -4.

    If that has room for fewer, the last are left out. The method `x.reshape` refuses that.
    """
    new = list(decoded(data.shape, shape, reverse))
    if (
        not symbols_in([new, data.shape])
        and min(sizes := [n for n in new if n != -1], default=0) > 0
    ):
        room = math.prod(sizes)
        room *= data.size // room if new.count(-1) == 1 else 1
        if 0 < room < data.size:
            data = data.reshape(-1)[:room]
    return nbt.reshape(data, new)


@operator()
def reshape_like(
    lhs: Tensor,
    rhs: Tensor,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Tensor:
    """`lhs` with the shape of `rhs`; or with a range of its sizes replaced by a range of those."""
    shape = list(lhs.shape)
    shape[lhs_begin:lhs_end] = rhs.shape[rhs_begin:rhs_end]
    return lhs.reshape(shape)


@operator("flatten", "Flatten")
def flatten(data: Tensor) -> Tensor:
    """(n, ...) -> (n, all the rest)"""
    return data.reshape(data.shape[0], math.prod(data.shape[1:]))


@operator()
def expand_dims(data: Tensor, axis: int) -> Tensor:
    """With a new axis of size 1."""
    return nbt.expand_dims(data, axis)


@operator()
def squeeze(data: Tensor, axis: Any = None) -> Tensor:
    """Without these axes of size 1; by default, without any."""
    return with_an_axis(nbt.squeeze(data, axis))


@operator()
def transpose(data: Tensor, axes: Any = None) -> Tensor:
    """With the axes in this order; by default, reversed."""
    return nbt.transpose(data, as_tuple(axes) or None)


@operator("swapaxes", "SwapAxis")
def swapaxes(data: Tensor, dim1: int = 0, dim2: int = 0) -> Tensor:
    """With these two axes swapped."""
    return nbt.swapaxes(data, dim1, dim2)


@operator()
def moveaxis(tensor: Tensor, source: Any, destination: Any) -> Tensor:
    """With these axes at new places, and the others in their old order."""
    return nbt.moveaxis(tensor, source, destination)


@operator("flip", "reverse")
def flip(data: Tensor, axis: Any) -> Tensor:
    """In reverse order along these axes."""
    return nbt.flip(data, axis)


@operator()
def broadcast_to(data: Tensor, shape: Any) -> Tensor:
    """Repeated along axes of size 1, up to `shape`. A 0 in it keeps a size."""
    shape = as_tuple(shape)
    if len(shape) != data.ndim:
        raise ShapeError(f"shape {data.shape} cannot stretch to {shape}. Give both as many axes.")
    sizes = zip(data.shape, shape, strict=True)
    return nbt.broadcast_to(data, [old if same_size(new, 0) else new for old, new in sizes])


@operator("broadcast_axis", "broadcast_axes")
def broadcast_axis(data: Tensor, axis: Any = (), size: Any = ()) -> Tensor:
    """Repeated `size` times along each `axis`, which has size 1."""
    sizes = dict(zip(some_axes("broadcast_axis", axis, data.shape), as_tuple(size), strict=True))
    return nbt.broadcast_to(data, [sizes.get(place, n) for place, n in enumerate(data.shape)])


@operator()
def broadcast_like(lhs: Tensor, rhs: Tensor, lhs_axes: Any = None, rhs_axes: Any = None) -> Tensor:
    """`lhs`, repeated up to the shape of `rhs`; or along some axes, up to some of its sizes."""
    if lhs_axes is None and rhs_axes is None:
        return broadcast_to(lhs, rhs.shape)
    return broadcast_axis(lhs, lhs_axes, [rhs.shape[axis] for axis in as_tuple(rhs_axes)])


@operator()
def tile(data: Tensor, reps: Any) -> Tensor:
    """The whole array, repeated `reps` times along each axis."""
    return nbt.tile(data, as_tuple(reps))


@operator()
def repeat(data: Tensor, repeats: int, axis: int | None = None) -> Tensor:
    """Each element, `repeats` times in a row along `axis`. None flattens first."""
    return nbt.repeat(data, repeats, axis)


@operator("concat", "Concat")
def concat(*data: Tensor, dim: int = 1) -> Tensor:
    """The arrays end to end along axis `dim`."""
    same_dtype(*data)
    return nbt.concat(data, dim)


@operator()
def stack(*data: Tensor, axis: int = 0) -> Tensor:
    """Arrays of one shape, side by side along a new axis."""
    same_dtype(*data)
    return nbt.stack(data, axis)


@operator("split", "SliceChannel")
def split(
    data: Tensor, num_outputs: int, axis: int = 1, squeeze_axis: bool = False
) -> Tensor | list[Tensor]:
    """A list of equal parts along `axis`. One part comes by itself."""
    return split_v2(data, index(num_outputs), axis, squeeze_axis)


@operator()
def split_v2(
    ary: Tensor, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False
) -> Tensor | list[Tensor]:
    """A list of parts along `axis`: that many equal ones, or cut at these positions."""
    parts = nbt.split(ary, indices_or_sections, axis)
    if squeeze_axis:
        parts = [squeeze(part, axis) for part in parts]
    return parts if len(parts) > 1 else parts[0]


@operator("pad", "Pad")
def pad(data: Tensor, mode: str, pad_width: Any, constant_value: float = 0) -> Tensor:
    """With a border. `pad_width` has two numbers for each axis: before and after."""
    one_of("mode", mode, "constant", "edge", "reflect")
    if len(pad_width) != 2 * data.ndim:
        raise ShapeError(f"pad_width is {pad_width}. Pass two numbers for each of {data.shape}.")
    pairs = list(zip(pad_width[::2], pad_width[1::2], strict=True))
    return nbt.pad(data, pairs, mode, constant_values=constant_value)


@operator()
def diag(data: Tensor, k: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Diagonal `k` of a matrix; or, from a vector, the matrix with that diagonal."""
    return nbt.diag(data, k) if data.ndim == 1 else nbt.diagonal(data, k, axis1, axis2)


@operator()
def depth_to_space(data: Tensor, block_size: int) -> Tensor:
    """(n, c * b * b, h, w) -> (n, c, h * b, w * b)"""
    (n, _, h, w), b = data.shape, block_size
    return data.reshape(n, b, b, -1, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, -1, h * b, w * b)


@operator()
def space_to_depth(data: Tensor, block_size: int) -> Tensor:
    """(n, c, h * b, w * b) -> (n, c * b * b, h, w)"""
    (n, c, h, w), b = data.shape, block_size
    blocks = data.reshape(n, c, h // b, b, w // b, b)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(n, -1, h // b, w // b)


@operator()
def shape_array(data: Tensor) -> Tensor:
    """The shape, as an array."""
    return nbt.tensor(np.array(data.shape, np.int64), device=data.device)


@operator()
def size_array(data: Tensor) -> Tensor:
    """The number of elements, as an array."""
    return nbt.full(1, data.size, nbt.int64, device=data.device)


@operator("slice", "crop")
def slice_(data: Tensor, begin: Any, end: Any, step: Any = ()) -> Tensor:
    """data[begin[0]:end[0]:step[0], begin[1]:end[1]:step[1], ...]"""
    return data[slices(begin, end, step)]


def slices(begin: Any, end: Any, step: Any) -> tuple[slice, ...]:
    begin, end = (as_tuple(bounds) or (None,) for bounds in (begin, end))
    step = as_tuple(step) or (None,) * len(begin)
    if not len(begin) == len(end) == len(step):
        raise ShapeError(f"begin {begin}, end {end} and step {step} must be equally long.")
    return tuple(map(slice, begin, end, step))


@operator()
def slice_axis(data: Tensor, axis: int, begin: int, end: int | None) -> Tensor:
    """The part from `begin` up to `end` along one axis."""
    axis = one_axis("slice_axis", axis, data.shape)
    size = data.shape[axis]
    if isinstance(size, int) and not all(-size <= (n or 0) <= size for n in (begin, end)):
        raise ShapeError(f"{begin} to {end} is outside axis {axis} of shape {data.shape}.")
    return data[(*[slice(None)] * axis, slice(begin, end))]


@operator()
def slice_like(data: Tensor, shape_like: Tensor, axes: Any = ()) -> Tensor:
    """Cut down to the sizes of `shape_like`, along `axes` or along all."""
    for axis in some_axes("slice_like", as_tuple(axes) or None, data.shape):
        data = slice_axis(data, axis, 0, shape_like.shape[axis])
    return data
