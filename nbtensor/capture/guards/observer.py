"""Following a function as it runs, to learn what it really looks up."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, Protocol

from nbtensor.capture.lookups import Lookup, lookups_in
from nbtensor.capture.references import is_standard, is_trusted, package_of

_Tracer = Callable[[FrameType, str, Any], Any]
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib")


class Listener(Protocol):
    """It is told of each thing just before it happens, and may raise to prevent it."""

    def on_call(self, code: CodeType, variables: dict[str, Any]) -> None:
        """`code` starts to run, with these globals."""

    def on_lookup(self, lookup: Lookup, code: CodeType, variables: dict[str, Any]) -> None:
        """An instruction of code that is not trusted is about to run for the first time."""

    def on_import(self) -> None:
        """A module has been loaded."""

    def context_of(self, frame: FrameType) -> object:
        """Code that runs in a context in which it has not run before is reported again."""


class Observer:
    """Built on `sys.settrace`, so it sees this thread alone. A debugger still gets its events."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._trusted: dict[int, CodeType] = {}  # by id, as equal code may be from another module
        self._unreported: dict[object, tuple[object, dict[int, list[Lookup]]]] = {}
        self._suspended = False
        self._other: Any = None  # the trace function that was set before
        self._tracer = self._on_call
        self.missed_events = False

    @contextmanager
    def observing(self) -> Iterator[None]:
        self._other, collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # a collection would run finalisers that are no part of the function
        sys._getframe().f_trace_opcodes = True  # Python 3.12 must be told before `settrace`
        sys._getframe().f_trace_opcodes = False
        try:
            sys.settrace(self._tracer)
            yield
        finally:
            self.missed_events |= sys.gettrace() is not self._tracer
            sys.settrace(self._other)
            self._suspended = False
            if collects:
                gc.enable()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> _Tracer | None:
        other = None if self._other is None else self._pass_on(self._other, frame, event, argument)
        if id(code := frame.f_code) in self._trusted or self._suspended:
            return other
        module = _module_of(frame)
        # A module's own code runs once, and a warning is shown once, under eager code too.
        is_service = module == "warnings" or package_of(module).startswith("cupy")
        if module in _IMPORTERS or (is_service and _serves_trusted_code(frame)):
            self._suspended = True
            return self._local(other, self._resume)
        if is_trusted(module):
            self._trusted[id(code)] = code
            self._listener.on_call(code, frame.f_globals)
            return other
        # `pathlib` is followed whoever calls it, as that is how we open files.
        if is_standard(module) and package_of(module) != "pathlib" and _serves_trusted_code(frame):
            return other
        return self._follow(frame, other)

    def _follow(self, frame: FrameType, other: _Tracer | None) -> _Tracer | None:
        code, variables, listener = frame.f_code, frame.f_globals, self._listener
        key = id(code), id(variables), listener.context_of(frame)
        if key not in self._unreported:
            self._unreported[key] = (code, variables), dict(lookups_in(code))
            listener.on_call(code, variables)
        if not (unreported := self._unreported[key][1]):
            return other

        def on_event(frame: FrameType, event: str) -> None:
            if frame.f_lasti not in unreported or event not in ("opcode", "return"):
                return
            if event == "return" and unreported[frame.f_lasti]:  # an exception ended it
                return
            # A `return` that was not seen coming means that events were lost. Since Python 3.12,
            # another thread that runs the same code turns them off.
            for offset in [frame.f_lasti] if event == "opcode" else list(unreported):
                listener.context_of(frame)
                for lookup in unreported.pop(offset):
                    listener.on_lookup(lookup, code, variables)

        frame.f_trace = tracer = self._local(other, on_event)
        frame.f_trace_opcodes, frame.f_trace_lines = True, other is not None
        return tracer

    def _resume(self, frame: FrameType, event: str) -> None:
        if event == "return":
            self._suspended = False
            self._listener.on_import()

    def _local(self, other: _Tracer | None, on_event: Callable[[FrameType, str], None]) -> _Tracer:
        def tracer(frame: FrameType, event: str, argument: Any) -> _Tracer:
            nonlocal other
            if other is not None and event != "opcode":
                other = self._pass_on(other, frame, event, argument) or other
            on_event(frame, event)
            return tracer

        return tracer

    def _pass_on(self, other: _Tracer, frame: FrameType, event: str, argument: Any) -> Any:
        """Give an event to the tracer that was there before, which may remove or renew itself."""
        result = other(frame, event, argument)
        if (present := sys.gettrace()) is not self._tracer:
            self._other = present
            sys.settrace(self._tracer)
        return result


@contextmanager
def unobserved() -> Iterator[None]:
    """For our own look at the function's objects, which a guard would take for a use of them."""
    observers, tracer = [], sys.gettrace()
    while isinstance(observer := getattr(tracer, "__self__", None), Observer):
        observers.append((observer, observer._suspended))
        observer._suspended, tracer = True, observer._other
    try:
        yield
    finally:
        for observer, was in observers:
            observer._suspended = was


def _module_of(frame: FrameType) -> str | None:
    return frame.f_globals.get("__name__")


def _serves_trusted_code(frame: FrameType) -> bool:
    """Whether we, or NumPy, called into the standard library here, as to give a warning."""
    caller = frame.f_back
    while caller is not None and is_standard(_module_of(caller)):
        caller = caller.f_back
    return caller is None or is_trusted(_module_of(caller))
