"""Where the title ends, whether there is a header, and which columns there are.

To take a faulty row of data for a title or a header would lose it silently, and to take a header
for data would invent one. So wherever a line could be either, this stops and asks.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from nbtensor.data.tables.cells import is_figure, is_missing, is_word
from nbtensor.data.tables.dialect import SPACES, Dialect, Row, usual_size
from nbtensor.data.tables.text import TableError, fault

_TYPING_ROWS = 40
# In the place of a number: one with a slip, a spreadsheet's error, or a sign for "no value".
_SPOILT = re.compile(r"[-+.]?\d|#[A-Z/0]+[!?]|([-\u2013\u2014.]+|None|NA|NaN|nan)$")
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
    has_header: bool
    size: int  # cells in a row, with the empty ones at its end
    bar: int | None

    @property
    def width(self) -> int:
        return len(self.names)

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows if len(row.cells) == self.size]

    def fault(self, line: int, column: int, cause: str) -> TableError:
        return fault(line, cause, column, self.names[column])


def _reach(cells: list[str]) -> int:
    """How many cells there are without the empty ones at the end."""
    return next((len(cells) - back for back, cell in enumerate(cells[::-1]) if cell), 0)


def find_layout(rows: list[Row], dialect: Dialect, header: bool | None, wanted: set[str]) -> Layout:
    """`wanted` holds the column names that the caller used, in lower case."""
    if not rows:
        raise fault(1, "the file is empty. Check how it was saved.")
    size = usual_size(rows[-_TYPING_ROWS:])
    if not size:
        raise fault(
            rows[-1].line,
            f"there is no row of numbers down to this line, {rows[-1].cells[0]!r:.60}. If the "
            "table starts later, pass skip_lines=; if cells are cut wrongly, pass delimiter=.",
        )
    even = [row for row in rows if len(row.cells) == size]
    typical = [row for row in even[-_TYPING_ROWS:] if any(map(is_figure, row.cells))]
    numeric = [
        column
        for column, cells in enumerate(zip(*(row.cells for row in typical), strict=True))
        if sum(map(is_figure, cells)) >= max(1, sum(map(is_word, cells)))
    ]
    start = _first_data(rows, size, numeric)
    width = max(_reach(row.cells) for row in rows[start:] if len(row.cells) == size)
    finder = _HeaderFinder(rows, dialect, size, width, numeric, wanted)
    head, start = finder.find(start, header)
    if start == len(rows):
        raise fault(rows[-1].line, "the header has no rows below it. Check how the file was saved.")
    names = finder.names(head) if head else []
    names = names[: _reach(names)] + [""] * (width - _reach(names))
    bars = Counter(row.bar for row in rows[start:] if row.bar is not None)
    return Layout(
        rows[start:], names, bool(head), size, max(bars, key=bars.__getitem__, default=None)
    )


def _first_data(rows: list[Row], size: int, numeric: list[int]) -> int:
    def counts(row: Row) -> tuple[int, int]:
        cells = [row.cells[column] for column in numeric if column < len(row.cells)]
        return sum(map(is_figure, cells)), sum(map(is_word, cells))

    def is_sound(row: Row) -> bool:
        figures, words = counts(row)
        return not words and 2 * figures > len(numeric)

    even = [place for place, row in enumerate(rows) if len(row.cells) == size]
    start = next((place for place in even if is_sound(rows[place])), None)
    if start is None:
        start = next(place for place in even if any(map(is_figure, rows[place].cells)))
    while start:  # rows that are sparse, short or long are data too, and will be checked as such
        figures, words = counts(rows[start - 1])
        if words or not (figures or len(rows[start - 1].cells) == size):
            break
        start -= 1
    return start


@dataclass(frozen=True)
class _HeaderFinder:
    rows: list[Row]
    dialect: Dialect
    size: int
    width: int
    numeric: list[int]
    wanted: set[str]

    def find(self, start: int, header: bool | None) -> tuple[Row | None, int]:
        """The header, and the place of the first row of data."""
        rows = self.rows
        headers = [p for p, row in enumerate(rows[:start]) if self._could_be_header(row)]
        if headers and header is not False and self._is_title(rows[start - 1]):
            start = headers[-1] + 1  # what stands below a header is no title
        if header is False:
            while start and not self._is_title(rows[start - 1]):
                start -= 1
            return None, start
        if start and not self._is_title(above := rows[start - 1]):
            if header and self._is_crowned(start - 1) and not self._is_named(above):
                return rows[start - 2], start - 1
            if header and not self._fits(above):
                self._refuse_size(above)
            if header or self._is_header(start - 1):
                return above, start
        if header or self._is_named(rows[start]):
            return rows[start], start + 1
        self._check_first_row(rows[start], rows[start + 1 :])
        for title in rows[:start]:
            self._check_title(title, rows[start:])
        return None, start

    def names(self, row: Row) -> list[str]:
        first, *rest = row.cells
        if first == "#" and _reach(rest) == self.width:  # as np.savetxt writes a header
            return rest
        return [first.removeprefix("# "), *rest]

    def _fits(self, row: Row) -> bool:
        names = self.names(row)
        return len(names) >= self.width and _reach(names) <= self.size

    def _could_be_header(self, row: Row) -> bool:
        comment = row.cells[0].startswith("#")
        return self._fits(row) and not self._is_title(row) and not comment

    def _is_named(self, row: Row) -> bool:
        return any(is_word(name) and name.lower() in self.wanted for name in self.names(row))

    def _is_title(self, row: Row) -> bool:
        if self.dialect.delimiter != SPACES:
            return self.width > 1 and _reach(row.cells) == 1
        # R leaves out the name of its column of row names.
        one_short = len(row.cells) == self.width - 1 > 1 and not row.cells[0].startswith("#")
        return not self._fits(row) and not one_short

    def _is_crowned(self, place: int) -> bool:
        """Whether the line right above this one could be the header too."""
        if not place or self.width == 1 or (top := self.rows[place - 1]).cells[0].startswith("#"):
            return False
        filled = sum(map(bool, top.cells))
        near = top.line + 1 == self.rows[place].line or self.dialect.delimiter != SPACES
        return near and self._fits(top) and filled >= max(2, self.width - 1)

    def _is_header(self, place: int) -> bool:
        row = self.rows[place]
        if not self._fits(row):
            self._refuse_size(row)
        if self._is_named(row):
            return True
        names = self.names(row)
        column = next((c for c in self.numeric if is_word(names[c])), 0)
        below = [other.cells for other in self.rows[place + 1 :] if len(other.cells) == self.size]
        if self._is_crowned(place):
            raise fault(
                row.line,
                f"{names[column]!r:.60} is not a number, and line {self.rows[place - 1].line} "
                f"looks like a header already. Correct it, or pass skip_lines=[{row.line}] for a "
                "row of units, or skip the upper line.",
                column,
            )
        mixed = any(is_figure(names[c]) for c in self.numeric)
        spoilt = all(_SPOILT.match(names[c]) for c in self.numeric)
        repeats = any(
            is_word(name) and any(cells[c] == name and cells != row.cells for cells in below)
            for c, name in enumerate(names[: self.size])
            if c not in self.numeric
        )
        if mixed or spoilt or repeats:
            raise fault(
                row.line,
                f"{names[column]!r:.60} is not a number, but the line otherwise looks like data. "
                f"Correct it, or pass header=True for column names or skip_lines={row.line} for a "
                "title.",
                column,
            )
        return True

    def _refuse_size(self, row: Row) -> None:
        count = _reach(self.names(row))
        raise fault(
            row.line,
            f"there are {count} names, but the rows below have {self.width} cells. Name every "
            f"column and quote numbers that hold the delimiter, or pass skip_lines={row.line}.",
            min(count, self.width),
        )

    def _check_title(self, title: Row, below: list[Row]) -> None:
        text = " ".join(title.cells).strip()
        words = re.split(r"[\s,;|]+", text)
        figures = sum(map(is_figure, words))
        crowded = figures >= max(2, min(len(self.numeric), len(words) // 2 + 1))
        if (crowded or re.match(r"[-+]?\d*[.,]\d", text)) and not text.startswith("#"):
            raise fault(
                title.line,
                f"{text!r:.60} does not fit the {self.width} columns below it. Correct it, or "
                f"pass skip_lines={title.line} if it is a title.",
                0,
            )
        mark = self.dialect.delimiter
        pairs = mark in _ONE_NUMBER and self.size == 2 and not self.dialect.bar
        if pairs and title.line + 1 == below[0].line:
            numbers = [mark.join(row.cells) for row in below]
            ways = _ONE_NUMBER[mark]
            fitting = [w for w in ways if all(re.fullmatch(ways[w], n) for n in numbers)]
            if fitting:
                raise fault(
                    below[0].line,
                    f"{numbers[0]!r} may be two numbers, or one in the column {text!r:.40}. Pass "
                    f"header=False for two, or {' or '.join(fitting)} for one.",
                    0,
                )

    def _check_first_row(self, row: Row, below: list[Row]) -> None:
        """A header can be made of numbers: pandas' 0, 1, 2, years, or wavelengths and a word."""
        others = [other.cells for other in below if len(other.cells) == len(row.cells)]
        if not others:
            return
        cells = [cell for cell in row.cells if is_figure(cell)]
        count = len(cells)
        counts = count > 0 and cells == [str(number) for number in range(count)]
        goes_on = others[0][:count] == [str(count + number) for number in range(count)]
        fractions = any(all(re.search(r"[.,]\d", o[c]) for o in others) for c in self.numeric)
        whole = any(other[c].lstrip("-").isdigit() for other in others for c in self.numeric[-2:-1])
        unlike = count > 2 or (count > 1 and not whole) or (fractions and count == len(row.cells))
        suspect = 0 if counts and not goes_on and unlike else None
        if len(cells) > 2 and all(map(str.isdecimal, cells)) and not whole:
            steps = {int(after) - int(before) for before, after in pairwise(cells)}
            if len(steps) == 1 and min(steps) > 0 and (len(cells) > 4 or len(cells[0]) > 2):
                suspect = 0
        for column, cell in enumerate(row.cells):
            if column not in self.numeric and not is_missing(cell) and len(others) >= 10:
                labels = Counter(other[column] for other in others)
                if cell not in labels and min(labels.values()) > 2:
                    suspect = column
        if suspect is not None:
            raise fault(
                row.line,
                f"the line starts {', '.join(row.cells[:4]):.60}, and may be data or the names of "
                "the columns. Pass header=True or header=False.",
                suspect,
            )
