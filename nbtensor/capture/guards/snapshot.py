"""Everything in Python that a function could depend on, or change.

A trace holds only tensor ops, and takes all else for granted: attributes, closures, globals. A
snapshot finds those by following references, and sets a watch on each. It follows a reference
only once the code is known to look up its name, so what a model merely holds costs nothing.
"""

import builtins
import datetime
import gc
import inspect
import operator
import os
import random
import sys
import threading
import weakref
from array import ArrayType
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from importlib.util import resolve_name
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from nbtensor.capture import references
from nbtensor.capture.guards import purity
from nbtensor.capture.guards.identity import IdentityCheck
from nbtensor.capture.guards.purity import is_immutable
from nbtensor.capture.lookups import ANY_NAME, Lookup, LookupKind, lookups_in, nested_in
from nbtensor.capture.references import (
    MISSING,
    MOST_BYTES,
    MOST_OBJECTS,
    PLAIN,
    Walker,
    attribute,
    derives_from_ours,
    is_ours,
    is_standard,
    is_trusted,
    own_dict,
    package_of,
)
from nbtensor.capture.undo import (
    AttributesBackup,
    Backup,
    Read,
    ValueBackup,
    Write,
    back_up,
    is_generator,
    put_entry,
)
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import CompileError
from nbtensor.graph.scopes import LIBRARY

PYTHONS_RANDOM = "Python's random state"
_NUMPYS_RANDOM = "NumPy's random state"

_CONTAINERS = (dict, list, set, deque, bytearray, tuple, frozenset)
_METHODS = (FunctionType, property, staticmethod, classmethod)
_WRAPPERS = (MethodType, partial, property, staticmethod, classmethod)
_CLOCKS = (datetime.date, np.datetime64)
_MEMOIZED: type = type(cache(len))
# These show what a dict holds, and only the garbage collector can tell which dict.
_WINDOWS: tuple[type, ...] = (
    MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)


