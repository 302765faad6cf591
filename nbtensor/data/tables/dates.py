"""Dates and times of day, as seconds since 1970."""

import re
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nbtensor.data.tables.cells import Cells, by_pattern, digits_of, is_missing

_SECONDS_A_DAY = 86400
_MOMENT = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<date>\d{1,4}[-/.] ?\d\d?(?:[-/.] ?\d{1,4})?"
    r"|(?:\d\d?\.?[- ])?[a-z]{3,9}\.?[- ][\d, ]{2,8}?)??"
    r"(?:(?:^|[T, ]+)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.(?P<part>\d+))?)?"
    r" ?(?P<half>[ap]m)? ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<east>\d\d):?(?P<more>\d\d)?)?)?",
    re.IGNORECASE | re.ASCII,
)
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:n]: k for k, name in enumerate(_NAMES.split(), 1) for n in (3, 9)} | {"sept": 9}
_DAY, _MONTH, _YEAR = range(3)  # the orders of a date, by what comes first
# The fields of a date in each order, by its form: 1 stands for a digit, and M for a month's name.
_FORMS = {
    r"1111\W+11?\W+11?": ("ymd", "ymd", "ymd"),
    r"1111\W+11?": ("ym", "ym", "ym"),
    r"(11?|M)\W+1111|M-11": ("my", "my", "my"),
    r"11?\W+M\W+(11|1111)": ("dmy", "dmy", "dmy"),
    r"M\W+11?\W+1111": ("mdy", "mdy", "mdy"),
    r"11\W11\W11": ("dmy", "mdy", "ymd"),
    r"11?\W+11?\W+(11|1111)": ("dmy", "mdy"),
}


def kind_of(cells: list[str]) -> str | None:
    """Whether most of these distinct cells are of the kind "date", or "time"."""
    if 2 * sum(bool(_MOMENT.fullmatch(cell)) for cell in cells) < len(cells):
        return None
    months = [cell[:-3] for cell in cells if re.fullmatch(r"[A-Za-z]+-\d\d", cell)]
    if 2 * sum(a == b for a, b in pairwise(months)) >= len(months) > 0:
        return None  # Jan-23 and Feb-23 are months, but Jan-23 and Jan-24 may be days
    for kind in ("date", "time"):
        short = kind == "date" and len(cells[0]) < 8  # 2019-20 is no faulty month
        if np.isfinite(_seconds(cells, kind)).any(axis=0).mean() >= (1 if short else 0.5):
            return kind
    return None


def read(
    cells: Cells, kinds: dict[int, str], given: dict[str, Any], usual: dict[str, Any]
) -> dict[str, bool | None]:
    """Read these columns into `cells.numbers`, and return the options that say in which order.

    `given` holds the caller's options, and `usual` those that the first table settled.
    """
    text = {column: cells.words(column).distinct for column in kinds}
    readings = {column: _seconds(text[column], kind) for column, kind in kinds.items()}
    # Unless told otherwise, only dates like 24-01-15 may start with the year: 24/01/15 seldom does.
    told = given["year_first"] or usual.get("year_first")
    year_may = told or any(cell[2:3] == "-" for column in text.values() for cell in column)
    orders = [order for order in _allowed(given) if year_may or order != _YEAR]
    unread = sum((np.isnan(found).sum(axis=1) for found in readings.values()), np.zeros(3))
    orders = [order for order in orders if unread[order] == unread[orders].min()]
    orders = [order for order in orders if order in _allowed(usual)] or orders
    for column, found in readings.items():
        chosen = found[orders[0]]
        for place in np.flatnonzero((found[orders] != chosen).any(axis=0)):  # or it is NaN
            if is_missing(cell := text[column][place]):
                continue
            if np.isnan(found[:, place]).all():
                raise cells.not_a(kinds[column], cell, column)
            raise cells.fault_in(cell, column, _doubt(found[:, place], orders))
        cells.store(column, chosen)
    return {
        "day_first": orders == [_DAY] if len(orders) == 1 or _DAY not in orders else None,
        "year_first": orders == [_YEAR] if len(orders) == 1 and year_may else None,
    }


def _allowed(options: dict[str, Any]) -> list[int]:
    """The orders that `day_first` and `year_first` leave open."""
    day, year = options.get("day_first"), options.get("year_first")
    return [k for k in range(3) if day in (None, k == _DAY) and year in (None, k == _YEAR)]


