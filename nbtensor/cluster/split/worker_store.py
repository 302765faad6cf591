"""The worker's side: a session's variables and compiled parts, and the tasks that use them.

A task leaves its new values pending. They take effect when a later task reports that the whole
run succeeded, so a run that fails anywhere changes nothing anywhere.
"""

import asyncio
import pickle
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from nbtensor import ops
from nbtensor.cluster.connection import portable
from nbtensor.graph.devices import CPU, Array, Device, copied, device_of, move, using
from nbtensor.graph.node import Node
from nbtensor.static.executor import CompileOptions, LocalExecutor

Values = dict[int, Array]  # by the client's number for the node

STORES: "WeakValueDictionary[str, WorkerStore]" = WeakValueDictionary()
RETIRING = "nbtensor-retiring"  # Dask's topic on which a closing worker calls for its clients
_HANDOVER_SECONDS = 60.0


class Failure(NamedTuple):
    error: Exception | None  # None if the worker no longer has the session's store
    store: str
    node: int | None = None  # the op that raised it


@dataclass
class TaskResult:
    """What a task gives. A failure is a value too, or Dask would log a user's error as a crash."""

    values: Values = field(default_factory=dict)
    backends: frozenset[str] = frozenset()
    failure: Failure | None = None

    def __sizeof__(self) -> int:  # for Dask's account of memory
        return sum(array.nbytes for array in self.values.values())


@dataclass
class Ticket:
    """What each task knows of its transaction."""

    store: str
    number: int
    succeeded: int  # the last transaction on this store that did
    parts: frozenset[int]  # that the session still keeps ready


@dataclass
class PartMessage:
    """A part, as it is sent to its worker once."""

    graph: bytes  # a pickled `Subgraph`
    numbers: list[int]  # the client's number for each of its nodes
    takes: list[int]
    reads: list[int]
    gives: list[int]
    writes: list[int]
    options: CompileOptions


class LoadedPart:
    """A part that is ready to run, on a worker or on the client."""

    def __init__(self, message: PartMessage, variables: Mapping[int, Array]) -> None:
        ops.load_all()
        graph = pickle.loads(message.graph)

        def note(error: Exception, node: Node) -> None:
            vars(error)["nbtensor_node"] = message.numbers[graph.nodes.index(node)]

        self._message, self._inputs = message, graph.inputs
        reads = [variables[number] for number in message.reads]
        wanted = len(message.gives) + len(message.writes)
        self._run = LocalExecutor(graph, reads, [], wanted, message.options, note)

    def __call__(self, payloads: Collection[TaskResult], store: str) -> tuple[TaskResult, Values]:
        """What it gives, and the new values of its variables."""
        message = self._message
        known = {number: array for payload in payloads for number, array in payload.values.items()}
        pairs = zip(message.takes, self._inputs, strict=False)
        try:
            made = self._run([move(known[number], node.device) for number, node in pairs])
        except Exception as error:
            number = vars(error).pop("nbtensor_node", None)
            return TaskResult(failure=Failure(error, store, number)), {}
        given = {n: move(x, CPU) for n, x in zip(message.gives, made, strict=False)}
        backends = frozenset({self._run.backend}).union(*(payload.backends for payload in payloads))
        return TaskResult(given, backends), dict(
            zip(message.writes, made[len(given) :], strict=True)
        )


@dataclass
class Handover:
    """What a store had when its worker closed."""

    pending: Values
    transaction: int
    variables: Values

    def values(self, succeeded: int) -> Values:
        return self.variables | self.pending if self.transaction == succeeded else self.variables


class WorkerStore:
    """It is a Dask actor, which is never spilled or copied, and goes when its client does."""

    def __init__(self, key: str) -> None:
        from distributed import get_worker

        self.worker = get_worker()
        plugins: dict[str, Any] = self.worker.plugins
        plugins.setdefault(RETIRING, _Retirement())
        self.retired = False
        self.variables: Values = {}
        self.parts: dict[int, LoadedPart] = {}
        self.pending: Values = {}
        self.transaction = 0
        self.lock = threading.Lock()
        STORES[key] = self

    def begin(self, ticket: Ticket) -> None:
        if self.transaction == ticket.succeeded:
            for number, value in self.pending.items():
                if number not in self.variables:
                    self.variables[number] = value
                else:  # in place, as compiled code knows the address
                    with using(device_of(value)):
                        self.variables[number][...] = value
        self.transaction = ticket.number  # in this order, for `hand_over`
        self.pending = {}
        self.parts = {n: part for n, part in self.parts.items() if n in ticket.parts}

    async def hand_over(self, succeeded: int) -> Handover:
        """It runs on the event loop, and does not wait for a part, which can no longer succeed."""
        self.retired = True
        pending, number, variables = self.pending.copy(), self.transaction, self.variables.copy()
        if number == succeeded:  # time is short, so nothing travels twice
            pending, variables = {}, variables | pending
        pending, variables = (
            {n: move(x, CPU) for n, x in xs.items()} for xs in (pending, variables)
        )
        return Handover(pending, number, variables)


class _Retirement:
    """A plugin that keeps a closing worker until each client has fetched its variables."""

    async def teardown(self, worker: Any) -> None:
        def keys() -> list[str]:
            return [key for key, store in list(STORES.items()) if store.worker is worker]

        for key in keys():
            worker.log_event(RETIRING, {"store": key})
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while keys() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)


def compute(
    ticket: Ticket, part: int, message: PartMessage | None, *payloads: TaskResult
) -> TaskResult:
    def act(store: WorkerStore) -> TaskResult:
        if message is not None and part not in store.parts:
            store.parts[part] = LoadedPart(message, store.variables)
        payload, new = store.parts[part](payloads, ticket.store)
        store.pending |= new
        return payload

    return next((TaskResult(failure=x.failure) for x in payloads if x.failure), None) or _at(
        ticket, act
    )


def put(ticket: Ticket, devices: list[Device], payload: TaskResult) -> TaskResult:
    def act(store: WorkerStore) -> TaskResult:
        for (number, value), device in zip(payload.values.items(), devices, strict=True):
            store.pending[number] = move(np.array(value, order="C"), device)
        return TaskResult()

    return _at(ticket, act)


def get(ticket: Ticket, numbers: list[int]) -> TaskResult:
    return _at(
        ticket,
        lambda store: TaskResult({n: move(copied(store.variables[n]), CPU) for n in numbers}),
    )


def select(payload: TaskResult, numbers: list[int]) -> TaskResult:
    """Only these values need to travel."""
    return (
        payload
        if payload.failure
        else replace(payload, values={n: payload.values[n] for n in numbers})
    )


def clear(keys: Collection[str]) -> None:
    for key in keys:
        if (store := STORES.pop(key, None)) is not None:
            store.variables, store.parts, store.pending = {}, {}, {}


def _at(ticket: Ticket, act: Callable[[WorkerStore], TaskResult]) -> TaskResult:
    if (store := STORES.get(ticket.store)) is None:
        return TaskResult(failure=Failure(None, ticket.store))
    with store.lock:
        if ticket.number < store.transaction:  # left over from an interrupted run
            return TaskResult(failure=Failure(None, ticket.store))
        if ticket.number > store.transaction:
            store.begin(ticket)
        try:
            payload = act(store)
        except Exception as error:
            payload = TaskResult(failure=Failure(error, ticket.store))
    if store.retired:
        return TaskResult(failure=Failure(None, ticket.store))
    if payload.failure is not None and payload.failure.error is not None:
        payload.failure = payload.failure._replace(error=portable(payload.failure.error))
    return payload
