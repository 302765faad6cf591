"""Range, mean, spread and counts. NaN and infinity are counted, and left out of the rest."""

import math
from dataclasses import dataclass

import numpy as np

from nbtensor.display.card.reading import Array, all_whole, pieces, real, sample

_BINS = 40
_HISTOGRAM_LIMIT = 250_000


@dataclass
class Statistics:
    """Positions count values in C order. With no finite value, only the counts mean anything."""

    size: int
    nans: int = 0
    infinities: int = 0
    zeros: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    std: float = 0.0
    low_at: int = 0
    high_at: int = 0
    first_bad_at: int | None = None

    @property
    def finite(self) -> int:
        return self.size - self.nans - self.infinities

    @property
    def largest(self) -> float:
        return max(abs(self.low), abs(self.high)) if self.finite else 0.0

    @property
    def norm(self) -> float:
        return math.hypot(self.mean, self.std) * math.sqrt(self.finite)


def measure(array: Array) -> Statistics:
    """Exact statistics of an array that is not empty, in one pass."""
    found = Statistics(array.size)
    seen = 0
    for start, piece in pieces(array):
        found.zeros += int(np.count_nonzero(piece == 0))
        good = np.isfinite(piece)
        positions = None
        if not good.all():
            _count_bad(found, piece, good, start)
            positions = np.flatnonzero(good)
            piece = piece[positions]
            if piece.size == 0:
                continue
        low_at, high_at = int(piece.argmin()), int(piece.argmax())
        low, high = piece[low_at].item(), piece[high_at].item()
        if positions is not None:
            low_at, high_at = int(positions[low_at]), int(positions[high_at])
        if low < found.low:
            found.low, found.low_at = low, start + low_at
        if high > found.high:
            found.high, found.high_at = high, start + high_at
        _merge_moments(found, seen, piece, unit=float(max(abs(low), abs(high))) or 1.0)
        seen += piece.size
    return found


def _count_bad(found: Statistics, piece: Array, good: Array, start: int) -> None:
    nans = int(np.count_nonzero(np.isnan(piece)))
    found.nans += nans
    found.infinities += piece.size - int(np.count_nonzero(good)) - nans
    if found.first_bad_at is None:
        found.first_bad_at = start + int(good.argmin())


def _merge_moments(found: Statistics, seen: int, piece: Array, unit: float) -> None:
    """Fold `piece` into the mean and spread of the `seen` values before it."""
    scaled = piece / unit  # so that no square overflows or vanishes
    centre = float(scaled.sum()) / piece.size
    scaled -= centre
    mean = unit * centre
    std = unit * math.sqrt(float(np.square(scaled, out=scaled).sum()) / piece.size)
    new = piece.size / (seen + piece.size)
    old = 1 - new
    between = math.sqrt(old * new)
    found.std = math.hypot(
        math.sqrt(old) * found.std, math.sqrt(new) * std, between * mean - between * found.mean
    )
    found.mean = old * found.mean + new * mean


@dataclass(frozen=True)
class Histogram:
    """Counts in equal bins from the lowest value to the highest."""

    counts: Array
    sampled: bool
    without_zeros: bool


def histogram(array: Array, found: Statistics) -> Histogram:
    """The distribution of an array whose finite values are not all equal."""
    values = real(sample(array, _HISTOGRAM_LIMIT)[0].reshape(-1))
    sampled = values.size < array.size
    values = values[np.isfinite(values)]
    without_zeros = False
    if values.dtype.kind != "f":
        chosen, bins = _bin_integers(values, found)
    elif found.largest < 2**53 and all_whole(np.append(values, (found.low, found.high))):
        chosen, bins = _bin_integers(values.astype(np.int64), found)
    else:
        # After a relu or a mask, the one bar at zero would flatten all the others.
        without_zeros = found.zeros > max(found.size / 100, 5)
        values = values[values != 0] if without_zeros else values
        low, high = found.low / found.largest, found.high / found.largest
        chosen, bins = (values / found.largest - low) / (high - low) * _BINS, _BINS
    counts = np.bincount(np.minimum(chosen.astype(np.intp), bins - 1), minlength=bins)
    return Histogram(counts, sampled, without_zeros)


def _bin_integers(values: Array, found: Statistics) -> tuple[Array, int]:
    """Every bin takes the same number of integers, or the bars would show a false comb."""
    span = int(found.high) - int(found.low) + 1
    width = -(-span // _BINS)
    above_low = values.astype(np.uint64) - np.uint64(int(found.low) % 2**64)  # exact for any span
    return above_low // width, -(-span // width)
