"""Range, mean, spread, counts and histogram. NaN, infinity and masked values are left out."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nbtensor.display.card.reading import Slab, sample, slabs
from nbtensor.display.card.sources import Array, ArraySource, LibraryArray, as_source, kind_of

_HISTOGRAM_SAMPLE = 100_000

_BINS = 40
_TAIL = 1000  # the bulk of the values leaves out one in this many at each end
_FAR = 3  # an outlier lies this many widths of the bulk beyond it
_FEWEST = 50  # among fewer values, none is called an outlier


@dataclass
class Statistics:
    """Positions count values in C order. With no finite value, only the counts mean anything."""

    size: int
    nans: int = 0
    infinities: int = 0
    masked: int = 0
    zeros: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    std: float = 0.0
    low_at: int = 0
    high_at: int = 0
    first_bad_at: int | None = None

    @property
    def bad(self) -> int:
        return self.nans + self.infinities

    @property
    def finite(self) -> int:
        return self.size - self.bad - self.masked

    @property
    def largest(self) -> float:
        return max(abs(self.low), abs(self.high)) if self.finite else 0.0

    @property
    def norm(self) -> float:
        return math.hypot(self.mean, self.std) * math.sqrt(self.finite)


class SlabReader(Protocol):
    def add(self, slab: Slab) -> None: ...


def measure(array: ArraySource | LibraryArray, *readers: SlabReader) -> Statistics:
    """Statistics of all of an array that is not empty, in one pass, which `readers` share."""
    source = as_source(array)
    found = Statistics(source.size)
    seen = 0
    with source.working():
        for slab in slabs(source):
            if slab.good is not None:
                _count_left_out(found, slab)
            if slab.count:
                _take_range(found, slab)
                _take_moments(found, seen, slab)
                seen += slab.count
            for reader in readers:
                reader.add(slab)
    return found


def _count_left_out(found: Statistics, slab: Slab) -> None:
    xp = slab.source.xp
    masked = 0 if slab.masked is None else int(xp.count_nonzero(slab.masked))
    found.masked += masked
    if bad_count := slab.size - slab.count - masked:
        bad = slab.bad()
        nans = int(xp.count_nonzero(xp.isnan(slab.values) & bad))
        found.nans += nans
        found.infinities += bad_count - nans
        if found.first_bad_at is None:
            found.first_bad_at = slab.start + slab.first(bad)


def _take_range(found: Statistics, slab: Slab) -> None:
    if slab.low < found.low:
        found.low, found.low_at = slab.low, slab.start + slab.low_at
    if slab.high > found.high:
        found.high, found.high_at = slab.high, slab.start + slab.high_at
    if slab.low <= 0 <= slab.high:
        zeros = slab.values == 0
        zeros = zeros if slab.masked is None else zeros & ~slab.masked
        found.zeros += int(slab.source.xp.count_nonzero(zeros))


def _take_moments(found: Statistics, seen: int, slab: Slab) -> None:
    """Fold `slab` into the mean and spread of the `seen` values before it."""
    mean, std = _moments(slab)
    new = slab.count / (seen + slab.count)
    old = 1 - new
    between = math.sqrt(old * new)
    found.std = math.hypot(
        math.sqrt(old) * found.std, math.sqrt(new) * std, between * mean - between * found.mean
    )
    found.mean = mean if mean == found.mean else old * found.mean + new * mean


def _moments(slab: Slab) -> tuple[float, float]:
    if slab.low == slab.high:
        return float(slab.low), 0.0
    source, values = slab.source, slab.floats
    mean, square = (total / slab.count for total in source.sums(values))
    variance = square - mean * mean
    if variance < mean * mean / 100:  # most digits cancelled, so measure again from near the mean
        origin = source.beside([mean], values)
        values = values - origin
        values = values if slab.good is None else source.xp.where(slab.good, values, 0)
        shift, square = (total / slab.count for total in source.sums(values))
        mean, variance = float(origin[0]) + shift, square - shift * shift
    return slab.unit * mean, slab.unit * math.sqrt(max(variance, 0))


@dataclass(frozen=True)
class Histogram:
    """Counts in equal bins from `low` to `high`: the extremes, unless those are outliers."""

    counts: Array
    low: float
    high: float
    sampled: bool
    without_zeros: bool
    outlier_at: int | None  # the position of the farthest


def histogram(array: ArraySource | LibraryArray, found: Statistics) -> Histogram | None:
    """The distribution of an array, binned on its device. None if all its values are equal."""
    if not found.low < found.high:
        return None
    source = as_source(array)
    with source.working():
        read = sample(source, _HISTOGRAM_SAMPLE)[0]
        values, masked = read.flat()
        xp = source.xp
        if found.finite < found.size:
            good = xp.isfinite(values)
            values = values[good if masked is None else good & ~masked]
        values = source.sort(values)
        whole = kind_of(values.dtype) != "f" or _all_whole(source, values, found)
        # After a relu or a mask, the one bar at zero would flatten all the others.
        without_zeros = not whole and found.zeros > max(found.size / 100, 5)
        values = values[values != 0] if without_zeros else values
        low, high, outlier_at = _without_outliers(source, values, found)
        if outlier_at is not None and low < high:
            values = values[(values >= low) & (values <= high)]
        else:
            low, high = found.low, found.high
        edges = _integer_edges(int(low), int(high)) if whole else _edges(low, high)
        below = source.host(xp.searchsorted(values, source.beside(edges, values)))
    counts = np.diff(below, prepend=0, append=len(values))
    return Histogram(counts, low, high, read.size < source.size, without_zeros, outlier_at)


def _all_whole(source: ArraySource, values: LibraryArray, found: Statistics) -> bool:
    exact = 2**24 if values.itemsize == 4 else 2**53
    if found.largest > exact or found.low % 1 or found.high % 1:
        return False
    return bool((values == source.xp.floor(values)).all())


def _without_outliers(
    source: ArraySource, values: LibraryArray, found: Statistics
) -> tuple[float, float, int | None]:
    """The range of the sorted `values` that are no outliers, and the farthest one that is."""
    if len(values) < _FEWEST or source.kind == "b":
        return found.low, found.high, None
    tail = max(1, len(values) // _TAIL)
    first, last = values[tail].item(), values[len(values) - 1 - tail].item()
    below, above = first - found.low, found.high - last
    reach = _FAR * (last - first)
    if first == last:  # the ones of a large identity matrix are rare, but none stands alone
        reach = found.std * math.sqrt(found.finite) / 3
    if max(below, above) <= reach:
        return found.low, found.high, None
    inside = values[
        (values >= max(first - reach, found.low)) & (values <= min(last + reach, found.high))
    ]
    low = inside[0].item() if below > reach else found.low
    high = inside[len(inside) - 1].item() if above > reach else found.high
    return low, high, found.low_at if below > above else found.high_at


def _edges(low: float, high: float) -> list[float]:
    return [low * (1 - i / _BINS) + high * (i / _BINS) for i in range(1, _BINS)]


def _integer_edges(low: int, high: int) -> list[float]:
    """Every bin takes the same number of integers, or the bars would show a false comb."""
    width = -(-(high - low + 1) // _BINS)
    return list(range(low + width, high + 1, width))
