"""The cells of a table, which pandas parses: numbers where a column is plainly so, else text."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nbtensor.data.tables.cells import MISSING, is_missing, spelled, tidy
from nbtensor.data.tables.dialect import BAR, SPACES, Dialect
from nbtensor.data.tables.layout import Layout
from nbtensor.data.tables.text import Block, TableError, count, fault
from nbtensor.graph.errors import DataError

_NA_VALUES = {spell(mark) for mark in MISSING for spell in (str.lower, str.upper)} | {"NaN"}


class Words(NamedTuple):
    """A column of text. Each distinct cell is examined once, however many rows hold it."""

    distinct: list[str]
    codes: NDArray[np.intp]  # for each row, its place in `distinct`
    quoted: bool = False  # whether all had single quotes

    @property
    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self.codes, minlength=len(self.distinct))

    def first_row(self, place: int) -> int:
        return int(np.argmax(self.codes == place))


@dataclass
class Cells:
    names: list[str]  # "" where there is none
    numbers: NDArray[np.float64]  # (columns, rows); NaN where a cell is missing or not yet read
    text: dict[int, Words]  # the columns that are not yet in `numbers`
    line_of: Callable[[int], int] | None = None  # None for a DataFrame, which has no lines

    def fault(self, row: int, column: int, cause: str) -> TableError:
        if self.line_of:
            return fault(self.line_of(row), cause, column, self.names[column])
        return TableError(f"row {row}, column {self.names[column] or column!r}: {cause}")

    def keep(self, rows: NDArray[np.bool_]) -> None:
        line_of, kept = self.line_of, np.flatnonzero(rows)
        self.line_of = line_of and (lambda row: line_of(kept[row]))
        self.numbers = self.numbers.take(kept, axis=1)
        self.text = {c: words._replace(codes=words.codes[kept]) for c, words in self.text.items()}

    def words(self, column: int) -> Words:
        return self.text.get(column) or _joined([_coded(self.numbers[column], ".")])


Coded = tuple[NDArray[np.intp], list[str]]  # as in `Words`, but a cell may be listed twice


def _coded(values: Any, decimal: str) -> Coded:
    try:
        codes, distinct = pd.factorize(values)
    except TypeError:  # lists, as Parquet can hold
        codes, distinct = pd.factorize(values.map(str, na_action="ignore"))
    cells = [v if type(v) is str else spelled(v, decimal) for v in distinct.tolist()]
    return codes % (len(cells) + 1), [*cells, ""]  # a NaN had the code -1


def _joined(parts: list[Coded]) -> Words:
    written, cells = pd.factorize(np.array([cell for _, cells in parts for cell in cells], object))
    quoted = all(cell.lstrip().startswith("'") or is_missing(cell.strip()) for cell in cells)
    places, distinct = pd.factorize(np.array([*map(tidy, cells)], object))
    each = np.split(places[written], np.cumsum([len(cells) for _, cells in parts])[:-1])
    codes = np.concatenate([new[old] for new, (old, _) in zip(each, parts, strict=True)])
    return Words(distinct.tolist(), codes, quoted)


def _split(frame: pd.DataFrame, decimal: str) -> tuple[NDArray[np.float64], dict[int, Coded]]:
    """The columns of numbers as one array, and each of the others."""
    numeric = np.array([dtype.kind in "biuf" for dtype in frame.dtypes])
    others = {c: _coded(frame.iloc[:, c], decimal) for c in np.flatnonzero(~numeric).tolist()}
    for column in others:
        frame.isetitem(column, np.full(len(frame), np.nan))
    return frame.to_numpy(np.float64).T, others


def frame_names(frame: pd.DataFrame) -> list[str]:
    if frame.columns.equals(pd.RangeIndex(frame.shape[1])):
        return [""] * frame.shape[1]
    return [
        " ".join(map(str, n)) if isinstance(n, tuple) else str(n).strip() for n in frame.columns
    ]


def frame_cells(frame: pd.DataFrame) -> Cells:
    if frame.empty:
        raise DataError(f"It is empty, with the shape {frame.shape}.")
    frame = frame.copy(deep=False)
    for column, dtype in enumerate(frame.dtypes):
        if dtype.kind in "mM":  # as text they are many times quicker to go through than as objects
            values = frame.iloc[:, column]
            is_span = dtype.kind == "m"
            frame.isetitem(column, values.dt.total_seconds() if is_span else values.astype(str))
    numbers, others = _split(frame, ".")
    return Cells(frame_names(frame), numbers.copy(), {c: _joined([v]) for c, v in others.items()})


class _Parsed(NamedTuple):
    numbers: NDArray[np.float64]
    others: dict[int, Coded]
    lines: Block  # without its content if each line is a row


@dataclass(frozen=True)
class Parser:
    dialect: Dialect
    layout: Layout
    decimal: str | None  # None leaves each number with a mark as text, to be settled later
    texts: set[int]  # the columns in which pandas is to read no numbers
    verbatim: set[int]  # those in which it is to see no missing values either
    padded: bool  # whether spaces follow the delimiters, which is slower

    def cells(self, blocks: Iterator[Block]) -> Cells:
        parsed: list[_Parsed] = []
        threads = min(os.cpu_count() or 1, 8)
        with ThreadPoolExecutor(threads) as pool:  # pandas releases the GIL while it parses
            while some := list(islice(blocks, threads)):
                parsed += pool.map(self._parse, some)
        words = {}
        for column in sorted({column for part in parsed for column in part.others}):
            mark = self.decimal or "."  # some blocks may have had only numbers in it
            words[column] = _joined(
                [o.get(column) or _coded(n[column], mark) for n, o, _ in parsed]
            )
        starts = np.cumsum([0, *(part.numbers.shape[1] for part in parsed)])
        places = [part.lines for part in parsed]

        def line_of(row: int) -> int:
            place = int(np.searchsorted(starts, row, "right")) - 1
            content, lines = places[place]
            if content:
                return [*self.dialect.rows(content, lines[0], False)][row - starts[place]].line
            return lines[row - starts[place]]

        numbers = np.concatenate([part.numbers for part in parsed], axis=1)
        return Cells(self.layout.names, numbers, words, line_of)

    def _parse(self, block: Block) -> _Parsed:
        bar, width = self.layout.bar, len(self.layout.names)
        if (above := self.layout.rows[0].line - block.lines[0]) > 0:
            block = Block(block.content.split(b"\n", above)[-1], block.lines[above:])
        content = self.dialect.prepared(block.content)
        try:
            numbers, others = self._read(content, self.dialect.delimiter, bar)
            is_regular = self._is_regular(content, numbers, others)
        except ValueError:
            is_regular = False
        if not is_regular:
            # pandas cannot say which row is faulty. If none is, it gets them without the oddities.
            if not (rows := [*self._checked_rows(block)]):
                return _Parsed(np.empty((width, 0)), {}, block)
            csv.writer(tidied := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
            numbers, others = self._read(tidied.getvalue().encode(), ",", None)
        elif bar is not None:
            numbers = np.delete(numbers, bar, axis=0)
            others = {c - (c > bar): values for c, values in others.items() if c != bar}
        lines = block._replace(content=b"") if numbers.shape[1] == len(block.lines) else block
        return _Parsed(numbers[:width], {c: v for c, v in others.items() if c < width}, lines)

    def _read(
        self, content: bytes, delimiter: str, bar: int | None
    ) -> tuple[Any, dict[int, Coded]]:
        texts, verbatim = (
            [column + (bar is not None and column >= bar) for column in columns]
            for columns in (self.texts, self.verbatim)
        )
        wide = self.layout.size > 200  # dtype= costs time for each column, a converter for each row
        frame = pd.read_csv(
            io.BytesIO(content),
            sep=r"\s+" if delimiter == SPACES else delimiter,
            header=None,
            dtype=None if wide else dict.fromkeys(texts, object),
            converters=dict.fromkeys(texts if wide else (), str)
            | dict.fromkeys(verbatim, " {}".format),
            decimal=self.decimal or "\x01",
            skipinitialspace=self.padded,
            keep_default_na=False,
            na_values=_NA_VALUES,
            low_memory=False,
        )
        return _split(frame, self.decimal or ".")

    def _is_regular(self, content: bytes, numbers: NDArray[Any], others: dict[int, Coded]) -> bool:
        """Whether each row had the table's shape. pandas refuses a long one, but fills a short."""
        bar, mark, (size, rows) = self.layout.bar, self.dialect.delimiter, numbers.shape
        empty = np.isnan(numbers)
        for column, (codes, cells) in others.items():
            empty[column] = np.isin(cells, ("", " "))[codes]
        spare = self.layout.size - len(self.layout.names)
        if size != self.layout.size + (bar is not None) or not empty[size - spare :].all():
            return False
        bars = bar is None or (
            bar in others and others[bar][1] == [BAR, ""] and not empty[bar].any()
        )
        if empty.all(axis=0).any() or not bars:
            return False
        if not empty[-1].any() or mark == SPACES:
            return not empty[-1].any()
        marks = content if b'"' not in content else re.sub(rb'"[^"]*"', b"", content)
        return count(marks, mark) == rows * (size - 1)

    def _checked_rows(self, block: Block) -> Iterator[list[str]]:
        width, bar = len(self.layout.names), self.layout.bar
        for line, cells, found in self.dialect.rows(block.content, block.lines.start):
            if len(cells) < width or any(cells[width:]):
                why = "Is it cut off?" if len(cells) < width else "Does a cell hold the delimiter?"
                raise fault(
                    line,
                    f"the row ends after cell {len(cells)}, but the table has {width} columns. "
                    f"{why} Correct it, or pass skip_lines=[{line}].",
                    min(len(cells), width),
                )
            if found != bar:
                has = "no bar" if found is None else f"its bar after {found} cells"
                raise fault(line, f"the row has {has}, but the others have it after {bar}.", bar)
            yield cells[:width]
