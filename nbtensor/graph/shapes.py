"""Shape arithmetic that needs no data, and so also works on symbolic sizes."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from nbtensor.graph.errors import AxisError, ShapeError, ShapeMismatch
from nbtensor.graph.sizes import Shape, Symbol, same_size

Axis: TypeAlias = int | Sequence[int] | None
_ALL_AXES = [tuple(range(rank)) for rank in range(65)]  # NumPy has up to 64


def as_shape(shape: Any, *, free: bool = False) -> Shape:
    """A size, or a sequence of sizes, as a shape. `free` allows -1 for "whatever is left"."""
    if type(shape) is tuple:
        for size in shape:
            if type(size) is not int or size < 0:
                break
        else:
            return shape
    sizes = shape if isinstance(shape, Sequence) or len(getattr(shape, "shape", ())) else (shape,)
    try:
        result = tuple(n if isinstance(n, Symbol) else operator.index(n) for n in sizes)
    except TypeError:
        raise ShapeError(f"A shape holds whole numbers, as in (3, 2), but got {shape!r}.") from None
    if any(isinstance(n, int) and n < (-1 if free else 0) for n in result):
        raise ShapeError(f"The shape {result} has a negative size. Sizes start at 0.")
    return result


def broadcast(name: str, *shapes: Shape, cores: Sequence[Shape] = ()) -> Shape:
    """The shape that all of `shapes` stretch to. `name` says who is asking.

    If the shapes are only the leading axes of the operands, `cores` has the other axes of each.
    """
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if same_size(result[axis], 1):
                result[axis] = size
            elif not (same_size(size, result[axis]) or same_size(size, 1)):
                whole = tuple(map(operator.add, shapes, cores)) if cores else shapes
                raise ShapeError(
                    f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast: along axis "
                    f"{axis - rank} the sizes are {result[axis]} and {size}. Counted from the "
                    "right, sizes must be equal or 1. Reshape or transpose an operand, or add an "
                    "axis with x[:, None].",
                    mismatch=ShapeMismatch("stacks" if cores else "broadcast", name, whole),
                )
    return tuple(result)


def one_axis(name: str, axis: int, shape: Shape) -> int:
    """`axis` counted from the left."""
    rank = len(shape)
    if not -rank <= operator.index(axis) < rank:
        choice = f"Choose from {-rank} to {rank - 1}." if rank else "A scalar has no axes."
        raise AxisError(
            f"{name}: shape {shape} has no axis {axis}. {choice}",
            mismatch=ShapeMismatch("axis", name, (shape,), axis),
        )
    return operator.index(axis) % rank


def some_axes(name: str, axis: Any, shape: Shape) -> tuple[int, ...]:
    """One axis, several, or None for all, as a tuple counted from the left."""
    if axis is None:
        return _ALL_AXES[len(shape)]
    if type(axis) is int and -len(shape) <= axis < len(shape):  # the commonest, for speed
        return (axis % len(shape),)
    if not (isinstance(axis, Sequence) or getattr(axis, "shape", ()) != ()):
        return (one_axis(name, axis, shape),)
    axes = tuple(one_axis(name, each, shape) for each in axis)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{name}: axes {axis} of shape {shape} repeat an axis. Name each once.")
    return axes
