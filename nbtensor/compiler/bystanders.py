"""Other threads, such as Dask's, draw from Python's generator too. A trace is not to blame."""

import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from nbtensor.compiler.guards import PYTHONS_RANDOM, Snapshot, random_states
from nbtensor.graph.errors import CompileError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
_SECOND_LOOK = ContextVar("nbtensor.second_look", default=False)


def with_second_look(trace: Callable[_P, _T]) -> Callable[_P, _T]:
    """If Python's random state changed, trace again, slowly, and see which thread changes it."""

    @functools.wraps(trace)
    def tracing(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return trace(*args, **kwargs)
        except CompileError as error:
            is_alone = threading.active_count() == 1
            if not str(error).endswith(PYTHONS_RANDOM) or is_alone or sys.getprofile():
                raise
        token = _SECOND_LOOK.set(True)
        try:
            return trace(*args, **kwargs)
        finally:
            _SECOND_LOOK.reset(token)

    return tracing


@contextmanager
def own_draws() -> Iterator[Snapshot]:
    """The random states to watch while tracing. A second look watches Python's call by call."""
    if not _SECOND_LOOK.get():
        yield random_states()
        return
    before, draws = random.getstate(), []

    def note(frame: Any, event: str, function: Any) -> None:
        is_its = event == "c_call" and getattr(function, "__self__", None) is _GENERATOR
        if is_its and function.__name__ != "getstate":
            draws.append(function)

    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        yield random_states(python=False)
    finally:
        sys.setprofile(previous)
        if draws:
            random.setstate(before)
    if draws:
        raise CompileError(f"it changes {PYTHONS_RANDOM}")
