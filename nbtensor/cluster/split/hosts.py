"""The workers of one session: which one a placement means, and noticing that it has gone."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from nbtensor.cluster import connection
from nbtensor.cluster.connection import Client, new_key
from nbtensor.cluster.split import worker_store
from nbtensor.graph.definition import WorkerId
from nbtensor.graph.errors import ClusterError


@dataclass(eq=False)
class Host:
    """A place for a worker. One that replaces a lost worker starts with an empty store."""

    name: str
    by_name: bool = False  # the graph asks for this name, so no other worker will do
    address: str = ""
    actor: Any = None  # the future of its store
    started: bool = False  # that store has been seen to exist
    succeeded: int = 0  # the last transaction that did
    known_parts: set[int] = field(default_factory=set)  # the parts that it has been sent
    handover: worker_store.Handover | None = None  # from that store, if its worker has retired

    @property
    def has_lost_store(self) -> bool:
        """Its store has gone, though a new worker may have the same address."""
        return self.started and self.actor.status != "finished"


_BY_STORE: WeakValueDictionary[str, Host] = WeakValueDictionary()


async def _fetch_handover(event: tuple[float, dict[str, str]]) -> None:
    """Dask calls it, on the client's event loop, for each store of a worker that is closing."""
    key = event[1]["store"]
    if (host := _BY_STORE.get(key)) is None:  # another client's
        return
    with suppress(Exception):  # the worker was killed first, which the next run will notice
        client, address = host.actor.client, host.address
        line = await connection.rpc_to(client, address)
        reply = await line.actor_execute(function="hand_over", actor=key, args=[host.succeeded])
        if key in _BY_STORE:
            host.handover = reply["result"]
        await client.run(worker_store.clear, [key], workers=[address])  # only now may it go


class WorkerLost(Exception):
    def __init__(self, *hosts: Host) -> None:
        self.hosts = hosts


class Hosts:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.all: list[Host] = []
        self._chosen: dict[WorkerId, Host] = {}
        self._numbered: list[str] = []  # a number keeps its meaning while workers come and go
        client.subscribe_topic(worker_store.RETIRING, _fetch_handover)

    def of(self, worker: WorkerId | None) -> Host | None:
        if worker is not None and worker not in self._chosen:
            name = self._name(worker)
            host = next((host for host in self.all if host.name == name), None)
            if host is None:
                self.all.append(host := Host(name))
            host.by_name |= isinstance(worker, str)
            self._chosen[worker] = host
        return None if worker is None else self._chosen[worker]

    def start_stores(self, hosts: Collection[Host]) -> None:
        """See that each has a worker with a store. Usually there is nothing to do."""
        for host in hosts:
            if host.actor is None:
                host.address, host.name = self._find(host)
                connection.shield_workers(self.client)
                key = new_key("store")
                where = {"workers": [host.address], "key": key}
                host.actor = self.client.submit(worker_store.WorkerStore, key, actor=True, **where)
                _BY_STORE[key] = host
        for host in hosts:
            if not host.started:
                connection.wait_until(
                    self.client, host.actor.done, lambda: self._check_alive(hosts)
                )
                host.started = host.actor.status != "error"
            if host.actor.status != "finished":
                self._check_alive(hosts)
                raise connection.cannot_start(self.client, host.actor, host.name)

    def wait(self, hosts: Collection[Host], work: Callable[[], Awaitable[Any]]) -> Any:
        """The result of `await work()`, unless one of these hosts is lost first."""
        try:
            return connection.wait_for(self.client, work, lambda: self._check_alive(hosts))
        except (WorkerLost, ClusterError):
            raise
        except (Exception, asyncio.CancelledError):
            self._check_alive(hosts)  # a loss shows itself in many ways
            raise

    def release_store(self, host: Host) -> None:
        del _BY_STORE[host.actor.key]
        host.actor.release()
        host.actor, host.started, host.known_parts, host.handover = None, False, set(), None

    def close(self) -> None:
        actors = [host.actor for host in self.all if host.actor is not None]
        self.all, self._chosen, keys = [], {}, [actor.key for actor in actors]
        try:
            if keys:
                run = self.client.run
                connection.briefly(
                    self.client, lambda: run(worker_store.clear, keys, on_error="ignore")
                )
        finally:
            connection.release(self.client, actors)

    def _check_alive(self, hosts: Iterable[Host]) -> None:
        listed = connection.addresses(self.client)
        if gone := [host for host in hosts if host.address not in listed or host.has_lost_store]:
            raise WorkerLost(*gone)

    def _name(self, worker: WorkerId) -> str:
        if isinstance(worker, int) and worker < len(self._numbered):
            return self._numbered[worker]
        names = connection.some_workers(self.client)
        self._numbered += [name for name in names.values() if name not in self._numbered]
        if isinstance(worker, int) and worker < len(self._numbered):
            return self._numbered[worker]
        if isinstance(worker, str) and (worker in names or worker in self._numbered):
            return names.get(worker, worker)
        listed = ", ".join(f"{n}: {name!r}" for n, name in enumerate(self._numbered[:12]))
        raise ClusterError(
            f"The graph has nodes on worker {worker!r}, but the cluster's workers are {listed}"
            f"{', …' * (len(self._numbered) > 12)}. Start that worker and wait for it with "
            "client.wait_for_workers, or place the nodes on one of these."
        )

    def _find(self, host: Host) -> tuple[str, str]:
        """The worker of that name, which a nanny keeps; or for a number, one that is free."""
        deadline = time.monotonic() + connection.WORKER_SECONDS
        while True:
            found = {name: at for at, name in connection.worker_names(self.client).items()}
            taken = {other.name for other in self.all}
            free = [] if host.by_name else [name for name in found if name not in taken]
            for name in (host.name, *free):
                if name in found:
                    return found[name], name
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"Worker {host.name} is lost, and none has taken its place in "
                    f"{connection.WORKER_SECONDS:g} s. Start one"
                    f"{' with that name' * host.by_name}, and try again."
                )
            time.sleep(0.1)
