"""From an array to the few numbers that its card shows. A summary holds no view of it."""

import math
from dataclasses import dataclass
from typing import ClassVar

from nbtensor.display.card.blocks import Envelope, EnvelopeReader, HeatMap, HeatMapReader
from nbtensor.display.card.images import Images, find_images
from nbtensor.display.card.reading import index_of, sample
from nbtensor.display.card.sources import (
    Array,
    ArraySource,
    Index,
    LibraryArray,
    as_source,
    kind_of,
)
from nbtensor.display.card.statistics import Histogram, Statistics, histogram, measure
from nbtensor.display.options import options

SAMPLE_SIZE = 4_000_000  # of an array that is too large to read

_USUAL_DIGITS = 200  # the limits below grow with `options.digits`
_MOST_ROWS = 20
_MOST_COLUMNS = 12
_MOST_SLICES = 12
_MOST_WRAPPED = 60


@dataclass(frozen=True)
class Digits:
    """A small array, to be shown value by value."""

    values: Array
    statistics: Statistics
    sampled: ClassVar[bool] = False

    @property
    def histogram(self) -> Histogram | None:
        """Its card has none, so it is made only when asked for."""
        return histogram(self.values, self.statistics)

    def index(self, position: int) -> Index:
        return index_of(position, self.values.shape)


@dataclass(frozen=True)
class Closeup:
    """The values round the first NaN or infinity, or else an outlier, along the last two axes."""

    index: Index
    corner: Index
    values: Array


@dataclass(frozen=True)
class Overview:
    """A large array, to be shown as a picture. All but `closeup` describe the values read."""

    shape: Index
    kind: str  # NumPy's letter for the dtype
    steps: Index  # between the values read, along each axis
    statistics: Statistics
    picture: HeatMap | Envelope | Images
    histogram: Histogram | None
    closeup: Closeup | None

    @property
    def sampled(self) -> bool:
        return self.statistics.size < math.prod(self.shape)

    def index(self, position: int) -> Index:
        """The array's own index of the value that was read at `position`."""
        return sampled_index(position, self.shape, self.steps)


Summary = Digits | Overview


def is_numeric(array: LibraryArray) -> bool:
    """Whether `array` holds booleans or numbers, which is all that a card can show."""
    return kind_of(array.dtype) in "biufc"


def summarise(
    array: ArraySource | LibraryArray, *, images: bool = True, read_limit: int | None = None
) -> Summary | None:
    """What the card of a numeric array shows; None if it is empty.

    Without `images` it is never taken for pictures, as weights and gradients should not be.
    """
    source = as_source(array)
    if source.size == 0:
        return None
    with source.working():
        if _fits_as_digits(source.shape):
            values = source.fetch()
            return Digits(values, measure(values))
        return _overview(source, images and options.images, read_limit)


def values_to_read(source: ArraySource, limit: int | None = None) -> tuple[ArraySource, Index]:
    """All of `source`, or a sample if it has more than `limit` values; and the steps taken."""
    limit = limit or options.read_limit
    return sample(source, limit if source.size <= limit else min(limit, SAMPLE_SIZE))


def sampled_index(position: int, shape: Index, steps: Index) -> Index:
    read = tuple(-(-size // step) for size, step in zip(shape, steps, strict=True))
    return tuple(i * step for i, step in zip(index_of(position, read), steps, strict=True))


def is_long_vector(shape: Index) -> bool:
    """Whether all the values lie along one axis, and are too many for one row or column."""
    *leading, rows, columns = (1, 1, *shape)
    too_long = math.prod(leading) > _MOST_SLICES or rows > _MOST_ROWS or columns > _MOST_COLUMNS
    return too_long and max(shape) == math.prod(shape)


def _fits_as_digits(shape: Index) -> bool:
    size, growth = math.prod(shape), max(1, options.digits / _USUAL_DIGITS)
    if size > options.digits:
        return False
    if is_long_vector(shape):
        return size <= _MOST_WRAPPED * growth
    *leading, rows, columns = (1, 1, *shape)
    return (
        math.prod(leading) <= _MOST_SLICES * growth
        and rows <= _MOST_ROWS * growth
        and columns <= _MOST_COLUMNS * growth
    )


def _overview(source: ArraySource, images: bool, read_limit: int | None) -> Overview:
    read, steps = values_to_read(source, read_limit)
    is_line = max(source.shape) == source.size
    reader = EnvelopeReader(read.shape) if is_line else HeatMapReader(read.shape)
    found = measure(read, reader)
    bars = histogram(read, found)
    odd_at = found.first_bad_at
    if odd_at is None and bars is not None:
        odd_at = bars.outlier_at
    # A heat map shows where a NaN or an outlier is, which pictures would not.
    pictures = find_images(source, found) if images and odd_at is None else None
    odd = None if odd_at is None else _closeup(source, sampled_index(odd_at, source.shape, steps))
    return Overview(
        source.shape, source.kind, steps, found, pictures or reader.picture(), bars, odd
    )


def _closeup(source: ArraySource, index: Index) -> Closeup:
    sizes = source.shape[-2:]
    lengths = (3, 7)[-len(sizes) :]
    corner = tuple(
        max(0, min(i - length // 2, size - length))
        for i, length, size in zip(index[-2:], lengths, sizes, strict=True)
    )
    window = tuple(slice(i, i + length) for i, length in zip(corner, lengths, strict=True))
    return Closeup(index, corner, source[(*index[:-2], *window)].fetch())
