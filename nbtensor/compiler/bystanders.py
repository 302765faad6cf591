"""Other threads, such as Dask's, draw from Python's generator too. A trace is not to blame."""

import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np

from nbtensor.compiler.guards import PYTHONS_RANDOM, Snapshot, random_states
from nbtensor.graph.errors import CompileError
from nbtensor.graph.locks import COMPILING

_P = ParamSpec("_P")
_T = TypeVar("_T")
_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
_SECOND_LOOK = ContextVar("nbtensor.second_look", default=False)


def expect_bystanders() -> None:
    """In this context take the second look first, as the first undoes other threads' draws too."""
    _SECOND_LOOK.set(True)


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
    draws = []

    def note(frame: Any, event: str, function: Any) -> None:
        is_its = event == "c_call" and getattr(function, "__self__", None) is _GENERATOR
        if is_its and function.__name__ != "getstate":
            draws.append(function)

    with _numpy_reserved():
        before, numpys, previous = random.getstate(), random_states(python=False), sys.getprofile()
        sys.setprofile(note)
        try:
            yield Snapshot({})
        finally:
            sys.setprofile(previous)
            if draws:
                random.setstate(before)
            if changed := numpys.change():
                numpys.restore()
    if draws or changed:
        raise CompileError(f"it changes {changed or PYTHONS_RANDOM}")


@contextmanager
def _numpy_reserved() -> Iterator[None]:
    """Other threads wait with their draws from NumPy's generator, whose calls cannot be seen."""
    lock = np.random.get_bit_generator().lock  # type: ignore[attr-defined]
    reentrant = isinstance(lock, type(COMPILING))  # it is not in older releases
    with COMPILING, lock if reentrant else nullcontext():  # no child must inherit it locked
        yield
