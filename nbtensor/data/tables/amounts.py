"""Numbers as people write them: with thousands, decimal commas, currencies and units."""

import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from nbtensor.data.tables.cells import BOOLEANS, Cells, by_pattern, digits_of, is_missing

_PLAIN = str.maketrans("−–’\xa0\u202f\u2009", "--'   ")
_EXACT_DIGITS = 15  # float64 holds these and their power of ten, so one division rounds rightly
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽]|USD|EUR|GBP|CHF"
_AMOUNT = re.compile(
    rf"(?P<sign>[-+(]?)(?:(?P<currency>{_CURRENCY}) ?(?P<inner>[-(]?))?"
    r"(?P<digits>(?:\d+|[1-9]\d{0,2}(?P<mark>[.,' ])(?:\d\d(?P=mark))*\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:[.,]\d*)?|[.,]\d+)(?P<exponent>[eE][-+]?\d{1,4})?"
    rf" ?(?P<unit>%|{_CURRENCY}|(?!st|nd|rd|th)°?[^\W\d_]{{1,4}})?(?P<close>\)?)"
)


class Amount(NamedTuple):
    """A number as it is written. "($1,250.50)" has the sign "-", "1,250.50" and the unit "$"."""

    sign: str
    digits: str
    exponent: str
    unit: str
    span: slice | None  # of the digits and the exponent in the cell; None for true and false

    @property
    def has_letters(self) -> bool:
        return self.unit[-1:].isalpha() and not re.fullmatch(_CURRENCY, self.unit)

    @property
    def open_mark(self) -> str | None:
        """The mark in 1,234 or 1.234, which may part thousands or decimals."""
        match = re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}", self.digits)
        return match[1] if match and not self.exponent else None

    @property
    def decimal(self) -> str | None:
        """The decimal mark of the table, if this number shows it."""
        marks = re.sub(r"[^.,]", "", self.digits)
        if not marks or self.open_mark:
            return None
        return marks[-1] if marks.count(marks[-1]) == 1 else ".,".replace(marks[-1], "")

    def fits(self, decimal: str) -> bool:
        """Whether its marks are in order in a table with this decimal mark."""
        whole, _, fraction = self.digits.partition(decimal)
        grouped = re.fullmatch(r"\d*|[1-9]\d{0,2}(\D)(\d\d\1)*\d{3}(\1\d{3})*", whole)
        return bool(grouped and re.fullmatch(r"\d*", fraction))

    def values(self, cells: list[str], decimal: str) -> Any:
        """The numbers in cells that have this pattern."""
        if self.span and not self.exponent and self.digits.isascii():
            digits = digits_of(cells)
            digits = digits[:, digits[0] < 10]
            if digits.shape[1] <= _EXACT_DIGITS:
                whole = digits @ 10 ** np.arange(digits.shape[1])[::-1]
                decimals = len(self.digits.partition(decimal)[2]) + 2 * (self.unit == "%")
                return whole / float(f"{self.sign}1e{decimals}")
        marks = str.maketrans(dict.fromkeys(".,' ", None) | {decimal: "."})
        span, sign = self.span, self.sign
        text = "\n".join([sign + cell[span] for cell in cells]) if span else self.digits
        numbers = text.translate(_PLAIN).translate(marks).split()
        if self.unit == "%":  # dividing a float would round twice
            return [float(Decimal(number).scaleb(-2)) for number in numbers]
        return [*map(float, numbers)]


def amount(cell: str) -> Amount | None:
    if digit := BOOLEANS.get(cell.lower()):
        return Amount("", digit, "", "", None)
    if not (match := _AMOUNT.fullmatch(cell.translate(_PLAIN))):
        return None
    sign, currency, unit = match["sign"] + (match["inner"] or ""), match["currency"], match["unit"]
    if len(sign) > 1 or (sign == "(") != bool(match["close"]) or (currency and unit):
        return None
    sign = sign.replace("(", "-")  # as accountants write a loss
    span = slice(match.start("digits"), max(match.end("digits"), match.end("exponent")))
    return Amount(sign, match["digits"], match["exponent"] or "", currency or unit or "", span)


Patterns = list[tuple[Amount | None, list[int]]]  # each with the places of its cells


