"""Nesting a graph's operations by the scopes that they ran in, and finding the loops among them.

Straight-line code passes each place in the program once, so whatever comes up again is in a loop.
No values or wiring are compared, and so a body that reads `x[t]` or has an `if` still rolls.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import is_

from nbtensor.display.explorer.bodies import LoopScope
from nbtensor.display.explorer.items import Item
from nbtensor.graph.scopes import Scope

FEWEST_TURNS = 4
FEWEST_OPERATIONS = 12
FEWEST_LAYERS = 6  # turns, if each has weights of its own

DEEPEST_SCOPE = 8  # scopes further in count as part of the one at this depth

_DIGITS = re.compile(r"\d+")

Chain = tuple[Scope, ...]  # outermost first


@dataclass(slots=True)
class Stretch:
    """Operations `start` to `stop`: a single one, a visit to a scope, or a loop."""

    mark: Hashable  # equal for stretches that the same code made
    start: int
    stop: int
    scope: Scope | None = None
    inside: list[Stretch] = field(default_factory=list)
    turns: list[list[Stretch]] = field(default_factory=list)


def rolled(run: list[Stretch], operations: Sequence[Item]) -> list[Stretch]:
    """`run`, with one stretch in the place of each outermost loop."""
    last = {stretch.mark: place for place, stretch in enumerate(run)}
    if len(run) - len(last) < FEWEST_TURNS - 1:
        return run
    found: list[Stretch] = []
    start = end = 0
    for place, stretch in enumerate(run):
        end = max(end, last[stretch.mark])
        if place == end:
            found += _as_loop(run[start : end + 1], operations)
            start = end + 1
    return found


def _as_loop(span: list[Stretch], operations: Sequence[Item]) -> list[Stretch]:
    if span[-1].stop - span[0].start < FEWEST_OPERATIONS or len(span) < FEWEST_TURNS:
        return span
    cuts = _cuts(span, operations)
    turns = [span[start:stop] for start, stop in itertools.pairwise(cuts)]
    if len(turns) < FEWEST_TURNS:
        return span
    bodies = Counter(frozenset(stretch.mark for stretch in turn) for turn in turns)
    if len(frozenset().union(*bodies)) > 2 * len(bodies.most_common(1)[0][0]) + 2:
        return span
    first, stop = 0, len(turns)
    second, third = _weights(turns[1], operations), _weights(turns[2], operations)
    if (second or third) and set(second).isdisjoint(third):
        first, stop = _like_layers(turns, operations)
        if stop - first < FEWEST_LAYERS:
            return span
    mark = ("loop", turns[first + 1][-1].mark)
    loop = Stretch(mark, turns[first][0].start, turns[stop - 1][-1].stop, turns=turns[first:stop])
    return [*span[: cuts[first]], loop, *span[cuts[stop] :]]


def _cuts(span: list[Stretch], operations: Sequence[Item]) -> list[int]:
    """Where the turns of the outermost loop begin, and where the last one ends."""
    sites = [operations[stretch.stop - 1].site for stretch in span]
    orders = [site.order if site else () for site in sites]
    jumps = {place for place in range(1, len(span)) if orders[place] <= orders[place - 1]}
    if len({(span[place - 1].mark, span[place].mark) for place in jumps}) == 1:
        return sorted({0, *jumps, len(span)})  # the code jumps back in one place only
    places: dict[Hashable, list[int]] = {}
    for place, stretch in enumerate(span):
        places.setdefault(stretch.mark, []).append(place)
    # What the outermost loop does itself comes up least often. A turn or two may lack it.
    counts = [len(found) for found in places.values() if len(found) >= FEWEST_TURNS]
    if not counts:
        return [0, len(span)]
    rare = [found for found in places.values() if 0 <= len(found) - min(counts) <= 2]
    choices = [found for found in rare if found[0] == 0]
    choices += [[place + 1 for place in found] for found in rare if found[-1] == len(span) - 1]
    best = max([*choices, *rare], key=lambda cuts: cuts[len(cuts) // 2] in jumps)
    return sorted({0, *best, len(span)})


def _weights(turn: list[Stretch], operations: Sequence[Item]) -> list[Item]:
    made = operations[turn[0].start : turn[-1].stop]
    return [source for item in made for source in item.inputs if source.is_weight]


def _like_layers(turns: list[list[Stretch]], operations: Sequence[Item]) -> tuple[int, int]:
    """The longest run of turns that do the same with weights of the same shapes."""
    signatures = (
        ([stretch.mark for stretch in turn], [w.shape for w in _weights(turn, operations)])
        for turn in turns
    )
    ends = itertools.accumulate(
        (len(list(run)) for _, run in itertools.groupby(signatures)), initial=0
    )
    return max(itertools.pairwise(ends), key=lambda run: run[1] - run[0])


def regroup(operations: list[Item]) -> None:
    """Reorder the operations of a static graph, so that visits to a scope are side by side."""
    known: dict[Scope | None, Chain] = {None: ()}
    operations[:] = regrouped(operations, {item: _chain(item.scope, known) for item in operations})
    for place, item in enumerate(operations):
        item.place = place


def visits(operations: Sequence[Item], static: bool) -> list[Stretch]:
    """The operations, nested by the scopes that they ran in."""
    top = Stretch(None, 0, 0)
    stack = [top]
    chain: Chain = ()
    known: dict[Scope | None, Chain] = {None: ()}
    for item in (*operations, None):
        wanted = _chain(item.scope, known) if item else ()
        if wanted is not chain:
            alike = map(is_one_scope if static else is_, chain, wanted)
            shared = sum(itertools.takewhile(bool, alike))
            if item and _is_slice_of_data(item):
                wanted = wanted[:shared]  # it only got its node inside the scope that reads it
            while len(stack) > shared + 1:
                visit = stack.pop()
                stack[-1].inside.append(_finished(visit, operations))
            stack += [Stretch(None, 0, 0, scope) for scope in wanted[shared:]]
            chain = wanted
        if item:
            mark = (item.op, item.site and item.site.number)
            stack[-1].inside.append(Stretch(mark, item.place, item.place + 1))
    return top.inside


def _is_slice_of_data(item: Item) -> bool:
    borrowed = item.readers and item.site is item.readers[0][0].site
    return item.op == "index" and bool(borrowed) and not item.flows


def _finished(visit: Stretch, operations: Sequence[Item]) -> Stretch:
    assert visit.scope is not None
    first, last = visit.inside[0], visit.inside[-1]
    # A frame round a module that is one op, such as ReLU, would only repeat its name.
    alone = visit.scope.kind and last.stop - first.start == 1 and not first.inside
    if alone and not any(source.is_weight for source in operations[first.start].inputs):
        return first
    visit.start, visit.stop = first.start, last.stop
    # In a static graph, a scope's name is how its nodes are found: `layer1` is not `layer2`.
    named = operations[first.start].path and not visit.scope.kind
    name = visit.scope.name if named else _DIGITS.sub("", visit.scope.name)
    visit.mark = (visit.scope.kind, name, last.mark)
    return visit


def _chain(scope: Scope | None, known: dict[Scope | None, Chain]) -> Chain:
    unknown = []
    while scope is not None and scope not in known:
        unknown.append(scope)
        scope = scope.parent
    chain = known[scope]
    for inner in reversed(unknown):
        chain = known[inner] = (*chain, inner)[:DEEPEST_SCOPE]
    return chain


@dataclass(eq=False)
class _Visit:
    position: int
    items: list[Item] = field(default_factory=list)
    is_needed: bool = False  # by a later visit


def is_one_scope(a: Scope, b: Scope) -> bool:
    """Whether these are visits to one named scope. A loop or a module's call stands alone."""
    return a is b or (a.name == b.name and _is_named(a) and _is_named(b))


