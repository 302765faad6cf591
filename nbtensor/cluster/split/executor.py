"""A run across workers: each part is a Dask task, and Dask carries the values between them."""

import itertools
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtensor.cluster.split.hosts import Host
from nbtensor.cluster.split.parts import Partition, WorkerPart
from nbtensor.cluster.split.transactions import Transaction
from nbtensor.cluster.split.worker_store import LoadedPart, PartMessage, TaskResult, Values, compute
from nbtensor.graph.devices import CPU, Array, move
from nbtensor.graph.node import Node
from nbtensor.graph.subgraph import Subgraph
from nbtensor.static.executor import CompileOptions, name_node
from nbtensor.static.plans import RunPlan

_numbers = itertools.count()
_SLOWEST_FIRST = ("cupy", "numpy", "llvm")


class SplitExecutor:
    """Some fetches, for feeds of some shapes.

    Args:
        plan: What the run needs.
        graph: That, for the sizes of these feeds.
        host_of: The host of each of the graph's nodes; None for the client.
        options: When and how each part is compiled.
        perform: Calls `attempt` until no worker is lost, and commits what it did.
    """

    def __init__(
        self,
        plan: RunPlan,
        graph: Subgraph,
        host_of: Callable[[Node], Host | None],
        options: CompileOptions,
        perform: Callable[["SplitExecutor", Sequence[Array]], list[Array]],
    ) -> None:
        self.plan, self.backend, self._graph, self._perform = plan, "numpy", graph, perform
        self._partition = Partition(plan, graph, host_of)
        parts = self._partition.parts
        self.numbers = {part: next(_numbers) for part in parts}
        self.hosts: set[Host] = {part.place for part in parts} - {None}
        self._messages = {part: _message(part, options) for part in parts}
        self._own: dict[WorkerPart, LoadedPart] = {}
        self._read = {giver for part in parts for giver in part.takes.values()}
        ends = [node for part in parts for node in (*part.takes, *part.outputs)]
        self.nbytes = sum(math.prod(node.shape) * node.dtype.itemsize for node in ends)

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        return self._perform(self, feeds)

    def attempt(
        self, transaction: Transaction, feeds: Sequence[Array], buffers: Mapping[Node, Array]
    ) -> tuple[list[Array], Values]:
        """The results, and new values for the client's own variables."""
        transaction.on_error = self._name_node
        sources = [*feeds, *(buffers.get(variable) for variable in self.plan.reads)]
        pairs = zip(self._graph.inputs, sources, strict=True)
        here = TaskResult({node.number: move(x, CPU) for node, x in pairs if x is not None})
        futures: dict[WorkerPart, dict[Host | None, Any]] = {}  # of what it gives to each place
        gathered: set[WorkerPart] = set()
        written: Values = {}

        def gather_from(givers: list[WorkerPart]) -> None:
            missing = [part for part in dict.fromkeys(givers) if part not in gathered]
            for payload in transaction.gather([futures[part][None] for part in missing]):
                absorb(payload)
            gathered.update(missing)

        def absorb(payload: TaskResult) -> None:
            here.values |= payload.values
            here.backends |= payload.backends

        for part in self._partition.parts:
            givers = [g for g in dict.fromkeys(part.takes.values()) if g in futures]
            if part.place is None:
                gather_from(givers)
                if part not in self._own:
                    self._own[part] = LoadedPart(self._messages[part], {})
                payload, new = self._own[part]([here], "")
                transaction.check(payload.failure)
                absorb(payload)
                written |= new
            else:
                sent = [n.number for n, giver in part.takes.items() if giver not in futures]
                own = transaction.deliver(part.place, {n: here.values[n] for n in sent})
                payloads = [futures[giver][part.place] for giver in givers]
                futures[part] = self._submit(transaction, part, [*own, *payloads])
        gather_from([part for part, given in futures.items() if None in given])
        for part in futures:
            part.place.known_parts.add(self.numbers[part])
        self.backend = min(here.backends, key=_SLOWEST_FIRST.index)
        results = [
            move(np.array(here.values[n.number]), n.device) for n, _ in self._partition.results
        ]
        return results, written

    def _submit(
        self, transaction: Transaction, part: WorkerPart, payloads: list[Any]
    ) -> dict[Host | None, Any]:
        host, number, message = part.place, self.numbers[part], self._messages[part]
        is_known = number in host.known_parts
        sent = None if is_known else transaction.send(host, message, len(message.graph))
        whole = transaction.submit(host, compute, number, sent, *payloads)
        # A failure passes down the line, so the client need only hear from the end of it.
        wanted: dict[Host | None, list[int]] = {} if part in self._read else {None: []}
        for node, places in part.gives.items():
            for place in places:
                wanted.setdefault(place, []).append(node.number)
        return {
            place: whole
            if place is host or len(numbers) == len(part.gives)
            else transaction.select(host, whole, numbers)
            for place, numbers in wanted.items()
        }

    def _name_node(self, error: Exception, number: int) -> None:
        for node in self._graph.nodes:
            if node.number == number:
                name_node(error, self._graph.origin(node))


def _message(part: WorkerPart, options: CompileOptions) -> PartMessage:
    graph = Subgraph(part.inputs, part.outputs).rewrite(_without_user_code)
    nodes = list(map(graph.origin, graph.nodes))
    lists = nodes, part.takes, part.reads.values(), part.gives, part.writes.values()
    numbers, takes, reads, gives, writes = ([node.number for node in each] for each in lists)
    return PartMessage(pickle.dumps(graph), numbers, takes, reads, gives, writes, options)


def _without_user_code(node: Any, inputs: list[Node], attrs: dict[str, Any]) -> Any:
    """A user's `Function` only hands on what its `forward` traced, which are its last operands."""
    if node.op.built_in:
        return node.with_inputs(inputs, attrs)
    results = inputs[node.op.count :]
    return results if node.parts else results[0]
