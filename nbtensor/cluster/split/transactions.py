"""The tasks of one run, read or write. They count only if all of them succeed."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nbtensor.cluster import connection
from nbtensor.cluster.connection import new_key
from nbtensor.cluster.split.hosts import Host, Hosts, WorkerLost
from nbtensor.cluster.split.worker_store import Failure, TaskResult, Ticket, Values, select

_LARGE = 1 << 20  # bytes; the scheduler would keep more than it should of such a task


class Transaction:
    def __init__(
        self, hosts: Hosts, involved: Collection[Host], number: int, parts: frozenset[int]
    ) -> None:
        self._hosts, self._client, self._involved = hosts, hosts.client, involved
        self._number, self._parts = number, parts
        self._futures: list[Any] = []
        self._delivered: dict[tuple[Host, int], Any] = {}
        self._visited: set[Host] = set()
        self.on_error: Callable[[Exception, int], None] = lambda error, node: None

    def submit(self, host: Host, task: Callable[..., TaskResult], *arguments: Any) -> Any:
        """The future of a task that uses the host's store."""
        self._visited.add(host)
        ticket = Ticket(host.actor.key, self._number, host.succeeded, self._parts)
        return self._submit(host, task, ticket, *arguments)

    def select(self, host: Host, payload: Any, numbers: list[int]) -> Any:
        return self._submit(host, select, payload, numbers)

    def send(self, host: Host, thing: Any, nbytes: int) -> Any:
        """`thing`, as an argument for a task on `host`."""
        if nbytes < _LARGE:
            return thing
        key = new_key("data")

        async def scatter() -> None:
            sent = await self._client.scatter({key: thing}, workers=[host.address])
            self._futures.append(sent[key])

        self._hosts.wait(self._involved, scatter)
        return self._futures[-1]

    def deliver(self, host: Host, values: Values) -> list[Any]:
        """As `send`, but a large value goes only once, however many tasks there read it."""
        small = {number: x for number, x in values.items() if x.nbytes < _LARGE}
        large = [number for number in values if number not in small]
        for number in large:
            if (host, number) not in self._delivered:
                x = values[number]
                self._delivered[host, number] = self.send(host, TaskResult({number: x}), x.nbytes)
        rest = self.send(host, TaskResult(small), sum(x.nbytes for x in small.values()))
        return [rest, *(self._delivered[host, number] for number in large)]

    def gather(self, futures: Sequence[Any]) -> list[TaskResult]:
        if not futures:
            return []
        payloads: list[TaskResult] = self._hosts.wait(
            self._involved, lambda: asyncio.gather(*(future.result() for future in futures))
        )
        for payload in payloads:
            self.check(payload.failure)
        return payloads

    def check(self, failure: Failure | None) -> None:
        if failure is None:
            return
        host = next((h for h in self._involved if h.actor.key == failure.store), None)
        if failure.error is None:
            raise WorkerLost(*filter(None, [host]))
        if failure.node is not None:
            self.on_error(failure.error, failure.node)
        if host is not None:
            failure.error.add_note(f"That was on worker {host.name}.")
        raise failure.error

    def commit(self) -> None:
        """From now on every task tells its store that this transaction succeeded."""
        for host in self._visited:
            host.succeeded = self._number
        for future in self._futures:
            future.release()
        self._futures = []

    def abandon(self) -> None:
        """Drop what is left, and wait a little for any task that has already begun."""
        connection.release(self._client, self._futures)

    def _submit(self, host: Host, task: Callable[..., TaskResult], *arguments: Any) -> Any:
        connection.check_scheduler(self._client)
        where = {"workers": [host.address], "key": new_key(task.__name__)}
        self._futures.append(self._client.submit(task, *arguments, **where))
        return self._futures[-1]
