"""Grouping kernels into *waves*, within which none depends on another.

A launch takes a microsecond or two however little it does, and most kernels of a step are tiny. So
the kernels of a wave are launched as one, and updating all the parameters takes a few launches.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from nbtensor.compiler.ir import Access, Buffer, Kernel, buffer_of

Wave: TypeAlias = list[Kernel]
# The lowest and highest index along each axis of a buffer. None is all of it.
_Box: TypeAlias = list[tuple[int, int]] | None

# A result that is computed early keeps its memory from other uses. So many bytes may be, in all.
_EARLY = 2**27
_SMALL = 2**18  # bytes, which do not count
_MOST_BOXES = 64  # that are told apart in one buffer


def in_waves(kernels: Sequence[Kernel]) -> list[Wave]:
    """Each kernel goes into the earliest wave that it can."""
    waves: list[Wave] = []
    read, written, checked, room = _Uses(), _Uses(), -1, _EARLY
    for kernel in kernels:
        loads, stores = [s.operands[place] for s, place in kernel.loads()], kernel.stores()
        wave = 1 + max(written.latest([*loads, *stores]), read.latest(stores))
        if any(statement.commits for statement in kernel.statements):
            wave = max(wave, checked + 1)
        size = sum(x.nbytes for x in stores if not buffer_of(x).lasting)
        if size > _SMALL and wave < len(waves) - 1:
            wave, room = (wave, room - size) if size <= room else (len(waves) - 1, room)
        if any(statement.can_fail for statement in kernel.statements):
            checked = max(checked, wave)
        read.add(loads, wave)
        written.add(stores, wave)
        if wave == len(waves):
            waves.append([])
        waves[wave].append(kernel)
    return waves


class _Uses:
    """In which waves the parts of each buffer have been used. Joining arrays writes to several."""

    def __init__(self) -> None:
        self._uses: dict[Buffer, list[tuple[_Box, int]]] = defaultdict(list)

    def add(self, accesses: Sequence[Access], wave: int) -> None:
        for access in accesses:
            uses = self._uses[buffer_of(access)]
            uses.append((box_of(access), wave))
            if len(uses) > _MOST_BOXES:
                uses[:] = [(None, max(wave for _, wave in uses))]

    def latest(self, accesses: Sequence[Access]) -> int:
        """The last wave that used any element of these, or -1."""
        latest = -1
        for access in accesses:
            if uses := self._uses.get(buffer_of(access)):
                own = box_of(access)
                latest = max([latest, *(wave for box, wave in uses if _meet(box, own))])
        return latest


def box_of(access: Access) -> _Box:
    box = []
    for (offset, steps), size in zip(access.at, buffer_of(access).dims, strict=True):
        moves = [step * (count - 1) for step, count in zip(steps, access.shape, strict=True)]
        low, high = (offset + sum(pick(move, 0) for move in moves) for pick in (min, max))
        if low < 0 or high >= size:  # it runs on into the axis that this one is glued to
            return None
        box.append((low, high))
    return box


def _meet(first: _Box, second: _Box) -> bool:
    pairs = zip(first or (), second or (), strict=False)
    return all(a[0] <= b[1] and b[0] <= a[1] for a, b in pairs)
