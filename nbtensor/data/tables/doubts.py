"""Files that can be read without a fault, but would then give other numbers than were meant."""

import re
from itertools import islice

from nbtensor.data.tables.columns import Roles
from nbtensor.data.tables.dialect import Dialect
from nbtensor.data.tables.layout import Layout
from nbtensor.data.tables.text import Text, fault

_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average", "all"}
_LAST_LINES = 8
_SPACED_DECIMALS = re.compile(rb"-?\d+(,\d+)?(, +-?\d+(,\d+)?)+")


def refuse_summary(text: Text, dialect: Dialect, layout: Layout) -> None:
    """A row of totals near the end would pass for a sample, if its name stands among the labels."""
    body, first = text.content, text.offset(layout.rows[0].line)
    end = len(body)
    while end > first and body[end - 1] in b'\r\n \t,;"':
        end -= 1
    start = end
    for _ in range(_LAST_LINES):
        start = max(body.rfind(b"\n", first, start), first)
    for row in dialect.rows(body[start:end], strict=False):
        for column, cell in enumerate(row.cells[: layout.width]):
            if cell.lower().rstrip(":") not in _SUMMARIES:
                continue
            word = re.compile(re.escape(cell.encode()) + rb"(?! ?[A-Za-z])")
            if len([*islice(word.finditer(body, first), 2)]) < 2:
                line = row.line + body.count(b"\n", 0, start)
                cause = f"{cell!r} seems to sum up the table. Pass skip_lines=[{line}]"
                raise layout.fault(line, column, f"{cause}, or classes= if it is a label.")


def refuse_false_delimiters(sample: bytes, layout: Layout) -> None:
    """In `1,5, 2,25` only the commas before a space seem to part the cells."""
    lines = sample.split(b"\n")
    rows = [lines[row.line - 1].strip() for row in layout.rows]
    if all(map(_SPACED_DECIMALS.fullmatch, rows)) and re.search(rb",\d", rows[0]):
        raise fault(
            layout.rows[0].line,
            f"{rows[0].decode()!r:.60} seems to have commas both in and between its numbers. Save "
            "it with semicolons between them, or pass delimiter=',' if every comma ends a cell.",
            0,
        )


def refuse_false_decimals(layout: Layout, roles: Roles) -> None:
    """For a table that seems to have decimal commas: they may part cells that were not cut."""
    for column in roles.numbers:
        uncut = layout.width == 1 and "," in layout.names[column]
        if uncut or (column == layout.bar and set(layout.cells(column)) == {"0,1", "1,0"}):
            raise layout.fault(
                layout.rows[0].line,
                column,
                f"{layout.cells(column)[0]!r:.60} may be two numbers or one. For two, save the "
                "table with one delimiter throughout and no quotes. For one, pass decimal=','.",
            )
