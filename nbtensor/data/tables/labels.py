"""Turning text labels into class numbers."""

import re
import unicodedata
from collections.abc import Iterable

from nbtensor.data.tables.cells import is_figure, is_missing
from nbtensor.data.tables.columns import plain

_AMOUNT = re.compile(r"\W?\d[\d.,]*[\s;|].*|\W?\d+[.,]\d.*|-?\d+(kg|lbs?|[mck]m|m[sl])")


class LabelFault(ValueError):
    """Why a cell is no label. The reader adds where it is."""


class Labels:
    """Numbers the labels as they come, and refuses those that look like mistakes."""

    def __init__(self, classes: Iterable[object] | None) -> None:
        self._given = classes is not None
        names = [_tidy(str(name)) for name in (() if classes is None else classes)]
        self._numbers = {name: number for number, name in enumerate(names)}
        if isinstance(classes, str) or len(self._numbers) < len(names):
            raise ValueError(f"classes is {classes!r:.200}. Pass a list with each label once.")
        self._lookalikes: dict[str, str] = {}

    def number(self, cell: str) -> int:
        label = _tidy(cell)
        if label not in self._numbers:
            self._check(label)
            self._numbers[label] = len(self._numbers)
        return self._numbers[label]

    def _check(self, label: str) -> None:
        shown, way_out = f"{label!r:.60}", "Correct it, or list all labels in classes=."
        if self._given:
            raise LabelFault(f"{shown} is not among the classes {self.classes!s:.200}. Add it.")
        if is_missing(label) or re.fullmatch(r"#[A-Z/0]+[!?]", label):
            raise LabelFault(f"the label is missing ({shown}). {way_out}")
        if any(unicodedata.category(letter) == "Cc" for letter in label):
            raise LabelFault(f"{shown} holds a line break or a control character. {way_out}")
        if _AMOUNT.fullmatch(label) or (is_figure(label) and re.search(r"\d[.,]\d", label)):
            raise LabelFault(f"{shown} is neither a number nor plainly a label. {way_out}")
        key = plain(label).strip(".*'") if len(label) > 2 else label  # "a" and "A" are letters
        if (other := self._lookalikes.setdefault(key, label)) != label:
            raise LabelFault(f"{shown} is nearly the label {other!r:.60} above it. {way_out}")

    @property
    def classes(self) -> list[str]:
        return list(self._numbers) if self._given else sorted(self._numbers)

    def final_numbers(self) -> list[int]:
        """For each number given out, the label's place in `classes`."""
        places = {label: place for place, label in enumerate(self.classes)}
        return [places[label] for label in self._numbers]


def _tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip())
