"""What separates the cells, and cutting lines into them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from nbtensor.data.tables.cells import is_figure, is_word
from nbtensor.data.tables.text import TableError, fault

SPACES = " "  # stands for any run of spaces and tabs
BAR = "|"

_SAMPLE_LINES, _SAMPLE_BYTES, _FEWEST_LINES = 200, 1 << 18, 20
_PLAIN_NUMBER = re.compile(r"[-+−]?([\d.,]*\d\.?)([eE][-+]?\d+)?")
_BAR_BEFORE_TARGETS = re.compile(r"[^|]*(\s\||\|[\s,;]*[-+.\d])[^|]*")
_QUOTED_BAR = re.compile(rb'"([-+.\w ]*\|[-+.\w ]*)"')  # a spreadsheet took 3 | 0 for one cell


class Row(NamedTuple):
    line: int
    cells: list[str]
    bar: int | None  # how many cells stand before the bar


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    bar: bool = False  # whether a bar stands between features and targets

    def prepared(self, text: bytes) -> bytes:
        """With the bar as a cell of its own, so that a parser can check its place."""
        if self.bar:
            text = _QUOTED_BAR.sub(rb"\1", text) if b'"' in text else text
            text = text.replace(BAR.encode(), BAR.center(3, self.delimiter).encode())
        return text.replace(b"\t", b" ") if self.delimiter == SPACES else text

    def rows(self, text: bytes, first_line: int = 1, strict: bool = True) -> Iterator[Row]:
        """The rows that hold anything."""
        lines = self.prepared(text).decode().split("\n")
        reader = csv.reader(
            (line.strip(" \r") + "\n" for line in lines),
            delimiter=self.delimiter,
            skipinitialspace=True,
            strict=strict,
        )
        line = first_line
        try:
            for raw in reader:
                cells, bar = [cell.strip() for cell in raw], None
                if self.bar and BAR in cells:
                    del cells[(bar := cells.index(BAR))]
                if any(cells):
                    yield Row(line, cells, bar)
                line = first_line + reader.line_num
        except csv.Error as error:
            raise fault(
                line,
                f"the line cannot be cut into cells ({error}). Check that each quote is closed, "
                "right before a delimiter.",
            ) from None


def sample_of(text: bytes) -> bytes:
    """The first lines, from which the dialect and the layout are worked out."""
    stream, count = io.BytesIO(text), 0
    for line in stream:
        count += bool(line.strip())
        if count >= (_FEWEST_LINES if stream.tell() > _SAMPLE_BYTES else _SAMPLE_LINES):
            break
    return text[: stream.tell()]


def usual_size(rows: list[Row]) -> int:
    """How many cells most rows of numbers have. The row above them settles a tie."""
    votes: Counter[int] = Counter()
    for place, row in enumerate(rows):
        figures = len([*islice(filter(is_figure, row.cells), 3)])  # "Rows,150" counts for less
        if figures and not votes and place:
            votes[len(rows[place - 1].cells)] += 1
        if figures:
            votes[len(row.cells)] += 2 * figures
    return max(votes, key=votes.__getitem__, default=0)


def find_dialect(sample: bytes, delimiter: str | None, decimal: str | None) -> Dialect:
    """The dialect that finds the most numbers, in rows of one size."""
    lines = [line for line in sample.split(b"\n") if line.strip()][-_FEWEST_LINES:]
    with_digits = [line.decode() for line in lines if re.search(rb"\d", line)]
    barred = sum(bool(_BAR_BEFORE_TARGETS.fullmatch(line)) for line in with_digits)
    bar = delimiter != BAR and 2 * barred >= len(with_digits) and barred > 0
    if delimiter:
        return Dialect(delimiter, bar)
    dialects = [Dialect(mark, bar) for mark in ("\t", ";", ",", SPACES) if mark != decimal]
    scores = {}
    for dialect in dialects if bar else [*dialects, Dialect(BAR)]:
        try:
            rows = list(dialect.rows(b"\n".join(lines), strict=False))
        except TableError:  # a long line is too large for one cell
            continue
        size = usual_size(rows)
        even = [row.cells for row in rows if len(row.cells) == size]
        # Only a mark that is never part of a number can vouch for a cell like 1 234,5.
        counts = is_figure if dialect.delimiter == ";" and size > 1 else _PLAIN_NUMBER.fullmatch
        numbers = sum(bool(counts(cell)) for cells in even for cell in cells)
        words = sum(is_word(cell) for cell in even[-1]) if even else 0
        if dialect.delimiter == "\t" and numbers and size > 1 + bar and len(even) == len(rows):
            return dialect  # spaces would cut its labels apart
        scores[dialect] = (numbers, size > 1 and len(even), -words)
    return max(scores, key=scores.__getitem__, default=dialects[0])
