"""The cells of a table: how one is spelled, a column of them, and errors that name their place."""

import operator
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nbtensor.graph.errors import DataError

_NOT_THERE = "? na n/a n.a. #n/a <na> nan -nan nat null"
_SHEET_ERRORS = "#div/0! #value! #ref! #name? #num! #null! #spill! #calc!"
MISSING = frozenset(["", *_NOT_THERE.split(), *_SHEET_ERRORS.split()])
_LONGEST_MISSING = max(map(len, MISSING))
BOOLEANS = {"true": "1", "false": "0"}
_FIGURE = re.compile(r"[\W_]*(\d[\d\W_]*(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE)
_SAMPLE = 1000  # cells that tell the kind of a column


class TableError(DataError):
    """A fault at a place in the table. `read_table` puts the file's name before it."""


def fault(line: int, cause: str, column: int | None = None, name: str = "") -> TableError:
    """Lines count from 1. `column` counts from 0, and is shown from 1 as in an editor."""
    where = "" if column is None else f", column {column + 1}"
    return TableError(f"line {line}{where}{f' ({name!r:.40})' if name else ''}: {cause}")


def tidy(cell: str) -> str:
    """Without the spaces and single quotes around it."""
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] == "'":
        cell = cell[1:-1].strip()
    return cell if cell.isascii() else unicodedata.normalize("NFC", cell)


def _all_tidied(values: list[Any], decimal: str) -> list[str]:
    """As cells. Most columns need no more than their spaces stripped, which is seen at once."""
    with suppress(TypeError):  # not all are text
        cells = list(map(str.strip, values))
        lines = "\n".join(["", *cells])
        if "\n'" not in lines and unicodedata.is_normalized("NFC", lines):
            return cells
    return [tidy(v if type(v) is str else spelled(v, decimal)) for v in values]


def spelled(value: object, decimal: str = ".") -> str:
    """A value as a cell. A fraction has not three decimals, which could be taken for thousands."""
    if not isinstance(value, float):
        return str(value)
    if value.is_integer():
        return str(int(value))
    return re.sub(r"\.\d{3}$", r"\g<0>0", str(value)).replace(".", decimal)


