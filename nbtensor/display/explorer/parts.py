"""The parts of a graph's hierarchy. A loop's body is in it once, and stands for all its turns."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from enum import Enum
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, TypeVar

from nbtensor.display.explorer.items import Item, Turns
from nbtensor.graph.scopes import Scope

_RUNS = 12

T = TypeVar("T")


class Role(Enum):
    LEAF = "leaf"
    OPERATION = "operation"
    CARRIED = "carried"  # a value from an earlier turn of a loop
    SCOPE = "scope"
    LOOP = "loop"
    RUN = "run"  # a slice of something that is too long and has no structure


GROUPS = (Role.SCOPE, Role.LOOP, Role.RUN)


class Span(NamedTuple):
    """One instance of a part: operations `start` to `stop`."""

    start: int
    stop: int
    scope: Scope | None = None
    turns: int = 0  # how many, if it is a loop


class Part:
    def __init__(self, number: int, role: Role, parent: Part | None) -> None:
        self.number, self.role, self.parent = number, role, parent
        self.loops: tuple[Part, ...] = parent.loops_inside if parent else ()  # it differs by these
        self.loops_inside: tuple[Part, ...] = self.loops + (self,) * (role is Role.LOOP)
        self.children: dict[Hashable, Part] = {}
        self.items: dict[Turns, Item] = {}  # for a leaf, an operation or a carried value
        self.spans: dict[Turns, Span] = {}  # for the others
        self.lag = 0  # of a carried value, in turns
        self.origin: Part = self  # of a carried value, the operation that makes it
        self.parameters = 0  # in one instance
        self.label = ""  # of a run of leaves that were declared in one scope

    @property
    def is_group(self) -> bool:
        return self.role in GROUPS

    def lineage(self) -> list[Part]:
        """The parts from the outermost to this one, without the whole."""
        found, part = [], self
        while part.parent is not None:
            found.append(part)
            part = part.parent
        return found[::-1]

    def walk(self) -> list[Part]:
        """Itself and all inside it, each group before its parts."""
        found, waiting = [], [self]
        while waiting:
            found.append(part := waiting.pop())
            if part.children:
                waiting += reversed(part.children.values())
        return found

    @cached_property
    def contents(self) -> dict[Role, list[Part]]:
        """What `walk` gives, by role. Ask only once the hierarchy is complete."""
        found: dict[Role, list[Part]] = {role: [] for role in Role}
        for role, parts in itertools.groupby(self.walk(), attrgetter("role")):
            found[role] += parts
        return found

    def span(self, turns: Turns) -> Span | None:
        """The operations that it stands for in these turns."""
        if self.role is Role.OPERATION and (item := self.items.get(turns)):
            return Span(item.place, item.place + 1)
        return self.spans.get(turns)


class Edge(NamedTuple):
    """An example of what passes between two parts."""

    source: Item
    reader: Item
    position: int  # -1 if the reader must only run later


class Parts:
    """Makes the parts of one hierarchy, and numbers them."""

    def __init__(self) -> None:
        self.whole = Part(0, Role.SCOPE, None)
        self.numbered = [self.whole]

    def child(self, parent: Part, key: Hashable, role: Role) -> Part:
        """The part of `parent` that has this key. It is made if there is none yet."""
        if key not in parent.children:
            parent.children[key] = part = Part(len(self.numbered), role, parent)
            self.numbered.append(part)
        return parent.children[key]


def in_runs(row: list[T]) -> list[list[T]]:
    """Too many things to stand side by side, cut into a few runs."""
    size = max(_RUNS, -(-len(row) // _RUNS))
    return [row[start : start + size] for start in range(0, len(row), size)]
