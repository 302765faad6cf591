"""Reshaping, joining and splitting. Each result is a copy, through which gradients flow."""

import math
from typing import Any

import numpy

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.np.calls import adapted, row_major


@adapted
def reshape(a: Tensor, newshape: Any, order: str = "C", out: Any = None) -> Tensor:
    """The same elements under another shape; one size may be -1."""
    row_major(order)
    return nbt.reshape(a, newshape)


@adapted
def ravel(x: Tensor, order: str = "C") -> Tensor:
    """The elements in one row."""
    row_major(order)
    return nbt.ravel(x)


@adapted
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    """The axes in this order; by default, reversed."""
    return nbt.transpose(a, axes)


@adapted
def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    """Two axes exchanged."""
    return nbt.swapaxes(a, axis1, axis2)


@adapted
def moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    """Some axes moved to new places, and the others left in their order."""
    return nbt.moveaxis(a, source, destination)


@adapted
def expand_dims(a: Tensor, axis: int) -> Tensor:
    """With a new axis of size 1."""
    return nbt.expand_dims(a, axis)


@adapted
def squeeze(a: Tensor, axis: Any = None, out: Any = None) -> Tensor:
    """Without these axes of size 1, or without all such."""
    return nbt.squeeze(a, axis)


@adapted
def broadcast_to(array: Any, shape: Any) -> Tensor:
    """Repeated to fill `shape`, in which -2 keeps a size."""
    x = nbt.asarray(float(array) if isinstance(array, int) else array)
    shape = (shape,) if isinstance(shape, int | numpy.integer) else tuple(shape)
    kept = [x.shape[i - len(shape)] if n == -2 else n for i, n in enumerate(shape)]
    return nbt.broadcast_to(x, kept)


@adapted
def broadcast_arrays(*args: Tensor) -> list[Tensor]:
    """The arrays, repeated to one shape."""
    return list(nbt.broadcast_arrays(*args))


@adapted
def meshgrid(*xi: Tensor, indexing: str = "xy", sparse: bool = False, copy: bool = True) -> Any:
    """Each vector's coordinate at every point of their grid."""
    grids = list(nbt.meshgrid(*map(nbt.ravel, xi), indexing=indexing))  # type: ignore[arg-type]
    if not sparse:
        return grids
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    shapes = [[-1 if axis == own else 1 for axis in range(len(xi))] for own in axes]
    return [nbt.reshape(x, shape) for x, shape in zip(xi, shapes, strict=True)]


def _at_least(x: Any, rank: int) -> Tensor:
    x = nbt.asarray(x)
    if rank == 3 and x.ndim in (1, 2):
        x = x[..., None]
    return nbt.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def _raiser(rank: int) -> Any:
    def atleast(*arys: Tensor) -> Any:
        raised = [_at_least(x, rank) for x in arys]
        return raised[0] if len(raised) == 1 else raised

    atleast.__doc__ = f"Each array, with axes of size 1 added until it has {rank}."
    return adapted(atleast, f"atleast_{rank}d")


atleast_1d, atleast_2d, atleast_3d = map(_raiser, (1, 2, 3))


@adapted
def concatenate(seq: Any, axis: int | None = 0, out: Any = None) -> Tensor:
    """The arrays, end to end along an axis; flattened first if that is None."""
    return nbt.concat(list(seq), axis)


@adapted
def append(arr: Tensor, values: Tensor, axis: int | None = None) -> Tensor:
    """`arr` followed by `values`."""
    return nbt.concat([arr, values], axis)


@adapted
def stack(arrays: Any, axis: int = 0, out: Any = None) -> Tensor:
    """The arrays, side by side along a new axis."""
    return nbt.stack(list(arrays), axis)


@adapted
def vstack(arrays: Any, out: Any = None) -> Tensor:
    """The arrays, one below another."""
    return nbt.vstack(list(arrays))


@adapted
def hstack(arrays: Any) -> Tensor:
    """The arrays, one beside another."""
    return nbt.hstack(list(arrays))


@adapted
def dstack(arrays: Any) -> Tensor:
    """The arrays, one behind another, along axis 2."""
    return nbt.concat([_at_least(x, 3) for x in arrays], 2)


