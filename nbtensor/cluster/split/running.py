"""A run across workers: each part is a Dask task, and Dask carries the values between them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtensor.cluster.split.hosts import Host
from nbtensor.cluster.split.packing import packed
from nbtensor.cluster.split.parts import Cut, Part
from nbtensor.cluster.split.tasks import Errand
from nbtensor.cluster.split.worker_store import Load, Recipe, Routine, Values, compute
from nbtensor.graph.devices import CPU, Array, move
from nbtensor.graph.node import Node
from nbtensor.static.executor import Compiling
from nbtensor.static.plans import Plan, Work
from nbtensor.static.running import blame

_numbers = itertools.count()
_SLOWEST_FIRST = ("cupy", "numpy", "llvm")


class SplitRun:
    """Some fetches, for feeds of some shapes.

    Args:
        plan: What the run needs.
        work: That, for the sizes of these feeds.
        host_of: The host of each of the graph's nodes; None for the client.
        compiling: When and how each part is compiled.
        perform: Calls `attempt` until no worker is lost, and commits what it did.
    """

    def __init__(
        self,
        plan: Plan,
        work: Work,
        host_of: Callable[[Node], Host | None],
        compiling: Compiling,
        perform: Callable[["SplitRun", Sequence[Array]], list[Array]],
    ) -> None:
        self.plan, self.backend, self._work, self._perform = plan, "numpy", work, perform
        self._cut = cut = Cut(plan, work, host_of)
        self.numbers = {part: next(_numbers) for part in cut.parts}
        self.hosts: set[Host] = {part.place for part in cut.parts} - {None}
        self._recipes = {part: _recipe(part, compiling) for part in cut.parts}
        self._own: dict[Part, Routine] = {}
        self._read = {giver for part in cut.parts for giver in part.takes.values()}
        ends = [node for part in cut.parts for node in (*part.takes, *part.outputs)]
        self.nbytes = sum(math.prod(node.shape) * node.dtype.itemsize for node in ends)

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        return self._perform(self, feeds)

    def attempt(
        self, errand: Errand, feeds: Sequence[Array], buffers: Mapping[Node, Array]
    ) -> tuple[list[Array], Values]:
        """The results, and new values for the client's own variables."""
        errand.blame = self._blame
        sources = [*feeds, *(buffers.get(variable) for variable in self.plan.reads)]
        pairs = zip(self._work.inputs, sources, strict=True)
        here = Load({node.number: move(x, CPU) for node, x in pairs if x is not None})
        futures: dict[Part, dict[Host | None, Any]] = {}  # of what it gives to each place
        heard: set[Part] = set()
        written: Values = {}

        def hear(givers: list[Part]) -> None:
            news = [part for part in dict.fromkeys(givers) if part not in heard]
            for load in errand.gather([futures[part][None] for part in news]):
                absorb(load)
            heard.update(news)

        def absorb(load: Load) -> None:
            here.values |= load.values
            here.backends |= load.backends

        for part in self._cut.parts:
            givers = [g for g in dict.fromkeys(part.takes.values()) if g in futures]
            if part.place is None:
                hear(givers)
                if part not in self._own:
                    self._own[part] = Routine(self._recipes[part], {})
                load, new = self._own[part]([here], "")
                errand.check(load.failure)
                absorb(load)
                written |= new
            else:
                sent = [n.number for n, giver in part.takes.items() if giver not in futures]
                own = errand.deliver(part.place, {number: here.values[number] for number in sent})
                loads = [futures[giver][part.place] for giver in givers]
                futures[part] = self._submit(errand, part, [*own, *loads])
        hear([part for part, given in futures.items() if None in given])
        for part in futures:
            part.place.knows.add(self.numbers[part])
        self.backend = min(here.backends, key=_SLOWEST_FIRST.index)
        results = [move(np.array(here.values[n.number]), n.device) for n, _ in self._cut.results]
        return results, written

    def _submit(self, errand: Errand, part: Part, loads: list[Any]) -> dict[Host | None, Any]:
        host, number, recipe = part.place, self.numbers[part], self._recipes[part]
        told = None if number in host.knows else errand.send(host, recipe, len(recipe.nodes))
        whole = errand.submit(host, compute, number, told, *loads)
        # A failure passes down the line, so the client need only hear from the end of it.
        wanted: dict[Host | None, list[int]] = {} if part in self._read else {None: []}
        for node, places in part.gives.items():
            for place in places:
                wanted.setdefault(place, []).append(node.number)
        return {
            place: whole
            if place is host or len(numbers) == len(part.gives)
            else errand.select(host, whole, numbers)
            for place, numbers in wanted.items()
        }

    def _blame(self, error: Exception, number: int) -> None:
        for node, original in self._work.origin.items():
            if node.number == number:
                blame(error, original)


def _recipe(part: Part, compiling: Compiling) -> Recipe:
    data, nodes = packed(part.inputs, part.outputs)
    lists = nodes, part.takes, part.reads.values(), part.gives, part.writes.values()
    numbers, takes, reads, gives, writes = ([node.number for node in each] for each in lists)
    return Recipe(data, numbers, takes, reads, gives, writes, compiling)
