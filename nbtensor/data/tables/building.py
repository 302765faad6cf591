"""From the cells to a `Table`: each column is read as its kind, and encoded or left out."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.tables import amounts, categories, dates
from nbtensor.data.tables.cells import Cells
from nbtensor.data.tables.columns import Roles, holds_labels, kind_of
from nbtensor.data.tables.encoding import Column, Encoding
from nbtensor.data.tables.table import ColumnSummary, Table
from nbtensor.graph.errors import DataError

_TOTALS = {"total", "totals", "grand total", "sum", "mean", "average", "all"}
_LAST_ROWS = 8
_TINY = np.finfo(np.float32).tiny
_WIDENED = "float64, as float32 would change it"


class ColumnStatistics:
    """Of each column of numbers, without its missing values."""

    def __init__(self, numbers: NDArray[np.float64]) -> None:
        self.low, self.high = np.fmin.reduce(numbers, axis=1), np.fmax.reduce(numbers, axis=1)
        present = numbers == numbers
        self.missing = numbers.shape[1] - np.count_nonzero(present, axis=1)
        self.total = numbers.sum(axis=1, where=present)
        self.mean = self.total / np.maximum(numbers.shape[1] - self.missing, 1)


class TableBuilder:
    def __init__(
        self, cells: Cells, roles: Roles, options: dict[str, Any], like: Encoding | None
    ) -> None:
        self.cells, self.roles, self.options, self.like = cells, roles, options, like
        unlabelled = like and all(map(cells.is_empty, roles.targets))
        self.targets = [] if unlabelled else roles.targets
        self.kinds = dict.fromkeys(self.targets, "number")  # of the columns that were asked for
        self.notes: dict[int, list[str]] = defaultdict(list)

    def table(self, find_totals: bool) -> Table:
        cells, like, targets = self.cells, self.like, self.targets
        if find_totals:
            self._refuse_named_totals()
        classes = self._read_labels()
        places = self._choose_features()
        settled = self._read_numbers_and_dates()
        self._drop_unlabelled(labels=classes is not None)
        known, unseen = self._read_categories(places)
        self.statistics = ColumnStatistics(cells.numbers)
        if find_totals:
            self._refuse_totals(self._of_kind("number", places + targets))
        dtype = self._dtype(self._of_kind("number", places), "X")
        y = self._y(labels=classes is not None) if targets else None
        encoding = like or Encoding(
            tuple(cells.names),
            tuple(self._learn(place, known.get(place, ())) for place in places),
            tuple(targets),
            y is not None and y.ndim == 1,
            classes,
            y is not None and y.dtype.kind == "i",
            self.options | settled | {"wide": dtype == np.float64},
            tuple(self._learn(place, ()) for place in self._of_kind("number", targets)),
        )
        encoding.check_size(cells.numbers.shape[1])
        return Table(
            encoding.encode(cells.numbers, places, dtype),
            y,
            columns=encoding.columns,
            targets=[encoding.names[place] or place for place in encoding.target_positions],
            classes=None if encoding.classes is None else list(encoding.classes),
            summary=self._summary(dict(zip(places, encoding.features, strict=True))),
            unseen=unseen,
            encoding=encoding,
        )

    def _of_kind(self, kind: str, places: Any) -> list[int]:
        return [place for place in places if self.kinds[place] == kind]

    # Every column that is used becomes a row of `cells.numbers`.

    def _read_labels(self) -> tuple[str, ...] | None:
        """The classes, if the target is one column of labels."""
        classes, places = self.roles.classes, self.targets
        if len(places) != 1:
            if classes and (places or not self.like):
                raise ValueError(
                    f"classes= needs one column of labels, but there are {len(places)}."
                )
            return None
        words = None if self.like else self.cells.text.get(places[0])
        if not (classes or places[0] in self.roles.categories or (words and holds_labels(words))):
            return None
        self.kinds[places[0]] = "category"
        return categories.read_labels(self.cells, places[0], classes)

    def _choose_features(self) -> list[int]:
        cells, places, fills = self.cells, self.roles.features, self.options["missing"] is not None
        if self.like:
            self.kinds |= {p: c.kind for p, c in zip(places, self.like.features, strict=True)}
        else:
            self.kinds |= {place: kind_of(cells, place, self.roles, fills) for place in places}
        if kept := [place for place in places if self.kinds[place] not in ("id", "text", "empty")]:
            return kept
        found = {cells.name(place): self.kinds[place] for place in places}
        why = f"These were left out: {found!s:.300}. To use one, name it in features=."
        raise DataError(
            f"The table has {len(cells.names)} columns, and none is left for X. "
            + (why if found else "Check target= and ignore=, or pass delimiter=.")
        )

    def _read_numbers_and_dates(self) -> dict[str, Any]:
        """Return the options that the cells have settled."""
        cells, like, usual = self.cells, self.like, self.like.options if self.like else {}
        numbers = self._of_kind("number", self.roles.features + self.targets)
        decimal = amounts.read(cells, numbers, self.options, usual)
        moments = {place: kind for place, kind in self.kinds.items() if kind in ("date", "time")}
        order = dates.read(cells, moments, self.options, usual)
        if like:
            for pairs in (self.roles.features, like.features), (self.targets, like.targets):
                for place, column in zip(*pairs, strict=False):
                    self._check_unit(place, column)
        return {"decimal": decimal, **order}

    def _check_unit(self, place: int, first: Column) -> None:
        unit = self.cells.units.get(place, "")
        if unit == first.unit or not ((sizes := np.abs(self.cells.numbers[place])) > 0).any():
            return
        # A spreadsheet holds 12% as 0.12, but a person may leave the sign out.
        pair = (np.nanmean(sizes), abs(first.fill) or np.nan)
        signed, bare = pair if unit else pair[::-1]
        is_share = bare < 10 * signed and bare <= max(1, 2 * signed)
        if (unit and first.unit) or ("%" in unit + first.unit and not is_share):
            cause = f"the unit is {unit!r}, but in the first table it was {first.unit!r}"
            raise self.cells.fault(int(np.argmax(sizes > 0)), place, f"{cause}. Write both alike.")

    def _drop_unlabelled(self, labels: bool) -> None:
        gaps, drop = np.isnan(self.cells.numbers[self.targets]), self.options["drop_unlabelled"]
        unlabelled = np.asarray(gaps.any(axis=0))
        if not unlabelled.any():
            return
        row, count = int(unlabelled.argmax()), f"{unlabelled.sum():,} of {len(unlabelled):,} rows"
        place = self.targets[gaps[:, row].argmax()]
        if self.options["missing"] is not None and not (labels or drop):
            self.notes[place].append(f"gaps filled with {self.options['missing']:g}")
        elif drop and not unlabelled.all():
            self.notes[place].append(f"missing in {count}, which were dropped")
            self.cells.keep(~unlabelled)
        else:
            cause = f"the {'label' if labels else 'target'} is missing, as in {count} in all"
            way_out = "Pass drop_unlabelled=True to leave them out."
            raise self.cells.fault(row, place, f"{cause}. {way_out}")

    def _read_categories(self, places: list[int]) -> tuple[dict[int, Any], dict[Any, Any]]:
        """The categories of each such column, and the cells that are not among them."""
        cells, known, unseen = self.cells, {}, {}
        first = dict(zip(places, self.like.features, strict=True)) if self.like else {}
        for place in self._of_kind("category", places):
            found = first[place].categories if first else categories.found_in(cells.words(place))
            known[place] = found or ("",)
            others, self.notes[place] = categories.read(cells, place, known[place])
            if others:
                unseen[cells.name(place)] = others
        return known, unseen

    # The arrays

    def _learn(self, place: int, known: tuple[str, ...]) -> Column:
        kind, fill, statistics = self.kinds[place], self.options["missing"], self.statistics
        mean, flagged = statistics.mean.item(place), statistics.missing.item(place) > 0
        if known:
            return Column(place, kind, flagged=flagged, categories=known)
        column = Column(place, kind, mean, flagged=flagged, unit=self.cells.units.get(place, ""))
        if place in self.targets:
            return column
        if kind == "number" and fill is not None:
            column = column._replace(fill=fill, flagged=False)
        if kind != "number" or self.options["scale"]:
            present = self.cells.numbers[place][~np.isnan(self.cells.numbers[place])]
            scale = float(present.std()) if statistics.low[place] < statistics.high[place] else 1.0
            cycles = () if kind == "number" else dates.cycles(present)
            column = column._replace(center=mean, scale=scale, cycles=cycles)
        return column

    def _y(self, labels: bool) -> NDArray[Any]:
        y = self.cells.numbers[self.targets].T
        y = np.where(np.isnan(y), self.options["missing"] or 0, y)
        if labels or self.roles.single:
            y = y[:, 0]
            whole = (np.abs(y) < 2**53).all() and (y == np.rint(y)).all()
            if labels or (whole and (not self.like or self.like.whole)):
                return y.astype(np.int64)
        return np.ascontiguousarray(y, self._dtype(self.targets, "y"))

    def _dtype(self, places: list[int], array: str) -> np.dtype[Any]:
        """float32, unless another was asked for or these columns need float64."""
        asked, numbers = self.options["dtype"], self.cells.numbers
        low, high = self.statistics.low[places], self.statistics.high[places]
        size, scaled = np.fmax(-low, high), array == "X" and self.options["scale"]
        bound: np.dtype[Any] = np.dtype(np.float64 if scaled else asked or np.float32)
        for place in np.array(places, int)[size > np.finfo(bound).max]:
            row = int(np.nanargmax(np.abs(numbers[place])))
            value, most = numbers[place, row], np.finfo(bound).max
            cause = f"{value:g} is beyond ±{most:.2g}, the range of {bound}"
            raise self.cells.fault(row, int(place), f"{cause}. Correct it.")
        if asked or scaled:
            return np.dtype(asked or np.float32)
        small = (numbers > -_TINY) & (numbers < _TINY) & (numbers != 0)
        suspect = small.any(axis=1)[places] | (size >= 2**24) | (size > 1e4 * (high - low))
        changed = [p for p in np.array(places, int)[suspect].tolist() if _needs_float64(numbers[p])]
        for place in changed:
            rounded = np.nanmax(np.abs(numbers[place])) > 2**53
            self.notes[place].append("float64, which keeps 16 digits" if rounded else _WIDENED)
        wide = changed or (array == "X" and self.like and self.like.options["wide"])
        return np.dtype(np.float64 if wide else np.float32)

    # A row of totals would pass for a sample.

    def _refuse_named_totals(self) -> None:
        rows, roles = self.cells.numbers.shape[1], self.roles
        skipped = {
            *(roles.targets if roles.classes else ()),
            *(roles.categories if self.like else ()),
        }
        for place, words in self.cells.text.items():
            last = [] if place in skipped else words.codes[-_LAST_ROWS:].tolist()
            for row, code in enumerate(last, rows - len(last)):
                cell = words.distinct[code]
                if words.rows[code] == 1 and cell.lower().rstrip(":") in _TOTALS:
                    raise self._totals_fault(row, place, f"{cell!r} seems to sum up the table")

    def _refuse_totals(self, places: list[int]) -> None:
        numbers = self.cells.numbers
        last = numbers[places, -1]
        sums = np.array(places, int)[np.isclose(2 * last, self.statistics.total[places], 1e-6, 0)]
        sums = sums[(np.abs(numbers[sums, :-1]) > 0).sum(axis=1) >= (3 if len(sums) > 1 else 6)]
        if len(sums) and 2 * len(sums) >= np.isfinite(last).sum() and numbers[sums, -1].all():
            raise self._totals_fault(
                numbers.shape[1] - 1, sums[0], "this is the sum of the rows above"
            )

    def _totals_fault(self, row: int, place: int, cause: str) -> DataError:
        line = self.cells.line_of(row) if self.cells.line_of else row
        way_out = f"Pass skip_lines=[{line}], or skip_lines=[] if the row is a sample."
        return self.cells.fault(row, place, f"{cause}. {way_out}")

    def _summary(self, encoded: dict[int, Column]) -> list[ColumnSummary]:
        cells, statistics, rows = self.cells, self.statistics, self.cells.numbers.shape[1]
        figures = np.stack([statistics.missing / rows, statistics.low, statistics.high], axis=1)
        summary, targets = [], {*self.targets}
        for place, (missing, low, high) in enumerate(figures.tolist()):
            column, words, notes = encoded.get(place), cells.text.get(place), self.notes[place]
            role = "feature" if column else "target" if place in targets else "left out"
            kind = self.kinds.get(place, "text" if words else "number")
            if place not in self.kinds:
                notes = ["not used in the first table" if self.like else "not asked for"]
            line = ColumnSummary(
                cells.name(place), kind, role, missing, low, high, (), 0, column, (*notes,)
            )
            if words and (kind == "category" or role == "left out"):
                line = line._replace(
                    missing=missing
                    if kind == "category"
                    else 1 - words.present.sum().item() / rows,
                    low=np.nan,
                    high=np.nan,
                    counts=tuple(words.most_common(12)),
                    distinct=int(np.count_nonzero(words.present)),
                )
            summary.append(line)
        return summary


def _needs_float64(values: NDArray[np.float64]) -> bool:
    """Whether float32 would change a value's whole part, flush it to 0, or blur the column."""
    error, size = np.abs(values - values.astype(np.float32)), np.abs(values)
    spread = np.nanmax(values) - np.nanmin(values)
    exposed = ((size >= 2**24) & (size < 2**63)) | (size < _TINY)
    return bool((exposed & (error > 0)).any() or 0 < spread < 1000 * np.nanmax(error))