def patterns(cells: list[str]) -> Patterns:
    """Of the cells that are not missing. Zeros are kept, as 0,125 cannot be thousands."""
    found = by_pattern(cells, b"23456789").items()
    return [(amount(p), places) for p, places in found if not is_missing(p) and p != "None"]


def usual_unit(amounts: Iterable[tuple[Amount, int]]) -> str:
    """From amounts with their rows. Letters need most rows: 12x among plain numbers is a typo."""
    units: Counter[str] = Counter()
    symbols = set()
    for found, rows in amounts:
        units[found.unit] += rows
        if found.unit and not found.has_letters:
            symbols.add(found.unit)
    return max(units, key=lambda unit: (unit in symbols, units[unit]), default="")


def vote_decimal(columns: Iterable[Patterns], delimiter: str) -> str | None:
    """The decimal mark that most numbers show, in the columns that are mostly numbers."""
    votes: Counter[str | None] = Counter()
    for column in columns:
        amounts = [(found, len(places)) for found, places in column if found]
        if 2 * sum(count for _, count in amounts) < sum(len(places) for _, places in column):
            continue
        for found, count in amounts:
            votes[found.decimal] += count
        # Points part thousands only where commas are decimal marks, and beside whole numbers.
        whole = any(found.digits.isdigit() for found, _ in amounts)
        if delimiter in ", " or (delimiter != ";" and not whole):
            votes["?"] += any(found.open_mark == "." for found, _ in amounts)
        votes["."] += any(a.open_mark == "," and a.unit[-1:] in ("$", "£") for a, _ in amounts)
    mark = max(".,", key=votes.__getitem__)
    return mark if votes[mark] else "." if votes["?"] else None


def read(
    cells: Cells, columns: list[int], given: dict[str, Any], usual: dict[str, Any]
) -> str | None:
    """Read these columns into `cells.numbers`, and return the decimal mark if any shows it.

    `given` holds the caller's options, and `usual` those that the first table settled.
    """
    text = {c: patterns(cells.text[c].distinct) for c in columns if c in cells.text}
    decimal = given["decimal"] or vote_decimal(text.values(), ";") or usual.get("decimal")
    for column, found in text.items():
        _read_column(cells, column, found, decimal, given["thousands"])
    for cell in cells.na_values:  # -999 is also -999.0
        if (mark := amount(cell)) and mark.fits(decimal or "."):
            numbers = cells.numbers[columns]
            numbers[numbers == mark.values([cell], decimal or ".")[0]] = np.nan
            cells.numbers[columns] = numbers
    return decimal


def _read_column(
    cells: Cells, column: int, patterns: Patterns, decimal: str | None, thousands: str | None
) -> None:
    words = cells.text[column]
    rows, values = words.rows, np.full(len(words.distinct), np.nan)
    unit = usual_unit((found, rows[places].sum()) for found, places in patterns if found)
    marked = [found for found, _ in patterns if found and not found.digits.isdigit()]
    # Among fractions such as 2,5, a lone 1.234 may be a typo.
    grouped = any(re.search(r"\D.*\D", found.digits) for found in marked)
    has_thousands = thousands or grouped or unit or all(found.open_mark for found in marked)
    for found, places in patterns:
        cell = words.distinct[places[0]]
        if found is None or (found.has_letters and found.unit != unit):
            raise cells.not_a("number", cell, column)
        if found.unit != unit and (found.unit or unit == "%") and found.digits != "0":
            cause = f"is not in the unit of the others, {unit or 'none'}. Use one unit."
        elif (mark := found.open_mark) and mark != decimal and not (decimal and has_thousands):
            cause = (
                f"may be {cell.replace(mark, '')} or about {cell.partition(mark)[0]}, and no "
                f"other number tells. Pass thousands={mark!r} or decimal={mark!r}."
            )
        elif not found.fits(decimal or "."):
            cause = (
                f"is not a number here, as this table's decimal mark is {decimal!r}. Use one mark "
                "throughout, or pass decimal=."
            )
        else:
            values[places] = found.values([words.distinct[p] for p in places], decimal or ".")
            continue
        raise cells.fault_in(cell, column, cause)
    cells.store(column, values)
    cells.units[column] = unit
