"""Range, mean, spread, counts and histogram. NaN, infinity and masked values are left out."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nbtensor.display.card.reading import Piece, pieces, sample
from nbtensor.display.card.sources import Array, Native, Source, as_source, kind_of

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


class Reader(Protocol):
    def add(self, piece: Piece) -> None: ...


def measure(array: Source | Native, *readers: Reader) -> Statistics:
    """Statistics of all of an array that is not empty, in one pass, which `readers` share."""
    source = as_source(array)
    found = Statistics(source.size)
    seen = 0
    with source.working():
        for piece in pieces(source):
            if piece.good is not None:
                _count_left_out(found, piece)
            if piece.count:
                _take_range(found, piece)
                _take_moments(found, seen, piece)
                seen += piece.count
            for reader in readers:
                reader.add(piece)
    return found


def _count_left_out(found: Statistics, piece: Piece) -> None:
    xp = piece.source.xp
    masked = 0 if piece.masked is None else int(xp.count_nonzero(piece.masked))
    found.masked += masked
    if bad_count := piece.size - piece.count - masked:
        bad = piece.bad()
        nans = int(xp.count_nonzero(xp.isnan(piece.values) & bad))
        found.nans += nans
        found.infinities += bad_count - nans
        if found.first_bad_at is None:
            found.first_bad_at = piece.start + piece.first(bad)


def _take_range(found: Statistics, piece: Piece) -> None:
    if piece.low < found.low:
        found.low, found.low_at = piece.low, piece.start + piece.low_at
    if piece.high > found.high:
        found.high, found.high_at = piece.high, piece.start + piece.high_at
    if piece.low <= 0 <= piece.high:
        zeros = piece.values == 0
        zeros = zeros if piece.masked is None else zeros & ~piece.masked
        found.zeros += int(piece.source.xp.count_nonzero(zeros))


def _take_moments(found: Statistics, seen: int, piece: Piece) -> None:
    """Fold `piece` into the mean and spread of the `seen` values before it."""
    mean, std = _moments(piece)
    new = piece.count / (seen + piece.count)
    old = 1 - new
    between = math.sqrt(old * new)
    found.std = math.hypot(
        math.sqrt(old) * found.std, math.sqrt(new) * std, between * mean - between * found.mean
    )
    found.mean = mean if mean == found.mean else old * found.mean + new * mean


def _moments(piece: Piece) -> tuple[float, float]:
    if piece.low == piece.high:
        return float(piece.low), 0.0
    source, values = piece.source, piece.floats
    mean, square = (total / piece.count for total in source.sums(values))
    variance = square - mean * mean
    if variance < mean * mean / 100:  # most digits cancelled, so measure again from near the mean
        origin = source.beside([mean], values)
        values = values - origin
        values = values if piece.good is None else source.xp.where(piece.good, values, 0)
        shift, square = (total / piece.count for total in source.sums(values))
        mean, variance = float(origin[0]) + shift, square - shift * shift
    return piece.unit * mean, piece.unit * math.sqrt(max(variance, 0))


@dataclass(frozen=True)
class Histogram:
    """Counts in equal bins from `low` to `high`: the extremes, unless those are outliers."""

    counts: Array
    low: float
    high: float
    sampled: bool
    without_zeros: bool
    outlier_at: int | None  # the position of the farthest


def histogram(array: Source | Native, found: Statistics) -> Histogram | None:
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


def _all_whole(source: Source, values: Native, found: Statistics) -> bool:
    exact = 2**24 if values.itemsize == 4 else 2**53
    if found.largest > exact or found.low % 1 or found.high % 1:
        return False
    return bool((values == source.xp.floor(values)).all())


def _without_outliers(
    source: Source, values: Native, found: Statistics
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
