"""Walks over the graph. None recurses, as a graph can be far deeper than Python's stack."""

import gc
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import TypeVar

from nbtensor.graph.node import Node

_T = TypeVar("_T")


def ancestry(roots: Iterable[Node], through: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all they depend on, oldest first. `through` picks the nodes to look behind."""
    seen = set(roots)
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        if through is None or through(node):
            for earlier in node.inputs + node.after:
                if earlier not in seen:
                    seen.add(earlier)
                    waiting.append(earlier)
    return sorted(seen, key=attrgetter("number"))


def upstream(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and the nodes whose values they need, oldest first, short of the `known` ones."""
    seen = {root for root in roots if root not in known}
    waiting = list(seen)
    while waiting:
        for source in waiting.pop().inputs:
            if source not in seen and source not in known:
                seen.add(source)
                waiting.append(source)
    return sorted(seen, key=attrgetter("number"))


def interpret(
    roots: Sequence[Node], rule: Callable[[Node, list[_T]], _T], known: dict[Node, _T]
) -> list[_T]:
    """What `rule` makes of each root, given a node and what it made of that node's inputs.

    The walk stops at the nodes in `known`, and adds all that it finds to it.
    """
    for node in upstream(roots, known):
        if node not in known:  # a rule may itself have come by here
            known[node] = rule(node, [known[source] for source in node.inputs])
    return [known[root] for root in roots]


@contextmanager
def uncollected() -> Iterator[None]:
    """For making a large graph. All of it stays, so looking for garbage only doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
