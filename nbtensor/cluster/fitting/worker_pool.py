"""The workers of one run: calling them all at once, and carrying on when one is lost.

A batch is always cut into as many shares as there were workers at the start. A lost worker's share
moves to another, so the sums, and with them the result, stay the same.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbtensor.cluster import connection
from nbtensor.cluster.connection import Client
from nbtensor.cluster.fitting.messages import Parcel
from nbtensor.cluster.fitting.replica import MissingBlock, Replica
from nbtensor.cluster.sending import new_key
from nbtensor.graph.errors import ClusterError

_ROLL_CALL_SECONDS = 0.5  # between looks for a new worker, while one is missing
_DOUBT_SECONDS = 3.0  # for which a worker that failed is passed over, though it is still listed
_MOST_SETBACKS = 3  # in one call, beyond one for each worker

Message = tuple[Any, ...]  # a method of `Replica`, and its arguments


@dataclass(eq=False)
class Member:
    address: str
    name: str
    actor: Any  # its future
    line: Any = None  # Dask's connection to it
    told: dict[str, Message] = field(default_factory=dict)


class _Setback(Exception):
    """The call must be made again, without these members."""

    def __init__(self, *lost: Member) -> None:
        self.lost = lost


class Crew:
    """The members of one run, and the share that each takes.

    Attributes:
        hosts: The member that takes each share.
        briefing: What every member is told once, by topic.
        place: Brings each share's data to the address given for it, and waits with the function.
        on_loss: Hears of each member that is lost.
        heed: Called now and then during a long wait, and may raise to end it.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        self.members: dict[str, Member] = {}
        self.hosts: list[Member] = []
        self.briefing: dict[str, Message] = {}
        self.place: Callable[[list[str], Callable[[], None]], None] = lambda hosts, look: None
        self.on_loss: Callable[[Member], None] = lambda member: None
        self.heed: Callable[[], None] = lambda: None
        self._size = 0
        self._settled = False
        self._doubted: dict[str, float] = {}
        self._called_roll = 0.0

    def open(self, names: dict[str, str]) -> None:
        """Take on these workers. It waits for none of them."""
        self._size = len(names)
        self.hosts = [self._enlist(address, name) for address, name in names.items()]

    def ask(self, method: str, shares: dict[int, Any], *common: Any) -> dict[int, Any]:
        """The answer about each share, in their order. Each member gets one message."""
        lost: list[str] = []
        for _ in range(self._size + _MOST_SETBACKS):
            try:
                self._muster()
                taken: dict[Member, list[int]] = {}
                for number in shares:
                    taken.setdefault(self.hosts[number], []).append(number)
                answers = self._call(
                    {m: (method, [shares[n] for n in ns], *common) for m, ns in taken.items()}
                )
                found = {n: answers[m][i] for m, ns in taken.items() for i, n in enumerate(ns)}
                return {number: found[number] for number in shares}
            except _Setback as setback:
                self._settled = False
                for member in setback.lost:
                    lost.append(member.name)
                    self._drop(member)
        raise ClusterError(
            f"One step failed on the cluster again and again (workers lost: {lost}). It may use "
            "more memory than a worker has: look at client.get_worker_logs(), and lower batch_size."
        )

    def close(self) -> None:
        """End what is under way, and leave nothing on the workers."""
        members, self.members, self.hosts = list(self.members.values()), {}, []
        self.briefing = {}

        async def dismiss(member: Member) -> None:
            await self._send(member, (), "dismiss")
            await self._send(member, ("close",))  # it waits its turn behind a call in flight

        async def dismiss_all() -> None:
            listed = await self.client.scheduler.ncores()
            reachable = [member for member in members if member.line and member.address in listed]
            await asyncio.gather(*map(dismiss, reachable), return_exceptions=True)

        try:
            if members:
                connection.briefly(self.client, dismiss_all)
        finally:
            connection.release(self.client, [member.actor for member in members])

    # Who is there

    def _enlist(self, address: str, name: str) -> Member:
        actor = self.client.submit(Replica, actor=True, workers=[address], key=new_key("replica"))
        self.members[address] = member = Member(address, name, actor)
        return member

    def _drop(self, member: Member) -> None:
        del self.members[member.address]
        member.actor.release()
        self._doubted[member.address] = time.monotonic() + _DOUBT_SECONDS
        self.on_loss(member)

    def _look(self) -> None:
        self.heed()
        listed = connection.addresses(self.client)
        if lost := [member for member in self.members.values() if member.address not in listed]:
            raise _Setback(*lost)

    def _muster(self) -> None:
        """Give every share a host that is ready for it. Usually there is nothing to do."""
        connection.check_scheduler(self.client)
        is_due = time.monotonic() > self._called_roll + _ROLL_CALL_SECONDS
        if len(self.members) < self._size and (is_due or not self._settled):
            self._recruit()
        if not self._settled:
            self._share_out()
            self._connect([member for member in self.members.values() if member.line is None])
            self.place([member.address for member in self.hosts], self._look)
            self._settled = True
        for topic, message in self.briefing.items():
            if news := [m for m in self.members.values() if m.told.get(topic) is not message]:
                self._call(dict.fromkeys(news, message))
                for member in news:
                    member.told[topic] = message

    def _recruit(self) -> None:
        def is_unfit(address: str) -> bool:
            return address in self.members or time.monotonic() < self._doubted.get(address, 0)

        if self.members:
            names = connection.worker_names(self.client)
        else:
            names = connection.some_workers(self.client, is_unfit, self.heed)
        for address, name in names.items():
            if len(self.members) < self._size and not is_unfit(address):
                self._enlist(address, name)
                self._settled = False
        if any(member.line is None for member in self.members.values()):
            connection.shield_workers(self.client)
        self._called_roll = time.monotonic()

    def _share_out(self) -> None:
        """Evenly, and moving as few shares as that allows."""
        load = Counter(self.hosts)
        for number, host in enumerate(self.hosts):
            freest = min(self.members.values(), key=load.__getitem__)
            if self.members.get(host.address) is not host or load[host] > load[freest] + 1:
                self.hosts[number] = freest
                load.update({host: -1, freest: 1})

    def _connect(self, members: list[Member]) -> None:
        client = self.client
        connection.wait_until(client, lambda: all(m.actor.done() for m in members), self._look)
        for member in members:
            if member.actor.status == "error":
                raise connection.cannot_start(client, member.actor, member.name)

        async def connect(member: Member) -> None:
            member.line = await connection.line_to(client, member.address)

        connection.wait_for(client, lambda: asyncio.gather(*map(connect, members)), self._look)

    # Calling

    async def _send(self, member: Member, message: Message, method: str = "do") -> Any:
        """What Dask's `Actor` sends, which would go by the default client, and wait for ever."""
        from distributed.protocol.serialize import to_serialize

        arguments = [to_serialize(Parcel(message))]
        return await member.line.actor_execute(
            function=method, actor=member.actor.key, args=arguments
        )

    def _call(self, messages: dict[Member, Message]) -> dict[Member, Any]:
        def send_all() -> Any:
            return asyncio.gather(
                *map(self._send, messages, messages.values()), return_exceptions=True
            )

        sent = connection.wait_for(self.client, send_all, self._look)
        replies = dict(zip(messages, sent, strict=True))
        if lost := [member for member, reply in replies.items() if _tells_of_loss(reply)]:
            connection.addresses(self.client)  # if the scheduler is gone, that is the news
            raise _Setback(*lost)
        for reply in replies.values():
            answer = reply if isinstance(reply, BaseException) else reply["result"].content
            if isinstance(answer, BaseException):
                raise _Setback() if isinstance(answer, MissingBlock) else answer
        return {member: reply["result"].content for member, reply in replies.items()}


def _tells_of_loss(reply: Any) -> bool:
    if isinstance(reply, BaseException):
        return isinstance(reply, OSError | KeyError)  # the worker is gone, or its actor
    # A worker that is closing still answers for a while, but has stopped its threads.
    return "exception" in reply
