"""From a NumPy array to the few numbers that its card shows. A summary holds no view of it."""

import math
from dataclasses import dataclass

import numpy as np

from nbtensor.display.card.blocks import Line, Map, shrink_to_line, shrink_to_map
from nbtensor.display.card.images import Images, find_images
from nbtensor.display.card.reading import Array, Index, index_of, sample
from nbtensor.display.card.statistics import Histogram, Statistics, histogram, measure

READ_LIMIT = 100_000_000  # a larger array is sampled
SAMPLE_SIZE = 4_000_000

_MOST_DIGITS = 200
_MOST_ROWS = 20
_MOST_COLUMNS = 12
_MOST_SLICES = 12
_MOST_WRAPPED = 60


@dataclass(frozen=True)
class Digits:
    """A small array, to be shown value by value."""

    values: Array
    statistics: Statistics


@dataclass(frozen=True)
class Closeup:
    """The values round the first NaN or infinity, along the last two axes."""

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
    picture: Map | Line | Images
    histogram: Histogram | None
    closeup: Closeup | None

    @property
    def sampled(self) -> bool:
        return self.statistics.size < math.prod(self.shape)

    def index(self, position: int) -> Index:
        """The array's own index of the value that was read at `position`."""
        return _index(position, self.shape, self.steps)


Summary = Digits | Overview


def is_numeric(array: Array) -> bool:
    """Whether `array` holds booleans or numbers, which is all that a card can show."""
    return array.dtype.kind in "biufc"


def summarise(array: Array, *, images: bool = True) -> Summary | None:
    """What the card of a numeric array shows; None if it is empty.

    Without `images` it is never taken for pictures, as weights and gradients should not be.
    """
    if array.size == 0:
        return None
    with np.errstate(all="ignore"):  # the user may have asked NumPy to raise on underflow
        if _fits_as_digits(array.shape):
            return Digits(array.copy(), measure(array))
        return _overview(array, images)


def is_long_vector(shape: Index) -> bool:
    """Whether all the values lie along one axis, and are too many for one row or column."""
    return max(shape, default=1) == math.prod(shape) and not _fits_as_slices(shape)


def _fits_as_slices(shape: Index) -> bool:
    *leading, rows, columns = (1, 1, *shape)
    return (
        math.prod(shape) <= _MOST_DIGITS
        and math.prod(leading) <= _MOST_SLICES
        and rows <= _MOST_ROWS
        and columns <= _MOST_COLUMNS
    )


def _fits_as_digits(shape: Index) -> bool:
    return max(shape) <= _MOST_WRAPPED if is_long_vector(shape) else _fits_as_slices(shape)


def _overview(array: Array, images: bool) -> Overview:
    read, steps = sample(array, array.size if array.size <= READ_LIMIT else SAMPLE_SIZE)
    found = measure(read)
    picture: Map | Line | Images | None = find_images(array, found) if images else None
    if picture is None:
        is_line = is_long_vector(array.shape)
        picture = shrink_to_line(read) if is_line else shrink_to_map(read, found.largest)
    bad_at = found.first_bad_at
    return Overview(
        shape=array.shape,
        kind=array.dtype.kind,
        steps=steps,
        statistics=found,
        picture=picture,
        histogram=histogram(read, found) if found.low < found.high else None,
        closeup=None if bad_at is None else _closeup(array, _index(bad_at, array.shape, steps)),
    )


def _index(position: int, shape: Index, steps: Index) -> Index:
    read = tuple(-(-size // step) for size, step in zip(shape, steps, strict=True))
    return tuple(i * step for i, step in zip(index_of(position, read), steps, strict=True))


def _closeup(array: Array, index: Index) -> Closeup:
    plane = array[index[:-2]]
    lengths = (3, 7)[-plane.ndim :]
    corner = tuple(
        max(0, min(i - length // 2, size - length))
        for i, length, size in zip(index[-2:], lengths, plane.shape, strict=True)
    )
    window = tuple(slice(i, i + length) for i, length in zip(corner, lengths, strict=True))
    return Closeup(index, corner, plane[window].copy())