def _doubt(readings: NDArray[np.float64], orders: list[int]) -> str:
    fields, ways = (
        ("day", "month", "year"),
        ["day_first=True", "day_first=False", "year_first=True"],
    )
    if _YEAR in orders:
        ways[_MONTH] += " with year_first=False"
    if unfit := [order for order in orders if np.isnan(readings[order])]:
        first, way = fields[unfit[0]], ways[np.isfinite(readings).argmax()]
        return f"is no date with the {first} first. Use one order throughout, or pass {way}."
    return (
        f"may start with the {' or the '.join(fields[order] for order in orders)}, and no other "
        f"date tells. Pass {' or '.join(ways[order] for order in orders)}."
    )


def _seconds(cells: list[str], kind: str) -> NDArray[np.float64]:
    """(3, cells): the reading in each order, or NaN where there is none."""
    found = np.full((3, len(cells)), np.nan)
    for pattern, places in by_pattern(cells, b"0123456789").items():
        match = _MOMENT.fullmatch(pattern)
        if match and kind == ("date" if match["date"] else match["hour"] and "time"):
            digits = digits_of([cells[place] for place in places])
            days = _days(match, digits) if kind == "date" else 0
            found[:, places] = _SECONDS_A_DAY * days + _time_of_day(match, digits)
    return found


def _number(digits: NDArray[np.uint8], start: int, end: int) -> NDArray[np.float64]:
    """What these places spell in each row. Those of an absent group give 0."""
    return digits[:, start:end] @ 10.0 ** np.arange(end - start)[::-1]


def _days(match: re.Match[str], digits: NDArray[np.uint8]) -> NDArray[np.float64]:
    form = re.sub("[a-zA-Z]+", "M", match["date"]).strip(", ")
    is_day = form == "M-11" and match["hour"]  # Jan-23 10:30 is no month, and has no year
    orders = (
        ()
        if is_day
        else next((found for key, found in _FORMS.items() if re.fullmatch(key, form)), ())
    )
    parts = [
        _MONTHS.get(part[0].lower(), 0) if part[0].isalpha() else _number(digits, *part.span())
        for part in re.compile(r"\d+|[a-zA-Z]+").finditer(match.string, *match.span("date"))
    ]
    days = np.full((3, len(digits)), np.nan)
    for order in {*orders}:
        fields = {"d": 1} | dict(zip(order, parts, strict=True))
        year, month, day = (np.asarray(fields[field], int) for field in "ymd")
        if "1111" not in form:  # 50 is 1950, as on Windows
            year = year + np.where(year < 50, 2000, 1900)
        months = 12 * (year - 1970) + month - 1
        first, after = ((months + k).astype("M8[M]").astype("M8[D]").astype(int) for k in (0, 1))
        valid = (year > 0) & (month > 0) & (month <= 12) & (day > 0) & (day <= after - first)
        places = [place for place, found in enumerate(orders) if found == order]
        days[places] = np.where(valid, first + day - 1, np.nan)
    return days


def _time_of_day(match: re.Match[str], digits: NDArray[np.uint8]) -> NDArray[np.float64]:
    hour, minute, second, part, east, more = (
        _number(digits, *match.span(name))
        for name in ("hour", "minute", "second", "part", "east", "more")
    )
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    zone = (3600 * east + 60 * more) * (-1 if match["sign"] == "-" else 1)
    seconds = 3600 * hour + 60 * minute + second + part / 10 ** len(match["part"] or "") - zone
    valid = (minute < 60) & (second <= 60) & ((hour <= 24) | (not match["date"]))
    return np.where(valid, seconds, np.nan)


def phase(times: NDArray[np.float64], cycle: str) -> NDArray[np.float64]:
    """How far each time is through its year, week or day, from 0 to 1."""
    days = times / _SECONDS_A_DAY
    if cycle != "day":
        days = np.floor(days)
    # 1970 began on a Thursday. The mean year stays within two days of the calendar's.
    turns = {"year": days / 365.2425, "week": (days + 3) / 7, "day": days}[cycle]
    return turns - np.floor(turns)


def cycles(times: NDArray[np.float64]) -> tuple[str, ...]:
    """The cycles that these times go through. Monthly figures have no day of the week."""
    days = np.sort(pd.unique(np.floor(times / _SECONDS_A_DAY)))
    span, steps = days[-1] - days[0], np.diff(days)
    covered = {
        "year": span > 330 and steps.min() < 360,
        "week": span >= 6 and (steps % 7).any() and steps.min() < 28,
        "day": np.ptp(phase(times, "day")) > 1e-9,
    }
    return tuple(cycle for cycle, found in covered.items() if found)
