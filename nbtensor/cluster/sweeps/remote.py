"""A sweep's trials as Dask tasks. Dask places them, and runs them again if their worker dies.

`train` and the grid are the result of one task, on which every trial depends. So they travel to a
worker once, and unlike scattered data they outlive it. Curves come back as Dask's events.
"""

import asyncio
import pickle
import queue
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from nbtensor.cluster import connection
from nbtensor.cluster.connection import Client, new_key, pickled, unpickled
from nbtensor.cluster.sweeps.results import SweepResults, Trial
from nbtensor.cluster.sweeps.trial import Attempt, Progress, TrialOutcome, describe
from nbtensor.graph.errors import ClusterError
from nbtensor.graph.locks import fork_safe

_NAP = 0.1
# The generators belong to the process, so two trials in it would draw each other's numbers.
_one_at_a_time = fork_safe(threading.Lock())


class ClusterSweep:
    """Runs `trials` on the workers of `client`, and records what they report in `results`."""

    def __init__(
        self, client: Client, train: Callable[..., Any], results: SweepResults, trials: list[Trial]
    ) -> None:
        self._client, self._results = client, results
        self._numbers = [trial.number for trial in trials]
        settings = {trial.number: (trial.config, trial.seed) for trial in trials}
        self._job = pickled((train, settings), "sweep: train and the grid")
        self._topic = new_key("sweep")
        self._inbox: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self._sent: Any = None  # the future of the job
        self._pending: dict[int, tuple[Any, Future[None]]] = {}
        self._killed: dict[int, TrialOutcome] = {}  # whose workers kept dying
        self._checked_at = self._had_workers_at = time.monotonic()

    def run(self) -> None:
        client, results, inbox = self._client, self._results, self._inbox
        try:
            results.workers = len(connection.addresses(client))
            client.subscribe_topic(self._topic, lambda event: inbox.put((None, event[1])))
            with warnings.catch_warnings():  # it advises scattering
                warnings.filterwarnings("ignore", "Sending large graph")
                self._sent = client.submit(bytes, self._job, key=new_key("job"))
            self._job = b""
            self._run_trials(self._numbers)
            # Dask also blames a trial that only waited on such a worker. Alone, it shows which.
            for number in sorted(self._killed) if len(self._killed) > 1 else ():
                if not results.stopping:
                    results.trials[number].status = "waiting"
                    self._run_trials([number])
        finally:
            self._clean_up()

    def _run_trials(self, numbers: list[int]) -> None:
        client, token = self._client, new_key("trial")
        keys = [f"{token}-{number:05}" for number in numbers]
        jobs = [self._sent] * len(numbers)
        futures = client.map(run_on_worker, jobs, numbers, key=keys, topic=self._topic)
        for number, future in zip(numbers, futures, strict=True):
            fetching = self._fetch(number, future)
            loop = client.loop.asyncio_loop
            self._pending[number] = future, asyncio.run_coroutine_threadsafe(fetching, loop)
        while self._pending and not self._results.stopping:
            with suppress(queue.Empty):
                self._receive(*self._inbox.get(timeout=_NAP))
            self._check_cluster()

    async def _fetch(self, number: int, future: Any) -> None:
        try:
            self._inbox.put((number, await future))
        except (Exception, asyncio.CancelledError) as error:
            self._inbox.put((number, error))

    def _receive(self, number: int | None, message: Any) -> None:
        if number is None:
            return self._results.record_progress(Progress(*message))
        if isinstance(message, BaseException):
            connection.addresses(self._client)  # losing the scheduler cancels every future
            outcome = self._failure(number, message)
        else:
            outcome = _unpickled(message)
        self._results.record_outcome(number, outcome)
        self._pending.pop(number)[0].release()

    def _failure(self, number: int, error: BaseException) -> TrialOutcome:
        from distributed import KilledWorker

        if self._pending[number][0].cancelled():
            raise ClusterError("The sweep's tasks were cancelled, as by client.restart().")
        line, trace = describe(error)
        outcome = TrialOutcome("failed", error=line, traceback=trace)
        if isinstance(error, KilledWorker):
            outcome.error = "Every worker that ran it died. It may have run out of memory."
            self._killed[number] = outcome
        return outcome

    def _check_cluster(self) -> None:
        connection.check_scheduler(self._client)
        if time.monotonic() - self._checked_at < connection.LOOK_SECONDS:
            return
        self._results.workers = len(connection.addresses(self._client))
        self._checked_at = time.monotonic()
        if self._results.workers:
            self._had_workers_at = self._checked_at
        else:
            connection.check_worker_timeout(self._had_workers_at)

    def _clean_up(self) -> None:
        """Keep what has arrived, and give up the rest, which stops the trials that are running."""
        try:
            for _ in range(self._inbox.qsize()):
                number, message = self._inbox.get()
                if not isinstance(message, BaseException):
                    self._receive(number, message)
        finally:
            pending, self._pending = list(self._pending.values()), {}
            for _, fetching in pending:
                with suppress(RuntimeError):  # the client's loop is closed
                    fetching.cancel()
            # The last go first, or the workers would start on them as the first ones stop.
            futures = [future for future, _ in reversed(pending)]
            connection.release(self._client, futures + ([self._sent] if self._sent else []))
            with suppress(Exception):
                self._client.unsubscribe_topic(self._topic)


def run_on_worker(job: bytes, number: int, topic: str) -> TrialOutcome:
    """One trial, on its own copy of all that `train` refers to."""
    from cloudpickle import dumps
    from distributed import Reschedule, get_worker

    worker = get_worker()
    key = worker.get_current_task()

    def should_stop() -> bool:  # Dask cannot stop a thread, and only notes that it would like to
        task = worker.state.tasks.get(key)
        closing = worker.status.name in ("closing", "closed", "failed")
        return closing or task is None or task.state == "cancelled"

    def send(progress: Progress) -> None:
        worker.log_event(topic, list(progress))

    with _one_at_a_time:
        if should_stop():
            raise Reschedule
        train, trials = unpickled(job, "train")
        threads = 1 if worker.state.nthreads == 1 else None
        attempt = Attempt(number, send, should_stop, str(worker.name), threads)
        outcome = attempt.run(train, *trials[number])
    if outcome.status == "stopped":
        raise Reschedule  # Dask runs it again only if it is wanted after all
    try:
        outcome.result = dumps(outcome.result)
    except Exception as error:
        outcome.result = dumps(None)
        _lose_result(outcome, error)
    return outcome


def _unpickled(outcome: TrialOutcome) -> TrialOutcome:
    try:
        outcome.result = pickle.loads(outcome.result)
    except Exception as error:
        outcome.result = None
        _lose_result(outcome, error)
    return outcome


def _lose_result(outcome: TrialOutcome, error: Exception) -> None:
    line, outcome.traceback = describe(error)
    outcome.status = "failed"
    outcome.error = f"What train returned cannot be sent back ({line}). Return numbers or a model."
