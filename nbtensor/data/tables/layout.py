"""Where the title ends, whether there is a header, and which columns there are.

To take a faulty row of data for a title or a header would lose it silently, and to take a header
for data would invent one. So wherever a line could be either, this stops and asks.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from nbtensor.data.tables.cells import is_figure, is_missing, is_word, plain
from nbtensor.data.tables.dialect import SPACES, Dialect, Row, usual_size
from nbtensor.data.tables.text import fault

_TYPING_ROWS, _TYPING_COLUMNS = 40, 60
# In the place of a number: one with a slip, or a sign for "no value".
_SPOILT = re.compile(r"[-+.]?\d|#[A-Z/0]+[!?]|([-\u2013\u2014.]+|None|NA|NaN|nan)$")
_COUNTS_AROUND_BAR = re.compile(r"\d+ \D+ \d+ \D+")  # 112 inputs | 2 outputs
# For each delimiter that a number can hold: the options that read it as one, and its form then.
_ONE_NUMBER = {
    ",": {
        "decimal=','": r"-?\d+(,\d+)?",
        "delimiter=';' with thousands=','": r"-?\d{1,3}(,\d{3})*(\.\d+)?",
    },
    SPACES: {"delimiter=';' with thousands=' '": r"-?\d{1,3}( \d{3})*([.,]\d+)?"},
}


@dataclass(frozen=True)
class Layout:
    rows: list[Row]  # the first rows of data
    names: list[str]  # one for each column; "" where there is none
    size: int  # cells in a row, with the empty ones at its end
    bar: int | None
    examined: list[int]  # the columns that were looked at: all, or the ends of a wide table

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows if len(row.cells) == self.size]


def _reach(cells: list[str]) -> int:
    """How many cells there are without the empty ones at the end."""
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell), 0)


def _names(row: Row, width: int) -> list[str]:
    first, *rest = row.cells
    if first == "#" and _reach(rest) == width:  # as np.savetxt writes a header
        return rest
    return [first.removeprefix("# "), *rest]


def find_layout(rows: list[Row], dialect: Dialect, header: bool | None, wanted: set[str]) -> Layout:
    """`wanted` holds the column names that the caller used, made `plain`."""
    rows = [r for r in rows if r.bar is None or not _COUNTS_AROUND_BAR.fullmatch(" ".join(r.cells))]
    if not rows:
        raise fault(1, "the file is empty. Check how it was saved.")
    finder = _HeaderFinder(rows, dialect, wanted)
    head, start = finder.find(header)
    if start == len(rows):
        raise fault(rows[-1].line, "the header has no rows below it. Check how the file was saved.")
    names = _names(head, finder.width) if head else []
    names = names[: _reach(names)] + [""] * (finder.width - _reach(names))
    bars = Counter(row.bar for row in rows[start:] if row.bar is not None)
    bar = max(bars, key=bars.__getitem__, default=None)
    return Layout(
        rows[start:], names, finder.size, bar, [c for c in finder.columns if c < len(names)]
    )


class _HeaderFinder:
    def __init__(self, rows: list[Row], dialect: Dialect, wanted: set[str]) -> None:
        self.rows, self.dialect, self.wanted = rows, dialect, wanted
        self.size = size = usual_size(rows[-_TYPING_ROWS:])
        self.columns = [c for c in range(size) if min(c, size - c) < _TYPING_COLUMNS / 2]
        even = [row.cells for row in rows if len(row.cells) == size]
        typical = [cells for cells in even[-_TYPING_ROWS:] if self._count(cells, self.columns)[0]]
        self.numeric = []
        for column in self.columns:
            cells = [row[column] for row in typical]
            words = sum(map(is_word, cells))  # two may be a header and a slip; more are codes
            if words <= 2 and sum(map(is_figure, cells)) >= max(1, words, len(typical) // 10):
                self.numeric.append(column)
        self.start = self._first_data()
        self.width = max(_reach(row.cells) for row in rows[self.start :] if len(row.cells) == size)

    @staticmethod
    def _count(cells: list[str], columns: list[int]) -> tuple[int, int]:
        """How many of these are figures, and how many are words."""
        cells = [cells[column] for column in columns if column < len(cells)]
        return sum(map(is_figure, cells)), sum(map(is_word, cells))

    def _first_data(self) -> int:
        """The first row that has numbers where most rows do. In a table of words, the first."""
        rows = self.rows
        even = [place for place, row in enumerate(rows) if len(row.cells) == self.size]
        if not self.numeric:
            most = max(sum(map(bool, rows[place].cells)) for place in even)
            return next(place for place in even if 2 * sum(map(bool, rows[place].cells)) > most)

        def rank(place: int) -> tuple[bool, bool]:
            figures, words = self._count(rows[place].cells, self.numeric)
            return not words and 2 * figures > len(self.numeric), figures > 0

        start = max(even, key=rank)
        while start:  # rows that are sparse, short or long are data too, and are checked as such
            above = rows[start - 1].cells
            figures, words = self._count(above, self.numeric)
            if words or not (figures or (len(above) == self.size and _reach(above) > 1)):
                break
            start -= 1
        return start

    def find(self, header: bool | None) -> tuple[Row | None, int]:
        """The header, and the place of the first row of data."""
        rows, start = self.rows, self.start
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
                    ways = f"Pass header=False for two, or {way} for one."
                    raise fault(
                        below[0].line, f"{numbers[0]!r} may be two numbers or one. {ways}", 0
                    )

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

    def _ask_about_header(self, row: Row, column: int) -> None:
        raise fault(
            row.line,
            f"the line starts {', '.join(row.cells[:4]):.60}, and may be data or the names of the "
            "columns. Pass header=True or header=False.",
            column,
        )


def _is_ordered(cells: list[str]) -> bool:
    """Whether these numbers only rise, or only fall."""
    try:
        values = [float(cell.replace(",", ".")) for cell in cells if not is_missing(cell)]
    except ValueError:
        return False
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))
