"""A value or a gradient, as a view keeps it: a copy, or past a budget only a summary."""

import math
from dataclasses import dataclass

import numpy as np

from nbtensor.display.card import summarise
from nbtensor.display.card.sources import Array
from nbtensor.display.card.statistics import Statistics, measure
from nbtensor.display.card.summary import Summary
from nbtensor.graph.devices import CPU, move
from nbtensor.graph.node import TINY

COPY_BYTES = 32 * 2**20  # of all the copies in one view, tiny arrays apart

_MOST_SUMMARIES = 48


class Quantity:
    __slots__ = ("_norm", "_statistics", "_summary", "array", "shape", "size")

    def __init__(self, array: Array) -> None:
        self.array: Array | None = array
        self.shape, self.size = array.shape, array.size
        self._norm: float | None = None
        self._statistics: Statistics | None = None
        self._summary: Summary | None = None

    @property
    def statistics(self) -> Statistics:
        if self._statistics is None:
            assert self.array is not None
            self._statistics = measure(self.array)
        return self._statistics

    @property
    def norm(self) -> float:
        """The Euclidean length; NaN or infinity if any element is."""
        if self._norm is None:
            if self.array is not None and self.array.dtype.itemsize <= 4:
                wide = self.array.astype(np.float64)  # in which no square overflows or vanishes
                self._norm = math.sqrt(np.vdot(wide, wide))
            elif self.size == 0:
                self._norm = 0.0
            elif (found := self.statistics).finite < found.size:
                self._norm = math.nan if found.nans else math.inf
            else:
                self._norm = found.norm
        return self._norm

    def summary(self, *, images: bool) -> Summary | None:
        """What its card shows. None if it is empty, or if not even that was kept."""
        return self._summary if self.array is None else summarise(self.array, images=images)

    def let_go(self, *, with_summary: bool) -> None:
        """Keep the figures and drop the array."""
        assert self.array is not None
        self._statistics = self.statistics
        if with_summary:
            self._summary = summarise(self.array, images=False)
        self.array = None


@dataclass
class Keeper:
    """Makes the quantities of one view. None refers to the array that it was made from."""

    nbytes: int = 0
    summaries: int = 0

    def keep(self, array: Array) -> Quantity:
        if array.size <= TINY or self.nbytes + array.nbytes <= COPY_BYTES:
            self.nbytes += array.nbytes
            return Quantity(np.array(array if type(array) is np.ndarray else move(array, CPU)))
        quantity = Quantity(array)
        self.summaries += 1
        quantity.let_go(with_summary=self.summaries <= _MOST_SUMMARIES)
        return quantity
