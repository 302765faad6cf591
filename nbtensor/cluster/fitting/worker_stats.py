"""Keeping `run.workers`, and the run's other facts, up to date with what the workers report."""

from nbtensor.cluster.fitting.messages import Result, Share
from nbtensor.cluster.fitting.worker_pool import Crew, Member
from nbtensor.training.logs import log, warn_eager
from nbtensor.training.run import Change, Run, Worker

_MEMORY = 10  # exchanges, over which the times are smoothed


class Roster:
    def __init__(self, run: Run, crew: Crew) -> None:
        self._run, self._crew = run, crew
        self._lines: dict[Member, int] = {}  # in `run.workers`
        self._exchanges: dict[Member, int] = {}
        self._rows: dict[Member, int] = {}
        self._busy: dict[Member, float] = {}
        self._seconds = 0.0
        self._warned = False
        crew.on_loss = self._lose
        self._enter()

    def hear(self, shares: dict[int, Share], results: dict[int, Result], seconds: float) -> None:
        """Of one exchange, which took so long."""
        run, hosts = self._run, self._crew.hosts
        compiling = dict.fromkeys(hosts, 0.0)
        rows = dict.fromkeys(hosts, 0)
        for number, result in results.items():
            host = hosts[number]
            compiling[host] += result.compile_seconds
            rows[host] += sum(map(len, shares[number].pieces))
            self._busy[host] = self._busy.get(host, 0) + result.seconds
            run.backend, run.threads = result.backend, result.threads
            if result.fallback_reason and not self._warned:
                self._warned, run._fallback_reason = True, result.fallback_reason
                warn_eager(result.fallback_reason)
        self._rows = rows
        run.compile_seconds += max(compiling.values())
        self._seconds += seconds - max(compiling.values())

    def note_steps(self, steps: int) -> None:
        """What has been heard since the last call made so many steps."""
        self._enter()
        workers = list(self._run.workers)
        for member in self._crew.members.values():
            old, busy = workers[self._lines[member]], self._busy.get(member, 0)
            # The first exchange also sent the data and the model, so the second replaces it.
            count = self._exchanges[member] = self._exchanges.get(member, 0) + 1
            pull = 1 / min(max(count - 1, 1), _MEMORY)
            waiting = max(self._seconds - busy, 0)
            workers[self._lines[member]] = old._replace(
                steps=old.steps + steps,
                rows=old.rows + self._rows.get(member, 0),
                computing=old.computing + pull * (busy / steps - old.computing),
                waiting=old.waiting + pull * (waiting / steps - old.waiting),
            )
        self._run.workers = workers  # at once, as another thread may be reading
        self._rows, self._busy, self._seconds = {}, {}, 0.0

    def _enter(self) -> None:
        """A new member takes the line of one that was lost: if it can, of one with its name."""
        workers = self._run.workers
        for member in self._crew.members.values():
            if member not in self._lines:
                new = Worker(member.name, member.address)
                free = [line for line, worker in enumerate(workers) if worker.status == "lost"]
                if free:
                    line = min(free, key=lambda line: workers[line].name != member.name)
                    old = workers[line]
                    workers[line] = new._replace(status="replaced", steps=old.steps, rows=old.rows)
                    self._run.changes.append(Change(self._run.steps, "worker joined"))
                else:
                    line = len(workers)
                    workers.append(new)
                self._lines[member] = line

    def _lose(self, member: Member) -> None:
        run = self._run
        if member in self._lines:
            line = self._lines.pop(member)
            run.workers[line] = run.workers[line]._replace(status="lost")
            run.changes.append(Change(run.steps, "worker lost"))
            log.warning(
                "nbtensor: worker %s is lost. Training goes on from step %s.",
                member.name,
                f"{run.steps:,}",
            )