@adapted
def column_stack(tup: Any) -> Tensor:
    """Vectors and matrices as the columns of one matrix."""
    return nbt.concat([x.reshape(-1, 1) if x.ndim < 2 else x for x in tup], 1)


@adapted
def array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """This many nearly equal parts, or the parts between these indices."""
    return list(nbt.array_split(ary, indices_or_sections, axis))


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    """This many equal parts, or the parts between these indices."""
    parts = array_split(ary, indices_or_sections, axis)
    if isinstance(indices_or_sections, int | numpy.integer) and parts[0].shape != parts[-1].shape:
        raise ValueError(
            f"split: {ary.shape[axis]} does not divide into {indices_or_sections} equal parts. "
            "Use array_split for unequal ones."
        )
    return parts


def vsplit(ary: Any, indices_or_sections: Any) -> Any:
    """`split` along the rows."""
    return split(ary, indices_or_sections, 0)


def hsplit(ary: Any, indices_or_sections: Any) -> Any:
    """`split` along the columns."""
    return split(ary, indices_or_sections, int(ary.ndim > 1))


def dsplit(ary: Any, indices_or_sections: Any) -> Any:
    """`split` along axis 2."""
    return split(ary, indices_or_sections, 2)


@adapted
def tile(A: Any, reps: Any) -> Tensor:
    """The whole array, repeated along each axis."""
    return nbt.tile(A, reps)


@adapted
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element, repeated."""
    return nbt.repeat(a, repeats, axis)


@adapted
def resize(a: Tensor, new_shape: Any) -> Tensor:
    """The elements, over and over until they fill `new_shape`."""
    count = math.prod(numpy.atleast_1d(new_shape).tolist())
    if not a.size:
        return nbt.zeros(new_shape, a.dtype, device=a.device)
    return nbt.tile(nbt.ravel(a), -(-count // a.size))[:count].reshape(new_shape)


@adapted
def flip(m: Tensor, axis: Any = None, out: Any = None) -> Tensor:
    """In reverse order along these axes, or along all."""
    return nbt.flip(m, axis)


def flipud(m: Any) -> Any:
    """Upside down."""
    return flip(m, 0)


def fliplr(m: Any) -> Any:
    """Left and right exchanged."""
    return flip(m, 1)


@adapted
def roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    """Shifted round, so that what leaves at one end enters at the other."""
    return nbt.roll(a, shift, axis)


@adapted
def rot90(m: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    """Turned `k` quarters, from the first of `axes` towards the second."""
    first, second = axes
    for _ in range(k % 4):
        m = nbt.swapaxes(nbt.flip(m, second), first, second)
    return m


@adapted
def pad(
    x: Tensor,
    pad_width: Any = None,
    mode: str = "constant",
    constant_values: Any = 0,
    reflect_type: str = "even",
) -> Tensor:
    """With a border: "constant", "edge", "reflect", "symmetric", "wrap", "maximum" or "minimum"."""
    if mode == "constant":
        return nbt.pad(x, pad_width, constant_values=constant_values)
    copied = ("edge", "reflect", "symmetric", "wrap")
    if mode not in (*copied, "maximum", "minimum") or reflect_type != "even":
        raise ValueError(
            f"pad: got mode={mode!r} and reflect_type={reflect_type!r}. Use 'constant', 'maximum', "
            f"'minimum' or one of {copied}, and 'even'."
        )
    for axis, widths in enumerate(numpy.broadcast_to(pad_width, (x.ndim, 2))):
        size = x.shape[axis]
        if mode in copied:
            places = numpy.pad(numpy.arange(size), widths, mode)  # type: ignore[call-overload]
        else:
            extreme = (x.max if mode == "maximum" else x.min)(axis, keepdims=True)
            x = nbt.concat([x, extreme], axis)
            places = numpy.pad(numpy.arange(size), widths, constant_values=size)
        x = nbt.take(x, nbt.tensor(places, device=x.device), axis)
    return x


def shape(a: Any) -> Any:
    """The size of each axis."""
    return a.shape if hasattr(a, "shape") else numpy.shape(a)


def ndim(a: Any) -> int:
    """The number of axes."""
    return len(shape(a))


def size(a: Any, axis: int | None = None) -> Any:
    """The number of elements, in all or along an axis."""
    return math.prod(shape(a)) if axis is None else shape(a)[axis]
