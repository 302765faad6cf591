"""Knowing for certain that no one has written to some tensors since the last look.

Whoever writes to a storage first calls in its loans, so a loan that is still out is the proof. A
storage that another library shares makes no loans, and always counts as changed.
"""

import sys
import threading
from collections.abc import Sequence
from types import FrameType
from weakref import ref

from nbtensor.core.storage import Storage
from nbtensor.graph.devices import CPU
from nbtensor.graph.node import Saved

_WORTH_WATCHING = 2**15  # bytes
_NEVER_WRITING = ("nbtensor.compiler.backends.", "nbtensor.jupyter.")  # on threads of their own


def is_worth_watching(storage: Storage) -> bool:
    is_large = storage.buffer is not None and storage.buffer.nbytes >= _WORTH_WATCHING
    return is_large and storage.device is CPU and not storage.shared


class WriteWatch:
    def __init__(self, storages: Sequence[Storage]) -> None:
        self._storages = storages
        # Weakly, or a write would copy the old values for us.
        self._loans: list[ref[Saved]] = []

    def may_have_changed(self) -> bool:
        if not self._loans:
            return True
        for storage, loan in zip(self._storages, self._loans, strict=True):
            if storage.loan is None or storage.loan is not loan():
                return True
        return False

    def start_again(self) -> None:
        """Call it before the values are read."""
        self._loans = []
        if not any(storage.shared for storage in self._storages):
            loans = [ref(storage.lend(storage.buffer, None)) for storage in self._storages]
            self._loans = [] if _others_may_be_writing() else loans


def _others_may_be_writing() -> bool:
    """A thread that has called the loans in, as background training does, may still be writing."""
    tops: dict[int, FrameType | None] = {**sys._current_frames()}
    del tops[threading.get_ident()]  # this very frame, which would then hold itself
    for frame in tops.values():
        while frame is not None:
            module = str(frame.f_globals.get("__name__"))
            if module.startswith("nbtensor.") and not module.startswith(_NEVER_WRITING):
                return True
            frame = frame.f_back
    return False
