"""Range, mean, spread and counts. NaN, infinity and masked values are counted, and left out."""

import math
from dataclasses import dataclass
from typing import Protocol

from nbtensor.display.card.reading import Piece, pieces
from nbtensor.display.card.sources import Native, Source, as_source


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