class Snapshot(Backup):
    """The state of all that `roots`, by name, refer to, as far as it can be watched.

    It runs nothing, so it supposes that each function runs from end to end, unless that function
    is from an installed package. A `Guard` is told what really runs instead.
    """

    def __init__(self, roots: dict[str, object]) -> None:
        self._walker = Walker(roots)
        self._watches: list[tuple[str, Backup]] = []
        self._identities = IdentityCheck()  # it covers most watches
        self._others: list[Backup] = []
        self._bytes = 0
        self._tasks: deque[Callable[[], object]] = deque()
        # What the code has done: names of attributes, ids of code, and such. And what awaits each.
        self._events: set[Hashable] = set()
        self._deferred: defaultdict[Hashable, list[Callable[[], object]]] = defaultdict(list)
        self._variables: set[tuple[int, str]] = set()
        self._classes: set[type] = set()
        self._modules: list[ModuleType] = []
        self._imports: set[str] = set()
        self._functions: set[int] = set()  # the ids of their code
        self._rules: set[int] = set()  # likewise, of `update` in the user's optimisers
        self._in_rule = False
        self._work()

    def holds(self) -> bool:
        """Whether all is as it was. Nearly always it is the very same objects, which is quick."""
        if self._identities.unchanged():
            return not self._others or not any(backup.has_changed() for backup in self._others)
        return self._identities.remember(lambda: self.change() is None)

    def has_changed(self) -> bool:
        return not self.holds()

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        for name, backup in self._watches:
            if backup.has_changed():
                key = next(iter(backup.changed_keys()), None)
                return f"{name}.{key}" if isinstance(key, str) else name
        return None

    def restore(self) -> None:
        """Put back all that has changed, as far as it can be written."""
        for _, backup in self._watches:
            backup.restore()

    # What a Guard does differently

    def _cannot_watch(self, reason: str) -> None:
        """The code uses something that may change unseen."""

    def _found_shared_generator(self, name: str) -> None:
        """Other threads draw from it too, so its state tells nothing about the code."""

    def _attribute_events(self, kind: type, name: str) -> tuple[Hashable, ...]:
        """After any of these, the attribute may have been read. None at all means at once."""
        return ()

    def _found_function(self, function: FunctionType) -> None:
        if self._walker.is_users(function.__globals__.get("__name__")):
            self._suppose(function.__code__, function.__globals__)

    def _found_cache(self, name: str, function: Any) -> None:
        """`function` is from `functools.cache`."""

    def _suppose(self, code: CodeType, variables: dict[str, Any]) -> None:
        self._happened(id(code))
        for inner in nested_in(code):
            self._suppose(inner, variables)
        self._in_rule = code.co_name in ("update", "initial_state", "__init__")
        for lookups in lookups_in(code).values():
            for lookup in lookups:
                self._look_up(lookup, code, variables)

    # The order of work

    def _when(self, events: Iterable[Hashable], task: Callable[[], object]) -> None:
        """Do `task` once, after the first of `events`; or at once, if there are none."""
        if not (events := tuple(events)) or not self._events.isdisjoint(events):
            return self._tasks.append(task)
        once = cache(task) if len(events) > 1 else task
        for event in events:
            self._deferred[event].append(once)

    def _happened(self, event: Hashable) -> None:
        self._events.add(event)
        self._tasks += self._deferred.pop(event, ())

    def _reach(self, name: str, value: object, events: Iterable[Hashable] = ()) -> None:
        if type(value) not in PLAIN and value is not MISSING:
            self._when(events, partial(self._walker.reach, name, value))

    def _work(self) -> None:
        while True:
            for name, value, _ in self._walker:
                self._note(name, value)
                if self._walker.count + len(self._tasks) > MOST_OBJECTS:
                    raise CompileError(
                        f"it refers to over {MOST_OBJECTS:,} objects, through {name}"
                    )
            if not self._tasks:
                return
            self._tasks.popleft()()

    # Watches

    def _watch(self, name: str, backup: Backup, views: list[Iterable[object]] | None = None) -> Any:
        """If the identity check covers it, give `views`: the containers that it must look into.

        Returns the value that is watched, if it is a plain one.
        """
        self._watches.append((name, backup))
        if views is None:
            self._others.append(backup)
        for view in views or ():
            self._identities.at_contents(view)
        return backup.value if isinstance(backup, ValueBackup) else None

    def _watch_object(self, name: str, read: Read, write: Write | None, covered: bool) -> Any:
        """`read` gives the object itself. An equal list in its place is another, and unwatched."""
        rewrite = None if write is None else lambda old: write(old[0])
        return self._watch(name, ValueBackup(lambda: (read(),), rewrite), [] if covered else None)[
            0
        ]

    # Names

    def _look_up(self, lookup: Lookup, code: CodeType, variables: dict[str, Any]) -> None:
        kind, name, path = lookup
        if kind is LookupKind.GLOBAL:
            self._note_variable(name, variables, name)
            value = variables.get(name, vars(builtins).get(name))
            for part in path:  # as far as it leads through modules, it is known exactly
                if type(value) is not ModuleType or not _has_attribute(value, part):
                    break
                self._note_variable(name := f"{name}.{part}", vars(value), part)
                value = vars(value)[part]
            self._reach(name, value)
        elif kind is LookupKind.CLOSURE:
            self._happened((id(code), name))
        elif kind is LookupKind.IMPORT:
            with suppress(ImportError):  # the statement itself will raise it
                name = resolve_name(name, variables.get("__package__"))
                self._imports |= {name, package_of(name)}
            self._note_imports()
        else:
            if name not in self._events:
                for module in self._modules:
                    self._note_module_attribute(module, name)
            self._happened(name)
            if name == ANY_NAME:
                self._happened((ANY_NAME, variables.get("__name__")))
            if not self._in_rule:
                self._happened(("setting", name))

    def _note_variable(
        self, label: str, variables: dict[str, Any], name: str, undo: bool = True
    ) -> None:
        if (id(variables), name) not in self._variables:
            self._variables.add((id(variables), name))
            read, write = partial(variables.get, name, MISSING), partial(put_entry, variables, name)
            self._watch_object(label, read, write if undo else None, covered=True)
            self._identities.at_variable(variables, name)

    def _note_imports(self) -> None:
        for name in self._imports:
            self._reach(name, sys.modules.get(name))

    def _note_module(self, module: ModuleType) -> None:
        self._modules.append(module)
        self._note_class(type(module))
        for name in [event for event in self._events if isinstance(event, str)]:
            self._note_module_attribute(module, name)

    def _note_module_attribute(self, module: ModuleType, name: str) -> None:
        prefix, variables = module.__name__, vars(module)
        if name == ANY_NAME and prefix == "numpy.random":
            self._found_shared_generator(_NUMPYS_RANDOM)
        elif is_trusted(prefix):  # it may yet load the attribute, so a Guard watches it afterwards
            self._reach(f"{prefix}.{name}", variables.get(name))
        elif name == ANY_NAME:
            for key, value in self._watch(prefix, ValueBackup(variables.copy), [variables]).items():
                if not (key.startswith("__") or isinstance(value, ModuleType)):
                    self._reach(f"{prefix}.{key}", value)
        else:
            if name in variables or not is_standard(prefix):
                self._note_variable(f"{prefix}.{name}", variables, name)
            self._reach(f"{prefix}.{name}", variables.get(name, variables.get("__getattr__")))

    # Objects

    def _note(self, name: str, value: Any) -> None:
        """Watch `value`, and reach for what it refers to."""
        kind, parts = type(value), list[object]()
        if issubclass(kind, Tensor):  # its values are inputs of the graph
            self._watch(
                name, ValueBackup(lambda: [value._storage, value._step, value._storage.tracked]), []
            )
            self._identities.at_attribute(value, "_storage")
            self._identities.at_attribute(value._storage, "tracked")
        elif issubclass(kind, _CONTAINERS):
            for label, item in self._note_container(name, value):
                self._reach(label, item)
            self._note_subclass(name, value)
        elif is_immutable(value):
            parts = [kind] if issubclass(kind, _CLOCKS) else []
        elif issubclass(kind, PLAIN):
            self._note_subclass(name, value)
        elif issubclass(kind, np.ndarray):
            self._note_array(name, value)
            self._note_subclass(name, value)
            parts = list(value.flat) if value.dtype == object else []
        elif issubclass(kind, ArrayType):
            self._watch(name, back_up(value))
        elif issubclass(kind, (*_WINDOWS, slice)):
            parts = gc.get_referents(value)
        elif issubclass(kind, weakref.ref | ContextVar):
            read = partial(value.get, MISSING) if kind is ContextVar else value
            parts = [self._watch_object(name, read, None, covered=False)]
        elif kind in (BuiltinMethodType, MethodWrapperType):
            self._note_native_function(name, value)
        elif kind is FunctionType:
            self._note_function(value)
        elif issubclass(kind, _WRAPPERS):
            parts = [part for _, part in references.wrapped(value)]
        elif kind is _MEMOIZED:
            parts = [value.__wrapped__]
            self._found_cache(name, value)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self._look_up(Lookup(LookupKind.ATTRIBUTE, ANY_NAME), self._note.__code__, {})
            parts = gc.get_referents(value)
        elif issubclass(kind, ModuleType):
            self._note_module(value)
        elif issubclass(kind, type):
            self._note_callable_class(value)
        else:
            self._note_other(name, value)
        for part in parts:
            self._reach(name, part)

    def _note_other(self, name: str, value: Any) -> None:
        kind = type(value)
        if value is random.random.__self__:  # type: ignore[attr-defined]
            self._found_shared_generator(PYTHONS_RANDOM)
        elif _is_numpys_generator(value):
            self._found_shared_generator(_NUMPYS_RANDOM)
        elif is_generator(value) and not is_ours(kind.__module__):  # ours holds tensors
            self._watch(name, back_up(value))
        elif value is sys.stdout or value is sys.stderr:
            self._cannot_watch("it prints")
        elif value is os.environ or value is getattr(os, "environb", None):
            self._cannot_watch("it reads an environment variable")
        elif purity.is_foreign_array(kind):
            self._cannot_watch(
                f"it uses {name}, of class {kind.__name__}, whose values cannot be watched"
            )
        elif issubclass(kind, threading.local) or not references.has_hidden_state(kind):
            self._note_instance(name, value)
        elif not (callable(value) and package_of(getattr(value, "__module__", 0)) == "numpy"):
            what = "an iterator" if issubclass(kind, Iterator) else f"of class {kind.__name__}"
            self._cannot_watch(f"it uses {name}, {what}, whose state cannot be watched")

    def _note_container(self, name: str, value: Any) -> list[tuple[str, object]]:
        """Watch which objects it holds, and return them."""
        is_new = (id(value), "") not in self._variables
        self._variables.add((id(value), ""))
        if is_new and not isinstance(value, tuple | frozenset):
            self._watch(name, back_up(value), [value])
        if isinstance(value, dict):
            items = references.entries(value)
            others = [*items, value.default_factory] if isinstance(value, defaultdict) else items
            return [
                (f"{name}[{k!r}]" if isinstance(k, PLAIN) else name, v)
                for k, v in items.items()
                if type(v) not in PLAIN
            ] + [(name, other) for other in others if type(other) not in PLAIN]
        return [(name, item) for item in value if type(item) not in PLAIN]

    def _note_subclass(self, name: str, value: Any) -> None:
        kind = type(value)
        if not purity.is_native(kind) and (not is_trusted(kind.__module__) or own_dict(value)):
            self._note_instance(name, value)

    def _note_array(self, name: str, array: np.ndarray[Any, Any]) -> None:
        self._bytes += array.nbytes
        if self._bytes > MOST_BYTES:
            raise CompileError(
                f"it refers to over {MOST_BYTES >> 20} MiB of NumPy arrays, such as {name}, "
                "which would have to be watched for changes (make them tensors)"
            )
        self._watch(name, back_up(array))

    def _note_native_function(self, name: str, function: Any) -> None:
        owner = function.__self__
        if owner is not None and not isinstance(owner, ModuleType):
            self._reach(name, owner)
            self._happened(function.__name__)
            return
        is_static_method = (
            owner is None and not function.__module__ and "." in function.__qualname__
        )
        if not is_static_method and (reason := purity.effect_of_native(function)):
            self._cannot_watch(reason)

    def _note_function(self, function: FunctionType) -> None:
        code, name = function.__code__, function.__name__
        cells = references.closure(function)
        for key, value in vars(function).items():  # `registry` is that of `singledispatch`
            self._reach(f"{name}.{key}", value, () if key in ("__wrapped__", "registry") else [key])
        if is_trusted(function.__globals__.get("__name__")):
            for key, cell in cells.items():
                if callable(
                    content := attribute(cell, "cell_contents")
                ):  # it may be the user's, behind a decorator
                    self._reach(key, content)
            return
        self._functions.add(id(code))
        self._when([id(code)], partial(self._note_running, function))
        if vars(function):
            self._note_container(name, vars(function))
        for key, cell in cells.items():
            self._when([(id(code), key)], partial(self._note_cell, key, cell))
        self._found_function(function)

    def _note_running(self, function: FunctionType) -> None:
        self._note_container(name := function.__name__, vars(function))
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            if (value := getattr(function, part)) is not None:
                self._note_attribute(name, function, part)
                self._reach(name, value)

    def _note_cell(self, name: str, cell: CellType) -> None:
        read = partial(attribute, cell, "cell_contents")
        write = partial(AttributesBackup(cell, ["cell_contents"]).put, "cell_contents")
        self._reach(name, self._watch_object(name, read, write, covered=True))
        self._identities.at_attribute(cell, "cell_contents")

    def _note_attribute(self, name: str, holder: object, part: str) -> None:
        read = partial(object.__getattribute__, holder, part)
        self._watch_object(name, read, None, covered=True)
        self._identities.at_attribute(holder, part)

    def _note_callable_class(self, kind: type) -> None:
        self._note_class(kind)
        self._note_class(type(kind))
        if issubclass(kind, _CLOCKS):
            self._when(("now", "today", "utcnow"), lambda: self._cannot_watch("it reads the clock"))
        elif not issubclass(kind, threading.local):
            for base in filter(purity.is_native, kind.__mro__):
                if reason := purity.effect_of_native(base):
                    self._cannot_watch(reason)

    def _note_class(self, kind: type) -> None:
        for base in set(kind.__mro__) - self._classes:
            self._classes.add(base)
            if is_ours(base.__module__):  # a Guard watches the methods that ran, afterwards
                found = {k: v for k, v in vars(base).items() if is_patch(v)}
            elif is_trusted(base.__module__) or purity.is_native(base):
                continue
            else:
                found = self._watch(
                    base.__name__, AttributesBackup(base), gc.get_referents(vars(base))
                )
            for key, value in found.items():
                # Python calls a special method by itself, and a function waits until it runs.
                at_once = isinstance(value, _METHODS) or (key.startswith("__") and callable(value))
                if at_once or not key.startswith("__"):
                    events = () if at_once else self._attribute_events(kind, key)
                    self._reach(f"{base.__name__}.{key}", value, events)

    def _note_instance(self, name: str, value: Any) -> None:
        self._note_class(kind := type(value))
        self._note_attribute(name, value, "__class__")
        if package_of(kind.__module__) in references.HUBS:
            # A call of any of their methods is refused.
            return self._note_variable(f"{name}.level", getattr(value, "__dict__", {}), "level")
        if hasattr(kind, "_fixed_settings"):
            found = self._note_settings(name, value)
        else:
            covered = not (references.slots(kind) or isinstance(value, threading.local))
            found = self._watch(
                name, AttributesBackup(value), [own_dict(value)] if covered else None
            )
            if covered and kind.__dictoffset__:
                self._note_attribute(name, value, "__dict__")
        is_module = derives_from_ours(kind)
        for key, item in found.items():
            events = self._attribute_events(kind, key)
            (self._reach_members if is_module else self._reach)(f"{name}.{key}", item, events)

    def _reach_members(self, name: str, value: Any, events: tuple[Hashable, ...]) -> None:
        """A module finds its tensors and layers itself, in lists and dicts too, by no name."""
        kind = type(value)
        if issubclass(kind, Tensor) or (hasattr(kind, "_members") and derives_from_ours(kind)):
            return self._reach(name, value)
        self._reach(name, value, events)
        key = id(value), ANY_NAME
        if events and issubclass(kind, dict | list | tuple) and key not in self._variables:
            self._variables.add(key)
            for label, item in self._note_container(name, value):
                self._reach_members(label, item, events)

    def _note_settings(self, name: str, value: Any) -> Any:
        """An optimiser's floats are inputs of its step, so it says itself what is fixed."""
        groups = getattr(value, "param_groups", [])
        holders = [own_dict(value), *groups]
        if groups:  # compiled code reads its floats from these very groups
            self._watch(name, ValueBackup(lambda: [value.param_groups, *value.param_groups]), [])
            bases = [base for base in type(value).__mro__ if not is_trusted(base.__module__)]
            self._rules.update(id(code_of(vars(base).get("update"))) for base in bases)

            def watch_floats() -> None:
                for holder in holders:
                    self._watch(name, ValueBackup(partial(dict, holder), holder.update), [])

            floats = [key for key, item in holders[0].items() if isinstance(item, float | tuple)]
            names = (*floats, "param_groups", "current_lr")
            self._when([("setting", key) for key in names], watch_floats)
        return self._watch(name, ValueBackup(value._fixed_settings), [groups, *holders])


