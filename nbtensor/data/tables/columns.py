"""Which columns are features, which are targets, and how their numbers are spelled."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from nbtensor.data.tables.cells import Spelling, grouping_mark, is_figure, is_word
from nbtensor.data.tables.dialect import Dialect, Row
from nbtensor.data.tables.layout import Layout
from nbtensor.data.tables.text import Text
from nbtensor.graph.errors import DataError


@dataclass(frozen=True)
class Roles:
    features: list[int]
    targets: list[int]
    single: bool  # whether y has one value a row, not one row
    labels: int | None  # the target, if it is text
    blank: list[int]  # spacers: no name and no values

    @property
    def numbers(self) -> list[int]:
        return self.features + (self.targets if self.labels is None else [])


def as_list(choice: Any) -> list[Any]:
    if choice is None:
        return []
    return list(choice) if _is_list(choice) else [choice]


def _is_list(choice: Any) -> bool:
    return isinstance(choice, Collection) and not isinstance(choice, str)


def find_roles(layout: Layout, target: Any, features: Any, ignore: Any, has_classes: bool) -> Roles:
    targets = [_place(layout, choice, "target") for choice in as_list(target)]
    ignored = {_place(layout, choice, "ignore") for choice in as_list(ignore)}
    chosen = [_place(layout, choice, "features") for choice in as_list(features)]
    if len({*targets, *chosen} - ignored) < len(targets) + len(chosen):
        raise ValueError(
            f"target={target!r}, features={features!r} and ignore={ignore!r} name a column twice. "
            "Name each one once."
        )
    unnamed = [c for c, name in enumerate(layout.names) if not name and c not in targets + chosen]
    blank = [c for c in unnamed if c not in ignored and not any(layout.cells(c))]
    if layout.has_header and 0 in unnamed and 0 not in {*blank, *ignored} and features is None:
        if not _is_index(layout.cells(0)):
            raise layout.fault(
                layout.rows[0].line,
                0,
                "the column has no name, and may be an index or data. Pass ignore=0 for an index, "
                "or else name it or list it in features=.",
            )
        ignored.add(0)
    rest = [c for c in range(layout.width) if c not in {*targets, *ignored, *blank}]
    single = len(targets) == 1 and not _is_list(target)
    if target is None and layout.bar is not None:
        targets = [column for column in rest if column >= layout.bar]
        rest = [column for column in rest if column < layout.bar]
    if features is not None:
        rest, targets = chosen, [column for column in targets if column not in chosen]
    if not rest:
        raise DataError(
            f"The table has {layout.width} columns, and none is left for X. Check target= and "
            "ignore=, or pass delimiter= if the cells are cut wrongly."
        )
    cells = layout.cells(targets[0]) if len(targets) == 1 else []
    text = has_classes or sum(map(is_word, cells)) > sum(map(is_figure, cells))
    if has_classes and len(targets) != 1:
        raise ValueError(f"classes= needs one column of labels, but target is {target!r}.")
    return Roles(rest, targets, single or text, targets[0] if text else None, blank)


def _is_index(cells: list[str]) -> bool:
    """Whether these are row names, which pandas and R write under an empty name."""
    return len(set(cells)) == len(cells) and all(c.isdigit() or is_word(c) for c in cells)


def _place(layout: Layout, choice: Any, argument: str) -> int:
    names, width = layout.names, layout.width
    if isinstance(choice, int | np.integer) and not isinstance(choice, bool):
        if not -width <= choice < width:
            raise DataError(
                f"{argument} is {choice}, but the table has {width} columns. Count from 0 to "
                f"{width - 1}, or from -1 for the last."
            )
        return int(choice) % width
    if not isinstance(choice, str):
        raise TypeError(f"{argument} holds {choice!r}. Pass a name, a position or a list of them.")
    if not layout.has_header:
        raise DataError(
            f"{argument} is {choice!r}, but no header stands above line {layout.rows[0].line}. "
            f"Pass a position, such as {argument}=-1, or header=True if that line is the header."
        )
    places = [place for place, name in enumerate(names) if name == choice] or [
        place for place, name in enumerate(names) if plain(name) == plain(choice)
    ]
    if len(places) > 1:
        raise DataError(f"{choice!r} names the columns at {places}. Pass one of these positions.")
    if not places:
        offered = difflib.get_close_matches(choice, names) or names[:8] + names[8:][-2:]
        raise DataError(
            f"{argument} is {choice!r}, but no column has that name. Choose from the {width} that "
            f"there are, such as {offered!s:.300}."
        )
    return places[0]


def plain(name: str) -> str:
    """Without the differences that people overlook."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_spelling(
    layout: Layout,
    roles: Roles,
    dialect: Dialect,
    text: Text,
    decimal: str | None,
    thousands: str | None,
) -> Spelling:
    """The first number that can be read in one way only settles the decimal mark."""
    if decimal or thousands in (".", ","):
        return Spelling(decimal or ("," if thousands == "." else "."), thousands)
    # Behind a bar, 0,1 is two targets in the wrong dialect, and not a tenth.
    columns = [column for column in roles.numbers if layout.bar is None or column < layout.bar]
    doubt = None
    sample = (row for row in layout.rows if re.search("[.,]", "".join(row.cells)))
    for row in chain(sample, _rows_with_marks(text, dialect, layout.rows[0].line)):
        for column in columns:
            cell = row.cells[column] if column < len(row.cells) else ""
            marks = "" if cell.isdigit() else re.sub(r"[^.,]", "", cell)
            if not marks or not is_figure(cell) or marks.count(marks[-1]) > 1:
                continue
            # Only where commas are decimal marks do points separate thousands.
            if grouping_mark(cell) != marks or (marks == "." and dialect.delimiter != ";"):
                return Spelling(marks[-1], thousands)
            doubt = doubt or (row.line, column, cell, marks)
    if doubt:
        line, column, cell, mark = doubt
        raise layout.fault(
            line,
            column,
            f"{cell!r} may be {cell.replace(mark, '')} or about {cell.partition(mark)[0]}, and no "
            f"other number tells. Pass thousands={mark!r} or decimal={mark!r}.",
        )
    return Spelling(".", thousands)


def _rows_with_marks(text: Text, dialect: Dialect, first_line: int) -> Iterator[Row]:
    """The rows that may speak against the point as the decimal mark."""
    signs = {",": [b'"'], ";": [b",", b"."]}.get(dialect.delimiter, [b","])
    marked = re.compile(rb'"[-+\d.]*,\d' if dialect.delimiter == "," else rb"[.,]\d")
    start = text.offset(first_line)
    if any(text.content.find(sign, start) >= 0 for sign in signs):
        for number, line in enumerate(text.content[start:].split(b"\n"), first_line):
            if any(sign in line for sign in signs) and marked.search(line):
                yield from dialect.rows(line, number, strict=False)
