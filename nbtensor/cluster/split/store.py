"""The variables of a session on a cluster: which worker has each, and which have been lost."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np

from nbtensor.cluster import connection
from nbtensor.cluster.split import worker_store
from nbtensor.cluster.split.hosts import Gone, Host, Hosts
from nbtensor.cluster.split.running import SplitRun
from nbtensor.cluster.split.tasks import Errand
from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.graph.devices import CPU, Array, move
from nbtensor.graph.errors import ClusterError
from nbtensor.graph.node import Node
from nbtensor.static.contents import Contents
from nbtensor.static.executor import Compiling, Run
from nbtensor.static.plans import Plan, Work
from nbtensor.static.variables import Store
from nbtensor.training.logs import log

_T = TypeVar("_T")
_MOST_TRIES = 3
_MOST_NAMES = 6


class SplitStore(Store):
    """`buffers` has only the variables that were placed on no worker."""

    def __init__(self, contents: Contents, seed: int | None, cluster: Any) -> None:
        super().__init__(contents, seed)
        self._hosts = Hosts(connection.checked_client(cluster, "Session"))
        self._turns = itertools.count(1)
        self._runs: WeakSet[SplitRun] = WeakSet()
        self._placed: dict[Node, Host] = {}
        self._untouched: set[Node] = set()  # they still equal what the graph itself holds
        self._owed: dict[Node, Array] = {}  # their worker has gone, and the client has the values
        self._lost: dict[Node, str] = {}  # the others that went with a worker, with its name
        for worker in dict.fromkeys(contents.placement.workers.values()):
            self._hosts.of(worker)  # a worker that is not there is refused at once

    def read(self, nodes: Iterable[Node]) -> dict[Node, Array]:
        nodes = list(nodes)

        def shares() -> dict[Host, list[Node]]:
            return self._by_host(node for node in nodes if node not in self._owed)

        def get(errand: Errand) -> list[worker_store.Load]:
            asked = {host: [node.number for node in share] for host, share in shares().items()}
            return errand.gather(
                [errand.submit(h, worker_store.get, ns) for h, ns in asked.items()]
            )

        found = {n: x for load in self._try(shares, nodes, get) for n, x in load.values.items()}
        found |= {n.number: np.asarray(move(x, CPU), n.dtype) for n, x in self._owed.items()}
        return {
            node: move(found[node.number], node.device)
            if node in self._placed
            else self.buffers[node]
            for node in nodes
        }

    def write(self, values: Mapping[Node, Array]) -> None:
        own = {node: value for node, value in values.items() if node not in self._placed}
        shares = self._by_host(values)
        self._try(lambda: shares, (), _putting(shares, values), lambda _: self._wrote(values, own))

    def prepare(self, plan: Plan, work: Work, compiling: Compiling) -> Run:
        inner = set(plan.nodes).difference(plan.fed)
        if not any(map(self._host_of, inner)):
            return super().prepare(plan, work, compiling)
        run = SplitRun(plan, work, self._host_of, compiling, self._perform)
        if not run.hosts:  # such as a group of nothing
            return super().prepare(plan, work, compiling)
        self._runs.add(run)
        return run

    def close(self) -> None:
        super().close()
        self._owed = {}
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
            self._owed.pop(node, None)
            self._lost.pop(node, None)

    def _perform(self, run: SplitRun, feeds: Sequence[Array]) -> list[Array]:
        def keep(outcome: tuple[list[Array], worker_store.Values]) -> None:
            new, writes = outcome[1], run.plan.writes
            self._wrote(writes, {node: new[node.number] for node in writes if node.number in new})

        attempt = partial(run.attempt, feeds=feeds, buffers=self.buffers)
        return self._try(lambda: run.hosts, run.plan.reads, attempt, keep)[0]

    def _try(
        self,
        needed: Callable[[], Collection[Host]],
        reads: Collection[Node],
        act: Callable[[Errand], _T],
        keep: Callable[[_T], None] = lambda outcome: None,
    ) -> _T:
        """Do something with these hosts, again if one goes, unless `reads` are lost with it."""
        for tries in itertools.count():
            if self._lost and not self._lost.keys().isdisjoint(reads):
                raise self._loss()
            if tries == _MOST_TRIES:
                break
            try:
                self._hosts.staff(hosts := needed())
                if owed := {n: x for n, x in self._owed.items() if self._placed[n] in hosts}:
                    self._once(hosts, _putting(self._by_host(owed), owed), lambda _: None)
                    self._owed = {n: x for n, x in self._owed.items() if n not in owed}
                return self._once(hosts, act, keep)
            except Gone as gone:
                for host in gone.hosts:
                    self._bury(host)
        raise ClusterError(
            f"A worker was lost in each of {_MOST_TRIES} tries, and no variable has changed. "
            "The run may use more memory than a worker has: look at client.get_worker_logs()."
        )

    def _once(
        self, hosts: Collection[Host], act: Callable[[Errand], _T], keep: Callable[[_T], None]
    ) -> _T:
        parts = frozenset(number for run in self._runs for number in run.numbers.values())
        for host in hosts:
            host.knows &= parts
        errand = Errand(self._hosts, hosts, next(self._turns), parts)
        try:
            outcome = act(errand)
            with interrupts_deferred():
                errand.commit()
                keep(outcome)
            return outcome
        finally:
            errand.abandon()

    def _bury(self, host: Host) -> None:
        with interrupts_deferred():
            handover = host.handover
            handed = handover.values(host.succeeded) if handover else {}
            for node in [node for node, holder in self._placed.items() if holder is host]:
                if node.number in handed:
                    self._owed[node] = handed[node.number]
                elif node in self._untouched:
                    self._owed[node] = self._contents.variables[node].initial
                elif node not in self._owed:
                    self._lost[node] = host.name
            self._hosts.vacate(host)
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


def _putting(
    shares: Mapping[Host, list[Node]], values: Mapping[Node, Array]
) -> Callable[[Errand], object]:
    def put(errand: Errand) -> object:
        futures = []
        for host, nodes in shares.items():
            load = worker_store.Load(
                {n.number: np.asarray(move(values[n], CPU), n.dtype) for n in nodes}
            )
            sent = errand.send(host, load, load.__sizeof__())
            futures.append(
                errand.submit(host, worker_store.put, [node.device for node in nodes], sent)
            )
        return errand.gather(futures)

    return put
