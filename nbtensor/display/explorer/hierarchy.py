"""A graph as a hierarchy of parts, and what passes between them.

A loop's body is in it once, and stands for all its turns.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable
from enum import Enum
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, TypeVar

from nbtensor.display.explorer.items import Item, Items, Turns
from nbtensor.display.explorer.nesting import DEEPEST_SCOPE, Stretch, regroup, rolled, visits
from nbtensor.graph.scopes import Scope

_RUNS = 12

T = TypeVar("T")

DEEPEST_LOOP = 4
LONGEST_RUN = 40  # more parts than this side by side are split into runs

_MOST_LEAVES = 24

Alike = tuple[list[Item], int]  # the leaves of one part, and how many loops they differ by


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


Entries = dict[tuple[Part, int], Part]  # carried values, by the part and position that read them


class Hierarchy:
    def __init__(self, items: Items, *, loops: bool = True, static: bool = False) -> None:
        self.operations, self._rolls = items.operations, loops
        if static:
            regroup(self.operations)
        self._made = Parts()
        self.parts, self.whole = self._made.numbered, self._made.whole
        self.edges: dict[tuple[Part, Part], Edge] = {}
        self._fill(self.whole, visits(self.operations, static), ())
        self._entries = self._find_carried()
        place_leaves(self._made, items.leaves, self._entries)
        self._link(items.leaves)
        self._count_parameters()

    def source_of(self, reader: Item, position: int) -> Part:
        """The part from which an input of `reader` comes."""
        source = reader.inputs[position]
        entry = self._entries.get((reader.part, position)) if reader.turns else None
        if entry is None:
            return source.part
        if source.place >= 0 and (carried := self._carried(source, reader)):
            return carried
        is_first_state = source.place < 0 or entry.parent not in source.part.loops
        return entry if is_first_state and reader.turns[len(entry.loops) - 1] < 2 else source.part

    def _fill(self, parent: Part, run: list[Stretch], turns: Turns) -> None:
        if self._rolls and len(turns) < DEEPEST_LOOP and parent.role is not Role.RUN:
            run = rolled(run, self.operations)
        if len(run) > LONGEST_RUN:
            run = [Stretch("run", cut[0].start, cut[-1].stop, inside=cut) for cut in in_runs(run)]
        seen: dict[Hashable, int] = {}
        for stretch in run:
            seen[stretch.mark] = count = seen.get(stretch.mark, 0) + 1
            key = (stretch.mark, count)
            if stretch.turns:
                part = self._made.child(parent, key, Role.LOOP)
                part.spans[turns] = Span(stretch.start, stretch.stop, turns=len(stretch.turns))
                for t, turn in enumerate(stretch.turns):
                    self._fill(part, turn, (*turns, t))
            elif stretch.inside:
                part = self._made.child(parent, key, Role.SCOPE if stretch.scope else Role.RUN)
                part.spans[turns] = Span(stretch.start, stretch.stop, stretch.scope)
                self._fill(part, stretch.inside, turns)
            else:
                item = self.operations[stretch.start]
                item.part, item.turns = self._made.child(parent, key, Role.OPERATION), turns
                item.part.items[turns] = item

    def _find_carried(self) -> dict[tuple[Part, int], Part]:
        """Give each value that crosses from turn to turn a part. Returns them by who reads them."""
        entries: dict[tuple[Part, int], Part] = {}
        for reader in self.operations:
            for position, source in enumerate(reader.inputs if reader.turns else ()):
                if source.place >= 0 and (carried := self._carried(source, reader)):
                    carried.items[reader.turns[: len(carried.loops)]] = source
                    other = entries.setdefault((reader.part, position), carried)
                    if len(carried.loops) > len(other.loops):
                        entries[reader.part, position] = carried
        return entries

    def _carried(self, source: Item, reader: Item) -> Part | None:
        if source.turns != reader.turns:
            for depth, loop in enumerate(reader.part.loops[: len(source.turns)]):
                if source.part.loops[depth] is not loop:
                    break
                if lag := min(reader.turns[depth] - source.turns[depth], 3):
                    part = self._made.child(loop, (source.part, lag), Role.CARRIED)
                    part.lag, part.origin = lag, source.part
                    return part
        return None

    def _link(self, leaves: list[Item]) -> None:
        edges = self.edges
        for reader in self.operations:
            for position, source in enumerate(reader.inputs):
                if source.literal:
                    continue
                part = self.source_of(reader, position)
                if (part, reader.part) not in edges:
                    edges[part, reader.part] = Edge(source, reader, position)
                turns = reader.turns[: len(part.loops)]
                if part.role is Role.CARRIED and turns not in part.items:  # its first state
                    part.items[turns] = source
                    if source.part is not part:
                        edges.setdefault((source.part, part), Edge(source, reader, position))
        for later in (*leaves, *self.operations):
            for earlier in later.after:
                edges.setdefault((earlier.part, later.part), Edge(earlier, later, -1))

    def _count_parameters(self) -> None:
        for part in self.parts:
            if part.role is Role.LEAF and next(iter(part.items.values())).is_weight:
                first = next(iter(part.items))
                for group in part.lineage():
                    depth = len(group.loops)
                    sizes = (x.size for t, x in part.items.items() if t[:depth] == first[:depth])
                    group.parameters += sum(sizes)


def place_leaves(parts: Parts, leaves: list[Item], entries: Entries) -> None:
    """Give each leaf its part. Leaves that a loop reads in one place, turn by turn, share one."""
    slots: dict[tuple[Part, int, Hashable], list[Item]] = {}
    _place_declared(parts, [leaf for leaf in leaves if leaf.declared])
    for leaf in leaves:
        if leaf.declared:
            continue
        if not leaf.readers:
            slots[parts.whole, 0, leaf] = [leaf]
            continue
        first, position = leaf.readers[0]
        owner = _common([reader.part for reader, _ in leaf.readers])
        last = leaf.readers[-1][0].turns
        depth = 0
        while depth < len(owner.loops_inside) and first.turns[depth] == last[depth]:
            depth += 1
        leaf.turns = first.turns[:depth]
        slots.setdefault((owner, depth, (first.part, position)), []).append(leaf)
    owners: dict[Part, list[Alike]] = {}
    for (owner, depth, _), alike in slots.items():
        leaf = alike[0]
        if len({each.turns for each in alike}) < len(alike):
            owners.setdefault(owner, []).extend(([each], 0) for each in alike)
        elif len(alike) > 1:
            is_data = not leaf.is_weight and not (leaf.name and leaf.name.is_buffer)
            owner = owner.loops_inside[depth - 1] if is_data else owner
            owners.setdefault(owner, []).append((alike, depth))
        elif not _starts_loop(leaf, entries):
            if _comes_from_outside(leaf, owner):
                owner = parts.whole
            owners.setdefault(owner, []).append((alike, 0))
    for owner, found in owners.items():
        _add_leaves(parts, owner, found)


def _place_declared(parts: Parts, leaves: list[Item]) -> None:
    """A static graph's sources stay in their own scopes, and a layer's with that layer."""
    scopes: dict[tuple[str, ...], Part] = {(): parts.whole}
    for part in parts.numbered if leaves else ():
        for span in part.spans.values() if part.role is Role.SCOPE else ():
            if span.scope is not None:
                scopes.setdefault(span.scope.path, part)
    owners: dict[Part, list[Alike]] = {}
    for leaf in leaves:
        path = leaf.scope.path[:DEEPEST_SCOPE] if leaf.scope else ()
        if leaf.declared == "layer variable" and leaf.readers:
            owner = leaf.readers[0][0].part.parent or parts.whole
        elif path not in scopes:  # it holds no operation
            known = max(n for n in range(len(path)) if path[:n] in scopes)
            around = _outside_loops(scopes[path[:known]])
            owner = scopes[path] = parts.child(around, ("declared", path), Role.RUN)
            owner.label = "/".join(path[known:])
        else:
            owner = scopes[path]
        owners.setdefault(_outside_loops(owner), []).append(([leaf], 0))
    for owner, found in owners.items():
        _add_leaves(parts, owner, found)


def _starts_loop(leaf: Item, entries: Entries) -> bool:
    """A nameless first state needs no box: it is what the loop carries into its first turn."""
    found = {entries.get((reader.part, position)) for reader, position in leaf.readers}
    if leaf.name or leaf.is_weight or len(found) != 1 or (carried := found.pop()) is None:
        return False
    leaf.part, leaf.turns = carried, leaf.readers[0][0].turns[: len(carried.loops)]
    return True


def _add_leaves(parts: Parts, owner: Part, found: list[Alike]) -> None:
    if len(found) > _MOST_LEAVES:
        for cut in in_runs(found):
            _add_leaves(parts, parts.child(owner, ("leaves", len(owner.children)), Role.RUN), cut)
        return
    for alike, depth in found:
        part = parts.child(owner, ("leaf", len(owner.children)), Role.LEAF)
        part.loops = part.loops[:depth]
        for leaf in alike:
            leaf.part, leaf.turns = part, leaf.turns[:depth]
            part.items[leaf.turns] = leaf


def _common(parts: list[Part]) -> Part:
    """The innermost group that holds all of `parts`."""
    owners = {part.parent for part in parts if part.parent}
    if len(owners) == 1:
        return owners.pop()
    counts = Counter(group for owner in owners for group in owner.lineage())
    shared = [group for group, count in counts.items() if count == len(owners)]
    outermost = parts[0].lineage()[0].parent
    assert outermost is not None
    return shared[-1] if shared else outermost


def _outside_loops(part: Part) -> Part:
    while part.loops_inside and part.parent is not None:
        part = part.parent
    return part


def _comes_from_outside(leaf: Item, owner: Part) -> bool:
    """Data stays outside the frames. Weights, and the odd mask, belong where they are used."""
    name = leaf.name
    if name and (name.is_parameter or name.is_buffer):
        return False
    if leaf.turns:  # only one turn of a loop reads it
        return True
    if leaf.is_weight:
        spans = (span for group in owner.lineage() for span in list(group.spans.values())[:1])
        return name is not None and any(span.scope and span.scope.kind for span in spans)
    return name is not None or bool(leaf.readers and leaf.readers[0][0].place == 0)
