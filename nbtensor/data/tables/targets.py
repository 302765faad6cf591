"""Turning a column of labels into class numbers, and refusing labels that look like mistakes."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.tables.cells import amount, is_figure, is_missing, is_word, likeness, tidy
from nbtensor.data.tables.encoding import nearest
from nbtensor.data.tables.parsing import Cells, Words

_AMOUNT = re.compile(r"\W?\d[\d.,]*[\s;|].*|\W?\d+[.,]\d.*|-?\d+(kg|lbs?|[mck]m|m[sl])")


def checked_classes(classes: Iterable[object]) -> tuple[str, ...]:
    names = tuple(tidy(str(name)) for name in classes)
    if isinstance(classes, str) or len({*names}) < len(names):
        raise ValueError(f"classes is {classes!r:.200}. Pass a list with each label once.")
    return names


def holds_labels(words: Words) -> bool:
    """Whether it is mostly words, or numbers written as names: '1', or 01 beside 1."""
    cells = [(c, n) for c, n in zip(words.distinct, words.counts, strict=True) if not is_missing(c)]
    numbers = sum(n for cell, n in cells if (found := amount(cell)) and not found.has_letters)
    if 2 * numbers < sum(n for _, n in cells):
        return True
    whole = [int(cell) for cell, _ in cells if re.fullmatch(r"-?\d{1,99}", cell)]
    return len(whole) == len(cells) and (words.quoted or len({*whole}) < len(whole))


def class_numbers(
    cells: Cells, column: int, classes: tuple[str, ...] | None, na_values: frozenset[str]
) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """Each row's class, or -1 if it has no label; and the classes: those given, or those found."""
    words = cells.words(column)
    known = {label: number for number, label in enumerate(classes or ())}
    spellings: dict[str, str] = {}
    for place, label in enumerate(words.distinct):
        if label in known or is_missing(label) or label in na_values:
            continue
        cause = _unknown(label, classes) if classes else _objection(label, spellings)
        if cause:
            raise cells.fault(words.first_row(place), column, cause)
    classes = classes or tuple(sorted(spellings.values()))
    known = {label: number for number, label in enumerate(classes)}
    return np.array([known.get(label, -1) for label in words.distinct])[words.codes], classes


def _unknown(label: str, classes: tuple[str, ...]) -> str:
    if near := nearest(label, classes):
        return f"{label!r:.60} is not among the classes, but is nearly {near!r:.60}. Correct it."
    return f"{label!r:.60} is not among the classes {[*classes]!s:.200}. Add it to classes=."


def _objection(label: str, spellings: dict[str, str]) -> str | None:
    """Why this is probably not a new label. `spellings` gains it."""
    if any(unicodedata.category(letter) == "Cc" for letter in label):
        cause = "holds a line break or a control character"
    elif _AMOUNT.fullmatch(label) or (is_figure(label) and re.search(r"\d[.,]\d", label)):
        cause = "is neither a number nor plainly a label"
    elif (
        other := spellings.setdefault(likeness(label) if is_word(label) else label, label)
    ) != label:
        cause = f"is nearly the label {other!r:.60} above it"
    else:
        return None
    return f"{label!r:.60} {cause}. Correct it, or list all labels in classes=."
