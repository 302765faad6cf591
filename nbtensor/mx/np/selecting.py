"""Picking, inserting and ordering elements."""

from typing import Any

import numpy

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.np.calls import adapted, on_host
from nbtensor.mx.np.multiarray import converted_for


def _whole(indices: Any, like: Tensor) -> Tensor:
    return nbt.asarray(indices).to(like.device).astype(nbt.int64, copy=False)


def _positions(places: Any) -> Any:
    return places if isinstance(places, slice) else numpy.asarray(on_host(places), int)


@adapted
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


@adapted
def nonzero(a: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero."""
    return tuple(nbt.nonzero(a if a.ndim else a[None]))


@adapted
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


@adapted
def delete(arr: Tensor, obj: Any, axis: int | None = None) -> Tensor:
    """Without the elements at these indices."""
    size = arr.size if axis is None else arr.shape[axis]
    return nbt.take(arr, _whole(numpy.delete(numpy.arange(size), _positions(obj)), arr), axis)


@adapted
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


@adapted
def sort(a: Tensor, axis: int | None = -1, kind: Any = None, order: Any = None) -> Tensor:
    """In rising order along an axis; flattened first if that is None."""
    _by_value(order)
    return nbt.sort(nbt.ravel(a)) if axis is None else nbt.sort(a, axis)


@adapted
def argsort(a: Tensor, axis: int | None = -1, kind: Any = None, order: Any = None) -> Tensor:
    """The int64 indices that would sort the array."""
    _by_value(order)
    return nbt.argsort(nbt.ravel(a)) if axis is None else nbt.argsort(a, axis)


@adapted
def diag(array: Tensor, k: int = 0) -> Tensor:
    """A matrix's `k`th diagonal, or the matrix that has this vector there."""
    return nbt.diag(array, k)


@adapted
def diagflat(array: Tensor, k: int = 0) -> Tensor:
    """The matrix with all these elements on its `k`th diagonal."""
    return nbt.diag(nbt.ravel(array), k)


@adapted
def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonal over two axes, as a last axis."""
    return nbt.diagonal(a, offset, axis1, axis2)


@adapted
def tril(m: Tensor, k: int = 0) -> Tensor:
    """With zeros above the `k`th diagonal."""
    return nbt.tril(nbt.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m, k)


def shares_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    """Whether a write to one array can change the other."""
    first, second = (x._tensor._values("asks where an array is kept") for x in (a, b))
    return bool(a._tensor.device is b._tensor.device and numpy.may_share_memory(first, second))