def _is_named(scope: Scope) -> bool:
    return not scope.kind and not isinstance(scope, LoopScope)


def regrouped(
    items: list[Item], chains: dict[Item, tuple[Scope, ...]], depth: int = 0
) -> list[Item]:
    """The operations in an order that they could run in, with visits to a scope side by side.

    Two visits stay apart if something between them needs the first and is needed by the second.
    This recurses only as deep as `chains` are long, which is bounded.
    """
    found: list[_Visit] = []
    visit_of: dict[Item, _Visit] = {}
    latest: dict[str, _Visit] = {}
    runs = groupby(items, lambda item: chains[item][depth] if len(chains[item]) > depth else None)
    for position, (scope, run) in enumerate(runs):
        inside = list(run)
        needs = {
            visit_of[x] for item in inside for x in (*item.inputs, *item.after) if x in visit_of
        }
        visit = latest.get(scope.name) if scope and _is_named(scope) else None
        if visit is not None and any(other.position > visit.position for other in needs):
            if visit.is_needed:
                visit = None
            else:
                visit.position = position
        if visit is None:
            found.append(visit := _Visit(position))
        if scope and _is_named(scope):
            latest[scope.name] = visit
        visit.items += inside
        visit_of |= dict.fromkeys(inside, visit)
        for other in needs - {visit}:
            other.is_needed = True
    ordered = []
    for visit in sorted(found, key=lambda visit: visit.position):
        is_scope = len(chains[visit.items[0]]) > depth
        ordered += regrouped(visit.items, chains, depth + 1) if is_scope else visit.items
    return ordered
