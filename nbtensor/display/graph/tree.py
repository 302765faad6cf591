"""Building the tree of parts from a graph's items, and finding what passes between the parts."""

from __future__ import annotations

from collections.abc import Hashable

from nbtensor.display.graph.homes import place_leaves
from nbtensor.display.graph.items import Item, Items, Turns
from nbtensor.display.graph.loops import Stretch, rolled
from nbtensor.display.graph.parts import Edge, Part, Parts, Role, Span, in_runs
from nbtensor.display.graph.visits import regroup, visits

DEEPEST_LOOP = 4
LONGEST_RUN = 40  # more parts than this side by side are split into runs


class Tree:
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
