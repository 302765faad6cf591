"""Finding the loops in a run of operations and scopes.

Straight-line code passes each place in the program once, so whatever comes up again is in a loop.
No values or wiring are compared, and so a body that reads `x[t]` or has an `if` still rolls.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from nbtensor.display.graph.items import Item
from nbtensor.graph.scopes import Scope

FEWEST_TURNS = 4
FEWEST_OPERATIONS = 12
FEWEST_LAYERS = 6  # turns, if each has weights of its own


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
    looks = (
        ([stretch.mark for stretch in turn], [w.shape for w in _weights(turn, operations)])
        for turn in turns
    )
    ends = itertools.accumulate((len(list(run)) for _, run in itertools.groupby(looks)), initial=0)
    return max(itertools.pairwise(ends), key=lambda run: run[1] - run[0])
