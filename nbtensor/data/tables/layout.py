"""How a table is laid out in text: what parts its cells, where the title ends, and the header.

To take a faulty row of data for a title or a header would lose it silently, and to take a header
for data would invent one. So wherever a line could be either, this stops and asks.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

from nbtensor.data.tables.cells import TableError, fault, is_figure, is_missing, is_word, plain
from nbtensor.data.tables.sources import Block

SPACES = " "  # stands for any run of spaces and tabs
BAR = "|"

_SAMPLE_LINES, _SAMPLE_LENGTH, _FEWEST_LINES = 200, 1 << 15, 5
_SCORED_LINES, _SCORED_CELLS = 20, 30
_TYPING_ROWS, _TYPING_COLUMNS = 40, 60
_PLAIN_NUMBER = re.compile(r"[-+−]?([\d.,]*\d\.?)([eE][-+]?\d+)?")
_BAR_BEFORE_TARGETS = re.compile(r"[^|a-df-zA-DF-Z]*\|[\s,;]*[-+.\d][^|]*|[^|]*\d[\s,;]+\|[^|]*")
_QUOTED_BAR = re.compile(rb'"([-+.\w ]*\|[-+.\w ]*)"')  # a spreadsheet took 3 | 0 for one cell
# In the place of a number: one with a typo, or a sign for "no value".
_SPOILT = re.compile(r"[-+.]?\d|#[A-Z/0]+[!?]|([-\u2013\u2014.]+|None|NA|NaN|nan)$")
_COUNTS_AROUND_BAR = re.compile(r"\d+ \D+ \d+ \D+")  # 112 inputs | 2 outputs
_SPACED_DECIMALS = re.compile(r"-?\d+(,\d+)?(, +-?\d+(,\d+)?)+")
# For each delimiter that a number can hold: the options that read it as one, and its form then.
_ONE_NUMBER = {
    ",": {
        "decimal=','": r"-?\d+(,\d+)?",
        "delimiter=';' with thousands=','": r"-?\d{1,3}(,\d{3})*(\.\d+)?",
    },
    SPACES: {"delimiter=';' with thousands=' '": r"-?\d{1,3}( \d{3})*([.,]\d+)?"},
}


class Row(NamedTuple):
    line: int
    cells: list[str]
    bar: int | None  # how many cells stand before the bar


class Dialect(NamedTuple):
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


def _sample(content: bytes) -> bytes:
    """The first lines, from which the dialect and the layout are worked out."""
    end = long_lines = 0
    for line in islice(re.finditer(rb"\S.*", content), _SAMPLE_LINES):
        end, long_lines = line.end(), long_lines + (line.end() - line.start() > 1000)
        if end > _SAMPLE_LENGTH and long_lines >= _FEWEST_LINES:
            break
    return content[:end]


def _usual_size(rows: list[Row]) -> int:
    """How many cells most rows have, and above all those with numbers. A header settles a tie."""
    votes: Counter[int] = Counter()
    for row in rows:
        figures = sum(map(is_figure, row.cells[:_SCORED_CELLS]))
        votes[len(row.cells)] += 2 + 3 * min(figures, 3) - (len(row.cells) == 1)
    return max(votes, key=votes.__getitem__, default=0)


def _find_dialect(sample: bytes, delimiter: str | None, decimal: str | None) -> Dialect:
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
        size = _usual_size(rows)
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


def _reach(cells: list[str]) -> int:
    """How many cells there are without the empty ones at the end."""
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell), 0)


def _names(row: Row, width: int) -> list[str]:
    first, *rest = row.cells
    if first == "#" and _reach(rest) == width:  # as np.savetxt writes a header
        return rest
    return [first.removeprefix("# "), *rest]


class TextLayout:
    """What the first lines show. `wanted` holds the names that the caller used, made `plain`."""

    def __init__(
        self,
        block: Block,
        wanted: set[str],
        header: bool | None,
        delimiter: str | None,
        decimal: str | None,
    ) -> None:
        sample, self.wanted = _sample(block.content), wanted
        self.dialect = _find_dialect(sample, delimiter, decimal)
        self.padded = f"{self.dialect.delimiter} ".encode() in sample
        self.rows = rows = [
            row
            for row in self.dialect.rows(sample, block.lines.start, strict=False)
            if row.bar is None or not _COUNTS_AROUND_BAR.fullmatch(" ".join(row.cells))
        ]
        if not rows:
            raise fault(1, "the file is empty. Check how it was saved.")
        self.size = size = _usual_size(rows[-_TYPING_ROWS:])  # with the empty cells at the end
        # Of a wide table, only the ends are examined.
        self.columns = [c for c in range(size) if min(c, size - c) < _TYPING_COLUMNS / 2]
        self.numeric = self._numeric_columns()
        start = self._first_data()
        self.width = max(_reach(row.cells) for row in rows[start:] if len(row.cells) == size)
        head, start = self._find_header(start, header)
        if not (data := rows[start:]):
            raise fault(
                rows[-1].line, "the header has no rows below it. Check how the file was saved."
            )
        names = _names(head, self.width) if head else []
        self.names = names[: _reach(names)] + [""] * (self.width - _reach(names))
        bars = Counter(row.bar for row in data if row.bar is not None)
        self.data, self.bar = data, max(bars, key=bars.__getitem__, default=None)
        if delimiter is None and self.dialect.delimiter == ",":
            self._check_commas(dict(enumerate(sample.decode().split("\n"), block.lines.start)))

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.data if len(row.cells) == self.size]

    def _numeric_columns(self) -> list[int]:
        even = [row.cells for row in self.rows if len(row.cells) == self.size][-_TYPING_ROWS:]
        typical = [cells for cells in even if any(is_figure(cells[c]) for c in self.columns)]
        numeric = []
        for column in self.columns:
            figures, words = _count([cells[column] for cells in typical])
            # Two words may be a header and a typo; more are codes.
            if words <= 2 and figures >= max(1, words, len(typical) // 10):
                numeric.append(column)
        return numeric

    def _first_data(self) -> int:
        """The first row that has numbers where most rows do. In a table of words, the first."""
        rows = self.rows
        even = [place for place, row in enumerate(rows) if len(row.cells) == self.size]
        if not self.numeric:
            most = max(sum(map(bool, rows[place].cells)) for place in even)
            return next(place for place in even if 2 * sum(map(bool, rows[place].cells)) > most)

        def count(cells: list[str]) -> tuple[int, int]:
            return _count([cells[column] for column in self.numeric if column < len(cells)])

        def rank(place: int) -> tuple[bool, bool]:
            figures, words = count(rows[place].cells)
            return not words and 2 * figures > len(self.numeric), figures > 0

        start = max(even, key=rank)
        while start:  # rows that are sparse, short or long are data too, and are checked as such
            above = rows[start - 1].cells
            figures, words = count(above)
            if words or not (figures or (len(above) == self.size and _reach(above) > 1)):
                break
            start -= 1
        return start

    def _find_header(self, start: int, header: bool | None) -> tuple[Row | None, int]:
        """The header, and the place of the first row of data."""
        rows = self.rows
        if header is False:
            while start and not self._is_title(rows[start - 1]):
                start -= 1
            return None, start
        above = [place for place in range(start) if self._could_be_header(rows[place])]
        named = [place for place in above if self._is_named(rows[place])]
        full = [place for place in above if self._is_full(rows[place])]
        if named or (header and full):  # whatever stands below it is data, or a fault
            place = (named or full)[0]
            return rows[place], place + 1
        if above and self._is_title(rows[start - 1]):
            start = above[-1] + 1  # what stands below a header is no title
        if start and not self._is_title(head := rows[start - 1]):
            self._check_size(head)
            if not (header or self._is_named(head)):
                self._check_header(start - 1, full)
            return head, start
        if header or self._is_named(rows[start]) or self._names_words(start):
            return rows[start], start + 1
        self._check_first_row(rows[start], rows[start + 1 :])
        for title in rows[:start]:
            self._check_title(title)
        self._check_lone_column(start)
        return None, start

    def _fits(self, row: Row) -> bool:
        names = _names(row, self.width)
        return len(names) >= self.width and _reach(names) <= self.size

    def _could_be_header(self, row: Row) -> bool:
        comment = row.cells[0].startswith("# ") or row.cells[0] == "#" != self.dialect.delimiter
        return self._fits(row) and not self._is_title(row) and not comment

    def _is_full(self, row: Row) -> bool:
        """Whether it is as filled as a header. Words between spaces may be a title by chance."""
        apart = self.dialect.delimiter == SPACES and all(r.line != row.line + 1 for r in self.rows)
        return sum(map(bool, row.cells)) >= max(2, self.width - 1) and not apart

    def _is_named(self, row: Row) -> bool:
        """Whether it has a name that the caller used, or is a word and a run of years."""
        years = [int(cell) for cell in row.cells[:_TYPING_COLUMNS] if cell.isdecimal()]
        if len(years) > 2 and is_word(row.cells[0]) and 1700 < years[0] < 2100:
            return years == [*range(years[0], years[0] + len(years))] or self._is_wanted(row)
        return self._is_wanted(row)

    def _is_wanted(self, row: Row) -> bool:
        found = self.wanted.intersection(map(plain, _names(row, self.width))) if self.wanted else ()
        return any(map(is_word, found)) or 2 * len(found) > len(self.wanted) > 2

    def _is_title(self, row: Row) -> bool:
        if self.dialect.delimiter != SPACES:
            return self.width > 1 and _reach(row.cells) == 1
        # R leaves out the name of its column of row names.
        one_short = len(row.cells) == self.width - 1 > 1 and not row.cells[0].startswith("#")
        return not self._fits(row) and not one_short

    def _recurring(self, place: int) -> list[bool]:
        """For each column of categories, whether the word in this row comes again below."""
        head, *below = (row.cells for row in self.rows[place:] if len(row.cells) == self.size)
        found = []
        for column in {*self.columns} - {*self.numeric}:
            counts = Counter(cells[column] for cells in below if cells != head)
            if is_word(head[column]) and (
                head[column] in counts or len(below) >= 3 * len(counts) > 0
            ):
                found.append(head[column] in counts)
        return found

    def _names_words(self, place: int) -> bool:
        """Whether the first row of a table with no numbers is its header."""
        row = self.rows[place]
        if self.numeric or any(recurring := self._recurring(place)):
            return False
        if len(recurring) < 2 and row is not self.rows[-1]:
            self._ask_about_header(row, 0)
        return True

    def _check_header(self, place: int, full: list[int]) -> None:
        row, names = self.rows[place], _names(self.rows[place], self.width)
        column = next((c for c in self.numeric if is_word(names[c])), 0)
        cause = f"{names[column]!r:.60} is not a number"
        if upper := [other for other in full if other < place]:
            cause += (
                f", and line {self.rows[upper[0]].line} looks like a header already. Correct it, "
                f"or pass skip_lines=[{row.line}] for a row of units, or skip the upper line."
            )
            raise fault(row.line, cause, column)
        cells = [names[column] for column in self.numeric]
        repeats = len(row.cells) == self.size and any(self._recurring(place))
        if repeats or any(map(is_figure, cells)) or (cells and all(map(_SPOILT.match, cells))):
            cause += (
                ", but the line otherwise looks like data. Correct it, or pass header=True for "
                f"column names or skip_lines={row.line} for a title."
            )
            raise fault(row.line, cause, column)

    def _check_size(self, row: Row) -> None:
        if not self._fits(row):
            count = _reach(_names(row, self.width))
            raise fault(
                row.line,
                f"there are {count} names, but the rows below have {self.width} cells. Name every "
                f"column and quote numbers that hold the delimiter, or pass skip_lines={row.line}.",
                min(count, self.width),
            )

    def _check_title(self, title: Row) -> None:
        text = " ".join(title.cells).strip()
        words = re.split(r"[\s,;|]+", text)
        crowded = sum(map(is_figure, words)) >= max(2, min(len(self.numeric), len(words) // 2 + 1))
        if (crowded or re.match(r"[-+]?\d*[.,]\d", text)) and not text.startswith("#"):
            raise fault(
                title.line,
                f"{text!r:.60} does not fit the {self.width} columns below it. Correct it, or "
                f"pass skip_lines={title.line} if it is a title.",
                0,
            )

    def _check_lone_column(self, start: int) -> None:
        """A title right above two columns may be the header of one, with numbers such as 1,5."""
        mark, below = self.dialect.delimiter, self.rows[start:]
        if start and self.rows[start - 1].line + 1 == below[0].line and self.size == 2:
            numbers = [mark.join(row.cells) for row in below if row.bar is None]
            for way, form in _ONE_NUMBER.get(mark, {}).items():
                if numbers and all(re.fullmatch(form, number) for number in numbers):
                    raise _two_or_one(below[0], numbers[0], 0, "pass header=False", way)

    def _check_first_row(self, row: Row, below: list[Row]) -> None:
        """A header can be made of numbers: pandas' 0, 1, 2, years, or wavelengths and a word."""
        others = [other.cells for other in below if len(other.cells) == len(row.cells) == self.size]
        if not others:
            return
        cells = [row.cells[column] for column in self.numeric if is_figure(row.cells[column])]
        count, later = len(cells), [[other[c] for c in self.numeric] for other in others[:20]]
        counts = count > 0 and cells == [str(number) for number in self.columns[:count]]
        goes_on = later[0][:count] == [str(count + number) for number in range(count)]
        fractions = any(all(re.search(r"[.,]\d", c) for c in cs) for cs in zip(*later, strict=True))
        whole = any(cell.lstrip("-").isdigit() for other in later for cell in other[-2:-1])
        small = len(later) < 3 or any({"0", "1"} & {*other} for other in later)
        unlike = (
            count > 2 or (count > 1 and not (whole and small)) or (fractions and count == self.size)
        )
        years = count > 2 and not whole and all(map(str.isdecimal, cells))
        ordered = _is_ordered(cells) and (years or (count > 7 and not any(map(_is_ordered, later))))
        if ordered or (counts and not goes_on and unlike):
            self._ask_about_header(row, 0)
        recurring = self._recurring(self.rows.index(row))
        if recurring and not any(recurring) and len(others) >= 10 and self.numeric:
            words = (c for c in self.columns if c not in self.numeric and is_word(row.cells[c]))
            self._ask_about_header(row, next(words))

    def _check_commas(self, lines: dict[int, str]) -> None:
        """In `1,5, 2,25` only the commas before a space seem to part the cells."""
        rows = [lines[row.line].strip() for row in self.data]
        if all(map(_SPACED_DECIMALS.fullmatch, rows)) and re.search(r",\d", rows[0]):
            cause = (
                "seems to have commas both in and between its numbers. Save it with semicolons "
                "between them, or pass delimiter=',' if every comma ends a cell."
            )
            raise fault(self.data[0].line, f"{rows[0]!r:.60} {cause}", 0)

    def check_pairs(self) -> None:
        """1,5 above 2,25 or 3,07 is more likely one column than two."""
        pairs = [self.dialect.delimiter.join(row.cells) for row in self.data]
        if not any(self.names) and all(re.fullmatch(r"-?\d+,\d+", pair) for pair in pairs):
            halves = len(pairs) > 1 and all(pair.endswith("5") for pair in pairs)
            if halves or any(re.search(r",0\d", pair) for pair in pairs):
                raise _two_or_one(self.data[0], pairs[0], 0, "pass header=False", "decimal=','")

    def check_decimal_commas(self) -> None:
        """What seem to be decimal commas may part cells that were not cut."""
        column = self.bar or 0
        cells, uncut = self.cells(column), len(self.names) == 1 and "," in self.names[0]
        if uncut or (self.bar and set(cells) == {"0,1", "1,0"}):
            for_two = "save the table with one delimiter throughout and no quotes"
            raise _two_or_one(self.data[0], cells[0], column, for_two, "decimal=','")

    def _ask_about_header(self, row: Row, column: int) -> None:
        raise fault(
            row.line,
            f"the line starts {', '.join(row.cells[:4]):.60}, and may be data or the names of the "
            "columns. Pass header=True or header=False.",
            column,
        )


def _two_or_one(row: Row, text: str, column: int, for_two: str, for_one: str) -> TableError:
    cause = f"may be two numbers or one. For two, {for_two}. For one, pass {for_one}."
    return fault(row.line, f"{text!r:.60} {cause}", column)


def _count(cells: list[str]) -> tuple[int, int]:
    """How many of these are figures, and how many are words."""
    return sum(map(is_figure, cells)), sum(map(is_word, cells))


def _is_ordered(cells: list[str]) -> bool:
    """Whether these numbers only rise, or only fall."""
    try:
        values = [float(cell.replace(",", ".")) for cell in cells if not is_missing(cell)]
    except ValueError:
        return False
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))
