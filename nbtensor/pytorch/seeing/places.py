"""Where a call of PyTorch was made: in which layer, and on which line.

Python's stack tells which modules are running, so no hook is needed.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any

import torch

from nbtensor.graph.scopes import SCOPE, CallPath, Scope, call_path

MODULE_CALL = torch.nn.Module.__call__.__code__
_FUNCTION_CALL = torch.autograd.Function.apply.__code__


@dataclass
class Site:
    scope: Scope | None = None
    calls: CallPath = ()
    context: Any = None  # inside the `forward` of an `autograd.Function`, its `ctx`
    reads: list[Any] = field(default_factory=list)  # there, the nodes of what it has read


class _Running:
    """One call of a module."""

    def __init__(self, frame: FrameType, callers: list[_Running]) -> None:
        self.frame, self.module = frame, frame.f_locals["self"]
        kind, key = type(self.module).__name__, id(self.module)
        outer = callers[-1].scope if callers else SCOPE.get()
        self.scope: Scope = Scope(kind, outer, kind, is_stray=bool(callers))
        for caller in reversed(callers):
            if not caller.scope.is_stray and (name := caller.paths.get(key)):
                self.scope = Scope(name, outer, kind, holder=caller.scope)
                break

    @cached_property
    def paths(self) -> dict[int, str]:
        return {id(module): path for path, module in self.module.named_modules()}


class Places:
    """Gives the same `Scope` for as long as a call of a module lasts."""

    def __init__(self) -> None:
        self._running: list[_Running] = []

    def here(self, outermost: FrameType | None) -> Site:
        """Of the calls inside the frame `outermost`."""
        modules, context, depth, skipped = [], None, 0, 0
        inner = frame = sys._getframe()
        while frame is not outermost and frame.f_back is not None:
            inner, frame, depth = frame, frame.f_back, depth + 1
            if frame.f_code is MODULE_CALL:
                modules.append(frame)
            elif frame.f_code is _FUNCTION_CALL and inner.f_code.co_argcount:
                first = inner.f_locals.get(inner.f_code.co_varnames[0])
                if isinstance(first, torch.autograd.function.FunctionCtx):
                    modules, context, skipped = [], first, depth
        running = self._running
        for level, call in enumerate(reversed(modules)):
            if level == len(running) or running[level].frame is not call:
                running[level:] = [_Running(call, running[:level])]
        scope = running[len(modules) - 1].scope if modules else SCOPE.get()
        return Site(scope, call_path(outermost, skipped), context)

    def close(self) -> None:
        self._running.clear()  # a frame keeps its variables alive
