"""What each column is: a feature or a target, and numbers, dates, categories, an id or text."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.tables import dates
from nbtensor.data.tables.amounts import amount, usual_unit
from nbtensor.data.tables.cells import Cells, Words, is_missing, plain
from nbtensor.data.tables.encoding import Encoding
from nbtensor.graph.errors import DataError

_ID = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*)|.*[a-z0-9]I[dD]")
_ROW_NUMBER = re.compile(
    r"|#|(s\W*|row\W*)?(no|nr|num|number)\.?|index|row|unnamed: 0", re.IGNORECASE
)
_FEW = 10  # distinct numbers that may be levels, as in 0, 1, 2, 3+
_EXAMINED = 200  # distinct cells that tell whether a column is worth reading as dates


class Roles(NamedTuple):
    features: list[int]
    targets: list[int]
    single: bool  # whether y has one value a row, not one row
    categories: set[int]  # the columns that are categories whatever they hold
    classes: tuple[str, ...] | None
    chosen: bool = True  # whether the features were asked for, so that none is left out


def as_list(choice: Any) -> list[Any]:
    if choice is None:
        return []
    return list(choice) if _is_list(choice) else [choice]


def _is_list(choice: Any) -> bool:
    return isinstance(choice, Collection) and not isinstance(choice, str)


class ColumnNames:
    """Finds a column by its name, in any letter case, or by its position."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._alike: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            self._exact[name].append(place)
            self._alike[plain(name)].append(place)

    def matches(self, name: str) -> list[int]:
        return self._exact.get(name) or self._alike[plain(name)]

    def find(self, choices: Any, argument: str) -> list[int]:
        return [self._find(choice, argument) for choice in as_list(choices)]

    def _find(self, choice: Any, argument: str) -> int:
        names, width = self.names, len(self.names)
        if isinstance(choice, int | np.integer) and not isinstance(choice, bool):
            if not -width <= choice < width:
                raise DataError(
                    f"{argument} is {choice}, but the table has {width} columns. Count from 0 to "
                    f"{width - 1}, or from -1 for the last."
                )
            return int(choice) % width
        if not isinstance(choice, str):
            raise TypeError(f"{argument} holds {choice!r}. Pass a name, a position or a list.")
        if not any(names):
            raise DataError(
                f"{argument} is {choice!r}, but the table has no header. Pass a position, such as "
                "-1, or header=True if its first line is the header."
            )
        places = self.matches(choice)
        if len(places) > 1:
            raise DataError(
                f"{choice!r} names the columns at {places}. Pass one of these positions."
            )
        if not places:
            offered = difflib.get_close_matches(choice, names) or names[:8] + names[8:][-2:]
            raise DataError(
                f"{argument} is {choice!r}, but no column has that name. Choose from the {width} "
                f"that there are, such as {offered!s:.300}."
            )
        return places[0]


def find_roles(
    names: list[str], bar: int | None, choices: dict[str, Any], classes: Any, like: Encoding | None
) -> Roles:
    """`choices` are `target`, `features`, `ignore` and `categories`, as the caller gave them."""
    if like:
        return _roles_like(names, like, choices["target"])
    finder = ColumnNames(names)
    targets, chosen, ignored, categories = (finder.find(c, name) for name, c in choices.items())
    if len({*targets, *chosen} - {*ignored}) < len(targets) + len(chosen):
        given = ", ".join(f"{name}={choice!r}" for name, choice in [*choices.items()][:3])
        raise ValueError(f"{given} name a column twice. Name each one once.")
    taken = {*targets, *ignored, *chosen}
    rest = [column for column in range(len(names)) if column not in taken]
    if choices["target"] is None and bar is not None:
        targets, rest = [c for c in rest if c >= bar], [c for c in rest if c < bar]
    single = bool(targets) and choices["target"] is not None and not _is_list(choices["target"])
    named = choices["features"] is not None
    return Roles(chosen if named else rest, targets, single, {*categories}, classes, named)


def _roles_like(names: list[str], like: Encoding, target: Any) -> Roles:
    """The columns that `like` had: by name, or by position if either table has no header.

    `target` is None for the first table's, if it is there, and [] for none.
    """
    wanted = [column.position for column in like.features]
    targets = list(like.target_positions)
    if any(names) and any(like.names) and names != list(like.names):
        finder = ColumnNames(names)
        named = [like.names[place] or f"column {place + 1}" for place in wanted]
        wanted = finder.find(named, "A column of the first table")
        named = [like.names[place] for place in targets]
        targets = finder.find(named, "The target") if any(map(finder.matches, named)) else []
    elif len(names) == len(like.names) - len(targets):
        wanted, targets = [place - sum(t < place for t in targets) for place in wanted], []
    elif len(names) != len(like.names):
        raise DataError(
            f"It has {len(names)} columns, but the first table had {len(like.names)}, and without "
            "a header they are matched by position. Give it the same columns, with or without the "
            "target."
        )
    kinds = zip(wanted, like.features, strict=True)
    categories = {place for place, column in kinds if column.kind == "category"}
    targets = targets if target is None else ColumnNames(names).find(target, "target")
    return Roles(wanted, targets, like.single, categories, like.classes)


