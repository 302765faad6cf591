"""Making Ctrl-C, or a notebook's stop button, wait for the end of a step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_waiting: set[object] = set()  # a token for each block in which an interrupt has come


def interrupt_is_waiting() -> bool:
    """For a step that may never end, and so must give up."""
    return bool(_waiting) and threading.current_thread() is threading.main_thread()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """An interrupt takes effect after the block. A second one does not wait."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    waiting = False

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal waiting
        waiting = not waiting
        _waiting.add(note)
        if not waiting:
            previous(number, frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        _waiting.discard(note)
    if waiting:
        previous(signal.SIGINT, None)
