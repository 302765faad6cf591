"""Which groups are open. A picture must stay small enough to read and to lay out."""

from collections.abc import Collection, Iterator, Sequence

from nbtensor.display.explorer.hierarchy import Edge, Hierarchy, Part, Role

MOST_BOXES = 80
MOST_LINKS = 140
EASY_BOXES = 30  # the most that a first view has


class Folding:
    """The parts that get a box when the groups `opened` are open, and the links between them.

    If those are too many, groups are closed again, the last of `opened` last.
    """

    def __init__(self, hierarchy: Hierarchy, opened: Sequence[Part]) -> None:
        self.hierarchy = hierarchy
        wanted = dict.fromkeys(opened)
        self.opened = _within_limit(hierarchy, wanted)
        self.closed = len(_reachable(wanted)) - len(self.opened)  # to stay within the limit
        units = list(visible(hierarchy.whole, self.opened))
        self.unit_of = {part: unit for unit in units for part in unit.walk()}
        links: dict[tuple[Part, Part], Edge] = {}
        self.ordered: set[tuple[Part, Part]] = set()  # the links that hold a control dependency
        for (source, reader), edge in hierarchy.edges.items():
            ends = self.unit_of[source], self.unit_of[reader]
            if ends[0] is not ends[1]:
                links.setdefault(ends, edge)
                if edge.position < 0:
                    self.ordered.add(ends)
        self.units = _in_reading_order(units, links)
        places = {unit: place for place, unit in enumerate(self.units)}
        shortest = set(sorted(links, key=lambda k: abs(places[k[1]] - places[k[0]]))[:MOST_LINKS])
        self.links = {ends: edge for ends, edge in links.items() if ends in shortest}
        self.left_out = len(links) - len(self.links)


def visible(group: Part, opened: Collection[Part]) -> Iterator[Part]:
    for child in group.children.values():
        if child in opened:
            yield from visible(child, opened)
        else:
            yield child


def to_depth(hierarchy: Hierarchy, depth: int, *, loops: bool = True) -> list[Part]:
    """The groups that open `depth` levels of scopes, innermost first. A loop is not a level."""
    found: list[Part] = []
    waiting = [(hierarchy.whole, depth)]
    for group, left in waiting:
        for child in group.children.values():
            if child.role is Role.LOOP and loops:
                waiting.append((child, left))
            elif child.is_group and child.role is not Role.LOOP and left:
                waiting.append((child, left - 1))
            else:
                continue
            found.append(child)
        if len(found) > 4 * MOST_BOXES:
            break
    return found[::-1]


def first_views(hierarchy: Hierarchy) -> list[list[Part]]:
    """Ways to open the graph that have few enough boxes, from the most open to the least."""
    for loops in (True, False):
        found: list[list[Part]] = []
        for depth in range(64):
            opened = to_depth(hierarchy, depth, loops=loops)
            units = list(visible(hierarchy.whole, set(opened)))
            if len(units) > EASY_BOXES or (found and len(opened) == len(found[0])):
                break
            if found and _is_one_block(hierarchy, found[0]):
                found.clear()
            found.insert(0, opened)
        if found and not (loops and _is_one_block(hierarchy, found[0])):
            break
    if not found or _is_one_block(hierarchy, found[0]):  # more boxes are better than a single one
        depth = next(d for d in range(64) if not _is_one_block(hierarchy, to_depth(hierarchy, d)))
        return [to_depth(hierarchy, depth)]
    return found


def _is_one_block(hierarchy: Hierarchy, opened: list[Part]) -> bool:
    """Whether one closed scope, such as a whole model, is the only group in sight."""
    groups = [unit for unit in visible(hierarchy.whole, set(opened)) if unit.is_group]
    return len(groups) == 1 and groups[0].role is Role.SCOPE and not groups[0].loops


def _reachable(opened: Collection[Part]) -> list[Part]:
    return [p for p in opened if p.is_group and all(g in opened for g in p.lineage())]


def _within_limit(hierarchy: Hierarchy, wanted: Collection[Part]) -> dict[Part, None]:
    kept: set[Part] = set()
    boxes = len(hierarchy.whole.children)
    for part in reversed(_reachable(wanted)):
        for group in part.lineage():
            if group not in kept:
                if boxes + len(group.children) - 1 > MOST_BOXES:
                    break
                boxes += len(group.children) - 1
                kept.add(group)
    return dict.fromkeys(part for part in wanted if part in kept)


def _in_reading_order(units: list[Part], links: Collection[tuple[Part, Part]]) -> list[Part]:
    """Each after its sources, and a leaf just before the first box that reads it."""
    sources: dict[Part, list[Part]] = {unit: [] for unit in units}
    for source, reader in links:
        sources[reader].append(source)
    order: list[Part] = []
    begun: set[Part] = set()

    def add(unit: Part) -> None:
        if unit not in begun:
            begun.add(unit)
            for source in sources[unit]:
                add(source)
            order.append(unit)

    for unit in sorted(units, key=lambda unit: not unit.spans and unit.role is not Role.OPERATION):
        add(unit)
    return order
