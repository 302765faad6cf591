"""The workers of one run: calling them all at once, and carrying on when one is lost.

A batch is always cut into as many shards as there were workers at the start. A lost worker's shard
moves to another, so the sums, and with them the result, stay the same.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbtensor.cluster import connection
from nbtensor.cluster.connection import Client, new_key
from nbtensor.cluster.fitting.messages import Payload, Shard, ShardResult
from nbtensor.cluster.fitting.replica import MissingBlock, Replica
from nbtensor.graph.errors import ClusterError
from nbtensor.training.run import Change, Run, Worker, log, warn_eager

_LISTING_SECONDS = 0.5  # between looks for a new worker, while one is missing
_EXCLUDED_SECONDS = 3.0  # for which a worker that failed is passed over, though it is still listed
_MOST_RETRIES = 3  # in one call, beyond one for each worker

Message = tuple[Any, ...]  # a method of `Replica`, and its arguments

_MEMORY = 10  # exchanges, over which the times are smoothed


@dataclass(eq=False)
class WorkerHandle:
    address: str
    name: str
    actor: Any  # its future
    rpc: Any = None  # Dask's connection to it
    sent: dict[str, Message] = field(default_factory=dict)


class _Retry(Exception):
    """The call must be made again, without these workers."""

    def __init__(self, *lost: WorkerHandle) -> None:
        self.lost = lost


class WorkerPool:
    """The workers of one run, and the shard that each takes.

    Attributes:
        hosts: The worker that takes each shard.
        setup: What every worker is sent once, by topic.
        place: Brings each shard's data to the address given for it, and waits with the function.
        on_loss: Called for each worker that is lost.
        check_stop: Called now and then during a long wait, and may raise to end it.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        self.workers: dict[str, WorkerHandle] = {}
        self.hosts: list[WorkerHandle] = []
        self.setup: dict[str, Message] = {}
        self.place: Callable[[list[str], Callable[[], None]], None] = lambda hosts, look: None
        self.on_loss: Callable[[WorkerHandle], None] = lambda worker: None
        self.check_stop: Callable[[], None] = lambda: None
        self._size = 0
        self._is_ready = False
        self._excluded_until: dict[str, float] = {}
        self._listed_at = 0.0

    def open(self, names: dict[str, str]) -> None:
        """Start a replica on each of these workers. It waits for none of them."""
        self._size = len(names)
        self.hosts = [self._start_actor(address, name) for address, name in names.items()]

    def ask(self, method: str, shards: dict[int, Any], *common: Any) -> dict[int, Any]:
        """The answer about each shard, in their order. Each worker gets one message."""
        lost: list[str] = []
        for _ in range(self._size + _MOST_RETRIES):
            try:
                self._prepare()
                taken: dict[WorkerHandle, list[int]] = {}
                for number in shards:
                    taken.setdefault(self.hosts[number], []).append(number)
                answers = self._call(
                    {m: (method, [shards[n] for n in ns], *common) for m, ns in taken.items()}
                )
                found = {n: answers[m][i] for m, ns in taken.items() for i, n in enumerate(ns)}
                return {number: found[number] for number in shards}
            except _Retry as retry:
                self._is_ready = False
                for worker in retry.lost:
                    lost.append(worker.name)
                    self._drop(worker)
        raise ClusterError(
            f"One step failed on the cluster again and again (workers lost: {lost}). It may use "
            "more memory than a worker has: look at client.get_worker_logs(), and lower batch_size."
        )

    def close(self) -> None:
        """End what is under way, and leave nothing on the workers."""
        workers, self.workers, self.hosts = list(self.workers.values()), {}, []
        self.setup = {}

        async def cancel(worker: WorkerHandle) -> None:
            await self._send(worker, (), "cancel")
            await self._send(worker, ("close",))  # it waits its turn behind a call in flight

        async def cancel_all() -> None:
            listed = await self.client.scheduler.ncores()
            reachable = [worker for worker in workers if worker.rpc and worker.address in listed]
            await asyncio.gather(*map(cancel, reachable), return_exceptions=True)
            # An actor that is still on its way would reach its worker after the release.
            while any(worker.address in listed and not worker.actor.done() for worker in workers):
                await asyncio.sleep(0.01)

        try:
            if workers:
                connection.briefly(self.client, cancel_all)
        finally:
            connection.release(self.client, [worker.actor for worker in workers])

    # Finding and replacing workers

    def _start_actor(self, address: str, name: str) -> WorkerHandle:
        actor = self.client.submit(Replica, actor=True, workers=[address], key=new_key("replica"))
        self.workers[address] = worker = WorkerHandle(address, name, actor)
        return worker

    def _drop(self, worker: WorkerHandle) -> None:
        del self.workers[worker.address]
        worker.actor.release()
        self._excluded_until[worker.address] = time.monotonic() + _EXCLUDED_SECONDS
        self.on_loss(worker)

    def _check_workers(self) -> None:
        self.check_stop()
        listed = connection.addresses(self.client)
        if lost := [worker for worker in self.workers.values() if worker.address not in listed]:
            raise _Retry(*lost)

    def _prepare(self) -> None:
        """Give every shard a host that is ready for it. Usually there is nothing to do."""
        connection.check_scheduler(self.client)
        is_due = time.monotonic() > self._listed_at + _LISTING_SECONDS
        if len(self.workers) < self._size and (is_due or not self._is_ready):
            self._add_workers()
        if not self._is_ready:
            self._rebalance()
            self._connect([worker for worker in self.workers.values() if worker.rpc is None])
            self.place([worker.address for worker in self.hosts], self._check_workers)
            self._is_ready = True
        for topic, message in self.setup.items():
            if outdated := [m for m in self.workers.values() if m.sent.get(topic) is not message]:
                self._call(dict.fromkeys(outdated, message))
                for worker in outdated:
                    worker.sent[topic] = message

    def _add_workers(self) -> None:
        def is_excluded(address: str) -> bool:
            return address in self.workers or time.monotonic() < self._excluded_until.get(
                address, 0
            )

        if self.workers:
            names = connection.worker_names(self.client)
        else:
            names = connection.some_workers(self.client, is_excluded, self.check_stop)
        for address, name in names.items():
            if len(self.workers) < self._size and not is_excluded(address):
                self._start_actor(address, name)
                self._is_ready = False
        if any(worker.rpc is None for worker in self.workers.values()):
            connection.shield_workers(self.client)
        self._listed_at = time.monotonic()

    def _rebalance(self) -> None:
        """Evenly, and moving as few shards as that allows."""
        load = Counter(self.hosts)
        for number, host in enumerate(self.hosts):
            idlest = min(self.workers.values(), key=load.__getitem__)
            if self.workers.get(host.address) is not host or load[host] > load[idlest] + 1:
                self.hosts[number] = idlest
                load.update({host: -1, idlest: 1})

    def _connect(self, workers: list[WorkerHandle]) -> None:
        client = self.client
        connection.wait_until(
            client, lambda: all(m.actor.done() for m in workers), self._check_workers
        )
        for worker in workers:
            if worker.actor.status == "error":
                raise connection.cannot_start(client, worker.actor, worker.name)

        async def connect(worker: WorkerHandle) -> None:
            worker.rpc = await connection.rpc_to(client, worker.address)

        connection.wait_for(
            client, lambda: asyncio.gather(*map(connect, workers)), self._check_workers
        )

    # Calling

    async def _send(self, worker: WorkerHandle, message: Message, method: str = "do") -> Any:
        """What Dask's `Actor` sends, which would go by the default client, and wait for ever."""
        from distributed.protocol.serialize import to_serialize

        arguments = [to_serialize(Payload(message))]
        return await worker.rpc.actor_execute(
            function=method, actor=worker.actor.key, args=arguments
        )

    def _call(self, messages: dict[WorkerHandle, Message]) -> dict[WorkerHandle, Any]:
        def send_all() -> Any:
            return asyncio.gather(
                *map(self._send, messages, messages.values()), return_exceptions=True
            )

        sent = connection.wait_for(self.client, send_all, self._check_workers)
        replies = dict(zip(messages, sent, strict=True))
        if lost := [worker for worker, reply in replies.items() if _is_lost(reply)]:
            connection.addresses(self.client)  # if the scheduler is gone, that is the outdated
            raise _Retry(*lost)
        for reply in replies.values():
            answer = reply if isinstance(reply, BaseException) else reply["result"].content
            if isinstance(answer, BaseException):
                raise _Retry() if isinstance(answer, MissingBlock) else answer
        return {worker: reply["result"].content for worker, reply in replies.items()}


