"""Splitting, joining, repeating and padding."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, Literal, Never

import numpy as np

from nbtensor.arrays.creation import asarray, full
from nbtensor.arrays.selecting import take, whole_numbers
from nbtensor.arrays.shaping import broadcast_to, concat, some
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import Axis, as_shape, broadcast, one_axis, some_axes
from nbtensor.graph.sizes import Shape
from nbtensor.ops.slicing import put

_ALL = slice(None)
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _part(x: Tensor, axis: int, part: Any) -> Tensor:
    return x[*[_ALL] * axis, part, ...]


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that all of these stretch to."""
    return broadcast("broadcast_shapes", (), *map(as_shape, shapes))


def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    """Read-only views of the arrays, all stretched to one shape."""
    tensors = [asarray(x) for x in arrays]
    shape = broadcast("broadcast_arrays", (), *(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


def meshgrid(*arrays: Any, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """The coordinates of every point of a grid. With "xy", the first runs along the columns."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing is {indexing!r}. Choose 'xy' or 'ij'.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        x.reshape(x.size, *[1] * (len(axes) - 1 - axis))
        for x, axis in zip(map(asarray, arrays), axes, strict=True)
    ]
    return tuple(x.copy() for x in broadcast_arrays(*lines))


def flip(x: Any, /, axis: Axis = None, **misspelt: Never) -> Tensor:
    """A view with these axes reversed; by default, all."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    axes = some_axes("flip", axis, x.shape)
    return x[*(slice(None, None, -1) if i in axes else _ALL for i in range(x.ndim)), ...]


def roll(x: Any, /, shift: int | Sequence[int], axis: Axis = None, **misspelt: Never) -> Tensor:
    """The elements moved along; those that fall off come back in. `axis=None` rolls them flat."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = (np.ravel(np.asarray(n, object)) for n in (shift, axis))
    result = x
    for steps, each in np.broadcast(shifts, axes):
        each = one_axis("roll", each, x.shape)
        cut = -operator.index(steps)
        if isinstance(size := x.shape[each], int):
            cut %= size or 1
        ends = (slice(cut, None), slice(cut))
        result = concat([_part(result, each, end) for end in ends], each)
    return x.copy() if result is x else result


def unstack(x: Any, /, axis: int = 0, **misspelt: Never) -> tuple[Tensor, ...]:
    """Views of the slices along `axis`, which they lose."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    axis = one_axis("unstack", axis, x.shape)
    return tuple(_part(x, axis, i) for i in range(x.shape[axis]))


def split(x: Any, indices_or_sections: Any, /, axis: int = 0, **misspelt: Never) -> list[Tensor]:
    """Views of that many equal parts along `axis`, or of the parts between these positions."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    size = x.shape[one_axis("split", axis, x.shape)]
    if not np.ndim(indices_or_sections) and size % _count("split", indices_or_sections) != 0:
        raise ShapeError(
            f"split: axis {axis} of shape {x.shape} does not divide into {indices_or_sections} "
            "equal parts. Use array_split, or pass the positions to cut at."
        )
    return array_split(x, indices_or_sections, axis)


def array_split(
    x: Any, indices_or_sections: Any, /, axis: int = 0, **misspelt: Never
) -> list[Tensor]:
    """Like `split`, but the first parts may be one longer than the rest."""
    if misspelt:
        refuse_keywords(misspelt)
    x, cuts = asarray(x), indices_or_sections
    axis = one_axis("array_split", axis, x.shape)
    if not np.ndim(cuts):
        count = _count("array_split", cuts)
        each, spare = x.shape[axis] // count, x.shape[axis] % count
        cuts = [i * each + min(i, spare) for i in range(1, count)]
    return [_part(x, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


def _count(name: str, sections: Any) -> int:
    if (count := operator.index(sections)) < 1:
        raise ValueError(f"{name}: cannot make {count} parts. Ask for 1 or more.")
    return count


def hstack(arrays: Sequence[Any], /) -> Tensor:
    """Matrices side by side, or vectors end to end."""
    parts = [x if x.ndim else x.reshape(1) for x in some("hstack", arrays)]
    return concat(parts, min(parts[0].ndim - 1, 1))


def vstack(arrays: Sequence[Any], /) -> Tensor:
    """Matrices, or vectors as rows, one below the other."""
    return concat([x if x.ndim > 1 else x.reshape(1, x.size) for x in some("vstack", arrays)])


def tile(x: Any, repetitions: Any, /) -> Tensor:
    """The whole of `x`, repeated that often along each of the last axes."""
    x, counts = asarray(x), as_shape(repetitions)
    rank = max(x.ndim, len(counts))
    x = x.reshape((1,) * (rank - x.ndim) + x.shape)
    result = x
    for axis, count in enumerate(counts, rank - len(counts)):
        if count != 1:
            result = _repeated(result, axis, count, axis)
    return x.copy() if result is x else result


def _repeated(x: Tensor, axis: int, count: Any, place: int) -> Tensor:
    """`x` stretched along a new axis at `place`, which is then merged with `axis`."""
    before, after = x.shape[:place], x.shape[place:]
    stretched = broadcast_to(x.reshape((*before, 1, *after)), (*before, count, *after)).copy()
    return stretched.reshape((*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :]))


def repeat(x: Any, repeats: Any, /, axis: int | None = None, **misspelt: Never) -> Tensor:
    """Each element that often, or as often as its own count says. `axis=None` flattens first."""
    if misspelt:
        refuse_keywords(misspelt)
    x = asarray(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = one_axis("repeat", axis, x.shape)
    if not np.ndim(repeats):
        return _repeated(x, axis, as_shape(repeats)[0], axis + 1)
    counts = whole_numbers("repeat", repeats, x).numpy() if isinstance(repeats, Tensor) else repeats
    if np.shape(counts) not in ((1,), (x.shape[axis],)):
        raise ShapeError(
            f"repeat: axis {axis} of shape {x.shape} got counts of shape {np.shape(counts)}. Pass "
            "one count, or one for each element."
        )
    counts = np.array(as_shape(list(counts)), np.int64)
    return take(x, np.repeat(np.arange(x.shape[axis]), counts), axis)


def pad(x: Any, pad_width: Any, /, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """`x` with a border.

    Args:
        pad_width: One width, (before, after), or such a pair for each axis.
        mode: "constant", or where to continue from: "edge", "reflect", "symmetric" or "wrap".
        constant_values: What a constant border holds, in the same forms as `pad_width`.
    """
    if mode not in _PAD_MODES:
        raise ValueError(f"pad: mode is {mode!r}. Choose from {', '.join(_PAD_MODES)}.")
    x = asarray(x)
    widths = [as_shape(pair) for pair in _pairs("pad_width", pad_width, x)]
    if mode == "constant" and not np.ndim(constant_values):
        shape = [n + before + after for n, (before, after) in zip(x.shape, widths, strict=True)]
        key = [slice(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True)]
        return put(full(shape, constant_values, x.dtype, device=x.device), x, key=tuple(key))
    result = x
    for axis, width in enumerate(widths):
        if mode == "constant":
            values = _pairs("constant_values", constant_values, x)[axis]
            before, after = (
                full((*result.shape[:axis], n, *x.shape[axis + 1 :]), v, x.dtype, device=x.device)
                for n, v in zip(width, values, strict=True)
            )
            result = concat([before, result, after], axis)
        elif any(width):
            source = np.pad(np.arange(x.shape[axis]), width, mode)  # type: ignore[call-overload]
            result = take(result, source, axis)
    return x.copy() if result is x else result


def _pairs(name: str, value: Any, x: Tensor) -> list[list[Any]]:
    try:
        return np.broadcast_to(np.asarray(value), (x.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"pad: {name} is {value}, for a tensor of shape {x.shape}. Pass one number, (before, "
            f"after), or {x.ndim} such pairs."
        ) from None