def _has_attribute(module: ModuleType, name: str) -> bool:
    """Whether it is among the module's variables. A trusted one may load it on first use."""
    return (not is_trusted(module.__name__) or hasattr(module, name)) and name in vars(module)


def _is_numpys_generator(value: object) -> bool:
    """The one behind `np.random`, or a function that uses it without being its method."""
    variables = getattr(sys.modules.get("numpy.random.mtrand"), "__dict__", {})
    names = ("_rand", "seed", "sample", "ranf", "get_bit_generator", "set_bit_generator")
    return any(value is variables.get(name) for name in names)


def code_of(method: Any) -> Any:
    """The code of a function, or of the one behind a property or the like. None if it has none."""
    if isinstance(method, property | staticmethod | classmethod):
        method = method.fget if isinstance(method, property) else method.__func__
    return method.__code__ if isinstance(method, FunctionType) else None


def is_patch(member: Any) -> bool:
    """Whether this member of one of our classes is the user's own."""
    if isinstance(member, FunctionType):
        return not is_trusted(inspect.unwrap(member).__module__) or not is_trusted(
            member.__globals__.get("__name__")
        )
    if (code := code_of(member)) is not None:
        return not code.co_filename.startswith(LIBRARY)
    return (
        not is_ours(type(member).__module__)
        and hasattr(type(member), "__get__")
        and not is_immutable(member)
    )