def plain(name: str) -> str:
    """Without the differences that people overlook."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_figure(cell: str) -> bool:
    """Whether it is digits and signs, as a number or a date is: 1.5, (3), 5%, 2024-01-05."""
    return bool(_FIGURE.fullmatch(cell)) or cell.lower() in BOOLEANS


def is_word(cell: str) -> bool:
    return not is_figure(cell) and not is_missing(cell)


def by_pattern(cells: list[str], digits: bytes) -> dict[str, list[int]]:
    """The places of the cells that are alike once each of `digits` is written as 1.

    A million amounts or dates have few patterns, such as $1,111.11, and each is examined once.
    """
    ones, places = bytes.maketrans(digits, b"1" * len(digits)), defaultdict(list)
    patterns = "\0".join(cells).encode("utf-8", "replace").translate(ones).split(b"\0")
    if len(patterns) != len(cells):  # a cell holds that character
        patterns = [cell.encode("utf-8", "replace").translate(ones) for cell in cells]
    for place, pattern in enumerate(patterns):
        places[pattern].append(place)
    return {pattern.decode(): found for pattern, found in places.items()}


def digits_of(cells: list[str]) -> NDArray[np.uint8]:
    """(cells, bytes), for cells of one pattern. Any byte that is no digit gives more than 9."""
    return np.frombuffer("".join(cells).encode(), np.uint8).reshape(len(cells), -1) - ord("0")


@dataclass
class Words:
    """A column of text. Each distinct cell is examined once, however many rows hold it."""

    distinct: list[str]
    codes: NDArray[np.intp]  # for each row, its place in `distinct`
    quoted: bool = False  # whether all had single quotes

    @classmethod
    def of(cls, values: Any, na_values: tuple[str, ...], decimal: str = ".") -> Self:
        """From an array of NumPy or pandas. NaN and the `na_values` become empty cells."""
        try:
            codes, found = pd.factorize(values)
        except TypeError:  # lists, as Parquet can hold
            codes, found = pd.factorize(pd.Series(values).map(str, na_action="ignore"))
        written = found.tolist()
        if codes.min() < 0:  # NaN
            written.append("")
            codes %= len(written)
        cells = _all_tidied(written, decimal)
        cells = ["" if cell in na_values else cell for cell in cells] if na_values else cells
        if not all(map(operator.is_, cells, written)):  # then some may have become alike
            places, merged = pd.factorize(np.array(cells, object))
            codes, cells = places[codes], merged.tolist()
        quoted = all(v.startswith("'") or is_missing(v) for v in map(str.strip, map(str, written)))
        return cls(cells, codes, quoted)

    @cached_property
    def rows(self) -> NDArray[np.intp]:
        """How many rows hold each distinct cell."""
        return np.bincount(self.codes, minlength=len(self.distinct))

    @cached_property
    def present(self) -> NDArray[np.intp]:
        """`rows`, but 0 for the cells that are missing. NA among EU and AS is not."""
        kept = [len(c) > _LONGEST_MISSING or c.lower() not in MISSING for c in self.distinct]
        if any(kept) and all(len(c) == 2 and c.isupper() for c in compress(self.distinct, kept)):
            kept = [cell == "NA" or not is_missing(cell) for cell in self.distinct]
        return self.rows if all(kept) else self.rows * kept

    def most_common(self, most: int | None = None) -> list[tuple[str, int]]:
        places = np.argsort(-self.present, kind="stable")[:most].tolist()
        return [(self.distinct[p], rows) for p in places if (rows := self.present.item(p))]

    def sample(self) -> Counter[str]:
        """The rows of each cell that is present. Of many cells, those in some random rows."""
        rows = self.present
        if len(rows) > _SAMPLE:
            rows = np.random.default_rng(0).multinomial(_SAMPLE, rows / rows.sum())
        return Counter({self.distinct[p]: rows.item(p) for p in rows.nonzero()[0].tolist()})


@dataclass
class Cells:
    names: list[str]  # "" where there is none
    numbers: NDArray[np.float64]  # (columns, rows); NaN where a cell is missing or not yet read
    text: dict[int, Words]  # the columns that are not plainly numbers
    na_values: tuple[str, ...]
    line_of: Callable[[int], int] | None = None  # None for a DataFrame, which has no lines
    units: dict[int, str] = field(default_factory=dict)

    def name(self, column: int) -> str | int:
        return self.names[column] or column

    def words(self, column: int) -> Words:
        if column not in self.text:
            self.text[column] = Words.of(self.numbers[column], self.na_values)
        return self.text[column]

    def store(self, column: int, values: Any) -> None:
        """Give a column of text its numbers, from one for each distinct cell."""
        self.numbers[column] = np.asarray(values, np.float64)[self.text[column].codes]

    def is_empty(self, column: int) -> bool:
        if column in self.text:
            return all(map(is_missing, self.text[column].distinct))
        return bool(np.isnan(self.numbers[column, 0]) and np.isnan(self.numbers[column]).all())

    def keep(self, rows: NDArray[np.bool_]) -> None:
        line_of, kept = self.line_of, np.flatnonzero(rows)
        self.line_of = line_of and (lambda row: line_of(kept[row]))
        self.numbers = self.numbers.take(kept, axis=1)
        self.text = {c: Words(w.distinct, w.codes[kept], w.quoted) for c, w in self.text.items()}

    def fault(self, row: int, column: int, cause: str) -> TableError:
        if self.line_of:
            return fault(self.line_of(row), cause, column, self.names[column])
        return TableError(f"row {row}, column {self.name(column)!r}: {cause}")

    def fault_in(self, cell: str, column: int, cause: str) -> TableError:
        """For the first row that holds this cell. `cause` goes on from the cell."""
        words = self.text[column]
        row = int(np.argmax(words.codes == words.distinct.index(cell)))
        return self.fault(row, column, f"{cell!r:.60} {cause}")

    def not_a(self, kind: str, cell: str, column: int) -> TableError:
        cause = (
            f"is not a {kind}. Correct it, or pass na_values={cell!r:.60} if it stands for no "
            f"value, or categories={self.name(column)!r} if the column holds categories."
        )
        return self.fault_in(cell, column, cause)
