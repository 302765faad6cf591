"""x[key], by NumPy's rules.

Every key is taken apart into a view (the slices) and a gather (the arrays) on that view.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from nbtensor.arrays import writing
from nbtensor.arrays.creation import asarray
from nbtensor.core.modes import MODE
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import array_module, using
from nbtensor.graph.dtypes import bool_, int64
from nbtensor.graph.shapes import broadcast
from nbtensor.graph.sizes import Symbol, same_size
from nbtensor.ops.indexing import gather, in_range, scatter
from nbtensor.ops.kernels import write_at
from nbtensor.ops.logic import where
from nbtensor.ops.movement import transpose
from nbtensor.ops.slicing import index

_ALL = slice(None)


class _Selection(NamedTuple):
    """x[key] is view[indices], with the axes that the indices make moved to `place`."""

    view: Tensor
    indices: list[Tensor]
    place: int


def read(x: Tensor, key: Any) -> Tensor:
    """x[key]: a view, unless the key has arrays or picks a single element."""
    parts = _parts(x, key)
    view, indices, place = _select(x, parts)
    if not indices:
        whole_numbers = not view.shape and not any(part is ... for part in parts)
        return view.copy() if whole_numbers else view
    out: Tensor = gather(view, *indices)
    if place:
        out = transpose(out, axes=_order(out.ndim, out.ndim - view.ndim + len(indices), place))
    return out


def write(x: Tensor, key: Any, value: Any) -> None:
    """x[key] = value"""
    parts = _parts(x, key)
    if (
        len(parts) == 1
        and _is_mask(parts[0])
        and same_size(parts[0].shape, x.shape)
        and _is_scalar(value)
    ):
        # This common case needs no count of the mask, so it can be compiled.
        return writing.write(x, where(parts[0], writing.fitted(value, x, ()), x))
    view, indices, place = _select(x, parts)
    if not indices:
        return writing.write(view, value)

    picked = broadcast("indexing", *(i.shape for i in indices))
    shape = (*picked, *view.shape[len(indices) :])
    order = _order(len(shape), len(picked), place)
    value = writing.fitted(value, x, tuple(shape[axis] for axis in order))
    value = transpose(value, axes=tuple(map(order.index, range(len(order)))))
    mode = MODE.get()
    if mode.recording or mode.trace or x._storage.tracked or view._data is None:
        return writing.write(view, scatter(view, value, *indices))
    writing.check_writable(view)
    x._storage.call_in_loans()
    with using(x.device):
        at = tuple(i._data for i in indices)
        write_at(array_module(x.device), view._data, at, value._values("writes to a tensor"))
    x._storage.become(None)


def _order(rank: int, made: int, place: int) -> tuple[int, ...]:
    """The axes in the order that puts the first `made` of them at `place`."""
    return (*range(made, made + place), *range(made), *range(made + place, rank))


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == bool_


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _parts(x: Tensor, key: Any) -> list[Any]:
    """The key as ints, slices, None, an ellipsis, and tensors of integers or booleans."""
    return [_part(x, part) for part in (key if type(key) is tuple else (key,))]


def _part(x: Tensor, part: Any) -> Any:
    if type(part) is int or part is None or part is ... or isinstance(part, Symbol):
        return part
    if type(part) is slice:
        bounds = (part.start, part.stop, part.step)
        return slice(*(n if n is None or type(n) is Symbol else operator.index(n) for n in bounds))
    if isinstance(part, np.integer):
        return int(part)
    if isinstance(part, list | tuple | range) and not len(part):
        part = np.empty(0, int64)
    if isinstance(part, float | str) or (indices := asarray(part)).dtype.kind == "f":
        raise IndexError(
            f"Indices are whole numbers, slices, None, ... or arrays of integers or booleans, but "
            f"got {getattr(part, 'dtype', repr(part))}. Convert them, as with .astype(nbt.int64)."
        )
    return indices if isinstance(part, Tensor) else indices.to(x.device)


def _select(x: Tensor, parts: list[Any]) -> _Selection:
    shape = x.shape
    used = sum(p.ndim if _is_mask(p) else p is not None and p is not ... for p in parts)
    ellipses = sum(part is ... for part in parts)
    if used > len(shape) or ellipses > 1:
        raise IndexError(
            f"A tensor of shape {shape} takes at most {len(shape)} indices and one ellipsis, but "
            f"got {used} and {ellipses}."
        )
    advanced = any(isinstance(part, Tensor) for part in parts)
    key: list[Any] = []
    found: dict[int, Tensor] = {}  # by the axis of the view that each indexes
    spots = []  # where in `parts` they came from
    axis = 0
    for spot, part in enumerate(parts if ellipses else [*parts, ...]):
        if part is ...:
            key += [_ALL] * (len(shape) - used)
            axis += len(shape) - used
        elif part is None or type(part) is slice or not advanced:
            key.append(part)
            axis += part is not None
        else:
            spots.append(spot)
            if _is_mask(part):
                for indices in _true_places(part, shape, axis):
                    found[len(key)] = indices
                    key.append(_ALL if part.ndim else None)
                axis += part.ndim
            else:
                indices = asarray(part, device=x.device)
                found[len(key)] = in_range(indices, axis=axis, size=shape[axis])
                key.append(_ALL)
                axis += 1

    plain = advanced and all(part is _ALL for part in key)
    view = x if plain else index(x, key=tuple(key))
    if not found:
        return _Selection(view, [], 0)
    order = (*found, *(axis for axis in range(len(key)) if axis not in found))
    if order != tuple(range(len(key))):
        view = transpose(view, axes=order)
    side_by_side = spots[-1] - spots[0] == len(spots) - 1
    return _Selection(view, list(found.values()), order[0] if side_by_side else 0)


def _true_places(mask: Tensor, shape: tuple[int, ...], axis: int) -> list[Tensor]:
    if any(n not in (0, size) for n, size in zip(mask.shape, shape[axis:], strict=False)):
        raise IndexError(
            f"A mask of shape {mask.shape} does not match a tensor of shape {shape} from axis "
            f"{axis} on. Give it the shape {shape[axis : axis + mask.ndim]}."
        )
    xp = array_module(mask.device)
    values = xp.atleast_1d(mask._values("picks elements by a mask"))
    with using(mask.device):
        return [asarray(places, dtype=int64) for places in xp.nonzero(values)]
