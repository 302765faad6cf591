"""Keeping a picture small enough to read and to lay out: fold scopes, then cut off the oldest."""

from dataclasses import dataclass
from typing import TypeAlias

from nbtensor.display.graph.structure import Structure
from nbtensor.graph.node import Node
from nbtensor.graph.scopes import Scope

MOST_BOXES = 60
MOST_LINKS = 120
EASY_BOXES = 36  # what folding and cutting aim for: a screenful or two

Unit: TypeAlias = Node | Scope | None  # what one box stands for; None is all that was cut off


@dataclass(frozen=True)
class Folding:
    depth: int  # this many levels of scopes are open
    members: dict[Unit, list[Node]]  # each unit after its sources
    unit_of: dict[Node, Unit]
    links: list[tuple[Node, Node | Scope]]  # a value, and another unit that reads it

    @property
    def fits(self) -> bool:
        return len(self.members) <= MOST_BOXES and len(self.links) <= MOST_LINKS


def fold(graph: Structure, depth: int | None) -> Folding:
    """Open `depth` levels of scopes, or if None as many as fit. Cut off what still does not."""
    depths = _depths_to_try(graph) if depth is None else [depth]
    for level in depths:
        units: dict[Node, Unit] = {
            node: chain[level] if len(chain) > level else node
            for node, chain in graph.chains.items()
        }
        folding = _group(graph, units, level)
        if folding.fits and len(folding.members) <= EASY_BOXES:
            break
    return folding if folding.fits else _cut(graph, folding)


def _depths_to_try(graph: Structure) -> list[int]:
    """Deepest first, and never so shallow that a whole model would be a single block."""
    chains = set(graph.chains.values())
    deepest = max(map(len, chains))
    shallowest = 0
    while len({chain[shallowest] for chain in chains if len(chain) > shallowest}) == 1:
        shallowest += 1
    return list(range(deepest, shallowest - 1, -1))


def _group(graph: Structure, unit_of: dict[Node, Unit], depth: int) -> Folding:
    members: dict[Unit, list[Node]] = {}
    links: dict[tuple[Node | None, Unit], Node] = {}
    for node in graph.nodes:
        unit = unit_of[node]
        members[unit] = members.pop(unit, [])  # a block takes the place of its last node
        members[unit].append(node)
        for source in graph.sources[node]:
            if unit_of[source] is not unit:
                # However many values come from what was cut off, one link a reader will do.
                links[None if unit_of[source] is None else source, unit] = source
    if None in members:
        members = {None: members.pop(None), **members}
    pairs = [(source, unit) for (_, unit), source in links.items() if unit is not None]
    return Folding(depth, members, unit_of, pairs)


def _cut(graph: Structure, whole: Folding) -> Folding:
    """Keep the newest units. Nothing that is cut off then depends on an op that is kept."""
    readers: dict[Unit, int] = dict.fromkeys(whole.members, 0)
    for source, _ in whole.links:
        readers[whole.unit_of[source]] += 1
    kept: set[Unit] = set()
    links = 0
    for unit in reversed(whole.members):
        links += readers[unit] + 1  # it may need one from the box of all that was cut off
        if len(kept) == EASY_BOXES - 1 or links > MOST_LINKS:
            break
        kept.add(unit)
    units = {node: unit if unit in kept else None for node, unit in whole.unit_of.items()}
    return _group(graph, units, whole.depth)
