"""The configurations of a sweep, and how their values are written."""

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

MOST_TRIALS = 10_000
_LONGEST_WORD = 60
_EXAMPLE = "Pass a dict of lists, like {'lr': [0.1, 0.01]}, or a list of dicts."

Config = dict[str, Any]


def configurations(grid: Any) -> list[Config]:
    """The product of a dict of lists, its last name changing fastest; or a list of dicts as is."""
    if isinstance(grid, Mapping):
        choices = {name: _choices(name, values) for name, values in grid.items()}
        _check_count(math.prod(map(len, choices.values())) if choices else 0)
        configs = [dict(zip(grid, c, strict=True)) for c in itertools.product(*choices.values())]
    elif isinstance(grid, Iterable) and not isinstance(grid, str | bytes):
        configs = list(itertools.islice(grid, MOST_TRIALS + 1))
        _check_count(len(configs))
    else:
        raise TypeError(f"sweep: grid is {grid!r:.60}. {_EXAMPLE}")
    for config in configs:
        if not isinstance(config, Mapping):
            raise TypeError(f"sweep: grid holds {config!r:.60}, which is not a dict. {_EXAMPLE}")
        for name in config:
            if not isinstance(name, str):
                raise TypeError(
                    f"sweep: grid has the name {name!r:.60}. Names are the arguments of train, so "
                    "they must be strings."
                )
    return [dict(config) for config in configs]


def word(value: Any) -> str:
    """A setting in a few characters, and with no memory address."""
    if isinstance(value, float | np.floating):
        return f"{value:.4g}"
    if isinstance(value, list | tuple):
        brackets = "[]" if isinstance(value, list) else "()"
        parts = ["…" if isinstance(one, list | tuple) else word(one) for one in value[:30]]
        text = brackets[0] + ", ".join(parts) + brackets[1]
    elif isinstance(value, partial):
        settings = ", ".join(f"{name}={word(one)}" for name, one in value.keywords.items())
        text = f"{word(value.func)}({settings})"
    elif hasattr(value, "__name__"):
        text = str(value.__name__)
    elif shape := getattr(value, "shape", ()):
        text = f"{type(value).__name__}{shape}"
    else:
        text = str(value)
        text = type(value).__name__ if " at 0x" in text else " ".join(text[:500].split())
    return text if len(text) <= _LONGEST_WORD else text[: _LONGEST_WORD - 1] + "…"


def order(value: Any) -> tuple[int, tuple[float, ...], str]:
    """A key that sorts any settings: numbers, and lists of them, by size, and then the rest."""
    parts: Any = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(part, Real) and part == part for part in parts):
        return 0, tuple(parts), ""
    return 1, (), word(value)


def same(a: Any, b: Any) -> bool:
    """Whether two settings are equal. Arrays are so only if they are one object."""
    if a is b or any(getattr(x, "shape", None) for x in (a, b)):
        return a is b
    try:
        if isinstance(a, float) and isinstance(b, float):  # as from np.logspace
            return math.isclose(a, b, rel_tol=1e-12)
        return bool(a == b)
    except (TypeError, ValueError):  # they hold arrays
        return False


def _choices(name: Any, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(
            f"sweep: grid[{name!r}] is {values!r:.60}, not a list of values to try. For one value, "
            f"write [{values!r:.60}]."
        )
    if isinstance(values, set | frozenset):  # their order differs from one process to the next
        values = sorted(values, key=order)
    chosen = list(itertools.islice(values, MOST_TRIALS + 1))
    if not chosen:
        raise ValueError(f"sweep: grid[{name!r}] is empty. Give it a value, or leave it out.")
    return [value.item() if isinstance(value, np.generic) else value for value in chosen]


def _check_count(count: int) -> None:
    if not count:
        raise ValueError(f"sweep: grid is empty. {_EXAMPLE}")
    if count > MOST_TRIALS:
        raise ValueError(
            f"sweep: grid has more than {MOST_TRIALS:,} configurations. Try fewer values, or pass "
            "a random sample as a list of dicts."
        )
