"""Boxes compared by one measure: the size of their gradient, their memory or their time."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

from nbtensor.display import numbers, palette
from nbtensor.display.explorer.hierarchy import Part, Role
from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.snapshot import GraphSnapshot
from nbtensor.display.explorer.steps import Cursor, ViewMode, item_at

COLOURS = {"gradient": palette.GRADIENT, "memory": palette.NEGATIVE, "time": palette.LOSS}
CAPTIONS = {"gradient": "gradient size", "memory": "memory", "time": "time"}


def written(measure: str, amount: float) -> str:
    if measure == "memory":
        return numbers.byte_size(int(amount))
    if measure == "time":
        return numbers.seconds(amount)
    return numbers.number(amount)


class Heat:
    """The scales are logarithmic, and hold the boxes at all of `samples`, so they stay put."""

    def __init__(
        self, snapshot: GraphSnapshot, units: Sequence[Part], samples: Sequence[Cursor]
    ) -> None:
        self._snapshot, self._units, self._samples = snapshot, units, samples
        self._ranges: dict[str, tuple[float, float] | None] = {}

    def amount(self, measure: str, unit: Part, cursor: Cursor) -> float | None:
        item = item_at(unit, cursor, self._snapshot.operations)
        if item is None or (unit.role is Role.CARRIED and measure != "gradient"):
            return None
        if measure == "gradient":
            # A weight that every turn shares has one gradient, which says nothing of this turn.
            leaves = self._leaves(unit, cursor)
            weights = [x for x in leaves if x.is_weight and len(x.turns) >= len(unit.loops)]
            if weights := [x for x in weights if x.flows]:
                known = [each.gradient.norm for each in weights if each.gradient]
                return math.hypot(*known) if len(known) == len(weights) else None
            return item.gradient.norm if item.gradient else None
        span = cursor.span(unit)
        if measure == "time":
            return (span and self._seconds[span.stop] - self._seconds[span.start]) or None
        leaves = self._leaves(unit, cursor) if span else [item]
        held = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        return held + (self._bytes[span.stop] - self._bytes[span.start] if span else 0) or None

    def range(self, measure: str) -> tuple[float, float] | None:
        """The least and the greatest amount above zero; None if there is none."""
        if measure not in self._ranges:
            found = (self.amount(measure, u, m) for u in self._units for m in self._samples)
            amounts = [amount for amount in found if amount and math.isfinite(amount)]
            self._ranges[measure] = (min(amounts), max(amounts)) if amounts else None
        return self._ranges[measure]

    def share(self, measure: str, amount: float) -> float:
        """Where `amount` lies on the scale, from 0 to 1."""
        if not amount > 0 or (ends := self.range(measure)) is None:
            return 0.0
        low, high = math.log(ends[0]) - 1, math.log(ends[1])
        return max(0.02, min(1.0, (math.log(amount) - low) / (high - low)))

    def bar(self, unit: Part, cursor: Cursor, *, full: bool) -> float | None:
        """A folded group's bar, which is empty until the backward pass has been through it."""
        amount, span = self.amount("gradient", unit, cursor), cursor.span(unit)
        if amount is None or span is None:
            return None
        if cursor.mode is ViewMode.OVERVIEW:
            reached = self._snapshot.shows_gradients
        else:
            reached = cursor.mode is ViewMode.BACKWARD and cursor.has_done(span.start, span.stop)
        return round(self.share("gradient", amount), 3) if reached or full else 0.0

    def _leaves(self, group: Part, cursor: Cursor) -> list[Item]:
        turns = cursor.turns(group)
        return [
            leaf
            for part in (group.contents[Role.LEAF] if group.is_group else ())
            for at, leaf in part.items.items()
            if at[: len(turns)] == turns[: len(at)]
        ]

    @cached_property
    def _seconds(self) -> list[float]:
        return [0, *itertools.accumulate(item.seconds or 0 for item in self._snapshot.operations)]

    @cached_property
    def _bytes(self) -> list[int]:
        sizes = (
            0 if item.rule and item.rule.is_view else item.size * item.dtype.itemsize
            for item in self._snapshot.operations
        )
        return [0, *itertools.accumulate(sizes)]
