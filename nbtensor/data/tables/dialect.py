"""What separates the cells, and cutting lines into them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from nbtensor.data.tables.cells import is_figure, is_word
from nbtensor.data.tables.text import TableError, fault

SPACES = " "  # stands for any run of spaces and tabs
BAR = "|"

_SAMPLE_LINES, _SAMPLE_LENGTH, _FEWEST_LINES = 200, 1 << 15, 5
_SCORED_LINES, _SCORED_CELLS = 20, 30
_PLAIN_NUMBER = re.compile(r"[-+−]?([\d.,]*\d\.?)([eE][-+]?\d+)?")
_BAR_BEFORE_TARGETS = re.compile(r"[^|a-df-zA-DF-Z]*\|[\s,;]*[-+.\d][^|]*|[^|]*\d[\s,;]+\|[^|]*")
_QUOTED_BAR = re.compile(rb'"([-+.\w ]*\|[-+.\w ]*)"')  # a spreadsheet took 3 | 0 for one cell


class Row(NamedTuple):
    line: int
    cells: list[str]
    bar: int | None  # how many cells stand before the bar


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    bar: bool = False  # whether a bar stands between features and targets

    def prepared(self, content: bytes) -> bytes:
        """With the bar as a cell of its own, so that a parser can check its place."""
        if self.bar:
            mark = self.delimiter.encode()
            content = _QUOTED_BAR.sub(rb"\1", content) if b'"' in content else content
            first, *rest = content.split(b"|")
            parts = (part.strip(b" ").removeprefix(mark).removesuffix(mark) for part in rest)
            content = (mark + b"|" + mark).join([first.rstrip(b" ").removesuffix(mark), *parts])
        return content.replace(b"\t", b" ") if self.delimiter == SPACES else content

    def rows(self, content: bytes, first_line: int = 1, strict: bool = True) -> Iterator[Row]:
        """The rows that hold anything."""
        lines = (line.strip(" ") + "\n" for line in self.prepared(content).decode().split("\n"))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict)
        line = first_line
        try:
            for raw in reader:
                cells, bar = [*map(str.strip, raw)], None
                if self.bar and BAR in cells:
                    del cells[(bar := cells.index(BAR))]
                if any(cells):
                    yield Row(line, cells, bar)
                line = first_line + reader.line_num
        except csv.Error as error:
            cause = "Check that each quote is closed, right before a delimiter."
            raise fault(line, f"the line cannot be cut into cells ({error}). {cause}") from None


def sample_of(content: bytes) -> bytes:
    """The first lines, from which the dialect and the layout are worked out."""
    end = long_lines = 0
    for line in islice(re.finditer(rb"\S.*", content), _SAMPLE_LINES):
        end, long_lines = line.end(), long_lines + (line.end() - line.start() > 1000)
        if end > _SAMPLE_LENGTH and long_lines >= _FEWEST_LINES:
            break
    return content[:end]


def usual_size(rows: list[Row]) -> int:
    """How many cells most rows have, and above all those with numbers. A header settles a tie."""
    votes: Counter[int] = Counter()
    for row in rows:
        figures = sum(map(is_figure, row.cells[:_SCORED_CELLS]))
        votes[len(row.cells)] += 2 + 3 * min(figures, 3) - (len(row.cells) == 1)
    return max(votes, key=votes.__getitem__, default=0)


def find_dialect(sample: bytes, delimiter: str | None, decimal: str | None) -> Dialect:
    """The dialect that finds the most numbers, in rows of one size."""
    lines = [line for line in sample.decode().split("\n") if line.strip()][-_SCORED_LINES:]
    with_digits = [line for line in lines if re.search(r"\d", line)]
    barred = sum(BAR in line and bool(_BAR_BEFORE_TARGETS.fullmatch(line)) for line in with_digits)
    bar = delimiter != BAR and 2 * barred >= len(with_digits) and barred > 0
    if delimiter:
        return Dialect(delimiter, bar)
    dialects = [Dialect(mark, bar) for mark in ("\t", ";", ",", SPACES) if mark != decimal]
    scores: dict[Dialect, Any] = {}
    for dialect in dialects if bar else [*dialects, Dialect(BAR)]:
        if scores and dialect.delimiter.encode() not in sample:
            continue  # it finds one column, as the first did or could have
        try:
            rows = list(dialect.rows("\n".join(lines).encode(), strict=False))
        except TableError:  # a long line is too large for one cell
            continue
        size = usual_size(rows)
        even = [row.cells[:_SCORED_CELLS] for row in rows if len(row.cells) == size]
        # Only a mark that is never part of a number can vouch for a cell like 1 234,5.
        counts = is_figure if dialect.delimiter == ";" and size > 1 else _PLAIN_NUMBER.fullmatch
        numbers = sum(bool(counts(cell)) for cells in even for cell in cells)
        words = sum(map(is_word, even[-1])) if even else 0
        regular = size > 1 + bar and len(even) == len(rows)
        if regular and dialect.delimiter in "\t;" and (numbers or len(rows) > 1):
            return dialect  # spaces would cut its labels apart, and commas its numbers
        if dialect.delimiter == SPACES and any(c[-1:] in ",;" for row in even for c in row):
            numbers = 0
        scores[dialect] = (numbers, size > 1 and len(even), -words)
    return max(scores, key=scores.__getitem__, default=dialects[0])
