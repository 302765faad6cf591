"""A curve of any length, thinned to a fixed size without losing a spike or a NaN."""

import math
import struct
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

BUCKETS = 256
LARGEST = 1e290  # values are clipped to this, so that their sums and ranges stay finite

_BUCKET = np.dtype(
    [(name, np.float64) for name in ("low", "high", "sum", "step_sum", "finite", "bad")]
)
_EMPTY = (np.inf, -np.inf, 0, 0, 0, 0)


def width_for(steps: int) -> int:
    # Using only some of the buckets gives a calmer line, with a few pixels to each.
    return max(1, -(-steps // 160))


def _no_buckets() -> NDArray[Any]:
    return np.array([_EMPTY] * BUCKETS, _BUCKET)


@dataclass(frozen=True, eq=False)
class Points:
    """One entry for each bucket in use. Where it has no finite value, its values are NaN."""

    step: NDArray[Any]
    mean: NDArray[Any]
    low: NDArray[Any]
    high: NDArray[Any]
    bad: NDArray[Any]  # whether the bucket holds a NaN or an infinity

    def smoothed(self, amount: float, *, log: bool) -> NDArray[Any]:
        """The means under a bell curve that widens with `amount`, from 0 to 1. It has no lag."""
        spread = 0.06 * len(self.mean) * amount**1.5
        # On a log scale, early large values would otherwise swamp the later small ones.
        log = log and not (self.mean <= 0).any()
        if spread < 0.05:
            return self.mean
        values = np.log(self.mean) if log else self.mean
        known = ~np.isnan(values)
        reach = math.ceil(3 * spread)
        bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / spread) ** 2)
        total, weight = (
            np.convolve(part, bell)[reach:-reach] for part in (np.where(known, values, 0), known)
        )
        calm = total / np.where(known, weight, np.nan)
        return np.exp(calm) if log else calm


@dataclass(frozen=True, eq=False)
class Series:
    """Values by step, gathered in buckets of `width` steps. The width doubles as needed.

    It is immutable so that an interrupt cannot leave it half extended.
    """

    width: int = 1
    origin: int = 0  # the step at which the first bucket begins
    buckets: NDArray[Any] = field(default_factory=_no_buckets)
    count: int = 0
    last_step: int = 0
    last: float = math.nan
    least_positive: float = math.inf
    nans: int = 0
    infinities: int = 0
    first_bad: tuple[int, float] | None = None  # step and value

    @classmethod
    def planned(cls, steps: int | None, origin: int = 0) -> "Series":
        """An empty series whose buckets will not need to widen for `steps` steps."""
        return cls(width_for(steps or 0), origin)

    def extended(self, new_steps: ArrayLike, new_values: ArrayLike) -> "Series":
        """This series and further values. The cost is that of the new ones alone."""
        if isinstance(new_steps, range):  # NumPy would read it number by number
            new_steps = np.arange(new_steps.start, new_steps.stop, new_steps.step)
        if isinstance(new_values, list):  # twice as quick as NumPy's own reading
            new_values = np.frombuffer(struct.pack(f"{len(new_values)}d", *new_values))
        steps, values = np.asarray(new_steps, np.int64), np.asarray(new_values, np.float64)
        if not values.size:
            return self
        width, buckets = self.width, self.buckets.copy()
        while steps[-1] - self.origin >= width * BUCKETS:
            width, buckets = 2 * width, _merge_pairs(buckets)

        # The steps are in order, so the values of a bucket lie together.
        edges = np.searchsorted(steps, self.origin + width * np.arange(BUCKETS + 1))
        sizes = np.diff(edges)
        at = np.flatnonzero(sizes)
        starts, sizes = edges[at], sizes[at]
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        good, counts, nans, first_bad = values, sizes, 0, self.first_bad
        if not (low.min() > -LARGEST and high.max() < LARGEST):
            finite = np.isfinite(values)
            good = np.where(finite, values.clip(-LARGEST, LARGEST), 0)
            low = np.minimum.reduceat(np.where(finite, good, np.inf), starts)
            high = np.maximum.reduceat(np.where(finite, good, -np.inf), starts)
            counts = np.add.reduceat(finite, starts, dtype=np.int64)
            nans = int(np.isnan(values).sum())
            if first_bad is None and not finite.all():
                first_bad = int(steps[finite.argmin()]), float(values[finite.argmin()])
        buckets["low"][at] = np.minimum(buckets["low"][at], low)
        buckets["high"][at] = np.maximum(buckets["high"][at], high)
        buckets["sum"][at] += np.add.reduceat(good, starts)
        buckets["finite"][at] += counts
        buckets["bad"][at] += sizes - counts
        buckets["step_sum"][at] += np.add.reduceat(steps, starts, dtype=np.float64)

        positive = low if low.min() > 0 else good[good > 0]
        return replace(
            self,
            width=width,
            buckets=buckets,
            count=self.count + len(values),
            last_step=int(steps[-1]),
            last=float(values[-1]),
            least_positive=float(positive.min(initial=self.least_positive)),
            nans=self.nans + nans,
            infinities=self.infinities + len(values) - int(counts.sum()) - nans,
            first_bad=first_bad,
        )

    @cached_property
    def low(self) -> float:
        """The least finite value, or infinity if there is none."""
        return float(self.buckets["low"].min())

    @cached_property
    def high(self) -> float:
        """The greatest finite value, or minus infinity if there is none."""
        return float(self.buckets["high"].max())

    @cached_property
    def thinned(self) -> bool:
        return bool(self.buckets["finite"].max() > 1)

    def points(self) -> Points:
        used = self.buckets[self.buckets["finite"] + self.buckets["bad"] > 0]
        sizes = used["finite"][-2:] + used["bad"][-2:]
        if len(used) > 1 and 2 * sizes[1] <= sizes[0]:  # a mean of few would end it with a jump
            used = np.append(used[:-2], _merge_pairs(used[-2:])[0])
        gap = np.where(used["finite"] > 0, 0, np.nan)
        return Points(
            step=used["step_sum"] / (used["finite"] + used["bad"]),
            mean=used["sum"] / (used["finite"] + gap),
            low=used["low"] + gap,
            high=used["high"] + gap,
            bad=used["bad"] > 0,
        )


def _merge_pairs(buckets: NDArray[Any]) -> NDArray[Any]:
    merged = _no_buckets()
    for name in _BUCKET.names or ():
        combine = {"low": np.minimum, "high": np.maximum}.get(name, np.add)
        merged[name][: len(buckets) // 2] = combine(buckets[name][::2], buckets[name][1::2])
    return merged
