"""Where a value falls along an axis, and which round values to label."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nbtensor.display import numbers
from nbtensor.display.dashboard.series import LARGEST

Ticks = tuple[tuple[float, str], ...]


@dataclass(frozen=True)
class ChartAxis:
    low: float
    high: float
    ticks: Ticks = ()
    log: bool = False

    def place(self, values: ArrayLike) -> NDArray[Any]:
        """0 at `low` and 1 at `high`. What lies beyond stays at the edge; NaN stays NaN."""
        low, high = self.low, self.high
        inside = np.minimum(np.maximum(np.asarray(values, np.float64), low), high)
        if self.log:
            inside, low, high = np.log10(inside), math.log10(low), math.log10(high)
        return np.asarray((inside - low) / (high - low))

    def at(self, share: float) -> float:
        """The value that lies this far along a linear axis."""
        return self.low + share * (self.high - self.low)

    def named(self, prefix: str) -> "ChartAxis":
        """The same axis with `prefix` before its first label, which spares it a title."""
        first = tuple((value, prefix + label) for value, label in self.ticks[:1])
        return replace(self, ticks=first + self.ticks[1:])


def linear(low: float, high: float, most: int, *, margin: float = 0.0) -> ChartAxis:
    """An axis over `low` to `high` and a `margin` of that range, with at most `most` labels."""
    if low > high:  # no finite value yet
        return ChartAxis(0, 1)
    low, high = (min(max(end, -LARGEST), LARGEST) for end in (low, high))
    size = max(abs(low), abs(high))
    if high - low <= max(size * 1e-9, 1 / LARGEST):
        spread = size / 10 if size > 1 / LARGEST else 1
        low, high = low - spread, high + spread
    low, high = low - margin * (high - low), high + margin * (high - low)
    gap, values = _round_values(low, high, most)
    return ChartAxis(low, high, tuple((value, _label(value, gap, size)) for value in values))


def shares(low: float, high: float, most: int) -> ChartAxis:
    """An axis of percentages, for values from 0 to 1."""
    if low > high:
        return ChartAxis(0, 1)
    low, high = max(0, math.ceil(low * 10 - 1) / 10), min(1, math.floor(high * 10 + 1) / 10)
    _, values = _round_values(low, high, most)
    return ChartAxis(low, high, tuple((value, f"{100 * value:g}%") for value in values))


def logarithmic(low: float, high: float, most: int) -> ChartAxis:
    """An axis over positive values."""
    if high < 4 * low:  # too narrow for powers of ten
        plain = linear(low, high, most, margin=0.04)
        if plain.low > 0:
            return replace(plain, log=True)
    bottom, top = math.log10(max(low, 1 / LARGEST)), math.log10(max(high, 10 / LARGEST))
    margin = min(0.04 * (top - bottom), 1)
    bottom, top = bottom - margin, top + margin
    _, powers = _round_values(bottom, top, most, least_gap=1)
    values = [10.0**power for power in powers]

    def multiples(*digits: int) -> list[float]:
        every = [m * 10.0**p for p in range(math.floor(bottom), math.ceil(top)) for m in digits]
        return [value for value in every if bottom <= math.log10(value) <= top]

    if len(values) <= 2 and (len(finer := multiples(1, 3)) <= most or len(values) < 2):
        values = _at_most(most, finer if len(finer) > 1 else multiples(1, 2, 3, 5, 7))
    ticks = tuple((value, _label(value, value, value)) for value in values)
    return ChartAxis(10**bottom, 10**top, ticks, log=True)


@lru_cache(maxsize=32)
def steps(last: int, most: int, first: int = 0) -> ChartAxis:
    """An axis from step `first` to step `last`."""
    last = max(last, first + 1)
    gap, values = _round_values(first, last, most, least_gap=1)
    unit, suffix = 1.0, ""
    if last >= 1e5 and gap >= 1e3:
        unit, suffix = (1e6, "M") if last >= 2e6 and gap >= 1e5 else (1e3, "k")
    ticks = tuple((value, f"{value / unit:,.15g}{suffix}" if value else "0") for value in values)
    return ChartAxis(first, last, ticks).named("step ")


def room_for(step: int) -> int:
    """A round end for an axis of unknown length, so that the curve grows and seldom rescales."""
    power = 10 ** (len(str(max(step, 10))) - 2)
    ends = (int(m * power) for m in (10, 15, 20, 30, 40, 50, 60, 80, 100))
    return next(end for end in ends if end >= step)


def _round_values(
    low: float, high: float, most: int, least_gap: float = 0
) -> tuple[float, list[float]]:
    """The finest gap of 1, 2 or 5 times a power of ten that fits, and its multiples in range.

    One label gives no scale. Where only one would fit, some multiples of a finer gap are taken.
    """
    power = 10.0 ** math.floor(math.log10(max((high - low) / most, least_gap)))
    found: tuple[float, list[float]] | None = None
    for gap in (m * power for m in (1, 2, 5, 10, 20)):
        multiples = range(math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9) + 1)
        if found and len(multiples) < 2:
            break
        found = gap, _at_most(most, [k * gap for k in multiples])
        if len(multiples) <= most:
            break
    assert found
    return found


def _at_most(most: int, values: list[float]) -> list[float]:
    return values[:: -(-len(values) // most) or 1]


def _label(value: float, gap: float, size: float) -> str:
    """`value` with the digits that tell it from a neighbour `gap` away, among values of `size`."""
    if value == 0:
        return "0"
    last_digit = math.floor(math.log10(gap) + 1e-9)
    first_digit = math.floor(math.log10(abs(value)) + 1e-9)
    if last_digit >= 5 or (size < 0.00099 and last_digit < -3):
        mantissa, _, exponent = f"{value:.{first_digit - last_digit}e}".partition("e")
        text = f"{mantissa}e{int(exponent)}"
    else:
        text = f"{value:,.{max(0, -last_digit)}f}"
    return text.replace("-", numbers.MINUS)
