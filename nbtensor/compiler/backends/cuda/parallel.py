"""Giving a fold or a scatter enough threads to keep a GPU busy."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor.compiler.backends.cuda.expressions import BLOCK
from nbtensor.compiler.ir import Access, Dims, Form, Statement, buffer_of, row_major
from nbtensor.compiler.passes.statements import filled, fresh, ramp
from nbtensor.graph.dtypes import DType, uint64

# The C type in which a dtype is added atomically.
ATOMIC = {"float32": "float", "float64": "double", "int32": "unsigned", "uint32": "unsigned"}
ATOMIC |= {"int64": "u64", "uint64": "u64"}

# As a statement's `detail`:
IN_PARTS = object()  # the first loop axis of this fold shares out the terms of each point
LAST_WINS = object()  # this scatter's last two operands are each place's writer, and its own number

_WARP = 32  # threads
_SECTOR = 8  # floats, the least that a GPU fetches
_PLENTY = 2**17  # threads
_TERMS_EACH = 16  # for a thread, in the first of two stages


class Team(NamedTuple):
    """The threads that share the terms of one point of a fold."""

    size: int
    gap: int  # between their numbers in the block
    lane_axis: int | None  # the loop axis along which neighbouring threads lie, unless it is inner
    inner: list[int]  # the inner axes, from the slowest to the fastest


def parts_of(fold: Statement) -> int:
    return fold.dims[0] if fold.detail is IN_PARTS else 1


def team_for(fold: Statement) -> Team:
    """Neighbouring threads lie along the axis on which the operands are closest in memory."""
    steps, rank = [x.flat().steps for x in fold.operands if x.at], len(fold.dims)

    def fetched(axis: int) -> float:
        return sum(min(abs(own[axis]), _SECTOR) or 0.5 for own in steps)

    inner = sorted(
        range(rank, rank + len(fold.inner)), key=lambda axis: -sum(abs(s[axis]) for s in steps)
    )
    outer = min(reversed(range(parts_of(fold) > 1, rank)), key=fetched, default=None)
    points, terms = math.prod(fold.dims), math.prod(fold.inner) // parts_of(fold)
    most = 1 if terms < 16 else _power_of_two(terms // 4)
    wanted = _power_of_two(_PLENTY // points)
    if outer is None or fetched(inner[-1]) < fetched(outer):
        return Team(min(most, max(wanted, _WARP), BLOCK), 1, None, inner)
    size = min(most, wanted, BLOCK // min(_power_of_two(fold.dims[outer]), _SECTOR))
    return Team(size, BLOCK // size, outer, inner)


def _power_of_two(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def in_two_stages(fold: Statement) -> list[Statement]:
    """A fold with few points and many terms gives partial results first, which a second folds."""
    team, rank = team_for(fold).size, len(fold.dims)
    each, threads = math.prod(fold.inner) // team, math.prod(fold.dims) * team
    parts = min(each // _TERMS_EACH, 2 * _PLENTY // threads)
    if parts < 3:
        return [fold]
    partial = scratch((parts, *fold.dims), fold.target.dtype)
    full = (*partial.shape, *fold.inner)
    operands = [x.placed(full, range(1, len(full))) for x in fold.operands]
    first = Statement(Form.FOLD, fold.op, partial.shape, operands, [partial], fold.inner, IN_PARTS)
    second = partial.along([*range(1, rank + 1), 0])
    return replaced(fold, [first], operands=[second], inner=(parts,))


def in_parallel(scatter: Statement) -> list[Statement]:
    """Of several writes to one place the last wins, so first find out which that is."""
    rank, (_, *indices) = len(scatter.dims), scatter.operands
    picked = [axis for axis in range(rank) if not scatter.target.varies(axis)]
    if scatter.op != "copy" or not picked:
        return [scatter]
    dims, inner = tuple(scatter.dims[axis] for axis in picked), scatter.inner
    last, numbers = scratch(inner, uint64), ramp(dims, uint64)
    whole = Access.whole(buffer_of(last))

    def table(dims: Dims) -> Access:
        return last.placed((*dims, *inner), range(len(dims), len(dims) + len(inner)))

    clear = Statement(Form.MAP, "copy", whole.shape, [filled(whole.shape, uint64, 0)], [whole])
    operands = [numbers, *(index.along(picked) for index in indices)]
    find = Statement(Form.SCATTER, "maximum", dims, operands, [table(dims)], inner)
    operands = [*scatter.operands, table(scatter.dims), numbers.placed(scatter.dims, picked)]
    return replaced(scatter, [clear, find], operands=operands, detail=LAST_WINS)


def scratch(shape: Dims, dtype: DType) -> Access:
    """All of a new buffer, in row-major order."""
    access = fresh(shape, dtype)
    buffer_of(access).strides = row_major(buffer_of(access).dims)
    return access


def replaced(statement: Statement, first: Sequence[Statement], **changes: Any) -> list[Statement]:
    """The statements `first`, one after another, and then `statement` with these changes.

    It is changed in place, so that all that wait for it still do.
    """
    after = dict.fromkeys(statement.after, False)
    for each in (*first, statement):
        each.after, each.origin, after = after, statement.origin, {each: False}
    vars(statement).update(changes)
    return [*first, statement]
