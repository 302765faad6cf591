"""Walks over the graph. None recurses, as a graph can be far deeper than Python's stack."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter

from nbtensor.graph.errors import ShapeError
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.sizes import evaluate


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


def bind(roots: Sequence[Node], sizes: Mapping[str, int]) -> list[Node]:
    """The same graph with numbers for its symbolic sizes. Every shape is checked again."""
    bound: dict[Node, Node] = {}
    for node in ancestry(roots):
        inputs, after = (tuple(bound[n] for n in nodes) for nodes in (node.inputs, node.after))
        attrs = {name: evaluate(value, sizes) for name, value in node.attrs.items()}
        new = bound[node] = make_node(node.op, inputs, attrs, device=node.device, after=after)
        new.scope, new.calls, new.tracked = node.scope, node.calls, node.tracked
        promised = evaluate(node.shape, sizes)
        if new.shape != promised or any(size < 0 for size in promised):
            raise ShapeError(
                f"With the sizes {dict(sizes)}, {node.op} does not give the shape {node.shape} "
                f"that the graph was built on, which would be {promised}: its inputs have shapes "
                f"{[source.shape for source in inputs]}. Use larger sizes."
            )
    return [bound[root] for root in roots]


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
