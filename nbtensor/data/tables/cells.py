"""What one cell holds."""

import re
from dataclasses import dataclass
from functools import cached_property

_MISSING = {"", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null"}
_WORDS = {"true": 1.0, "false": 0.0}
_FIGURE = re.compile(r"[\W_]*(\d[\d\W_]*(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE)
_GROUPED = re.compile(
    r"[-+−]?[1-9]\d{0,2}(?P<mark>[.,'’ \xa0\u202f])\d{3}((?P=mark)\d{3})*([.,]\d*)?"
)


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_figure(cell: str) -> bool:
    """Whether the cell is meant as a number, in any spelling: 1.5, 1.234,5, (3), 5%."""
    return bool(_FIGURE.fullmatch(cell)) or cell.lower() in _WORDS


def is_word(cell: str) -> bool:
    return not is_figure(cell) and not is_missing(cell)


def grouping_mark(cell: str) -> str | None:
    """The mark between thousands, if the cell can be read as having one."""
    match = _GROUPED.fullmatch(cell)
    return match["mark"] if match else None


@dataclass(frozen=True)
class Spelling:
    """How a file writes its numbers."""

    decimal: str
    thousands: str | None

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        point, whole = re.escape(self.decimal), r"\d+"
        if self.thousands:
            whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{self._marks}\d{{3}})+)"
        return re.compile(rf"[-+]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?")

    @cached_property
    def _marks(self) -> str:
        mark = self.thousands or ""
        return "[ \xa0\u202f]" if mark.isspace() else re.escape(mark)

    def number(self, cell: str) -> float | None:
        cell = cell.replace("−", "-")
        if not self._pattern.fullmatch(cell):
            return _WORDS.get(cell.lower())
        if self.thousands:
            cell = re.sub(self._marks, "", cell)
        return float(cell.replace(",", "."))

    def objection(self, cell: str) -> str | None:
        """Why a cell is not a number here, if it would be one in another spelling."""
        mark = grouping_mark(cell)
        if mark and mark not in (self.decimal, self.thousands):
            mark = " " if mark.isspace() else mark
            return f"If {mark!r} separates thousands, pass thousands={mark!r}."
        other = "," if self.decimal == "." else "."
        if Spelling(other, None).number(cell) is not None:
            return (
                f"This table's decimal mark is {self.decimal!r}. Use one mark throughout, or pass "
                f"decimal={other!r}."
            )
        return None
