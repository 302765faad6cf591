"""Functions that rearrange elements."""

import math
from collections.abc import Sequence
from typing import Any, Never

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.writing import into
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.tensor import Tensor, apply, as_operand, view
from nbtensor.graph.dtypes import complex128, float64
from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.graph.shapes import Axis, as_shape, one_axis, some_axes
from nbtensor.graph.sizes import Shape, comparing_formulas, same_size
from nbtensor.ops import movement

_PLAIN = (float, complex, list, tuple)


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements under another shape; one size may be -1.

    The result is a view if it can be. `copy=False` insists; `copy=True` refuses.
    """
    x, shape = asarray(x), as_shape(shape, free=True)
    for size in shape:
        if type(size) is int and size < 0:  # a size such as `n - 2` refuses to be compared with -1
            shape = _with_free_size(x, shape)
            break
    result = view(x.copy() if copy else x, movement.reshape, {"shape": shape})
    if copy is False and result._storage is not x._storage:
        raise ValueError(
            f"reshape: this view of shape {x.shape} must be copied to get shape {shape}. Leave out "
            "copy=False."
        )
    return result


def _with_free_size(x: Tensor, shape: Shape) -> Shape:
    """`shape`, with its -1 worked out."""
    given = [size for size in shape if type(size) is not int or size >= 0]
    known = math.prod(given)
    if len(given) < len(shape) - 1 or same_size(known, 0) or not same_size(x.size % known, 0):
        raise ShapeError(
            f"reshape: shape {x.shape}, with {x.size} elements, cannot become {shape}. Write "
            "-1 once at most, beside sizes that divide the number of elements.",
            mismatch=ShapeMismatch("reshape", "reshape", (x.shape, shape)),
        )
    return tuple(x.size // known if type(size) is int and size < 0 else size for size in shape)


def ravel(x: Any, /) -> Tensor:
    """The elements as a vector. A view if it can be."""
    x = asarray(x)
    return reshape(x, x.size)


def flatten(x: Any, /, start_axis: int = 0, end_axis: int = -1, **misspelt: Never) -> Tensor:
    """A copy with the axes from `start_axis` to `end_axis` merged; by default, all."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    shape = x.shape or (1,)
    first, last = (one_axis("flatten", axis, shape) for axis in (start_axis, end_axis))
    if first > last:
        raise ShapeError(f"flatten: in shape {shape}, axis {start_axis} comes after {end_axis}.")
    merged = math.prod(shape[first : last + 1])
    return reshape(x, (*shape[:first], merged, *shape[last + 1 :]), copy=True)


def transpose(x: Any, /, axes: Sequence[int] | None = None, **misspelt: Never) -> Tensor:
    """A view with the axes in this order; by default, reversed."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    order = tuple(range(x.ndim))[::-1] if axes is None else some_axes("transpose", axes, x.shape)
    return view(x, movement.transpose, {"axes": order})


def permute_dims(x: Any, /, axes: Sequence[int]) -> Tensor:
    """A view with the axes in this order."""
    return transpose(x, axes)


def swapaxes(x: Any, axis1: int, axis2: int, /) -> Tensor:
    """A view with these two axes swapped."""
    x = asarray(x)
    a, b = (one_axis("swapaxes", axis, x.shape) for axis in (axis1, axis2))
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def matrix_transpose(x: Any, /) -> Tensor:
    """A view with the last two axes swapped."""
    x = asarray(x)
    if x.ndim < 2:
        raise ShapeError(
            f"Shape {x.shape} holds no matrix to transpose. For a column, use x[:, None]."
        )
    return swapaxes(x, -2, -1)


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """A view with these axes at new places, and the others in their old order."""
    x = asarray(x)
    old, new = (some_axes("moveaxis", axes, x.shape) for axes in (source, destination))
    if len(old) != len(new):
        raise ShapeError(
            f"moveaxis: got axes {source} but places {destination}. Pass one for each."
        )
    if old == new:
        return x
    moved, rest = dict(zip(new, old, strict=True)), (i for i in range(x.ndim) if i not in old)
    return transpose(x, [moved[place] if place in moved else next(rest) for place in range(x.ndim)])


def broadcast_to(x: Any, /, shape: Any) -> Tensor:
    """A read-only view, repeated along new axes and along axes of size 1."""
    return view(asarray(x), movement.broadcast_to, {"shape": as_shape(shape)})


def expand_dims(x: Any, /, axis: int | Sequence[int] = 0, **misspelt: Never) -> Tensor:
    """A view with a new axis of size 1 at each of these places."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, sizes = some_axes("expand_dims", axis, (1,) * rank), iter(x.shape)
    return reshape(x, [1 if place in new else next(sizes) for place in range(rank)])


def squeeze(x: Any, /, axis: Axis = None, **misspelt: Never) -> Tensor:
    """A view without these axes of size 1; by default, without any."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    ones = [place for place, size in enumerate(x.shape) if same_size(size, 1)]
    gone = ones if axis is None else some_axes("squeeze", axis, x.shape)
    if not set(gone) <= set(ones):
        raise ShapeError(
            f"squeeze: axis {axis} of shape {x.shape} does not have size 1. Choose from {ones}."
        )
    return reshape(x, [size for place, size in enumerate(x.shape) if place not in gone])


def concat(
    arrays: Sequence[Any], /, axis: int | None = 0, *, out: Tensor | None = None, **misspelt: Never
) -> Tensor:
    """The arrays end to end along an axis that they have. `axis=None` flattens them first."""
    if misspelt:
        refuse_keywords(misspelt)
    parts = some("concat", arrays)
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    joined: Tensor = apply(
        movement.concat, parts, {"axis": one_axis("concat", axis, parts[0].shape)}
    )
    return into(out, joined)


@comparing_formulas
def stack(
    arrays: Sequence[Any], /, axis: int = 0, *, out: Tensor | None = None, **misspelt: Never
) -> Tensor:
    """Arrays of one shape, side by side along a new axis."""
    if misspelt:
        refuse_keywords(misspelt)
    parts = some("stack", arrays)
    first = parts[0].shape
    if others := [part.shape for part in parts if part.shape != first]:
        raise ShapeError(
            f"stack: got shapes {first} and {others[0]}, but all must be the same. To join "
            "arrays along an axis that they have, use concat.",
            mismatch=ShapeMismatch("stack", "stack", tuple(part.shape for part in parts)),
        )
    shape = expand_dims(parts[0], axis).shape
    return concat([part.reshape(shape) for part in parts], axis, out=out)


def some(name: str, arrays: Sequence[Any]) -> list[Any]:
    """The arrays as operands. NumPy's stay as they are, so that they widen no tensor."""
    arrays = list(arrays)
    plain = [place for place, a in enumerate(arrays) if isinstance(a, _PLAIN)]
    if plain and any(isinstance(a, Tensor) and a.dtype in (float64, complex128) for a in arrays):
        for place in plain:  # as tensors, Python's floats would be rounded to float32 on the way
            arrays[place] = as_operand(arrays[place])
    parts = [
        a if type(a) is np.ndarray or isinstance(a, np.generic) else asarray(a) for a in arrays
    ]
    if not parts:
        raise ShapeError(f"{name}: the list is empty. Pass at least one array.")
    return parts
