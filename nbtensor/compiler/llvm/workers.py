"""The threads that help with a step. Between calls they sleep."""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any


class Workers:
    """They are kept off the caller's core.

    Linux likes to wake a thread on the core of the one that woke it. The two would then take turns
    there for some milliseconds, with other cores idle.
    """

    def __init__(self, count: int) -> None:
        self._ids: list[int] = []
        self._avoided: int | None = None
        self._elsewhere: set[int] = set()
        # The threads get no reference to this object, so that they end when it goes.
        self._pool = ThreadPoolExecutor(count, "nbtensor", _join, (self._ids, self._elsewhere))
        pins = hasattr(os, "sched_setaffinity")
        self._core = getattr(ctypes.PyDLL(None), "sched_getcpu", None) if pins else None

    def start(self, function: Callable[..., int], *arguments: Any) -> Future[int]:
        if self._core is not None and (core := self._core()) != self._avoided:
            self._avoided = core
            self._elsewhere.update(os.sched_getaffinity(0))
            self._elsewhere.discard(core)
            for thread in self._ids:
                _move(thread, self._elsewhere)
        return self._pool.submit(function, *arguments)


def _join(ids: list[int], cores: set[int]) -> None:
    ids.append(thread := threading.get_native_id())
    _move(thread, cores)


def _move(thread: int, cores: set[int]) -> None:
    if cores:
        with suppress(OSError):
            os.sched_setaffinity(thread, set(cores))
