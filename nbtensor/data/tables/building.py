"""From the cells to a `Table`: each column gets a kind, and is encoded or left out."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.tables import dates, encoding, targets
from nbtensor.data.tables.columns import Roles
from nbtensor.data.tables.encoding import Column, Encoding, Matched
from nbtensor.data.tables.kinds import Values
from nbtensor.data.tables.parsing import Cells
from nbtensor.data.tables.table import Summary, Table
from nbtensor.graph.errors import DataError

_TOTALS = {"total", "totals", "grand total", "sum", "mean", "average", "all"}
_LAST_ROWS = 8
_WIDENED = "float64, as float32 would change it"


class Statistics:
    """Of each column of numbers, without its missing values."""

    def __init__(self, numbers: NDArray[np.float64]) -> None:
        self.low, self.high = np.fmin.reduce(numbers, axis=1), np.fmax.reduce(numbers, axis=1)
        present = numbers == numbers
        self.missing = numbers.shape[1] - np.count_nonzero(present, axis=1)
        self.total = numbers.sum(axis=1, where=present)
        self.mean = self.total / np.maximum(numbers.shape[1] - self.missing, 1)


@dataclass
class Builder:
    cells: Cells
    roles: Roles
    values: Values
    options: dict[str, Any]
    like: Encoding | None
    kinds: dict[int, str] = field(default_factory=dict)  # of the columns that are not numbers
    notes: dict[int, list[str]] = field(default_factory=dict)

    def table(self, classes: tuple[str, ...] | None, keep_all: bool, find_totals: bool) -> Table:
        """`keep_all` says that the features were chosen by name, so that none is left out."""
        cells, like = self.cells, self.like
        if find_totals:
            self._refuse_named_totals(skipped=self.roles.targets if classes else [])
        y, classes = self._labels(classes)
        places = self.roles.features if like else self._choose(keep_all)
        if like:
            self.kinds |= {p: c.kind for p, c in zip(places, like.features, strict=True)}
        self._read(places, self.roles.targets if y is None else [])
        y = self._without_unlabelled(y)
        self.statistics = Statistics(cells.numbers)
        numeric = [
            p for p in places + self.roles.targets if self.kinds.get(p, "number") == "number"
        ]
        if find_totals:
            self._refuse_totals(numeric)
        columns = like.features if like else self._learn(places)
        encoding.check_size(cells, places, columns)
        matched = {
            place: encoding.match(cells.words(place), column.categories, self.values.na_values)
            for place, column in zip(places, columns, strict=True)
            if column.categories
        }
        dtype = self._dtype([p for p in places if self.kinds.get(p, "number") == "number"], "X")
        X = encoding.encode(cells, places, columns, matched, dtype)
        if y is None and self.roles.targets:
            y = self._numbers_for_y()
        settled = {"decimal": self.values.decimal, "day_first": self.values.day_first}
        learnt = like or Encoding(
            tuple(cells.names),
            columns,
            tuple(self.roles.targets),
            y is not None and y.ndim == 1,
            classes,
            y is not None and y.dtype.kind == "i",
            self.options | settled | {"wide": dtype == np.float64},
        )
        return Table(
            X,
            y,
            columns=learnt.columns,
            targets=[learnt.names[place] or place for place in learnt.target_positions],
            classes=None if learnt.classes is None else list(learnt.classes),
            summary=self._summary(dict(zip(places, columns, strict=True)), matched, y),
            unseen={
                cells.names[p] or p: found.unseen for p, found in matched.items() if found.unseen
            },
            encoding=learnt,
        )

    def _note(self, place: int, note: str) -> None:
        self.notes.setdefault(place, []).append(note)

    # The target

    def _labels(self, classes: tuple[str, ...] | None) -> tuple[Any, tuple[str, ...] | None]:
        """y and the classes, if the target is one column of labels."""
        cells, places = self.cells, self.roles.targets
        if self.like and all(self._is_empty(place) for place in places):
            self.roles = self.roles._replace(targets=[])
            return None, classes
        if classes and len(places) != 1:
            raise ValueError(f"classes= needs one column of labels, but there are {len(places)}.")
        if len(places) == 1 and (
            classes
            or places[0] in self.roles.categories
            or (
                not self.like
                and places[0] in cells.text
                and targets.holds_labels(cells.text[places[0]])
            )
        ):
            self.kinds[places[0]] = "category"
            return targets.class_numbers(cells, places[0], classes, self.values.na_values)
        return None, None

    def _is_empty(self, place: int) -> bool:
        if place in self.cells.text:
            return all(map(self.values.is_missing, self.cells.text[place].distinct))
        return bool(
            np.isnan(self.cells.numbers[place, 0]) and np.isnan(self.cells.numbers[place]).all()
        )

    def _without_unlabelled(self, y: NDArray[np.int64] | None) -> NDArray[np.int64] | None:
        cells, places, drop = self.cells, self.roles.targets, self.options["drop_unlabelled"]
        gaps = np.isnan(cells.numbers[places]) if y is None else y[None] < 0
        unlabelled = np.asarray(gaps.any(axis=0))
        if not unlabelled.any():
            return y
        row, count = int(unlabelled.argmax()), f"{unlabelled.sum():,} of {len(unlabelled):,} rows"
        place = places[gaps[:, row].argmax()]
        if y is None and self.options["missing"] is not None and not drop:
            self._note(place, f"gaps filled with {self.options['missing']:g}")
            return None
        if not drop or unlabelled.all():
            cause = f"the {'target' if y is None else 'label'} is missing, as in {count} in all"
            raise cells.fault(row, place, f"{cause}. Pass drop_unlabelled=True to leave them out.")
        self._note(place, f"missing in {count}, which were dropped")
        cells.keep(~unlabelled)
        return None if y is None else y[~unlabelled]

    def _numbers_for_y(self) -> NDArray[Any]:
        y = self.cells.numbers[self.roles.targets].T
        y = np.where(np.isnan(y), self.options["missing"] or 0, y)
        if self.roles.single:
            y = y[:, 0]
            if (
                (np.abs(y) < 2**53).all()
                and (y % 1 == 0).all()
                and (not self.like or self.like.whole)
            ):
                return y.astype(np.int64)
        return np.ascontiguousarray(y, self._dtype(self.roles.targets, "y"))

    # The features

    def _choose(self, keep_all: bool) -> list[int]:
        """The columns that X is made of. Each that is not plain numbers gets its kind."""
        cells, places = self.cells, self.roles.features
        empty = np.isnan(cells.numbers[:, 0])
        for place in places:
            name = cells.names[place]
            if place in self.roles.categories:
                kind = "category"
            elif (empty[place] or place in cells.text) and self._is_empty(place):
                kind = (
                    "number"
                    if keep_all or (name and self.options["missing"] is not None)
                    else "empty"
                )
            else:
                kind = self.values.kind(place) if place in cells.text else "number"
            if kind == "text":
                counts = encoding.counted(cells.text[place], self.values.na_values)
                free = not keep_all and encoding.is_free_text(name, counts)
                kind = "text" if free else "category"
            elif kind == "number" and not keep_all and encoding.is_id(name, cells.numbers[place]):
                kind = "id"
            if not (place or name or keep_all) and any(cells.names) and kind != "empty":
                kind = self._index_kind()
            if kind != "number":
                self.kinds[place] = kind
        left_out = {
            p: self.kinds[p] for p in places if self.kinds.get(p) in ("id", "text", "empty")
        }
        if len(left_out) == len(places):
            found = {cells.names[place] or place: kind for place, kind in left_out.items()}
            why = f"These were left out: {found!s:.300}. To use one, name it in features=."
            raise DataError(
                f"The table has {len(cells.names)} columns, and none is left for X. "
                + (why if found else "Check target= and ignore=, or pass delimiter=.")
            )
        return [place for place in places if place not in left_out]

    def _index_kind(self) -> str:
        """For the first column, if it has no name: pandas and R write the rows' names so."""
        words = self.cells.words(0)
        if words.counts.max() == 1:
            if 0 in self.cells.text:
                return "date" if self.values.kind(0) == "date" else "id"
            if (self.cells.numbers[0] % 1 == 0).all():
                return "id"
        raise self.cells.fault(
            0,
            0,
            "the column has no name, and may be an index or data. Pass ignore=0 for an index, or "
            "else name it or list it in features=.",
        )

    def _read(self, places: list[int], numeric_targets: list[int]) -> None:
        usual = self.like.options if self.like else {}
        numbers = [p for p in places if self.kinds.get(p, "number") == "number"]
        self.values.read_numbers(numbers + numeric_targets, usual.get("decimal"))
        moments = {p: self.kinds[p] for p in places if self.kinds.get(p) in ("date", "time")}
        self.values.read_dates(moments, usual.get("day_first"))
        for place, column in zip(places, self.like.features if self.like else (), strict=False):
            unit, sizes = self.values.units.get(place, ""), np.abs(self.cells.numbers[place])
            if unit != column.unit and (sizes > 0).any():
                # A spreadsheet holds 12% as 0.12, but a person may leave the sign out.
                pair = (np.nanmean(sizes), abs(column.fill) or np.nan)
                signed, bare = pair if unit else pair[::-1]
                is_share = bare < 10 * signed and bare <= max(1, 2 * signed)
                if (unit and column.unit) or ("%" in unit + column.unit and not is_share):
                    cause = f"the unit is {unit!r}, but in the first table it was {column.unit!r}"
                    row = int(np.argmax(sizes > 0))
                    raise self.cells.fault(row, place, f"{cause}. Write both alike.")

    def _learn(self, places: list[int]) -> tuple[Column, ...]:
        cells, fill, columns = self.cells, self.options["missing"], []
        means, gaps = self.statistics.mean.tolist(), self.statistics.missing.tolist()
        for place in places:
            kind, mean, flagged = self.kinds.get(place, "number"), means[place], gaps[place] > 0
            if kind == "category":
                counts = encoding.counted(cells.words(place), self.values.na_values)
                flagged = counts.total() < cells.numbers.shape[1]
                categories = encoding.categories_of(counts) or ("",)
                columns.append(Column(place, kind, flagged=flagged, categories=categories))
                continue
            column = Column(
                place, kind, mean, 0.0, 1.0, flagged, (), (), self.values.units.get(place, "")
            )
            if kind == "number" and fill is not None:
                column = column._replace(fill=fill, flagged=False)
            if kind != "number" or self.options["scale"]:
                present = cells.numbers[place][~np.isnan(cells.numbers[place])]
                varies = self.statistics.low[place] < self.statistics.high[place]
                cycles = () if kind == "number" else dates.cycles(present)
                scale = float(present.std()) if varies else 1.0
                column = column._replace(center=mean, scale=scale, cycles=cycles)
            columns.append(column)
        return tuple(columns)

    def _dtype(self, places: list[int], array: str) -> np.dtype[Any]:
        """float32, unless another was asked for or these columns need float64."""
        asked, numbers = self.options["dtype"], self.cells.numbers
        low, high = self.statistics.low[places], self.statistics.high[places]
        size, scaled = np.fmax(-low, high), array == "X" and self.options["scale"]
        bound = np.dtype(np.float64 if scaled else asked or np.float32)
        for place in np.array(places, int)[size > np.finfo(bound).max]:
            row = int(np.nanargmax(np.abs(numbers[place])))
            value, most = numbers[place, row], np.finfo(bound).max
            cause = f"{value:g} is beyond ±{most:.2g}, the range of {bound}"
            raise self.cells.fault(row, int(place), f"{cause}. Correct it.")
        if asked or scaled:
            return np.dtype(asked or np.float32)
        tiny = np.finfo(np.float32).tiny
        small = (numbers > -tiny) & (numbers < tiny) & (numbers != 0)
        suspect = small.any(axis=1)[places] | (size >= 2**24) | (size > 1e4 * (high - low))
        changed = [p for p in np.array(places, int)[suspect].tolist() if _needs_float64(numbers[p])]
        for place in changed:
            rounded = np.nanmax(np.abs(numbers[place])) > 2**53
            self._note(place, "float64, which keeps 16 digits" if rounded else _WIDENED)
        wide = changed or (array == "X" and self.like and self.like.options["wide"])
        return np.dtype(np.float64 if wide else np.float32)

    # A row of totals would pass for a sample.

    def _refuse_named_totals(self, skipped: list[int]) -> None:
        rows = self.cells.numbers.shape[1]
        for place, words in self.cells.text.items():
            for row in range(max(0, rows - _LAST_ROWS), rows):
                cell = words.distinct[words.codes[row]]
                lone = cell.lower().rstrip(":") in _TOTALS and words.counts[words.codes[row]] == 1
                if (
                    lone
                    and place not in skipped
                    and not (self.like and place in self.roles.categories)
                ):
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

    # The account

    def _summary(
        self, encoded: dict[int, Column], matched: dict[int, Matched], y: Any
    ) -> list[Summary]:
        cells, statistics, rows = self.cells, self.statistics, self.cells.numbers.shape[1]
        figures = zip(
            (statistics.missing / rows).tolist(),
            statistics.low.tolist(),
            statistics.high.tolist(),
            strict=True,
        )
        summary, target_places = [], {*self.roles.targets}
        for place, (missing, low, high) in enumerate(figures):
            name, column = cells.names[place] or place, encoded.get(place)
            role = "feature" if column else "target" if place in target_places else "left out"
            kind = self.kinds.get(
                place, "text" if missing == 1 and place in cells.text else "number"
            )
            notes = self.notes.get(place, [])
            if role == "left out" and place not in self.kinds:
                notes = ["not used in the first table" if self.like else "not asked for"]
            counts: tuple[tuple[str, int], ...] = ()
            distinct = 0
            if kind == "category" or (place in cells.text and missing == 1):
                found = encoding.counted(cells.words(place), self.values.na_values)
                counts, distinct = tuple(found.most_common(12)), len(found)
                missing = 0 if role == "target" else 1 - found.total() / rows
            if column and place in matched:
                notes = [*notes, *_category_notes(matched[place], column)]
                missing = float(matched[place].missing.mean())
            summary.append(
                Summary(name, kind, role, missing, low, high, counts, distinct, column, (*notes,))
            )
        return summary


def _needs_float64(values: NDArray[np.float64]) -> bool:
    """Whether float32 would change a value's whole part, flush it to 0, or blur the column."""
    error, size = np.abs(values - values.astype(np.float32)), np.abs(values)
    spread = np.nanmax(values) - np.nanmin(values)
    exposed = ((size >= 2**24) & (size < 2**63)) | (size < np.finfo(np.float32).tiny)
    return bool((exposed & (error > 0)).any() or 0 < spread < 1000 * np.nanmax(error))


def _category_notes(found: Matched, column: Column) -> list[str]:
    notes = [f"{cell!r:.30} read as {known!r:.30}" for cell, known in found.respelled.items()][:3]
    if found.unseen:
        names = [
            f"{cell!r:.30}" + (f" (nearly {near!r:.30})" if near else "")
            for cell in [*found.unseen][:3]
            for near in [encoding.nearest(cell, column.categories)]
        ]
        more = ", …" * (len(found.unseen) > 3)
        rows = f"{sum(found.unseen.values()):,} of {len(found.codes):,} rows"
        notes.append(f"unseen, so all 0, in {rows}: {', '.join(names)}{more}")
    return notes
