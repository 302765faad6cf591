"""Which columns are features and which are targets, by name or by position."""

import difflib
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from nbtensor.data.tables.cells import plain
from nbtensor.data.tables.encoding import Encoding
from nbtensor.graph.errors import DataError


class Roles(NamedTuple):
    features: list[int]
    targets: list[int]
    single: bool  # whether y has one value a row, not one row
    categories: set[int]  # the columns that are categories whatever they hold


def as_list(choice: Any) -> list[Any]:
    if choice is None:
        return []
    return list(choice) if _is_list(choice) else [choice]


def _is_list(choice: Any) -> bool:
    return isinstance(choice, Collection) and not isinstance(choice, str)


class Names:
    """Finds a column by its name, in any letter case, or by its position."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._alike: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            self._exact[name].append(place)
            self._alike[plain(name)].append(place)

    def matches(self, name: str) -> list[int]:
        return self._exact.get(name) or self._alike[plain(name)]

    def find(self, choices: Any, argument: str) -> list[int]:
        return [self._find(choice, argument) for choice in as_list(choices)]

    def _find(self, choice: Any, argument: str) -> int:
        names, width = self.names, len(self.names)
        if isinstance(choice, int | np.integer) and not isinstance(choice, bool):
            if not -width <= choice < width:
                raise DataError(
                    f"{argument} is {choice}, but the table has {width} columns. Count from 0 to "
                    f"{width - 1}, or from -1 for the last."
                )
            return int(choice) % width
        if not isinstance(choice, str):
            raise TypeError(f"{argument} holds {choice!r}. Pass a name, a position or a list.")
        if not any(names):
            raise DataError(
                f"{argument} is {choice!r}, but the table has no header. Pass a position, such as "
                "-1, or header=True if its first line is the header."
            )
        places = self.matches(choice)
        if len(places) > 1:
            raise DataError(
                f"{choice!r} names the columns at {places}. Pass one of these positions."
            )
        if not places:
            offered = difflib.get_close_matches(choice, names) or names[:8] + names[8:][-2:]
            raise DataError(
                f"{argument} is {choice!r}, but no column has that name. Choose from the {width} "
                f"that there are, such as {offered!s:.300}."
            )
        return places[0]


def find_roles(names: list[str], bar: int | None, **choices: Any) -> Roles:
    """`choices` are `target`, `features`, `ignore` and `categories`, as the caller gave them."""
    finder = Names(names)
    targets, chosen, ignored, categories = (finder.find(c, name) for name, c in choices.items())
    if len({*targets, *chosen} - {*ignored}) < len(targets) + len(chosen):
        given = ", ".join(f"{name}={choice!r}" for name, choice in [*choices.items()][:3])
        raise ValueError(f"{given} name a column twice. Name each one once.")
    taken = {*targets, *ignored, *chosen}
    rest = [column for column in range(len(names)) if column not in taken]
    if choices["target"] is None and bar is not None:
        targets, rest = [c for c in rest if c >= bar], [c for c in rest if c < bar]
    single = bool(targets) and choices["target"] is not None and not _is_list(choices["target"])
    return Roles(rest if choices["features"] is None else chosen, targets, single, {*categories})


def roles_like(names: list[str], like: Encoding, target: Any) -> Roles:
    """The columns that `like` had: by name, or by position if either table has no header.

    `target` is None for the first table's, if it is there, and [] for none.
    """
    wanted = [column.position for column in like.features]
    targets = list(like.target_positions)
    if any(names) and any(like.names) and names != list(like.names):
        finder = Names(names)
        named = [like.names[place] or f"column {place + 1}" for place in wanted]
        wanted = finder.find(named, "A column of the first table")
        named = [like.names[place] for place in targets]
        targets = finder.find(named, "The target") if any(map(finder.matches, named)) else []
    elif len(names) == len(like.names) - len(targets):
        wanted, targets = [place - sum(t < place for t in targets) for place in wanted], []
    elif len(names) != len(like.names):
        raise DataError(
            f"It has {len(names)} columns, but the first table had {len(like.names)}, and without "
            "a header they are matched by position. Give it the same columns, with or without the "
            "target."
        )
    kinds = zip(wanted, like.features, strict=True)
    categories = {place for place, column in kinds if column.kind == "category"}
    targets = targets if target is None else Names(names).find(target, "target")
    return Roles(wanted, targets, like.single, categories)
