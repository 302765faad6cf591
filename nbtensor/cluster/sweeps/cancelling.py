"""Stopping a trial that never checks whether it should. This is a hack, and all of it is here.

Python cannot stop a thread, so without it a plain loop in `train` would outlast Stop, and would
hold its worker. CPython can raise an exception in another thread, as an interrupt does in the main
one: between two lines of Python, even inside a `finally`. So it is the last resort, after the trial
has had time to stop by itself. On another interpreter the trial runs to its end.
"""

import ctypes
import threading


class Cancelled(BaseException):
    """Ends a trial that is to stop. `except Exception` lets it pass."""


class Cancellable:
    """A `with` block in which another thread may raise `Cancelled`."""

    def __init__(self) -> None:
        self._thread: int | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._thread = threading.get_ident()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._thread = None

    def cancel(self) -> None:
        """It does nothing outside the block."""
        with self._lock:
            if self._thread is not None and hasattr(ctypes, "pythonapi"):
                thread, kind = ctypes.c_ulong(self._thread), ctypes.py_object(Cancelled)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, kind)
