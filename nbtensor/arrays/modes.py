"""Whether operations are being recorded, trained or traced. Each thread and task has its own."""

from __future__ import annotations

import sys
from contextvars import ContextVar, Token
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from nbtensor.arrays.tracing import Trace


class Mode(NamedTuple):
    recording: bool = False
    training: bool = False
    keep: bool = False
    trace: Trace | None = None  # if set, ops make nodes and compute nothing
    frame: FrameType | None = None  # where recording began: call paths stop there


_IDLE = Mode()
MODE: ContextVar[Mode] = ContextVar("nbtensor.mode", default=_IDLE)


class Switch:
    """Changes some fields of the mode for the length of a `with` block."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes
        self._tokens: list[Token[Mode]] = []

    def __enter__(self) -> None:
        mode = MODE.get()._replace(**self._changes)
        if mode.recording and mode.frame is None:
            mode = mode._replace(frame=sys._getframe(1))
        self._tokens.append(MODE.set(mode))

    def __exit__(self, *_: object) -> None:
        MODE.reset(self._tokens.pop())


def record(train: bool = True, *, keep: bool = False) -> Switch:
    """Record the operations in a `with` block, so that `backward()` can differentiate them.

    Args:
        train: Run the block in training mode, in which dropout drops.
        keep: Keep every value and gradient on the graph, to look at. This costs their memory.
    """
    if keep:
        return Switch(recording=True, training=bool(train), keep=True)
    return Switch(recording=True, training=bool(train))


def train_mode(train: bool = True) -> Switch:
    """Switch training mode on, or off, for a `with` block. Recording stays as it is."""
    return Switch(training=bool(train))


def pause() -> Switch:
    """Record nothing in a `with` block, even inside `record()`. Training mode stays as it is."""
    return Switch(recording=False, keep=False)


def is_recording() -> bool:
    """Whether operations are being recorded."""
    return MODE.get().recording


def is_training() -> bool:
    """Whether training mode is on."""
    return MODE.get().training
