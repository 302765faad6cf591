"""Where a node was made: its named scope and the calls that led to it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeAlias

LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OUTER_CALLS = range(47)  # a call path is cut off after this many, so its cost has a limit


@dataclass(eq=False, slots=True)
class Scope:
    """One visit to a named scope. Two calls of a module give two scopes with the same path."""

    name: str
    parent: Scope | None
    kind: str = ""  # the class of the module that opened it, if one did
    module: Any = None  # the innermost module that is running, until the scope closes
    calls: CallPath | None = None  # that of every op inside, if it is known to call no user's code
    holder: Scope | None = None  # `name` is the module's path within the module that runs there
    is_stray: bool = False  # a module of the model called it, but none of them holds it
    is_one_op: bool = False  # to `explain`, which gives its name for all that is inside

    @property
    def path(self) -> tuple[str, ...]:
        names, scope = [self.name], self.parent
        while scope is not None:
            names.append(scope.name)
            scope = scope.parent
        return tuple(reversed(names))

    @property
    def layer(self) -> tuple[str, str]:
        """The path and the class of the innermost module that the outermost one holds.

        The path is as in the `state_dict` of the outermost, whose own is empty.
        """
        scope: Scope | None = self
        while scope is not None and (scope.is_stray or not scope.kind):
            scope = scope.parent
        if scope is None:
            return "", ""
        if scope.holder is not None:
            return f"{scope.holder.layer[0]}.{scope.name}".removeprefix("."), scope.kind
        # It is the outermost, or comes from a file, which does not say what holds what.
        outer = scope.parent.layer if scope.parent else ("", "")
        return outer if outer[1] else ("", scope.kind)

    @property
    def layer_path(self) -> str | None:
        """The `state_dict` prefix of the module that opened it. None unless the model holds one."""
        if self.is_stray or not self.kind:
            return None
        path = self.layer[0]
        return path if self.holder or not (self.parent and self.parent.layer[1]) else None


SCOPE: ContextVar[Scope | None] = ContextVar("nbtensor.scope", default=None)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Group the operations inside the block under `name` in pictures of the graph."""
    outer = SCOPE.get()
    inner = Scope(str(name), outer, "", outer and outer.module)
    inner.is_stray = outer is not None and outer.is_stray
    token = SCOPE.set(inner)
    try:
        yield
    finally:
        inner.module = None
        SCOPE.reset(token)


@contextmanager
def as_one_op(name: str) -> Iterator[None]:
    with scope(name):
        if (inner := SCOPE.get()) is not None:
            inner.is_one_op = True
        yield


# Code and bytecode offset in turn, innermost call first. Line numbers are costly to look up, and
# frames would keep their variables alive.
CallPath: TypeAlias = Sequence[CodeType | int]


def call_path(outermost: FrameType | None, skip: int) -> CallPath:
    """The running calls, from `skip` frames above the caller out to the frame `outermost`."""
    try:
        frame: Any = sys._getframe(skip + 1)
    except ValueError:  # there are not that many
        return ()
    path = [frame.f_code, frame.f_lasti]
    for _ in _OUTER_CALLS:
        if frame is outermost or (frame := frame.f_back) is None:
            break
        path.append(frame.f_code)
        path.append(frame.f_lasti)
    return tuple(path)  # which, unlike a list, the garbage collector soon learns to pass over
