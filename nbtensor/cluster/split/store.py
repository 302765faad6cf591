"""The variables of a session on a cluster: which worker has each, and which have been lost."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np

from nbtensor.cluster import connection
from nbtensor.cluster.split import worker_store
from nbtensor.cluster.split.executor import SplitExecutor
from nbtensor.cluster.split.hosts import Host, Hosts, WorkerLost
from nbtensor.cluster.split.transactions import Transaction
from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.graph.devices import CPU, Array, move
from nbtensor.graph.errors import ClusterError
from nbtensor.graph.node import Node
from nbtensor.graph.subgraph import Subgraph
from nbtensor.static.contents import Contents
from nbtensor.static.executor import CompileOptions, Executor
from nbtensor.static.plans import RunPlan
from nbtensor.static.variables import VariableStore
from nbtensor.training.run import log

_T = TypeVar("_T")
_MOST_TRIES = 3
_MOST_NAMES = 6


class SplitStore(VariableStore):
    """`buffers` has only the variables that were placed on no worker."""

    def __init__(self, contents: Contents, seed: int | None, cluster: Any) -> None:
        super().__init__(contents, seed)
        self._hosts = Hosts(connection.checked_client(cluster, "Session"))
        self._transactions = itertools.count(1)
        self._runs: WeakSet[SplitExecutor] = WeakSet()
        self._placed: dict[Node, Host] = {}
        self._untouched: set[Node] = set()  # they still equal what the graph itself holds
        self._to_restore: dict[Node, Array] = {}  # their worker has gone; the client has them
        self._lost: dict[Node, str] = {}  # the others that went with a worker, with its name
        for worker in dict.fromkeys(contents.placement.workers.values()):
            self._hosts.of(worker)  # a worker that is not there is refused at once

    def read(self, nodes: Iterable[Node]) -> dict[Node, Array]:
        nodes = list(nodes)

        def shares() -> dict[Host, list[Node]]:
            return self._by_host(node for node in nodes if node not in self._to_restore)

        def get(transaction: Transaction) -> list[worker_store.TaskResult]:
            asked = {host: [node.number for node in share] for host, share in shares().items()}
            return transaction.gather(
                [transaction.submit(h, worker_store.get, ns) for h, ns in asked.items()]
            )

        found = {
            n: x
            for payload in self._with_retries(shares, nodes, get)
            for n, x in payload.values.items()
        }
        found |= {n.number: np.asarray(move(x, CPU), n.dtype) for n, x in self._to_restore.items()}
        return {
            node: move(found[node.number], node.device)
            if node in self._placed
            else self.buffers[node]
            for node in nodes
        }

    def write(self, values: Mapping[Node, Array]) -> None:
        own = {node: value for node, value in values.items() if node not in self._placed}
        shares = self._by_host(values)
        self._with_retries(
            lambda: shares, (), _write_action(shares, values), lambda _: self._wrote(values, own)
        )

    def prepare(self, plan: RunPlan, graph: Subgraph, options: CompileOptions) -> Executor:
        inner = set(plan.nodes).difference(plan.fed)
        if not any(map(self._host_of, inner)):
            return super().prepare(plan, graph, options)
        run = SplitExecutor(plan, graph, self._host_of, options, self._perform)
        if not run.hosts:  # such as a group of nothing
            return super().prepare(plan, graph, options)
        self._runs.add(run)
        return run

    def close(self) -> None:
        super().close()
        self._to_restore = {}
        self._hosts.close()

    def _host_of(self, node: Node) -> Host | None:
        return self._hosts.of(self._contents.placement.workers.get(node))

    def _by_host(self, nodes: Iterable[Node]) -> dict[Host, list[Node]]:
        shares: dict[Host, list[Node]] = {}
        for node in dict.fromkeys(nodes):
            if node in self._placed:
                shares.setdefault(self._placed[node], []).append(node)
        return shares

    def _add(self, fresh: Mapping[Node, Array]) -> None:
        self._placed |= {node: host for node in fresh if (host := self._host_of(node))}
        self.buffers |= {node: x for node, x in fresh.items() if node not in self._placed}
        self.write(placed := {node: x for node, x in fresh.items() if node in self._placed})
        variables = self._contents.variables
        self._untouched |= {n for n in placed if not isinstance(variables[n].initial, Node)}

    def _wrote(self, nodes: Iterable[Node], own: Mapping[Node, Array]) -> None:
        super().write(own)
        for node in nodes:
            self._untouched.discard(node)
            self._to_restore.pop(node, None)
            self._lost.pop(node, None)

    def _perform(self, run: SplitExecutor, feeds: Sequence[Array]) -> list[Array]:
        def keep(outcome: tuple[list[Array], worker_store.Values]) -> None:
            new, writes = outcome[1], run.plan.writes
            self._wrote(writes, {node: new[node.number] for node in writes if node.number in new})

        attempt = partial(run.attempt, feeds=feeds, buffers=self.buffers)
        return self._with_retries(lambda: run.hosts, run.plan.reads, attempt, keep)[0]

    def _with_retries(
        self,
        needed: Callable[[], Collection[Host]],
        reads: Collection[Node],
        act: Callable[[Transaction], _T],
        keep: Callable[[_T], None] = lambda outcome: None,
    ) -> _T:
        """Do something with these hosts, again if one goes, unless `reads` are lost with it."""
        for tries in itertools.count():
            if self._lost and not self._lost.keys().isdisjoint(reads):
                raise self._loss()
            if tries == _MOST_TRIES:
                break
            try:
                self._hosts.start_stores(hosts := needed())
                if owed := {n: x for n, x in self._to_restore.items() if self._placed[n] in hosts}:
                    self._transact(hosts, _write_action(self._by_host(owed), owed), lambda _: None)
                    self._to_restore = {n: x for n, x in self._to_restore.items() if n not in owed}
                return self._transact(hosts, act, keep)
            except WorkerLost as gone:
                for host in gone.hosts:
                    self._handle_loss(host)
        raise ClusterError(
            f"A worker was lost in each of {_MOST_TRIES} tries, and no variable has changed. "
            "The run may use more memory than a worker has: look at client.get_worker_logs()."
        )

    def _transact(
        self, hosts: Collection[Host], act: Callable[[Transaction], _T], keep: Callable[[_T], None]
    ) -> _T:
        parts = frozenset(number for run in self._runs for number in run.numbers.values())
        for host in hosts:
            host.known_parts &= parts
        transaction = Transaction(self._hosts, hosts, next(self._transactions), parts)
        try:
            outcome = act(transaction)
            with interrupts_deferred():
                transaction.commit()
                keep(outcome)
            return outcome
        finally:
            transaction.abandon()

    def _handle_loss(self, host: Host) -> None:
        with interrupts_deferred():
            handover = host.handover
            handed = handover.values(host.succeeded) if handover else {}
            for node in [node for node, holder in self._placed.items() if holder is host]:
                if node.number in handed:
                    self._to_restore[node] = handed[node.number]
                elif node in self._untouched:
                    self._to_restore[node] = self._contents.variables[node].initial
                elif node not in self._to_restore:
                    self._lost[node] = host.name
            self._hosts.release_store(host)
        if handover is None:
            log.warning("nbtensor: worker %s is lost.", host.name)

    def _loss(self) -> ClusterError:
        names = [name for node, name in self._contents.names.items() if node in self._lost]
        more = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
        return ClusterError(
            f"Worker {' and '.join(sorted(set(self._lost.values())))} was lost, and with it the "
            f"values of {', '.join(names[:_MOST_NAMES])}{more}. No other variable has changed. "
            "Give them again with session.load_state_dict(state), or make a new Session."
        )


def _write_action(
    shares: Mapping[Host, list[Node]], values: Mapping[Node, Array]
) -> Callable[[Transaction], object]:
    def put(transaction: Transaction) -> object:
        futures = []
        for host, nodes in shares.items():
            payload = worker_store.TaskResult(
                {n.number: np.asarray(move(values[n], CPU), n.dtype) for n in nodes}
            )
            sent = transaction.send(host, payload, payload.__sizeof__())
            futures.append(
                transaction.submit(host, worker_store.put, [node.device for node in nodes], sent)
            )
        return transaction.gather(futures)

    return put
