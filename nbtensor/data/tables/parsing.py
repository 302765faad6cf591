"""The cells of a table, which pandas parses: numbers where a column is plainly so, else text."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nbtensor.data.tables import amounts
from nbtensor.data.tables.cells import MISSING, Cells, Words, fault, is_missing
from nbtensor.data.tables.columns import Roles
from nbtensor.data.tables.layout import BAR, SPACES, TextLayout
from nbtensor.data.tables.sources import Block, count
from nbtensor.graph.errors import DataError

_NA_VALUES = {spell(mark) for mark in MISSING for spell in (str.lower, str.upper)} | {"NaN"}
_EXAMINED_ROWS = 40
_FEW_ROWS = 500
# Before 3.1, pandas' own parser gets the last digits wrong. Python's is exact, but slower.
_IS_EXACT = [*map(int, pd.__version__.split(".")[:2])] >= [3, 1]
_EXACTLY = {} if _IS_EXACT else {"float_precision": "round_trip"}


def frame_cells(frame: pd.DataFrame, na_values: tuple[str, ...]) -> Cells:
    if frame.empty:
        raise DataError(f"It is empty, with the shape {frame.shape}.")
    names = [" ".join(map(str, n)) if isinstance(n, tuple) else str(n).strip() for n in frame]
    if frame.columns.equals(pd.RangeIndex(len(names))):
        names = [""] * len(names)
    frame = frame.copy(deep=False)
    for column, dtype in enumerate(frame.dtypes):
        if dtype.kind in "mM":  # as text they are many times quicker to go through than as objects
            values = frame.iloc[:, column]
            is_span = dtype.kind == "m"
            frame.isetitem(column, values.dt.total_seconds() if is_span else values.astype(str))
    return _cells([frame], names, na_values, ".")


def _cells(
    frames: list[pd.DataFrame], names: list[str], na_values: tuple[str, ...], decimal: str
) -> Cells:
    """Of frames that lie below each other. A column is numbers only if it is so in each."""
    in_each = [[dtype.kind not in "biuf" for dtype in frame.dtypes] for frame in frames]
    is_text = np.logical_or.reduce(in_each)
    columns = np.flatnonzero(is_text).tolist()
    arrays: Iterable[Any]
    # For a short column, making pandas' objects would take longer than going through its cells.
    if sum(map(len, frames)) < _FEW_ROWS and is_text.mean() > 0.2:
        arrays = np.concatenate([frame.to_numpy(object) for frame in frames]).T[columns]
    else:
        text = pd.concat([frame.iloc[:, columns] for frame in frames], ignore_index=True)
        arrays = (cells.values for _, cells in text.items())
    words = [Words.of(cells, na_values, decimal) for cells in arrays]
    numbers = np.concatenate([_numbers(frame, is_text) for frame in frames], axis=1)
    return Cells(names, numbers, dict(zip(columns, words, strict=True)), na_values)


def _numbers(frame: pd.DataFrame, is_text: NDArray[np.bool_]) -> NDArray[np.float64]:
    """(columns, rows), with NaN for text."""
    if is_text.mean() > 0.2:  # pandas takes longer to replace a column than to pick one
        numbers = np.full(frame.shape[::-1], np.nan)
        numbers[~is_text] = frame.iloc[:, ~is_text].to_numpy(np.float64).T
        return numbers
    for column in np.flatnonzero(is_text).tolist():
        frame.isetitem(column, np.full(len(frame), np.nan))
    return frame.to_numpy(np.float64).T


class Parser:
    """Tells pandas what the first rows show, and checks the shape of what it returns."""

    def __init__(self, layout: TextLayout, roles: Roles, decimal: str | None) -> None:
        self.layout, self.dialect = layout, layout.dialect
        self.spare = layout.size - len(layout.names)  # the empty cells that end each row
        columns = {*layout.columns, *roles.targets[:1]} & {*range(len(layout.names))}
        examined = {column: layout.cells(column)[:_EXAMINED_ROWS] for column in columns}
        patterns = {column: amounts.patterns(cells) for column, cells in examined.items()}
        if decimal is None:
            # Behind a bar, 0,1 is two targets in the wrong dialect, and not a tenth.
            used = {*roles.features, *(roles.targets if layout.bar is None else ())}
            voters = (patterns[column] for column in (used & columns) - roles.categories)
            if (decimal := amounts.vote_decimal(voters, self.dialect.delimiter)) == ",":
                layout.check_decimal_commas()
        self.decimal = decimal
        # With no mark, pandas leaves each number that has one as text, to be settled later.
        self.mark = decimal or ("." if self.dialect.delimiter in ", " else None)
        # Where cells may be names, pandas must not make 007 into 7, nor take NA for missing.
        self.texts, self.verbatim = set(roles.categories), set[int]()
        for column, cells in examined.items():
            is_target = [column] == roles.targets
            codes = any(cells) and all(re.fullmatch("[A-Z]{2}|", cell) for cell in cells)
            if codes or (is_target and any(map(is_missing, roles.classes or ()))):
                self.verbatim.add(column)
            elif is_target and (roles.classes or any(map(str.isdigit, cells))):
                self.texts.add(column)
        self.worded = {column for column in columns if not all(a for a, _ in patterns[column])}

    def cells(self, blocks: Iterator[Block], na_values: tuple[str, ...]) -> Cells:
        frames, sources = [], []
        threads = min(os.cpu_count() or 1, 8)
        with ThreadPoolExecutor(threads) as pool:  # pandas releases the GIL while it parses
            while some := [*map(self._below_header, islice(blocks, threads))]:
                for block, frame in zip(some, pool.map(self._parse, some), strict=True):
                    if len(frame):  # where each line is a row, the text is not needed again
                        frames.append(frame)
                        is_dense = len(frame) == len(block.lines)
                        sources.append(Block(b"", block.lines) if is_dense else block)
        cells = _cells(frames, self.layout.names, na_values, self.mark or ".")
        starts = np.cumsum([0, *map(len, frames)])

        def line_of(row: int) -> int:
            place = int(np.searchsorted(starts, row, "right")) - 1
            content, lines = sources[place]
            if content:
                return [*self.dialect.rows(content, lines[0], False)][row - starts[place]].line
            return lines[row - starts[place]]

        cells.line_of = line_of
        return cells

    def _below_header(self, block: Block) -> Block:
        above = max(0, self.layout.data[0].line - block.lines[0])
        return Block(block.content.split(b"\n", above)[-1], block.lines[above:])

    def _parse(self, block: Block) -> pd.DataFrame:
        content, bar = self.dialect.prepared(block.content), self.layout.bar
        with suppress(ValueError):
            frame = self._read(content, self.dialect.delimiter, bar, self.texts)
            if self._is_regular(content, frame):
                frame = frame if bar is None else frame.drop(columns=bar)
                return frame.iloc[:, : len(self.layout.names)] if self.spare else frame
        # pandas cannot say which row is faulty. If none is, it gets them without the oddities.
        csv.writer(tidied := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(
            self._checked_rows(block)
        )
        content = tidied.getvalue().encode()
        return self._read(content, ",", None, self.texts) if content else pd.DataFrame()

    def _read(self, content: bytes, mark: str, bar: int | None, texts: set[int]) -> pd.DataFrame:
        def place(column: int) -> int:
            return column + (bar is not None and column >= bar)

        as_text = [*map(place, texts - self.verbatim)]
        wide = self.layout.size > 200  # dtype= costs time for each column, a converter for each row
        frame = pd.read_csv(
            io.BytesIO(content),
            sep=r"\s+" if mark == SPACES else mark,
            header=None,
            dtype=None if wide or not as_text else dict.fromkeys(as_text, object),
            converters=dict.fromkeys(as_text if wide else (), str)
            | dict.fromkeys(map(place, self.verbatim), " {}".format),
            decimal=self.mark or "\x01",
            skipinitialspace=self.layout.padded,
            keep_default_na=False,
            na_values=_NA_VALUES,
            low_memory=False,
            **_EXACTLY,
        )
        # Text is quickest if pandas finds it by itself, but codes may be all digits in one block.
        found = {c: frame[place(c)] for c in self.worded - texts if place(c) in frame}
        missed = {c for c, cells in found.items() if cells.dtype.kind in "iuf" and cells.count()}
        return self._read(content, mark, bar, texts | missed) if missed else frame

    def _is_regular(self, content: bytes, frame: pd.DataFrame) -> bool:
        """Whether each row had the table's shape. pandas refuses a long one, but fills a short."""
        bar, mark, (rows, size) = self.layout.bar, self.dialect.delimiter, frame.shape
        if size != self.layout.size + (bar is not None):
            return False
        if bar is not None and not (frame[bar] == BAR).all():
            return False
        if not all(_empty(frame[size - 1 - back]).all() for back in range(self.spare)):
            return False
        if not (short := _empty(frame[size - 1])).any() or mark == SPACES:
            return not short.any()
        if (blank := short & _empty(frame[0])).any() and frame[blank].apply(_empty).all(
            axis=1
        ).any():
            return False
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


def _empty(cells: pd.Series) -> pd.Series:
    return cells.isin([np.nan, "", " "]) if cells.dtype.kind == "O" else cells.isna()
