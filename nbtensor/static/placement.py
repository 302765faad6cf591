"""Which worker each node of a graph is for. It is settled when the node is made."""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import EllipsisType
from typing import Any

from nbtensor.graph.definition import Worker
from nbtensor.graph.errors import GraphError
from nbtensor.graph.node import Node
from nbtensor.ops.sources import assign, group, input_, pick

Choice = Worker | EllipsisType | None  # None is the client, and ... is wherever the operands are


class Placement:
    def __init__(self) -> None:
        self.workers: dict[Node, Worker] = {}  # any other node is the client's
        self.choice: Choice = ...  # for the nodes that are made next
        self.undecided: set[Node] = set()  # a module's variables, until its call first uses them

    @contextmanager
    def on(self, choice: Choice) -> Iterator[None]:
        before, self.choice = self.choice, choice
        try:
            yield
        finally:
            self.choice = before

    def beside(self, node: Node) -> AbstractContextManager[None]:
        """A block in which new nodes go where `node` is."""
        return self.on(self.workers.get(node))

    def place(self, node: Node) -> None:
        if node.op is assign or node.op is pick:
            self._decide(node.inputs[:1], self.choice)
            self.put(node, self.workers.get(node.inputs[0]))
        elif node.op is not group:
            self.put(node, self._by_operands(node) if self.choice is ... else self.choice)
            self._decide(node.inputs, self.workers.get(node))

    def put(self, node: Node, choice: Choice) -> None:
        if choice is None or choice is ...:
            self.workers.pop(node, None)
        else:
            self.workers[node] = choice

    def _by_operands(self, node: Node) -> Worker | None:
        """With a variable if there is one, so that weights do not travel."""
        placed = [source for source in node.inputs if source in self.workers]
        return self.workers[min(placed, key=lambda x: x.op is not input_)] if placed else None

    def _decide(self, variables: tuple[Node, ...], choice: Choice) -> None:
        for variable in self.undecided.intersection(variables):
            self.undecided.remove(variable)
            if choice is not ...:
                self.put(variable, choice)


def checked_worker(worker: Any) -> Worker:
    if isinstance(worker, str) and worker:
        return str(worker)
    if hasattr(worker, "__index__") and not isinstance(worker, bool) and worker >= 0:
        return operator.index(worker)
    raise GraphError(
        f"A worker is known by a number from 0 or by its name in Dask, not by {worker!r:.60}. "
        "Write graph.worker(0) or graph.worker('name'), and graph.device for a device."
    )
