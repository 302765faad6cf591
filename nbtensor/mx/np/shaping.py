"""Reshaping, joining, picking and ordering. Each result is a copy, which gradients pass."""

import math
from typing import Any

import numpy

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.lifting import lift, lift_table
from nbtensor.mx.np.multiarray import converted_for, on_host, row_major

FUNCTIONS = lift_table(
    transpose=lambda a, axes=None: nbt.transpose(a, axes),
    swapaxes=lambda a, axis1, axis2: nbt.swapaxes(a, axis1, axis2),
    moveaxis=lambda a, source, destination: nbt.moveaxis(a, source, destination),
    expand_dims=lambda a, axis: nbt.expand_dims(a, axis),
    squeeze=lambda a, axis=None, out=None: nbt.squeeze(a, axis),
    broadcast_arrays=lambda *args: list(nbt.broadcast_arrays(*args)),
    concatenate=lambda seq, axis=0, out=None: nbt.concat(list(seq), axis),
    append=lambda arr, values, axis=None: nbt.concat([arr, values], axis),
    stack=lambda arrays, axis=0, out=None: nbt.stack(list(arrays), axis),
    vstack=lambda arrays, out=None: nbt.vstack(list(arrays)),
    hstack=lambda arrays: nbt.hstack(list(arrays)),
    dstack=lambda arrays: nbt.concat([_at_least(x, 3) for x in arrays], 2),
    tile=lambda A, reps: nbt.tile(A, reps),
    repeat=lambda a, repeats, axis=None: nbt.repeat(a, repeats, axis),
    flip=lambda m, axis=None, out=None: nbt.flip(m, axis),
    flipud=lambda m: nbt.flip(m, 0),
    fliplr=lambda m: nbt.flip(m, 1),
    roll=lambda a, shift, axis=None: nbt.roll(a, shift, axis),
    diag=lambda array, k=0: nbt.diag(array, k),
    diagflat=lambda array, k=0: nbt.diag(nbt.ravel(array), k),
    diagonal=lambda a, offset=0, axis1=0, axis2=1: nbt.diagonal(a, offset, axis1, axis2),
)


@lift
def reshape(a: Tensor, newshape: Any, order: str = "C", out: Any = None) -> Tensor:
    """The same elements under another shape; one size may be -1."""
    row_major(order)
    return nbt.reshape(a, newshape)


@lift
def ravel(x: Tensor, order: str = "C") -> Tensor:
    """The elements in one row."""
    row_major(order)
    return nbt.ravel(x)


@lift
def broadcast_to(array: Any, shape: Any) -> Tensor:
    """Repeated to fill `shape`, in which -2 keeps a size."""
    x = nbt.asarray(float(array) if isinstance(array, int) else array)
    shape = (shape,) if isinstance(shape, int | numpy.integer) else tuple(shape)
    kept = [x.shape[i - len(shape)] if n == -2 else n for i, n in enumerate(shape)]
    return nbt.broadcast_to(x, kept)


@lift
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
    return lift(atleast, f"atleast_{rank}d")


atleast_1d, atleast_2d, atleast_3d = map(_raiser, (1, 2, 3))


@lift
def column_stack(tup: Any) -> Tensor:
    """Vectors and matrices as the columns of one matrix."""
    return nbt.concat([x.reshape(-1, 1) if x.ndim < 2 else x for x in tup], 1)


@lift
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


