"""A guard: the promise that a trace still stands for its function.

Whatever the function reads while it is traced is watched, or is known to be pure or immutable. At
anything else the trace is stopped, before that thing is used, and the function runs eagerly.
"""

import gc
import inspect
import random
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from nbtensor.capture.guards.observer import Observer
from nbtensor.capture.guards.purity import effect_of_call
from nbtensor.capture.guards.snapshot import PYTHONS_RANDOM, Snapshot, code_of, is_patch
from nbtensor.capture.lookups import ANY_NAME, Lookup, nested_in
from nbtensor.capture.references import is_ours, is_trusted
from nbtensor.capture.undo import ValueBackup
from nbtensor.core.nests import leaves_of, unwrapped
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import CompileError


class _Stop(BaseException):
    """Ends the traced function. It is no `Exception`, so that the function does not catch it."""


class Guard(Snapshot):
    """Watches what the code inside `observing()` reads, through `roots` or its own globals."""

    def __init__(self, roots: dict[str, object]) -> None:
        self._refusal: str | None = None
        self._observer = Observer(self)
        self._ran: dict[int, CodeType] = {}
        self._closures: list[CodeType] = []  # of untrusted code that ran
        self._caches: list[tuple[str, Any]] = []
        super().__init__(roots)
        self._note_class(Tensor)
        self._work()

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Raises `CompileError` if the block uses anything that cannot be watched."""
        self._raise_refusal()
        try:
            with self._observer.observing():
                yield
        except _Stop:
            pass
        except Exception:
            if self._refusal is None:
                raise
        finally:
            self._note_caches()
        self._raise_refusal()
        if self._observer.missed_events:
            self._cannot_watch("it sets a trace function of its own, as a debugger does")
        self._check_closures()
        self._note_trusted()
        self._raise_refusal()

    # What the observer reports

    def on_call(self, code: CodeType, variables: dict[str, Any]) -> None:
        self._ran[id(code)], module = code, variables.get("__name__")
        if reason := effect_of_call(code, module):
            self._cannot_watch(reason)
        if not is_trusted(module):
            self._closures += [code] if set(code.co_freevars) - {"__class__"} else []
            self._happened(id(code))
        elif any(variables.get(name) is random for name in code.co_names):
            self._found_shared_generator(PYTHONS_RANDOM)
        self._catch_up()

    def on_lookup(self, lookup: Lookup, code: CodeType, variables: dict[str, Any]) -> None:
        self._look_up(lookup, code, variables)
        self._catch_up()

    def on_import(self) -> None:
        self._note_imports()
        self._catch_up()

    def context_of(self, frame: FrameType) -> bool:
        """Only in an optimiser's `update`, as its `step` calls it, are the settings inputs."""
        self._in_rule = False
        while self._rules and not self._in_rule and (caller := frame.f_back) is not None:
            self._in_rule = id(frame.f_code) in self._rules and is_ours(
                caller.f_globals.get("__name__")
            )
            frame = caller
        return self._in_rule

    def _catch_up(self) -> None:
        try:
            self._work()
        except CompileError as error:
            self._cannot_watch(str(error))
        if self._refusal is not None:
            raise _Stop

    def _raise_refusal(self) -> None:
        if self._refusal is not None:
            raise CompileError(self._refusal)

    # What a plain snapshot does differently

    def _cannot_watch(self, reason: str) -> None:
        self._refusal = self._refusal or reason

    def _found_shared_generator(self, name: str) -> None:
        self._refusal = self._refusal or f"it changes {name}"

    def _attribute_events(self, kind: type, name: str) -> tuple[Hashable, ...]:
        if not isinstance(name, str) or name.startswith("__") or not name.isidentifier():
            return ()  # no code looks up the "0" of a Sequential by name
        if any(name in _names_in(base) for base in kind.__mro__ if is_trusted(base.__module__)):
            return ()  # trusted code is not observed
        if name.startswith("_"):  # only the class's own module would compute a private name
            return name, *((ANY_NAME, base.__module__) for base in kind.__mro__)
        return name, ANY_NAME

    def _found_function(self, function: FunctionType) -> None:
        """The observer tells when it runs."""

    def _found_cache(self, name: str, function: Any) -> None:
        if not is_trusted(getattr(function, "__module__", None)):
            self._caches.append((name, function))
            self._reach(name, tuple(_cached(function)))

    # After the trace

    def _note_caches(self) -> None:
        """A trace may add to a cache. What is in it then must stay there, and stay as it is."""
        while self._caches:
            name, function = self._caches.pop()
            kept = _cached(function)
            if any(
                isinstance(x, Tensor) and x._data is None for x in map(unwrapped, leaves_of(kept))
            ):
                function.cache_clear()  # eager code could not use these
                self._cannot_watch(f"it fills the cache of {name} with tensors")
                self._watch(name, ValueBackup(lambda f=function: f.cache_info().currsize))  # type: ignore[misc]
                continue
            self._watch_cache(name, function, kept)
            self._reach(name, tuple(kept))
            self._work()

    def _watch_cache(self, name: str, function: Any, kept: list[object]) -> None:
        self._watch(name, ValueBackup(lambda: {*map(id, kept)} <= {*map(id, _cached(function))}))

    def _check_closures(self) -> None:
        """A frame shows its globals, but a closure is watched only if its function was found."""
        made = {id(inner) for code in self._ran.values() for inner in nested_in(code)}
        for code in self._closures:
            if id(code) not in made and id(code) not in self._functions:
                self._cannot_watch(f"it calls {code.co_qualname}, whose closure cannot be watched")

    def _note_trusted(self) -> None:
        """Trusted functions can be patched. They load on first use, so they are watched last."""
        names = [event for event in self._events if isinstance(event, str)]
        for module in self._modules:  # it grows on the way
            if is_trusted(module.__name__):
                for name in vars(module).keys() & names:
                    self._note_variable(f"{module.__name__}.{name}", vars(module), name)
                    self._reach(f"{module.__name__}.{name}", vars(module)[name])
                self._work()
        for name in self._imports:
            self._note_variable(f"the module {name}", sys.modules, name)
        for kind in self._classes:
            ours = [base for base in kind.__mro__ if is_ours(base.__module__)]
            for place, base in enumerate(ours):
                for name, member in list(vars(base).items()):
                    if self._was_used(kind, name, member):
                        for holder in ours[: place + 1]:  # a subclass could come to override it
                            (variables,) = gc.get_referents(vars(holder))
                            self._note_variable(f"{holder.__name__}.{name}", variables, name, False)

    def _was_used(self, kind: type, name: str, member: object) -> bool:
        if name in self._events or is_patch(member):
            return True
        is_public = name.startswith("__") or not name.startswith("_")
        # Every op reads a tensor's properties, and all its operators share their code.
        is_telling = kind not in Tensor.__mro__ or not (name[0] == "_" or type(member) is property)
        return is_public and is_telling and id(code_of(member)) in self._ran


@cache
def _names_in(kind: type) -> frozenset[str]:
    """The attributes that a class's own methods mention."""
    members = [inspect.unwrap(x) if type(x) is FunctionType else x for x in vars(kind).values()]
    codes = [code for member in members if (code := code_of(member)) is not None]
    for code in codes:
        codes += nested_in(code)
    return frozenset(name for code in codes for name in code.co_names)


def _cached(function: Any) -> list[object]:
    """The results that a `functools.lru_cache` holds, and some of their keys."""
    parts = [x for x in gc.get_referents(function) if x is not vars(function)]
    place = max(place for place, part in enumerate(parts) if type(part) is dict)
    if function.cache_parameters()["maxsize"] is None:
        return list(parts[place].values())
    return [part for part in parts[:place] if not isinstance(part, type)]
