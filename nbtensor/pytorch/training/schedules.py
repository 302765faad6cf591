"""A scheduler of PyTorch's, which is Python code, under a loop that is compiled.

Before a chunk of steps, the scheduler is advanced through them all. The settings that it gives are
written to a table, in which compiled code looks up the row for each step.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nbtensor.arrays.creation import zeros
from nbtensor.core.modes import pause
from nbtensor.core.nests import leaves_of, refilled
from nbtensor.core.tensor import Number, Tensor, symbolic
from nbtensor.graph.dtypes import float64, int64

MOST_STEPS = 4096  # rows of the table

Settings = list[dict[str, Any]]  # by group


class _Scheduled(Number):
    """A setting that is switched on, whatever its value at a step may be."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return True


class Schedule:
    """In its rows, "lr" is a factor on the rate in `first`, so that the rate can still be steered.

    Args:
        read: Gives the optimiser's present settings.
    """

    def __init__(self, scheduler: Any, read: Callable[[], Settings]) -> None:
        self._scheduler, self._read = scheduler, read
        self.first = read()
        for own, group in zip(self.first, scheduler.optimizer.param_groups, strict=True):
            own["lr"] = float(group.get("max_lr", group.get("initial_lr", own["lr"]))) or 1.0
        # An exact 0 switches a term off, and is built into compiled code.
        self._names = [[k for k, x in own.items() if x and x is not True] for own in self.first]
        self._rows: dict[int, Settings] = {}
        self._before: tuple[Any, Settings] = None, []  # the scheduler and groups at the first row
        self._layout = self._now()
        self._table = zeros((MOST_STEPS, len(leaves_of(self._layout))), float64)

    def _now(self) -> Settings:
        return [
            {name: own[name] for name in names} | {"lr": own["lr"] / first["lr"]}
            for own, names, first in zip(self._read(), self._names, self.first, strict=True)
        ]

    def forget(self) -> None:
        """No earlier step will be taken again."""
        self._rows.clear()

    def plan(self, start: int, count: int) -> None:
        """Make ready for at most `MOST_STEPS` steps."""
        table = self._table._storage.opened()
        if not self._rows:
            self._before = copy.deepcopy((self._scheduler.state_dict(), self._read()))
        for step in range(start, start + count):
            if step not in self._rows:
                self._rows[step] = self._now()
                self._scheduler.step()
            table[step % MOST_STEPS] = leaves_of(self._rows[step])

    def rewind(self, steps: int) -> None:
        """The run has ended after so many steps, which may be fewer than were planned."""
        if steps in self._rows:
            state, settings = self._before
            self._scheduler.load_state_dict(state)
            for group, own in zip(self._scheduler.optimizer.param_groups, settings, strict=True):
                group.update(own)
            for _ in range(min(self._rows), steps):
                self._scheduler.step()
        self.forget()

    def at(self, step: int) -> Settings:
        return self._rows.get(step) or self._now()

    def traced(self, steps: Tensor) -> Settings:
        with pause():
            row = self._table[steps.astype(int64) % MOST_STEPS]
            return refilled(self._layout, [symbolic(x._node(), _Scheduled) for x in row])

    @contextmanager
    def set_for(self, step: int, rates: Sequence[float]) -> Iterator[None]:
        """Inside this block PyTorch's optimiser has the settings of that step."""
        groups = self._scheduler.optimizer.param_groups
        ahead = [dict(group) for group in groups]
        for group, row, rate in zip(groups, self.at(step), rates, strict=True):
            group.update(row, lr=rate * row["lr"])
        try:
            yield
        finally:
            for group, later in zip(groups, ahead, strict=True):
                group.update(later)
