"""Showing never raises: a fault in a view must not hide the result of a cell."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from nbtensor.graph.sizes import comparing_formulas

T = TypeVar("T")

_reported: set[tuple[str, type[Exception]]] = set()


class DisplayWarning(UserWarning):
    """A view could not be drawn, and its text is shown instead."""


def attempt(what: str, draw: Callable[[], T]) -> T | None:
    """`draw()`, or None if it fails. Each kind of fault in `what` is reported once."""
    try:
        return comparing_formulas(draw)()
    except Exception as error:
        if (what, type(error)) not in _reported:
            _reported.add((what, type(error)))
            _warn(f"nbtensor could not draw {what} and shows text instead: {error!r}")
        return None


def bundle(what: str, text: str, draw: Callable[[], str | None]) -> dict[str, str]:
    """A MIME bundle of `text` and, if `draw` succeeds and returns any, HTML."""
    markup = attempt(what, draw)
    return {"text/plain": text} if markup is None else {"text/plain": text, "text/html": markup}


def _warn(message: str) -> None:
    try:
        warnings.warn(message, DisplayWarning, stacklevel=3)
    except DisplayWarning as warning:  # the user turned warnings into errors
        warnings.showwarning(warning, DisplayWarning, __file__, 0)