def _is_lost(reply: Any) -> bool:
    if isinstance(reply, BaseException):
        return isinstance(reply, OSError | KeyError)  # the worker is gone, or its actor
    # A replica returns its errors as results. So a reply with none is from a worker that is
    # closing, which still answers for a while but has stopped its threads.
    return "result" not in reply


class WorkerStats:
    def __init__(self, run: Run, pool: WorkerPool) -> None:
        self._run, self._pool = run, pool
        self._places: dict[WorkerHandle, int] = {}  # in `run.workers`
        self._exchanges: dict[WorkerHandle, int] = {}
        self._rows: dict[WorkerHandle, int] = {}
        self._busy: dict[WorkerHandle, float] = {}
        self._seconds = 0.0
        self._warned = False
        pool.on_loss = self._mark_lost
        self._add_workers()

    def record_exchange(
        self, shards: dict[int, Shard], results: dict[int, ShardResult], seconds: float
    ) -> None:
        """Of one exchange, which took so long."""
        run, hosts = self._run, self._pool.hosts
        compiling = dict.fromkeys(hosts, 0.0)
        rows = dict.fromkeys(hosts, 0)
        for number, result in results.items():
            host = hosts[number]
            compiling[host] += result.compile_seconds
            rows[host] += sum(map(len, shards[number].pieces))
            self._busy[host] = self._busy.get(host, 0) + result.seconds
            run.backend, run.threads = result.backend, result.threads
            if result.fallback_reason and not self._warned:
                self._warned, run._fallback_reason = True, result.fallback_reason
                warn_eager(result.fallback_reason)
        self._rows = rows
        run.compile_seconds += max(compiling.values())
        self._seconds += seconds - max(compiling.values())

    def record_steps(self, steps: int) -> None:
        """The exchanges since the last call made so many steps."""
        self._add_workers()
        workers = list(self._run.workers)
        for handle in self._pool.workers.values():
            old, busy = workers[self._places[handle]], self._busy.get(handle, 0)
            # The first exchange also sent the data and the model, so the second replaces it.
            count = self._exchanges[handle] = self._exchanges.get(handle, 0) + 1
            rate = 1 / min(max(count - 1, 1), _MEMORY)
            waiting = max(self._seconds - busy, 0)
            workers[self._places[handle]] = old._replace(
                steps=old.steps + steps,
                rows=old.rows + self._rows.get(handle, 0),
                computing=old.computing + rate * (busy / steps - old.computing),
                waiting=old.waiting + rate * (waiting / steps - old.waiting),
            )
        self._run.workers = workers  # at once, as another thread may be reading
        self._rows, self._busy, self._seconds = {}, {}, 0.0

    def _add_workers(self) -> None:
        """A new worker takes the place of one that was lost: if it can, of one with its name."""
        workers = self._run.workers
        for handle in self._pool.workers.values():
            if handle not in self._places:
                new = Worker(handle.name, handle.address)
                free = [place for place, worker in enumerate(workers) if worker.status == "lost"]
                if free:
                    place = min(free, key=lambda place: workers[place].name != handle.name)
                    old = workers[place]
                    workers[place] = new._replace(status="replaced", steps=old.steps, rows=old.rows)
                    self._run.changes.append(Change(self._run.steps, "worker joined"))
                else:
                    place = len(workers)
                    workers.append(new)
                self._places[handle] = place

    def _mark_lost(self, handle: WorkerHandle) -> None:
        run = self._run
        if handle in self._places:
            place = self._places.pop(handle)
            run.workers[place] = run.workers[place]._replace(status="lost")
            run.changes.append(Change(run.steps, "worker lost"))
            log.warning(
                "nbtensor: worker %s is lost. Training goes on from step %s.",
                handle.name,
                f"{run.steps:,}",
            )
