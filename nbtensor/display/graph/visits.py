"""Nesting the operations of a graph by the scopes that they ran in."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from operator import is_

from nbtensor.display.graph.items import Item
from nbtensor.display.graph.loops import Stretch
from nbtensor.display.graph.regrouping import is_one_scope, regrouped
from nbtensor.graph.scopes import Scope

DEEPEST_SCOPE = 8  # scopes further in count as part of the one at this depth

_DIGITS = re.compile(r"\d+")

Chain = tuple[Scope, ...]  # outermost first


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
