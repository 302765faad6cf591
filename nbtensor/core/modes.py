"""Whether operations are being recorded, trained or traced. Each thread and task has its own."""

from __future__ import annotations

import sys
from contextlib import ContextDecorator
from contextvars import ContextVar
from functools import cache
from threading import get_ident
from types import FrameType
from typing import Any, TypeAlias

# What is told of the ops of traced code. It is described in capture/tracing.py.
Tracer: TypeAlias = Any


class Mode:
    """The state inside one `with` block. It does not change: an inner block gets its own."""

    __slots__ = (
        "evaluating", "frame", "keep", "opener", "outer", "plain", "probe", "pytorch", "reads",
        "recording", "rehearsal", "trace", "training",
    )  # fmt: skip

    def __init__(self, outer: Mode | None = None, opener: Switch | None = None) -> None:
        self.outer = outer
        self.opener = opener
        self.recording: bool = outer.recording if outer else False
        self.training: bool = outer.training if outer else False
        # Whether modules that are pinned to training mode follow `training` all the same.
        self.evaluating: bool = outer.evaluating if outer else False
        self.keep: bool = outer.keep if outer else False
        # If there is a trace, ops make nodes and compute nothing.
        self.trace: Tracer | None = outer.trace if outer else None
        # Where recording began: call paths stop there.
        self.frame: FrameType | None = outer.frame if outer else None
        # If someone wants to know, the ways in which Python took values out of the graph.
        self.reads: set[str] | None = outer.reads if outer else None
        # If there is one, each call of a module goes through it. See debug/probe/listening.py.
        self.probe: Any = outer.probe if outer else None
        # If PyTorch's calls are recorded too, what does that. See pytorch/seeing/recording.py.
        self.pytorch: Any = outer.pytorch if outer else None
        # If there is one, an optimiser calls it in place of stepping. See training/rehearsal.py.
        self.rehearsal: Any = outer.rehearsal if outer else None
        self.plain = True  # neither tracing, keeping, probing nor rehearsing


_IDLE = Mode()
MODE: ContextVar[Mode] = ContextVar("nbtensor.mode", default=_IDLE)
# Under keep=True, when the running op began.
BEGAN: ContextVar[float] = ContextVar("nbtensor.began", default=0.0)
# By thread, what raises if a GPU has met a wrong index. See core/on_gpu.py.
UNCHECKED: dict[int, Any] = {}


def finish_checks() -> None:
    """Wait for the GPU, if it has checked indices whose verdict has not been fetched yet."""
    if UNCHECKED and (checks := UNCHECKED.pop(get_ident(), None)) is not None:
        checks()


class Switch(ContextDecorator):
    """Changes some fields of the mode for a `with` block, or for each call of a function.

    It remembers nothing itself, so one switch can serve several threads and tasks at once.
    """

    _is_record = False

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        mode = Mode(MODE.get(), self)
        for name, value in self._changes.items():
            setattr(mode, name, value)
        if mode.recording and mode.frame is None:
            mode.frame = sys._getframe(1)
        if self._is_record and mode.pytorch is None and sys.modules.get("torch"):
            mode.pytorch = None if mode.trace else _pytorch_recorder()  # a guard would refuse it
        mode.plain = mode.trace is None and not mode.keep and mode.probe is None
        if mode.rehearsal is not None:  # a step that is being evaluated still calls `record()`
            mode.plain, mode.training = False, mode.training and not mode.evaluating
        MODE.set(mode)

    def __exit__(self, *_: object) -> None:
        # A generator can leave its block late, or never. That must not disturb a later block.
        mode = MODE.get()
        while mode.outer is not None:
            if mode.opener is self:
                MODE.set(mode.outer)
                if self._is_record and mode.pytorch is not mode.outer.pytorch:
                    mode.pytorch.close()
                if UNCHECKED and mode.recording and not mode.outer.recording:
                    finish_checks()
                return
            mode = mode.outer


class _Record(Switch):
    _is_record = True


def _pytorch_recorder() -> Any:
    is_loaded = hasattr(sys.modules["torch"], "compiler")  # or it is still being imported
    return _recorder_class()().open() if is_loaded else None


@cache
def _recorder_class() -> Any:
    from nbtensor.pytorch.seeing.recording import Recorder

    return Recorder


def record(train: bool = True, *, keep: bool = False) -> Switch:
    """Record the operations in a `with` block, so that `backward()` can differentiate them.

    PyTorch's operations are recorded too, for `show_graph` and `find_nan`.

    Args:
        train: Run the block in training mode, in which dropout drops.
        keep: Keep every value and gradient on the graph, to look at. This costs their memory.
    """
    if keep:
        return _Record(recording=True, training=_flag("record", train), keep=True)
    return _Record(recording=True, training=_flag("record", train))


def train_mode(train: bool = True) -> Switch:
    """Switch training mode on, or off, for a `with` block. Recording stays as it is."""
    return Switch(training=_flag("train_mode", train))


def _flag(name: str, train: bool) -> bool:
    if callable(train):
        raise TypeError(f"{name} got a function in place of True or False. Write @nbt.{name}().")
    return bool(train)


def pause() -> Switch:
    """Record nothing in a `with` block, even inside `record()`. Training mode stays as it is."""
    return Switch(recording=False, keep=False)


def is_recording() -> bool:
    """Whether operations are being recorded."""
    return MODE.get().recording


def is_training() -> bool:
    """Whether training mode is on."""
    return MODE.get().training


def is_building() -> bool:
    """Whether ops are being added to a static graph, or to a model that is being exported."""
    return (trace := MODE.get().trace) is not None and trace.defines_graph
