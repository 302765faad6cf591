"""In a static graph a scope is a name, so the visits to it belong in one box."""

from dataclasses import dataclass, field
from itertools import groupby

from nbtensor.display.graph.items import Item
from nbtensor.graph.scopes import Scope


@dataclass(eq=False)
class _Visit:
    position: int
    items: list[Item] = field(default_factory=list)
    is_needed: bool = False  # by a later visit


def is_one_scope(a: Scope, b: Scope) -> bool:
    """Whether these are visits to one named scope. Each call of a module stands alone."""
    return a is b or (a.name == b.name and not a.kind and not b.kind)


def regrouped(
    items: list[Item], chains: dict[Item, tuple[Scope, ...]], depth: int = 0
) -> list[Item]:
    """The operations in an order that they could run in, with visits to a scope side by side.

    Two visits stay apart if something between them needs the first and is needed by the second.
    This recurses only as deep as `chains` are long, which is bounded.
    """
    visits: list[_Visit] = []
    visit_of: dict[Item, _Visit] = {}
    latest: dict[str, _Visit] = {}
    runs = groupby(items, lambda item: chains[item][depth] if len(chains[item]) > depth else None)
    for position, (scope, run) in enumerate(runs):
        inside = list(run)
        needs = {
            visit_of[x] for item in inside for x in (*item.inputs, *item.after) if x in visit_of
        }
        visit = latest.get(scope.name) if scope and not scope.kind else None
        if visit is not None and any(other.position > visit.position for other in needs):
            if visit.is_needed:
                visit = None
            else:
                visit.position = position
        if visit is None:
            visits.append(visit := _Visit(position))
        if scope and not scope.kind:
            latest[scope.name] = visit
        visit.items += inside
        visit_of |= dict.fromkeys(inside, visit)
        for other in needs - {visit}:
            other.is_needed = True
    ordered = []
    for visit in sorted(visits, key=lambda visit: visit.position):
        is_scope = len(chains[visit.items[0]]) > depth
        ordered += regrouped(visit.items, chains, depth + 1) if is_scope else visit.items
    return ordered