def kind_of(cells: Cells, place: int, roles: Roles, fills_gaps: bool) -> str:
    """Of a column that may be a feature. An "id", "text" or "empty" one is left out."""
    name, words = cells.names[place], cells.text.get(place)
    if place in roles.categories:
        kind = "category"
    elif cells.is_empty(place):
        return "number" if roles.chosen or (name and fills_gaps) else "empty"
    else:
        kind = _content(words) if words else "number"
    if roles.chosen:
        return "category" if kind == "text" else kind
    if not (place or name) and any(cells.names):
        return _index_kind(cells)
    if words and kind == "text":
        return "text" if _is_free_text(name, words) else "category"
    return "id" if kind == "number" and _is_id(name, cells.numbers[place]) else kind


def _content(words: Words) -> str:
    """One of "number", "date", "time" and "text". Numbers or dates with a typo are not text."""
    counts = words.sample()
    amounts = {cell: found for cell in counts if (found := amount(cell))}
    unit = usual_unit((found, counts[cell]) for cell, found in amounts.items())
    amounts = {cell: a for cell, a in amounts.items() if a.unit == unit or not a.has_letters}
    others = [cell for cell in counts if cell not in amounts and not (amounts and cell == "None")]
    if len(others) > len(amounts) and (kind := dates.kind_of(others[:_EXAMINED])):
        return kind
    odd, rows = sum(counts[cell] for cell in others), counts.total()
    if any(not found.digits.isdigit() for found in amounts.values()):
        is_text = 2 * odd > rows and len(others) > 2
    elif len(others) > 2:  # codes, such as 4004 among B/7 1001
        is_text = 10 * odd >= rows
    elif len(amounts) > 1 and not any(cell.strip("-–—.") for cell in others):
        is_text = False  # a dash may stand for 0 or for no value, but is no level
    else:  # levels, such as 3+ beside 0, 1 and 2
        is_text = len(amounts) <= _FEW and (2 * odd > rows or odd >= max(3, rows / 50))
    return "text" if is_text or (others and not amounts) else "number"


def _index_kind(cells: Cells) -> str:
    """For the first column, if it has no name: pandas and R write the rows' names so."""
    words, numbers = cells.text.get(0), cells.numbers[0]
    if words and words.rows.max() == 1:
        return "date" if _content(words) == "date" else "id"
    if not words and (numbers % 1 == 0).all() and len(np.unique(numbers)) == len(numbers):
        return "id"
    cause = "the column has no name, and may be an index or data"
    raise cells.fault(
        0, 0, f"{cause}. Pass ignore=0 for an index, or else name it or list it in features=."
    )


def _is_id(name: str, values: NDArray[np.float64]) -> bool:
    """Whether a column of numbers only tells the rows apart, by its name and its values."""
    if _ID.fullmatch(name):
        values = values[values == values]  # a gap, or a row entered twice, leaves it an id
        return bool((values % 1 == 0).all()) and len(np.unique(values)) > max(1, 0.9 * len(values))
    counts = bool(name and _ROW_NUMBER.fullmatch(name))
    return counts and len(values) > 2 and bool((np.abs(np.diff(np.sort(values))) == 1).all())


def _is_free_text(name: str, words: Words) -> bool:
    """Whether too few cells are alike for a model to learn anything from their being so."""
    distinct, rows = int(np.count_nonzero(words.present)), int(words.present.sum())
    if distinct > 20:
        return 2 * distinct > rows or (distinct > 100 and bool(_ID.fullmatch(name)))
    return distinct == rows and rows > (1 if _ID.fullmatch(name) or name.lower() == "name" else 4)


def holds_labels(words: Words) -> bool:
    """Whether a target is mostly words, or numbers written as names: '1', or 01 beside 1."""
    counts = words.sample()
    numbers = sum(n for cell, n in counts.items() if (a := amount(cell)) and not a.has_letters)
    if 2 * numbers < counts.total():
        return True
    cells = [cell for cell in words.distinct if not is_missing(cell)]
    whole = all(cell.removeprefix("-").isdecimal() and len(cell) < 100 for cell in cells)
    return whole and (words.quoted or len({*map(int, cells)}) < len(cells))
