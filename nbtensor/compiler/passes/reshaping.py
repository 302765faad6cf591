"""Reshaping without a copy.

Splitting an axis only changes the index. Axes can be merged if the buffer behind them has not been
laid out yet: it is told to keep them glued together.
"""

import math
from itertools import pairwise

from nbtensor.compiler.ir import Access, Affine, Buffer, Dims, affine, row_major


def reshaped(value: Access, shape: Dims) -> Access | None:
    """`value` under another shape; None if that takes a copy."""
    groups = _groups(value.shape, shape)
    runs = [_run(value, old) for old, _ in groups if not _in_a_row(value, old)]
    if isinstance(buffer := value.source, Buffer) and all(_can_glue(buffer, run) for run in runs):
        for run in runs:
            if not any(_within(run, glued) for glued in buffer.glued):
                buffer.glued = [glued for glued in buffer.glued if not _within(glued, run)] + [run]
    elif runs:
        return None
    last = {old[-1]: place for place, (old, _) in enumerate(groups)}
    sizes = tuple(math.prod(value.shape[axis] for axis in old) for old, _ in groups)
    merged = value.placed(sizes, [last.get(axis) for axis in range(len(value.shape))])
    counters = [
        affine(len(shape), dict(zip(new, row_major([shape[axis] for axis in new]), strict=True)))
        for _, new in groups
    ]
    return _carried(merged.through(shape, counters))


def unmerged(value: Access) -> Dims:
    """The shape of `value`, with each axis that is a whole glued run taken apart."""
    shape: list[int] = []
    for axis, size in enumerate(value.shape):
        sizes = [size]
        if isinstance(buffer := value.source, Buffer):
            for run in buffer.glued:
                whole = value.at[run[-1]] == affine(len(value.shape), {axis: 1})
                if whole and buffer.length(run) == size:
                    sizes = [buffer.dims[a] for a in run]
        shape += sizes
    return tuple(shape)


def _groups(old: Dims, new: Dims) -> list[tuple[list[int], list[int]]]:
    """The axes of two shapes, paired off in the shortest runs that hold equally many elements."""
    waiting = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups: list[tuple[list[int], list[int]]] = []
    counts = [1, 1]
    while any(waiting):
        if counts[0] == counts[1]:
            groups.append(([], []))
        side = counts[0] > counts[1]
        groups[-1][side].append(axis := waiting[side].pop(0))
        counts[side] *= (old, new)[side][axis]
    return groups


def _in_a_row(value: Access, axes: list[int]) -> bool:
    return all(
        part.steps[axis] == part.steps[following] * value.shape[following]
        for part in value.at
        for axis, following in pairwise(axes)
    )


def _run(value: Access, axes: list[int]) -> Dims:
    """The axes of the source that these span; empty if they do not."""
    spanned = [value.spans(axis) for axis in axes]
    return () if None in spanned else tuple(axis for axis in spanned if axis is not None)


def _within(part: Dims, run: Dims) -> bool:
    return any(run[start : start + len(part)] == part for start in range(len(run)))


def _can_glue(buffer: Buffer, run: Dims) -> bool:
    if not run or (buffer.dense and not _within(run, tuple(range(len(buffer.dims))))):
        return False
    clashing = (glued for glued in buffer.glued if set(glued) & set(run))
    return all(_within(glued, run) or _within(run, glued) for glued in clashing)


def _carried(value: Access) -> Access:
    """Steps that are whole multiples of a glued axis move on to the axis before it.

    So taking merged axes apart again gives back the very access that they were merged from.
    """
    if not isinstance(buffer := value.source, Buffer):
        return value
    at = list(value.at)
    for run in buffer.glued:
        for inner, outer in pairwise(reversed(run)):
            size = buffer.dims[inner]
            carry = [0 if step % size else step // size for step in at[inner].steps]
            stay = (step - size * c for step, c in zip(at[inner].steps, carry, strict=True))
            moved = (step + c for step, c in zip(at[outer].steps, carry, strict=True))
            at[inner] = Affine(at[inner].offset, tuple(stay))
            at[outer] = Affine(at[outer].offset, tuple(moved))
    return value._replace(at=tuple(at))
