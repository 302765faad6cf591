"""How a table's columns become X. It is learnt from one table and applied to any like it."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.tables import dates
from nbtensor.graph.errors import DataError

MOST_ADDED = 2**28  # values that encoding may add to X: 1 GiB of float32
_BLOCK = 1 << 18  # values of X that are written at a time, which stay in the cache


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
    targets: tuple[Column, ...] = ()  # of numbers, for their units; older files have none

    def name_of(self, column: Column) -> str | int:
        return self.names[column.position] or column.position

    @property
    def columns(self) -> list[str | int]:
        """The name of each column of X."""
        return [name for column in self.features for name in column.names(self.name_of(column))]

    def to_json(self) -> str:
        columns = {key: [c._asdict() for c in vars(self)[key]] for key in ("features", "targets")}
        return json.dumps(vars(self) | columns)

    @classmethod
    def from_json(cls, text: str) -> Self:
        def frozen(record: dict[str, Any]) -> Any:
            record = {key: tuple(v) if isinstance(v, list) else v for key, v in record.items()}
            return Column(**record) if "position" in record else record

        return cls(**json.loads(text, object_hook=frozen))

    def check_size(self, rows: int) -> None:
        columns = sorted((c for c in self.features if c.categories), key=lambda c: -c.width)
        if rows * (added := sum(column.width for column in columns)) > MOST_ADDED:
            widest = {self.name_of(column): len(column.categories) for column in columns[:3]}
            raise DataError(
                f"Its {rows:,} rows with {added:,} columns of categories would take "
                f"{rows * added:,} values, over the limit of {MOST_ADDED:,}. The most categories "
                f"are in {widest}. Leave some out with ignore=, or read fewer rows at a time."
            )

    def encode(self, numbers: NDArray[np.float64], places: list[int], dtype: Any) -> NDArray[Any]:
        """X, from the features at `places` in `numbers`. A category is there as its number."""
        columns, sources = self.features, np.array(places)
        ends = np.cumsum([column.width for column in columns])
        starts = np.append(0, ends[:-1])
        fill, center, scale, flagged = np.array([column[2:6] for column in columns]).T
        one_hot = np.array([bool(column.categories) for column in columns])
        fill[one_hot] = -1
        scaled = (center != 0) | (scale != 1)
        cycles = [
            (k, cycle, starts[k] + 1 + 2 * n)
            for k, column in enumerate(columns)
            for n, cycle in enumerate(column.cycles)
        ]
        X = np.empty((numbers.shape[1], ends[-1]), dtype)
        step = max(64, _BLOCK // X.shape[1])
        for first in range(0, len(X), step):
            values = numbers[sources, first : first + step]
            part = np.zeros((X.shape[1], values.shape[1]), dtype)  # a row for each column of X
            for k, cycle, at in cycles:
                angle = (2 * np.pi * dates.phase(values[k], cycle)).astype(dtype)
                part[at : at + 2] = np.where(angle == angle, [np.sin(angle), np.cos(angle)], 0)
            which, row = np.divmod(np.flatnonzero(np.isnan(values)), values.shape[1])
            values[which, row] = fill[which]
            values[scaled] = (values[scaled] - center[scaled, None]) / scale[scaled, None]
            part[starts[~one_hot]] = values[~one_hot]
            codes = values[one_hot].astype(np.intp)
            part[starts[one_hot, None] + codes.clip(0), np.arange(values.shape[1])] = codes >= 0
            marked = flagged[which] > 0
            part[ends[which[marked]] - 1, row[marked]] = 1
            X[first : first + step] = part.T
        return X
