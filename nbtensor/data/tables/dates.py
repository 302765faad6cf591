"""Dates and times of day, as seconds since 1970."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

DAY = 86400
_YEAR_2050, _CENTURY = 29220 * DAY, 36525 * DAY
_SHAPE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<date>\d{1,4}[-/.] ?\d\d?(?:[-/.] ?\d{1,4})?"
    r"|(?:\d\d?\.?[- ])?[a-z]{3,9}\.?[- ][\d, ]{2,8}?)??"
    r"(?:(?:^|[T, ]+)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:Z|UTC|GMT)?(?:(?P<east>[-+]\d\d):?(?P<more>\d\d)?)?)?",
    re.IGNORECASE,
)
_UNAMBIGUOUS = [
    "%Y %m %d",
    "%Y %m",
    "%m %Y",
    *(form % month for form in ("%%d %s %%Y", "%s %%d %%Y", "%s %%Y") for month in ("%b", "%B")),
    "%d %b %y",
]


def looks_like_dates(cells: list[str]) -> bool:
    """A quick test on some of a column's cells, before all are read."""
    return 2 * sum(bool(cell and _SHAPE.fullmatch(cell)) for cell in cells) >= len(cells) > 0


def seconds(cells: list[str], kind: str) -> NDArray[np.float64]:
    """(2, cells): the readings with the day first and with the month first, or else NaN."""
    if kind == "date" and all(len(cell) > 9 and cell[4] == "-" for cell in cells if cell):
        with suppress(ValueError):
            return np.stack([_since_1970(pd.to_datetime(cells, format="ISO8601", utc=True))] * 2)
    matches = [_SHAPE.fullmatch(cell) if cell else None for cell in cells]
    codes, dates = pd.factorize(pd.Index([(m and m["date"]) or "" for m in matches], dtype=object))
    dates = dates.str.replace(r"\W+", " ", regex=True).str.strip()
    dates = dates.str.replace(r"(?i)\bsept\b", "Sep", regex=True)
    if kind == "time":
        days = np.stack([np.where(dates == "", 0, np.nan)] * 2)
    else:
        days = np.stack([_days(dates, order) for order in ("%d %m", "%m %d")])
    return days[:, codes] + [_time_of_day(match) if match else np.nan for match in matches]


def _days(dates: pd.Index, order: str) -> NDArray[np.float64]:
    found = np.full(len(dates), np.nan)
    for form in (*_UNAMBIGUOUS, f"{order} %Y", f"{order} %y"):
        if (left := np.isnan(found)).any():
            found[left] = _since_1970(
                pd.to_datetime(dates[left], format=form, errors="coerce", utc=True)
            )
            if form.endswith("%y"):  # 50 is 1950, as on Windows; pandas goes up to 2068
                found[left & (found >= _YEAR_2050)] -= _CENTURY
    return found


def _since_1970(times: pd.DatetimeIndex) -> NDArray[np.float64]:
    return (times.tz_localize(None).to_numpy("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(
        1, "s"
    )


def _time_of_day(match: re.Match[str]) -> float:
    hour, east = int(match["hour"] or 0), match["east"] or "+0"
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    if hour > 24 and match["date"]:
        return np.nan
    minutes = int(match["minute"] or 0) - int(east[0] + (match["more"] or "0"))
    return 3600 * (hour - int(east)) + 60 * minutes + float(match["second"] or 0)


def phase(times: NDArray[np.float64], cycle: str) -> NDArray[np.float64]:
    """How far each time is through its year, week or day, from 0 to 1."""
    days = times / DAY
    if cycle != "day":
        days = np.floor(days)
    # 1970 began on a Thursday. The mean year stays within two days of the calendar's.
    turns = {"year": days / 365.2425, "week": (days + 3) / 7, "day": days}[cycle]
    return turns - np.floor(turns)


def cycles(times: NDArray[np.float64]) -> tuple[str, ...]:
    """The cycles that these times go through. Monthly figures have no day of the week."""
    days = np.sort(pd.unique(np.floor(times / DAY)))
    span, steps = days[-1] - days[0], np.diff(days)
    covered = {
        "year": span > 330 and steps.min() < 360,
        "week": span >= 6 and (steps % 7).any() and steps.min() < 28,
        "day": np.ptp(phase(times, "day")) > 1e-9,
    }
    return tuple(cycle for cycle, found in covered.items() if found)
