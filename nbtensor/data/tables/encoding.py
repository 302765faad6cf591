"""How a table's columns become X. It is learnt from one table and applied to any like it."""

import difflib
import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.tables import dates
from nbtensor.data.tables.cells import MISSING, likeness, plain
from nbtensor.data.tables.parsing import Cells, Words
from nbtensor.graph.errors import DataError

MOST_ADDED = 2**28  # values that encoding may add to X: 1 GiB of float32
_BLOCK = 1 << 18  # values of X that are written at a time, which stay in the cache
_ID = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*)|.*[a-z0-9]I[dD]")
_ROW_NUMBER = re.compile(
    r"|#|(s\W*|row\W*)?(no|nr|num|number)\.?|index|row|unnamed: 0", re.IGNORECASE
)


class Column(NamedTuple):
    """One column of the file, and the columns of X that it gives."""

    position: int
    kind: str  # "number", "category", "date" or "time"
    fill: float = 0.0
    center: float = 0.0  # X has (value - center) / scale
    scale: float = 1.0
    flagged: bool = False  # whether a last column of X marks the missing values
    categories: tuple[str, ...] = ()
    cycles: tuple[str, ...] = ()  # of a date: each gives a sine and a cosine
    unit: str = ""

    def names(self, name: str | int) -> list[str | int]:
        if not (self.categories or self.cycles):
            return [name, f"{name} missing"] if self.flagged else [name]
        names: list[str | int] = [f"{name}={category}" for category in self.categories]
        cycles = [f"{name} {cycle} {wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return [*(names or [name]), *cycles, *[f"{name} missing"] * self.flagged]

    @property
    def width(self) -> int:
        return (len(self.categories) or 1) + 2 * len(self.cycles) + self.flagged

    def difference(self, other: Self, *, gaps: bool) -> str | None:
        """How the same cells would give other numbers in `other`, if they would."""
        if (self.kind, self.unit) != (other.kind, other.unit):
            return "has another kind or unit"
        if (self.center, self.scale) != (other.center, other.scale):
            return "is scaled otherwise"
        if gaps and not np.array_equal(self.fill, other.fill, equal_nan=True):
            return "has its gaps filled otherwise"
        return None


@dataclass(frozen=True)
class Encoding:
    """All that `like=` needs to read another table as the first was read."""

    names: tuple[str, ...]  # of every column of the first table; "" where there was none
    features: tuple[Column, ...]
    target_positions: tuple[int, ...]
    single: bool
    classes: tuple[str, ...] | None
    whole: bool  # whether y is int64
    options: dict[str, Any]  # of read_table, as given or as the first table settled them

    def name_of(self, column: Column) -> str | int:
        return self.names[column.position] or column.position

    @property
    def columns(self) -> list[str | int]:
        """The name of each column of X."""
        return [name for column in self.features for name in column.names(self.name_of(column))]

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"features": [c._asdict() for c in self.features]})

    @classmethod
    def from_json(cls, text: str) -> Self:
        def frozen(record: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(v) if isinstance(v, list) else v for key, v in record.items()}

        record = json.loads(text, object_hook=frozen)
        return cls(**record | {"features": tuple(Column(**c) for c in record["features"])})


def is_id(name: str, values: NDArray[np.float64]) -> bool:
    """Whether a column of numbers only tells the rows apart, by its name and its values."""
    if _ID.fullmatch(name):
        values = values[values == values]  # a gap, or a row entered twice, leaves it an id
        return bool((values % 1 == 0).all()) and len(np.unique(values)) > max(1, 0.9 * len(values))
    counts = bool(name and _ROW_NUMBER.fullmatch(name))
    return counts and len(values) > 2 and bool((np.abs(np.diff(np.sort(values))) == 1).all())


def counted(words: Words, na_values: frozenset[str]) -> Counter[str]:
    """The categories with their rows, the most common first. NA among EU and AS is one of them."""
    found = Counter(dict(zip(words.distinct, words.counts.tolist(), strict=True)))
    known = {c for c in +found if c.lower() not in MISSING and c not in na_values}
    if known and "NA" not in na_values and all(len(c) == 2 and c.isupper() for c in known):
        known.add("NA")
    return Counter({cell: count for cell, count in found.most_common() if count and cell in known})


def is_free_text(name: str, counts: Counter[str]) -> bool:
    """Whether too few cells are alike for a model to learn anything from their being so."""
    distinct, rows = len(counts), counts.total()
    if distinct > 20:
        return 2 * distinct > rows or (distinct > 100 and bool(_ID.fullmatch(name)))
    return distinct == rows and rows > (1 if _ID.fullmatch(name) or name.lower() == "name" else 4)