@lift
def resize(a: Tensor, new_shape: Any) -> Tensor:
    """The elements, over and over until they fill `new_shape`."""
    count = math.prod(numpy.atleast_1d(new_shape).tolist())
    if not a.size:
        return nbt.zeros(new_shape, a.dtype, device=a.device)
    return nbt.tile(nbt.ravel(a), -(-count // a.size))[:count].reshape(new_shape)


@lift
def rot90(m: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    """Turned `k` quarters, from the first of `axes` towards the second."""
    first, second = axes
    for _ in range(k % 4):
        m = nbt.swapaxes(nbt.flip(m, second), first, second)
    return m


@lift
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
            extreme = (
                x.max(axis, keepdims=True) if mode == "maximum" else x.min(axis, keepdims=True)
            )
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


def _whole(indices: Any, like: Tensor) -> Tensor:
    return nbt.asarray(indices).to(like.device).astype(nbt.int64, copy=False)


def _positions(places: Any) -> Any:
    return places if isinstance(places, slice) else numpy.asarray(on_host(places), int)


@lift
def take(
    a: Tensor, indices: Any, axis: int | None = None, mode: str = "raise", out: Any = None
) -> Tensor:
    """The elements at `indices`. One out of range is an error, or else is clipped or wrapped."""
    if mode not in ("raise", "clip", "wrap"):
        raise NotImplementedError(f"take: mode is 'raise', 'clip' or 'wrap', not {mode!r}.")
    places, size = _whole(indices, a), a.size if axis is None else a.shape[axis]
    if mode != "raise":
        places = nbt.clip(places, 0, size - 1) if mode == "clip" else places % size
    return nbt.take(a, places, axis)


@lift
def nonzero(a: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero."""
    return tuple(nbt.nonzero(a if a.ndim else a[None]))


@lift
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    """`x` where the condition holds and `y` elsewhere. With neither, `nonzero(condition)`."""
    if x is None and y is None:
        return nonzero.__wrapped__(condition)  # type: ignore[attr-defined]
    if x is None or y is None:
        raise ValueError("where: pass both x and y, or neither.")
    if not isinstance(condition, Tensor):
        return x if condition else y
    dtype = next((z.dtype for z in (x, y) if isinstance(z, Tensor)), nbt.float32)
    x, y = (z if isinstance(z, Tensor) else numpy.asarray(z).astype(dtype) for z in (x, y))
    return nbt.where(condition.astype(nbt.bool, copy=False), x, y)


@lift
def delete(arr: Tensor, obj: Any, axis: int | None = None) -> Tensor:
    """Without the elements at these indices."""
    size = arr.size if axis is None else arr.shape[axis]
    return nbt.take(arr, _whole(numpy.delete(numpy.arange(size), _positions(obj)), arr), axis)


@lift
def insert(arr: Tensor, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    """With `values` put in before these indices."""
    values = converted_for(arr, values)
    # NumPy inserts the elements' numbers, and those say where each element comes from.
    old = numpy.arange(arr.size).reshape(arr.shape)
    new = arr.size + numpy.arange(values.size).reshape(values.shape)
    sources = numpy.insert(old, _positions(obj), new, axis)
    return nbt.take(nbt.concat([arr, values], None), _whole(sources, arr))


def _by_value(order: Any) -> None:
    if order is not None:
        raise NotImplementedError("An mx.np array has no fields to sort by. Leave out order=.")


@lift
def sort(a: Tensor, axis: int | None = -1, kind: Any = None, order: Any = None) -> Tensor:
    """In rising order along an axis; flattened first if that is None."""
    _by_value(order)
    return nbt.sort(nbt.ravel(a)) if axis is None else nbt.sort(a, axis)


@lift
def argsort(a: Tensor, axis: int | None = -1, kind: Any = None, order: Any = None) -> Tensor:
    """The int64 indices that would sort the array."""
    _by_value(order)
    return nbt.argsort(nbt.ravel(a)) if axis is None else nbt.argsort(a, axis)


@lift
def tril(m: Tensor, k: int = 0) -> Tensor:
    """With zeros above the `k`th diagonal."""
    return nbt.tril(nbt.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m, k)


def shares_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    """Whether a write to one array can change the other."""
    first, second = (x._tensor._values("asks where an array is kept") for x in (a, b))
    return bool(a._tensor.device is b._tensor.device and numpy.may_share_memory(first, second))
