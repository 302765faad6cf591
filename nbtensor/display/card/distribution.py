"""The histogram of an array, and whether an extreme lies far from all the rest."""

import math
from dataclasses import dataclass

import numpy as np

from nbtensor.display.card.reading import sample
from nbtensor.display.card.sources import Array, Native, Source, as_source, kind_of
from nbtensor.display.card.statistics import Statistics

SAMPLE_SIZE = 100_000

_BINS = 40
_TAIL = 1000  # the bulk of the values leaves out one in this many at each end
_FAR = 3  # an outlier lies this many widths of the bulk beyond it
_FEWEST = 50  # among fewer values, none is called an outlier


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
        read = sample(source, SAMPLE_SIZE)[0]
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
