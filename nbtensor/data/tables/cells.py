"""What one cell holds, and how numbers are spelled."""

import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

_NOT_THERE = "? na n/a n.a. #n/a <na> nan -nan nat null"
_SHEET_ERRORS = "#div/0! #value! #ref! #name? #num! #null! #spill! #calc!"
MISSING = frozenset(["", *_NOT_THERE.split(), *_SHEET_ERRORS.split()])
_WORDS = {"true": "1", "false": "0"}
_FIGURE = re.compile(r"[\W_]*(\d[\d\W_]*(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE)
_PLAIN = str.maketrans("−–’\xa0\u202f\u2009", "--'   ")
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽]|USD|EUR|GBP|CHF"
_AMOUNT = re.compile(
    rf"(?P<sign>[-+(]?)(?:(?P<currency>{_CURRENCY}) ?(?P<inner>[-(]?))?"
    r"(?P<digits>(?:\d+|[1-9]\d{0,2}(?P<mark>[.,' ])(?:\d\d(?P=mark))*\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:[.,]\d*)?|[.,]\d+)(?P<exponent>[eE][-+]?\d{1,4})?"
    rf" ?(?P<unit>%|{_CURRENCY}|(?!st|nd|rd|th)°?[^\W\d_]{{1,4}})?(?P<close>\)?)"
)


def tidy(cell: str) -> str:
    """Without the spaces and single quotes around it."""
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] == "'":
        cell = cell[1:-1].strip()
    return cell if cell.isascii() else unicodedata.normalize("NFC", cell)


def spelled(value: object, decimal: str = ".") -> str:
    """A value as a cell. A fraction has not three decimals, which could be taken for thousands."""
    if not isinstance(value, float):
        return str(value)
    if value.is_integer():
        return str(int(value))
    return re.sub(r"\.\d{3}$", r"\g<0>0", str(value)).replace(".", decimal)


def plain(name: str) -> str:
    """Without the differences that people overlook."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def likeness(label: str) -> str:
    """What two spellings of one label share. Short codes, such as Aa and AA, stay apart."""
    if len(label) <= 2 and label.lower() != "no":
        return label
    if label.endswith(".0") and label[:-2].lstrip("-").isdigit():  # as pandas writes beside gaps
        return label[:-2]
    return plain(label).strip(".*") or label


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_figure(cell: str) -> bool:
    """Whether it is digits and signs, as a number or a date is: 1.5, (3), 5%, 2024-01-05."""
    return bool(_FIGURE.fullmatch(cell)) or cell.lower() in _WORDS


def is_word(cell: str) -> bool:
    return not is_figure(cell) and not is_missing(cell)


class Amount(NamedTuple):
    """A number as it is written. "($1,250.50)" has the sign "-", "1,250.50" and the unit "$"."""

    sign: str
    digits: str
    exponent: str
    unit: str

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

    def value(self, decimal: str) -> float | None:
        """None if the marks do not fit a table with this decimal mark."""
        whole, _, fraction = self.digits.partition(decimal)
        if not whole.isdigit() and whole:
            if not re.fullmatch(r"[1-9]\d{0,2}(\D)(\d\d\1)*\d{3}(\1\d{3})*", whole):
                return None
            whole = re.sub(r"\D", "", whole)
        if fraction and not fraction.isdigit():
            return None
        text = f"{self.sign}{whole}.{fraction}{self.exponent}"
        return float(Decimal(text).scaleb(-2) if self.unit == "%" else text)


def amount(cell: str) -> Amount | None:
    match = _AMOUNT.fullmatch(_WORDS.get(cell.lower()) or cell.translate(_PLAIN))
    if not match:
        return None
    sign, currency, unit = match["sign"] + (match["inner"] or ""), match["currency"], match["unit"]
    if len(sign) > 1 or (sign == "(") != bool(match["close"]) or (currency and unit):
        return None
    sign = sign.replace("(", "-")  # as accountants write a loss
    return Amount(sign, match["digits"], match["exponent"] or "", currency or unit or "")
