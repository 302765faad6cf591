"""What a column of text holds, and reading its numbers or dates."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nbtensor.data.tables import dates
from nbtensor.data.tables.cells import MISSING, Amount, amount
from nbtensor.data.tables.parsing import Cells, Words

_FEW = 10  # distinct numbers that may be levels, as in 0, 1, 2, 3+
_EXAMINED = 200  # distinct cells that tell whether a column is worth reading as dates


def vote_decimal(columns: Iterable[Sequence[str]], delimiter: str) -> str | None:
    """The decimal mark that most numbers show, in the columns that are mostly numbers."""
    votes: Counter[str | None] = Counter()
    for cells in columns:
        amounts = [found for cell in cells if (found := amount(cell))]
        if 2 * len(amounts) >= sum(map(bool, cells)):
            votes.update(found.decimal for found in amounts)
            # Points part thousands only where commas are decimal marks, and beside whole numbers.
            whole = any(found.digits.isdigit() for found in amounts)
            if delimiter in ", " or (delimiter != ";" and not whole):
                votes["?"] += any(found.open_mark == "." for found in amounts)
            if any(found.open_mark == "," and found.unit[-1:] in ("$", "£") for found in amounts):
                votes["."] += 1
    mark = max(".,", key=votes.__getitem__)
    return mark if votes[mark] else "." if votes["?"] else None


@dataclass
class Values:
    """Reads columns of text into `cells.numbers`. What one column shows holds for the others."""

    cells: Cells
    na_values: frozenset[str]
    decimal: str | None
    thousands: str | None
    day_first: bool | None
    units: dict[int, str] = field(default_factory=dict)

    def is_missing(self, cell: str) -> bool:
        return cell.lower() in MISSING or cell in self.na_values

    def kind(self, column: int) -> str:
        """ "number", "date", "time" or "text". Numbers or dates with a slip are not text."""
        words = self.cells.text[column]
        counts = {
            cell: count
            for cell, count in zip(words.distinct, words.counts.tolist(), strict=True)
            if count and not self.is_missing(cell)
        }
        amounts = {cell: found for cell in counts if (found := amount(cell))}
        unit = _usual_unit(amounts, counts)
        amounts = {cell: a for cell, a in amounts.items() if a.unit == unit or not a.has_letters}
        others = [
            cell for cell in counts if cell not in amounts and not (amounts and cell == "None")
        ]
        if len(others) > len(amounts) and dates.looks_like_dates(others[:_EXAMINED]):
            for kind in ("date", "time"):
                read = ~np.isnan(dates.seconds(others[:_EXAMINED], kind)).all(axis=0)
                short = kind == "date" and len(others[0]) < 8  # 2019-20 is no faulty month
                if read.mean() >= (1 if short else 0.5):
                    return kind
        odd, rows = sum(counts[cell] for cell in others), sum(counts.values())
        if any(not found.digits.isdigit() for found in amounts.values()):
            is_text = 2 * odd > rows and len(others) > 2
        elif len(others) > 2:  # codes, such as 4004 among B/7 1001
            is_text = 10 * odd >= rows
        elif len(amounts) > 1 and not any(cell.strip("-–—.") for cell in others):
            is_text = False  # a dash may stand for 0 or for no value, but is no level
        else:  # levels, such as 3+ beside 0, 1 and 2
            is_text = len(amounts) <= _FEW and (2 * odd > rows or odd >= max(3, rows / 50))
        return "text" if is_text or (others and not amounts) else "number"

    def read_numbers(self, columns: list[int], usual_decimal: str | None) -> None:
        text = {column: self.cells.text[column] for column in columns if column in self.cells.text}
        self.decimal = (
            self.decimal or vote_decimal((w.distinct for w in text.values()), ";") or usual_decimal
        )
        for column, words in text.items():
            self.cells.numbers[column] = np.array(self._numbers(column, words))[words.codes]
        marks = [found.value(self.decimal or ".") for found in map(amount, self.na_values) if found]
        if marks:
            numbers = self.cells.numbers[columns]
            self.cells.numbers[columns] = np.where(
                np.isin(numbers, np.array(marks, float)), np.nan, numbers
            )

    def _numbers(self, column: int, words: Words) -> list[float]:
        counts = dict(zip(words.distinct, words.counts.tolist(), strict=True))
        absent = {cell for cell in counts if self.is_missing(cell) or cell == "None"}
        amounts = {cell: found for cell in counts if cell not in absent and (found := amount(cell))}
        self.units[column] = unit = _usual_unit(amounts, counts)
        marked = [found for found in amounts.values() if not found.digits.isdigit()]
        # Among fractions such as 2,5, a lone 1.234 may be a slip.
        grouped = any(re.search(r"\D.*\D", found.digits) for found in marked)
        thousands = self.thousands or grouped or unit or all(found.open_mark for found in marked)
        values = []
        for place, cell in enumerate(words.distinct):
            found, value, cause = amounts.get(cell), None, None
            if cell in absent:
                value = np.nan
            elif found is None or (found.has_letters and found.unit != unit):
                cause = self._not_a("number", cell, column)
            elif found.unit != unit and (found.unit or unit == "%") and found.digits != "0":
                cause = (
                    f"{cell!r} is not in the unit of the others, {unit or 'none'}. Use one unit."
                )
            elif (
                (mark := found.open_mark)
                and mark != self.decimal
                and not (self.decimal and thousands)
            ):
                cause = (
                    f"{cell!r} may be {cell.replace(mark, '')} or about {cell.partition(mark)[0]}, "
                    f"and no other number tells. Pass thousands={mark!r} or decimal={mark!r}."
                )
            elif (value := found.value(self.decimal or ".")) is None:
                cause = (
                    f"{cell!r} is not a number here, as this table's decimal mark is "
                    f"{self.decimal!r}. Use one mark throughout, or pass decimal=."
                )
            if value is None:
                raise self.cells.fault(words.first_row(place), column, str(cause))
            values.append(value)
        return values

    def _not_a(self, kind: str, cell: str, column: int) -> str:
        name = self.cells.names[column] or column
        return (
            f"{cell!r:.60} is not a {kind}. Correct it, or pass na_values={cell!r:.60} if it "
            f"stands for no value, or categories={name!r} if the column holds categories."
        )

    def read_dates(self, columns: dict[int, str], usual_order: bool | None) -> None:
        """`columns` has each one's kind: "date" or "time"."""
        text = {column: self.cells.words(column) for column in columns}
        readings = {
            column: dates.seconds(
                ["" if self.is_missing(cell) else cell for cell in words.distinct], columns[column]
            )
            for column, words in text.items()
        }
        if self.day_first is None:
            days, months = sum(
                (
                    (~np.isnan(both) & np.isnan(both[::-1])).sum(axis=1)
                    for both in readings.values()
                ),
                np.zeros(2),
            )
            self.day_first = bool(days >= months) if days or months else usual_order
        for column, words in text.items():
            chosen, other = readings[column][:: -1 if self.day_first is False else 1]
            doubtful = np.isnan(chosen) | ((chosen != other) & (self.day_first is None))
            for place in np.flatnonzero(doubtful):
                if self.is_missing(cell := words.distinct[place]):
                    continue
                if np.isnan(other[place]):
                    cause = self._not_a(columns[column], cell, column)
                elif self.day_first is None:
                    cause = (
                        f"in {cell!r} the day may come first, or the month, and no other date "
                        "tells. Pass day_first=True or day_first=False."
                    )
                else:
                    first = "day" if self.day_first else "month"
                    cause = f"{cell!r} is no date with the {first} first. Use one order throughout."
                raise self.cells.fault(words.first_row(int(place)), column, cause)
            self.cells.numbers[column] = chosen[words.codes]


def _usual_unit(amounts: dict[str, Amount], counts: dict[str, int]) -> str:
    """Letters are a unit only if most numbers have them: 12x among plain numbers is a slip."""
    units: Counter[str] = Counter()
    for cell, found in amounts.items():
        units[found.unit] += counts[cell]
    symbols = [unit for unit in units if unit and not Amount("", "", "", unit).has_letters]
    return max(symbols or units, key=units.__getitem__, default="")