def categories_of(counts: Counter[str]) -> tuple[str, ...]:
    """Sorted, whatever their case. Spellings of one category go under the most common."""
    spellings = {likeness(cell): cell for cell in reversed(counts)}
    return tuple(spellings[key] for key in sorted(spellings, key=lambda key: (key.lower(), key)))


class Matched(NamedTuple):
    """A column's cells among known categories."""

    codes: NDArray[np.intp]  # for each row: a category's place, or else -1
    missing: NDArray[np.bool_]
    respelled: dict[str, str]
    unseen: dict[str, int]  # with their rows


def match(words: Words, categories: tuple[str, ...], na_values: frozenset[str]) -> Matched:
    places = {likeness(category): place for place, category in enumerate(categories)}
    found = [places.get(likeness(cell), -1) for cell in words.distinct]
    cells = list(zip(words.distinct, found, words.counts.tolist(), strict=True))
    missing = [p < 0 and (cell.lower() in MISSING or cell in na_values) for cell, p, _ in cells]
    return Matched(
        np.array(found)[words.codes],
        np.array(missing)[words.codes],
        {cell: categories[p] for cell, p, _ in cells if p >= 0 and cell != categories[p]},
        {cell: n for (cell, p, n), gap in zip(cells, missing, strict=True) if p < 0 and not gap},
    )


def nearest(cell: str, known: tuple[str, ...]) -> str | None:
    """The label or category that this is probably a misspelling of."""
    spellings = {plain(label): label for label in known}
    close = difflib.get_close_matches(plain(cell), spellings, 1, 0.65)
    return spellings[close[0]] if close else None


def check_size(cells: Cells, places: list[int], columns: tuple[Column, ...]) -> None:
    rows, added = cells.numbers.shape[1], sum(c.width for c in columns if c.categories)
    if rows * added > MOST_ADDED:
        widest = sorted(zip(columns, places, strict=True), key=lambda pair: -pair[0].width)[:3]
        counts = {cells.names[p] or p: len(c.categories) for c, p in widest if c.categories}
        raise DataError(
            f"Its {rows:,} rows with {added:,} columns of categories would take {rows * added:,} "
            f"values, over the limit of {MOST_ADDED:,}. The most categories are in {counts}. Leave "
            "some out with ignore=, or read fewer rows at a time."
        )


def encode(
    cells: Cells,
    places: list[int],
    columns: tuple[Column, ...],
    matched: dict[int, Matched],
    dtype: np.dtype[Any],
) -> NDArray[Any]:
    """X, from the columns at `places`. `matched` has those of them that are categories."""
    starts = np.cumsum([0, *(column.width for column in columns)])
    X = np.zeros((cells.numbers.shape[1], starts[-1]), dtype)
    numeric = [k for k, column in enumerate(columns) if not column.categories]
    fill, center, scale, flagged = np.array([columns[k][2:6] for k in numeric]).reshape(-1, 4).T
    scaled = np.flatnonzero((center != 0) | (scale != 1))
    sources, firsts, lasts = np.array(places)[numeric], starts[numeric], starts[1:][numeric] - 1
    spots = _as_slice(firsts)
    others = [(p, c, s) for p, c, s in zip(places, columns, starts, strict=False) if any(c[6:8])]
    step = max(64, _BLOCK // X.shape[1])
    offsets = np.arange(step) * X.shape[1]  # of each row in a block
    for rows in (slice(first, first + step) for first in range(0, len(X), step)):
        values, part = cells.numbers[sources, rows], X[rows]
        which, row = np.divmod(np.flatnonzero(np.isnan(values)), len(part))
        values[which, row] = fill[which]
        values[scaled] = (values[scaled] - center[scaled, None]) / scale[scaled, None]
        part[row, lasts[which]] = flagged[which]
        part[:, spots] = values.T
        for place, column, start in others:
            if column.categories:
                codes = matched[place].codes[rows]
                part.reshape(-1)[offsets[: len(part)] + start + codes.clip(0)] = codes >= 0
                if column.flagged:
                    part[:, start + column.width - 1] = matched[place].missing[rows]
            for k, cycle in enumerate(column.cycles):
                angle = (2 * np.pi * dates.phase(cells.numbers[place, rows], cycle)).astype(dtype)
                for at, wave in enumerate((np.sin, np.cos), start + 1 + 2 * k):
                    part[:, at] = np.where(angle == angle, wave(angle), 0)
    return X


def _as_slice(places: NDArray[np.intp]) -> slice | NDArray[np.intp]:
    """Evenly spaced places as a slice, through which NumPy writes several times faster."""
    steps = np.unique(np.diff(places))
    return slice(places[0], places[-1] + 1, steps[0]) if len(steps) == 1 else places
