"""Running jobs ahead of their use, on threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")


class _Workers:
    """Threads that end as soon as no job waits.

    A pool's threads would wait to be told, and a notebook can hold a half-used iterator for ever,
    in a variable or in the last traceback.
    """

    def __init__(self, most: int) -> None:
        self._most, self._busy = most, 0
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self.process = os.getpid()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.append((job, future))
            if self._busy == self._most:
                return future
            self._busy += 1
        thread = threading.Thread(target=self._work, name="nbtensor-loader", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                try:
                    job, future = self._waiting.popleft()
                except IndexError:
                    self._busy -= 1
                    return
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

    def stop(self) -> None:
        self._waiting.clear()
        if threading.current_thread() not in self._threads:  # any thread may collect garbage
            for thread in self._threads:
                thread.join()


def prefetched(jobs: Iterator[Callable[[], T]], workers: int, ahead: int) -> Generator[T]:
    """The results of `jobs`, in order. A job's error is raised when its turn comes."""
    pool = _Workers(workers)
    try:
        begun = deque((job, pool.submit(job)) for job in islice(jobs, ahead))
        while begun:
            if pool.process != os.getpid():  # a fork takes no threads
                pool = _Workers(workers)
                begun = deque((job, pool.submit(job)) for job, _ in begun)
            result = begun.popleft()[1].result()
            begun.extend((job, pool.submit(job)) for job in islice(jobs, 1))
            yield result
    finally:
        pool.stop()
