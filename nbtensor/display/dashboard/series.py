"""A curve of any length, thinned to a fixed size without losing a spike or a NaN."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

BUCKETS = 256
LARGEST = 1e290  # values are clipped to this, so that their sums and ranges stay finite

_BUCKET = np.dtype(
    [(name, np.float64) for name in ("low", "high", "sum", "step_sum", "finite", "bad")]
)
_EMPTY = (np.inf, -np.inf, 0, 0, 0, 0)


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


@dataclass(frozen=True, eq=False)
class Series:
    """Values by step, gathered in buckets of `width` steps. The width doubles as needed.

    It is immutable so that an interrupt cannot leave it half extended.
    """

    width: int = 1
    buckets: NDArray[Any] = field(default_factory=_no_buckets)
    count: int = 0
    last_step: int = 0
    last: float = math.nan
    least_positive: float = math.inf
    nans: int = 0
    infinities: int = 0
    first_bad: tuple[int, float] | None = None  # step and value

    @classmethod
    def planned(cls, steps: int | None) -> "Series":
        """An empty series whose buckets will not need to widen before step `steps`."""
        # Using only some of them gives a calmer line, with a few pixels to a bucket.
        return cls(width=max(1, -(-(steps or 0) // 160)))

    def extended(self, new_steps: ArrayLike, new_values: ArrayLike) -> "Series":
        """This series and further values. The cost is that of the new ones alone."""
        if isinstance(new_steps, range):  # NumPy would read it number by number
            new_steps = np.arange(new_steps.start, new_steps.stop, new_steps.step)
        steps, values = np.asarray(new_steps, np.int64), np.asarray(new_values, np.float64)
        if not values.size:
            return self
        width, buckets = self.width, self.buckets.copy()
        while steps[-1] >= width * BUCKETS:
            width, buckets = 2 * width, _merge_pairs(buckets)

        index, finite = steps // width, np.isfinite(values)
        at, good = index[finite], values[finite].clip(-LARGEST, LARGEST)
        np.minimum.at(buckets["low"], at, good)
        np.maximum.at(buckets["high"], at, good)
        buckets["sum"] += np.bincount(at, good, BUCKETS)
        buckets["finite"] += np.bincount(at, minlength=BUCKETS)
        buckets["bad"] += np.bincount(index[~finite], minlength=BUCKETS)
        buckets["step_sum"] += np.bincount(index, steps, BUCKETS)

        first_bad = self.first_bad
        if first_bad is None and len(good) < len(values):
            first = finite.argmin()
            first_bad = int(steps[first]), float(values[first])
        nans = int(np.isnan(values).sum())
        return replace(
            self,
            width=width,
            buckets=buckets,
            count=self.count + len(values),
            last_step=int(steps[-1]),
            last=float(values[-1]),
            least_positive=float(good[good > 0].min(initial=self.least_positive)),
            nans=self.nans + nans,
            infinities=self.infinities + len(values) - len(good) - nans,
            first_bad=first_bad,
        )

    @property
    def low(self) -> float:
        """The least finite value, or infinity if there is none."""
        return float(self.buckets["low"].min())

    @property
    def high(self) -> float:
        """The greatest finite value, or minus infinity if there is none."""
        return float(self.buckets["high"].max())

    @property
    def thinned(self) -> bool:
        return bool(self.buckets["finite"].max() > 1)

    def points(self) -> Points:
        used = self.buckets[self.buckets["finite"] + self.buckets["bad"] > 0]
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
        merged[name][: BUCKETS // 2] = combine(buckets[name][::2], buckets[name][1::2])
    return merged
