"""Cutting the work of a run into parts, each of which one place computes without waiting."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Kind
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import ancestry
from nbtensor.ops.logic import copy
from nbtensor.ops.sources import constant, pick
from nbtensor.static.plans import RunPlan

Location = Hashable  # None is the client
_LIGHT = (Kind.SOURCE, Kind.ELEMENTWISE, Kind.MOVEMENT)


@dataclass(eq=False)
class WorkerPart:
    place: Any
    takes: dict[Node, "WorkerPart | None"] = field(default_factory=dict)  # None: the client has it
    reads: dict[Node, Node] = field(default_factory=dict)  # for an input, the graph's variable
    gives: dict[Node, set[Any]] = field(default_factory=dict)  # with the places that need each
    checks: list[Node] = field(default_factory=list)  # computed only in case they fail
    writes: dict[Node, Node] = field(default_factory=dict)  # for a new value, its variable

    @property
    def inputs(self) -> list[Node]:
        return [*self.takes, *self.reads]

    @property
    def outputs(self) -> list[Node]:
        return [*self.gives, *self.writes, *self.checks]


class Partition:
    """The parts of one run.

    Attributes:
        parts: Each after those that it takes values from.
        results: The plan's results, with the part that gives each; None if the client has it.
    """

    def __init__(
        self, plan: RunPlan, graph: Subgraph, place_of: Callable[[Node], Location]
    ) -> None:
        self._variables = dict(zip(graph.inputs[len(plan.fed) :], plan.reads, strict=True))
        results, checks = graph.outputs[: len(plan.results)], graph.outputs[len(plan.results) :]
        # A node for each write brings the new value to the variable, wherever it was computed.
        writes = {
            make_node(copy, (value,), device=value.device): variable
            for value, variable in zip(graph.updates.values(), plan.writes, strict=True)
        }
        nodes = ancestry([*results, *checks, *writes])
        fed = set(graph.inputs[: len(plan.fed)])
        self._places: dict[Node, Location] = {}
        for node in nodes:
            origin = writes.get(node) or graph.origin(node)
            self._places[node] = None if node in fed else place_of(origin)
            if node.op is pick:
                self._places[node] = self._places[node.inputs[0]]
        self._on_client = fed | {n for n in self._variables if self._places.get(n) is None}
        self._part_of = self._assign_parts(nodes, {*results, *checks, *writes})
        for node, part in self._part_of.items():
            if node in self._variables:
                part.reads[node] = self._variables[node]
            for source in node.inputs:
                self._bring(source, part)
        for node in checks:
            if node in self._part_of:
                self._part_of[node].checks.append(node)
        for node, variable in writes.items():
            self._part_of[node].writes[node] = variable
        self.results = [(node, self._part_of.get(node)) for node in results]
        for node, giver in self.results:
            if giver is not None:
                giver.gives.setdefault(node, set()).add(None)

    def _bring(self, node: Node, part: WorkerPart) -> None:
        giver = self._part_of.get(node)
        if node in self._on_client:
            part.takes[node] = None
        elif node in self._variables and self._places[node] == part.place:
            part.reads[node] = self._variables[node]
        elif node.op is not constant and giver is not None and giver is not part:
            part.takes[node] = giver
            giver.gives.setdefault(node, set()).add(part.place)

    def _assign_parts(
        self, nodes: Sequence[Node], ends: Collection[Node]
    ) -> dict[Node, WorkerPart]:
        """A part is what one place does in one round, and a transfer takes a round.

        Heavy nodes run as early as they can, so that places work side by side. Light ones wait
        for a part that is needed anyway. Each part makes its own constants.
        """
        places = self._places
        earliest: dict[Node, int] = {}
        readers: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            earliest[node] = int(places[node] is not None)  # the client's own work comes first
            for source in node.inputs if node.op is not pick else ():
                maker, crosses = _maker(source), places[source] != places[node]
                if source.op is not constant and (crosses or source not in self._variables):
                    earliest[node] = max(earliest[node], earliest[maker] + crosses)
                    readers[maker].append(node)
        needed = {_maker(node) for node in (*ends, *readers)} - self._on_client
        rounds: dict[Node, int] = {}
        parts: dict[Location, dict[int, WorkerPart]] = defaultdict(dict)
        for node in sorted(needed, key=lambda n: (earliest[n], n.number), reverse=True):
            own, first = parts[places[node]], earliest[node]
            limits = [rounds[r] - (places[r] != places[node]) for r in readers.get(node, ())]
            last = min(limits, default=len(nodes)) if node.op.kind in _LIGHT else first
            rounds[node] = max((n for n in own if first <= n <= last), default=first)
            own.setdefault(rounds[node], WorkerPart(places[node]))
        numbered = [pair for own in parts.values() for pair in own.items()]
        self.parts = [part for _, part in sorted(numbered, key=lambda pair: pair[0])]
        return {n: parts[places[n]][rounds[_maker(n)]] for n in nodes if _maker(n) in rounds}


def _maker(node: Node) -> Node:
    """The results of a node that has several are taken apart where it runs."""
    return node.inputs[0] if node.op is pick else node
