"""Categories and labels as their numbers, and cells that only nearly match one."""

import difflib
import re
import unicodedata
from functools import lru_cache

import numpy as np

from nbtensor.data.tables.cells import Cells, Words, is_figure, is_missing, is_word, plain

_AMOUNT = re.compile(r"\W?\d[\d.,]*[\s;|].*|\W?\d+[.,]\d.*|-?\d+(kg|lbs?|[mck]m|m[sl])")


@lru_cache(1024)  # the columns of a survey share their categories
def _likeness(label: str) -> str:
    """What two spellings of one label share. Short codes, such as Aa and AA, stay apart."""
    if len(label) <= 2 and label.lower() != "no":
        return label
    if label.endswith(".0") and label[:-2].lstrip("-").isdigit():  # as pandas writes beside gaps
        return label[:-2]
    return plain(label).strip(".*") or label


def _nearest(cell: str, known: tuple[str, ...]) -> str | None:
    """The label or category that this is probably a misspelling of."""
    spellings = {plain(label): label for label in known}
    close = difflib.get_close_matches(plain(cell), spellings, 1, 0.65)
    return spellings[close[0]] if close else None


def found_in(words: Words) -> tuple[str, ...]:
    """Sorted, whatever their case. Spellings of one category go under the most common."""
    spellings = {_likeness(cell): cell for cell, _ in reversed(words.most_common())}
    return tuple(spellings[key] for key in sorted(spellings, key=lambda key: (key.lower(), key)))


def read(cells: Cells, column: int, known: tuple[str, ...]) -> tuple[dict[str, int], list[str]]:
    """Store each row's category, or -1. Return the unseen ones with their rows, and notes."""
    words, numbers = cells.words(column), {_likeness(c): n for n, c in enumerate(known)}
    found, unseen, notes = [], {}, list[str]()
    for cell, rows in zip(words.distinct, words.rows.tolist(), strict=True):
        number = numbers.get(_likeness(cell), -1)
        found.append(np.nan if number < 0 and is_missing(cell) else number)
        if rows and found[-1] < 0:
            unseen[cell] = rows
        elif rows and number >= 0 and cell != known[number] and len(notes) < 3:
            notes.append(f"{cell!r:.30} read as {known[number]!r:.30}")
    cells.store(column, found)
    if unseen:
        names = [
            f"{cell!r:.30}" + (f" (nearly {near!r:.30})" if (near := _nearest(cell, known)) else "")
            for cell in [*unseen][:3]
        ]
        share = f"{sum(unseen.values()):,} of {len(words.codes):,} rows"
        notes.append(f"unseen, so all 0, in {share}: {', '.join(names)}{', …' * (len(unseen) > 3)}")
    return unseen, notes


def read_labels(cells: Cells, column: int, classes: tuple[str, ...] | None) -> tuple[str, ...]:
    """Store each row's class. Return the classes: those given, or else those found."""
    labels, given = cells.words(column).distinct, {*(classes or ())}
    spellings: dict[str, str] = {}
    for label in labels:
        if label in given or is_missing(label):
            continue
        if cause := _unknown(label, classes) if classes else _objection(label, spellings):
            raise cells.fault_in(label, column, cause)
    classes = classes or tuple(sorted(spellings.values()))
    numbers = {label: number for number, label in enumerate(classes)}
    cells.store(column, [numbers.get(label, np.nan) for label in labels])
    return classes


def _unknown(label: str, classes: tuple[str, ...]) -> str:
    if near := _nearest(label, classes):
        return f"is not among the classes, but is nearly {near!r:.60}. Correct it."
    return f"is not among the classes {[*classes]!s:.200}. Add it to classes=."


def _objection(label: str, spellings: dict[str, str]) -> str | None:
    """Why this is probably not a new label. `spellings` gains it."""
    key = _likeness(label) if is_word(label) else label
    if any(unicodedata.category(letter) == "Cc" for letter in label):
        cause = "holds a line break or a control character"
    elif _AMOUNT.fullmatch(label) or (is_figure(label) and re.search(r"\d[.,]\d", label)):
        cause = "is neither a number nor plainly a label"
    elif (other := spellings.setdefault(key, label)) != label:
        cause = f"is nearly the label {other!r:.60} above it"
    else:
        return None
    return f"{cause}. Correct it, or list all labels in classes=."
