"""Stepping: how far a pass has come, and what each gradient is at that point."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nbtensor.display.explorer.folding import Folding
from nbtensor.display.explorer.hierarchy import Part, Role, Span
from nbtensor.display.explorer.items import GradientShare, Item, Quantity, Turns


class ViewMode(Enum):
    OVERVIEW = "overview"
    FORWARD = "forward"
    BACKWARD = "backward"


class PassStep(NamedTuple):
    """One box's work in one turn: operations `start` to `stop`."""

    unit: Part
    start: int
    stop: int


@dataclass(frozen=True)
class Cursor:
    mode: ViewMode = ViewMode.OVERVIEW
    turn_of: Mapping[Part, int] = field(default_factory=dict)  # by loop; by default its last
    number: int = 0  # of the step; 0 is before the first
    step: PassStep | None = None
    frontier: int = 0  # operations before this have run forward; those from it on, backward

    def turns(self, part: Part) -> Turns:
        found: Turns = ()
        for loop in part.loops:
            found = (*found, self.turn(loop, found))
        return found

    def turn(self, loop: Part, outer: Turns) -> int:
        if (span := loop.spans.get(outer)) is None:
            return 0
        if loop in self.turn_of:
            return min(self.turn_of[loop], span.turns - 1)
        return (
            0
            if self.mode is not ViewMode.OVERVIEW and self.frontier <= span.start
            else span.turns - 1
        )

    def span(self, part: Part) -> Span | None:
        return part.span(self.turns(part))

    def has_done(self, start: int, stop: int) -> bool:
        """Whether the pass is through with these operations."""
        if self.mode is ViewMode.OVERVIEW:
            return True
        return stop <= self.frontier if self.mode is ViewMode.FORWARD else start >= self.frontier


class Passes:
    """The steps of the forward and the backward pass, one for each box in each turn."""

    def __init__(self, folding: Folding) -> None:
        self._folding, self._operations = folding, folding.hierarchy.operations

    @cached_property
    def forward(self) -> list[PassStep]:
        steps, place = [], 0
        while place < len(self._operations):
            item = self._operations[place]
            unit = self._folding.unit_of[item.part]
            stop = unit.spans[item.turns[: len(unit.loops)]].stop if unit.is_group else place + 1
            steps.append(PassStep(unit, place, stop))
            place = stop
        return steps

    @cached_property
    def backward(self) -> list[PassStep]:
        flowing = [0, *itertools.accumulate(item.flows for item in self._operations)]
        return [step for step in reversed(self.forward) if flowing[step.stop] > flowing[step.start]]

    def steps(self, mode: ViewMode) -> list[PassStep]:
        if mode is ViewMode.OVERVIEW:
            return []
        return self.forward if mode is ViewMode.FORWARD else self.backward

    def number_of(self, mode: ViewMode, place: int) -> int:
        """The step that passes the operation at `place`, or else the next one."""
        steps = self.steps(mode)
        if mode is ViewMode.FORWARD:
            found = bisect.bisect_right(steps, place, key=lambda step: step.stop)
        else:
            found = bisect.bisect_left(steps, -place, key=lambda step: -step.start)
        return min(found + 1, len(steps))

    def cursor(self, mode: ViewMode, number: int) -> Cursor:
        """Just after step `number`."""
        number = max(0, min(number, len(self.steps(mode))))
        if number == 0:
            return Cursor(mode, frontier=0 if mode is ViewMode.FORWARD else len(self._operations))
        step = self.steps(mode)[number - 1]
        turn_of = dict(zip(step.unit.loops, self._operations[step.start].turns, strict=False))
        frontier = step.stop if mode is ViewMode.FORWARD else step.start
        return Cursor(mode, turn_of, number, step, frontier)


def item_at(part: Part, cursor: Cursor, operations: list[Item]) -> Item | None:
    """What a box shows: its own item, or a group's last result. None if this turn has none."""
    if not part.is_group:
        return part.items.get(cursor.turns(part))
    span = cursor.span(part)
    return operations[span.stop - 1] if span else None


def turn_items(loop: Part, outer: Turns) -> list[Item | None]:
    """The loop's state after each turn: the largest value that it carries, or else its last."""
    carried = [part.origin for part in loop.children.values() if part.role is Role.CARRIED]
    parts = carried or loop.contents[Role.OPERATION]
    firsts = [next(iter(part.items.values())) for part in parts]
    chosen = max(firsts, key=lambda x: (x.flows, x.size if carried else 0, x.place))
    depth = len(outer)
    by_turn = {t[depth]: item for t, item in chosen.part.items.items() if t[:depth] == outer}
    return [by_turn.get(t) for t in range(loop.spans[outer].turns)]


class Sums:
    """Gradients that are still adding up. Each carries on from where it was last asked for."""

    def __init__(self) -> None:
        self._last: dict[Item, tuple[int, Quantity]] = {}

    def so_far(self, item: Item, count: int) -> Quantity | None:
        """The sum of the first `count` shares of the gradient of `item`, if they are known."""
        paths = item.paths
        if count == len(paths):
            return item.gradient
        done, total = self._last.get(item, (0, None))
        if done == count:
            return total
        if done > count:
            done, total = 0, None
        total = add_up(item, [reader.share(at) for reader, at in paths[done:count]], total)
        if total is not None:
            self._last[item] = count, total
        return total


def add_up(
    item: Item, shares: list[GradientShare | None], start: Quantity | None = None
) -> Quantity | None:
    """The sum of some shares of the gradient of `item`, in its whole shape."""
    if start is None and len(shares) == 1 and shares[0] and shares[0].key is None:
        return shares[0].amount
    if item.gradient is None or item.gradient.array is None:
        return None
    total = np.zeros_like(item.gradient.array) if start is None else np.array(start.array)
    for share in shares:
        if share is None or share.amount.array is None:
            return None
        total[... if share.key is None else share.key] += share.amount.array
    return Quantity(total)
