"""The names of classes or tokens, as a user gives them to a view."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

_MOST_NAMES = 10_000_000


def are_names(labels: Any) -> bool:
    """Whether these are words, and not the targets of a loss."""
    if isinstance(labels, np.ndarray):
        return labels.dtype.kind in "UO"
    if isinstance(labels, list | tuple):
        return all(isinstance(label, str) for label in labels)
    return isinstance(labels, str | Mapping)


def label_names(labels: Any, caller: str) -> tuple[str, ...]:
    """From names in order, a string of letters, or a dict between numbers and names."""
    if isinstance(labels, Mapping):
        by_number = labels
        if not all(isinstance(key, Integral) for key in labels):  # a tokeniser's vocabulary
            by_number = {n: name for name, n in labels.items() if isinstance(n, Integral)}
        if len(by_number) == len(labels) > 0 and all(0 <= n < _MOST_NAMES for n in by_number):
            return tuple(str(by_number.get(n, n)) for n in range(max(by_number) + 1))
    elif isinstance(labels, Iterable) and not isinstance(labels, set | frozenset):
        is_flat = getattr(labels, "ndim", 1) == 1
        listed = labels.tolist() if hasattr(labels, "tolist") else labels
        if is_flat and (names := tuple(map(str, listed))):
            return names
    raise TypeError(
        f"{caller}: labels is {repr(labels)[:60]}. Pass a list with a name for each class or "
        "token, or a dict between their numbers and their names."
    )
