"""Requests to a training run, on their way from any thread to the one that trains."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

_NAP = 0.1  # seconds; on Windows a wait with no limit cannot be interrupted


class StopAsked(Exception):
    """A stop ended a long wait for a step, which has left no mark."""


class Controls:
    """A queue of (name, value), and a way to wait until the run has dealt with them."""

    def __init__(self, *, ended: bool = False) -> None:
        self._changed = threading.Condition()
        self.requests: deque[tuple[str, Any]] = deque()
        self._settled = True
        self.ended = ended
        self.thread: threading.Thread | None = None  # the one that trains
        self.error: BaseException | None = None  # that ended a run in the background

    def __reduce__(self) -> tuple[Callable[[], "Controls"], tuple[()]]:
        return _detached, ()  # a copy of a run is only its record

    # For whoever steers

    def ask(self, *requests: tuple[str, Any], wait: bool) -> None:
        with self._changed:
            if not self.ended:
                self.requests += requests
                self._settled = False
                self._changed.notify_all()
        if wait and threading.current_thread() is not self.thread:
            with self._changed:
                while not (self._settled or self.ended):
                    self._changed.wait(_NAP)

    def wait_for_end(self, seconds: float | None) -> bool:
        if threading.current_thread() is self.thread and not self.ended:
            raise RuntimeError("A run cannot wait for itself. Call run.wait() from another thread.")
        with self._changed:
            while seconds is None and not self.ended:
                self._changed.wait(_NAP)
            return self._changed.wait_for(lambda: self.ended, seconds)

    # For the thread that trains

    def heed_stop(self) -> None:
        """Raise if a stop is among the requests, where it stays."""
        with self._changed:
            if any(name == "stop" for name, _ in self.requests):
                raise StopAsked

    def settle(self) -> None:
        """Say that every request taken so far has had its effect."""
        if not self._settled:
            with self._changed:
                self._settled = not self.requests
                self._changed.notify_all()

    def sleep(self, seconds: float) -> None:
        """Until a request comes, at the latest."""
        with self._changed:
            self._changed.wait_for(lambda: self.requests, seconds)

    def end(self) -> None:
        with self._changed:
            self.ended, self.thread = True, None
            self.requests.clear()
            self._changed.notify_all()


def _detached() -> Controls:
    return Controls(ended=True)
