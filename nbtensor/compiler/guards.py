"""Everything in Python that a traced function could depend on, or change.

A trace holds only tensor ops, and takes all else for granted: attributes, closures, globals. A
snapshot notes those, so that it can tell when one has changed and can put it back.
"""

import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from nbtensor.arrays.tensor import Tensor
from nbtensor.compiler.glance import Glance
from nbtensor.compiler.user_code import is_users, names_in
from nbtensor.graph.errors import CompileError

PYTHONS_RANDOM = "Python's random state"

_MOST_OBJECTS = 100_000
_MOST_BYTES = 64 * 2**20  # of NumPy arrays, which are copied and compared
_PLAIN = (int, float, complex, str, bytes, type(None), range, np.generic, np.dtype)
_MISSING = object()
# What no trace can repeat, by the module that it comes from, and the words that give it away.
_OUTSIDE = {
    "time": (
        "reads the clock",
        "time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time sleep",
    ),
    "datetime": ("reads the clock", "now today utcnow"),
    "logging": ("logs", "debug info warning error exception critical"),
    "sys": ("prints", "stderr"),
}


class _Watch(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object] | None
    value: Any


class Snapshot:
    """The state of all that `roots`, by name, refer to."""

    def __init__(self, roots: dict[str, object]) -> None:
        self._watches: list[_Watch] = []
        self._glance = Glance()  # it covers most watches
        self._others: list[_Watch] = []
        self._bytes = 0
        self._words: set[str] = set()  # the names that the user's code mentions
        self._words_outside_rules: set[str] = set()
        self._rules: set[object] = set()  # the methods of the user's optimisers
        self._classes: set[type] = set()
        self._optimizers: list[tuple[str, Any]] = []
        self._outside: set[str] = set()  # the parts of Python that it refers to, such as "time"
        self._modules: dict[ModuleType, set[str]] = {}  # the user's own, with the names watched
        seen: dict[int, object] = {}
        waiting = deque(roots.items())
        while waiting:
            name, value = waiting.popleft()
            if not isinstance(value, _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._note(name, value)
                if len(seen) + len(waiting) > _MOST_OBJECTS:
                    raise CompileError(
                        f"it refers to over {_MOST_OBJECTS:,} objects, through {name}"
                    )
            if not waiting:
                waiting += self._module_attributes()
        for part in self._outside & _OUTSIDE.keys():
            deed, words = _OUTSIDE[part]
            if self._words & set(words.split()):
                raise CompileError(f"it {deed}")
        for name, optimizer in self._optimizers:
            self._note_settings(name, optimizer)
        self._glance.remember()

    def holds(self) -> bool:
        """Whether all is as it was. Nearly always it is the very same objects, which is quick."""
        if self._glance.unchanged():
            return not self._others or all(_same(old, read()) for _, read, _, old in self._others)
        if self.change() is not None:
            return False
        self._glance.remember()
        return True

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        for name, read, _, old in self._watches:
            if not _same(old, new := read()):
                if isinstance(old, dict) and isinstance(new, dict):
                    keys = [
                        k
                        for k in old | new
                        if not _same(old.get(k, _MISSING), new.get(k, _MISSING))
                    ]
                    return f"{name}.{keys[0]}" if keys and isinstance(keys[0], str) else name
                return name
        return None

    def restore(self) -> None:
        for _, read, write, old in self._watches:
            if write is not None and not _same(old, read()):
                write(old)

    def _watch(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], object] | None,
        views: list[Iterable[object]] | None = None,
    ) -> Any:
        """If a glance covers it, give `views`: the containers that it must look into for that."""
        self._watches.append(watch := _Watch(name, read, write, read()))
        if views is None:
            self._others.append(watch)
        for view in views or ():
            self._glance.at_contents(view)
        return watch.value

    def _note(self, name: str, value: Any) -> Iterable[tuple[str, object]]:
        """Watch `value`, and return what it refers to."""
        if isinstance(value, Tensor):  # its values are inputs of the graph
            self._watch(name, lambda: [value._cell, value._step, value._cell.tracked], None, [])
            self._glance.at_attribute(value, "_cell")
            self._glance.at_attribute(value._cell, "tracked")
        elif isinstance(value, np.ndarray):
            self._note_array(name, value)
        elif generator := _random_state(value):
            self._watch(name, *generator)
        elif isinstance(value, dict | list | set | deque | bytearray | tuple | frozenset):
            found = self._note_container(name, value)
            if _is_users_class(type(value)):
                found += self._note_instance(name, value)
            return found
        elif isinstance(value, BuiltinMethodType):
            self._words.add(value.__name__)
            return [(name, value.__self__)]
        elif isinstance(value, FunctionType):
            return self._note_function(value)
        elif isinstance(value, MethodType):
            return [(name, value.__func__), (name, value.__self__)]
        elif isinstance(value, partial):
            return [(name, part) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, property | staticmethod | classmethod):
            return [(name, value.fget if isinstance(value, property) else value.__func__)]
        elif isinstance(value, ModuleType):
            self._outside.add(value.__name__)
            if is_users(getattr(value, "__file__", None) or value.__name__ == "__main__"):
                self._modules[value] = set()
        elif isinstance(value, type):  # the code may call it
            self._outside.add(value.__module__)
            makers = [vars(kind).get("__init__") for kind in value.__mro__ if _is_users_class(kind)]
            return [*self._note_class(value), *((name, maker) for maker in makers)]
        elif isinstance(value, Iterator):
            raise CompileError(f"it refers to {name}, an iterator, whose state cannot be watched")
        else:
            return self._note_instance(name, value)
        return ()

    def _note_container(self, name: str, value: Any) -> list[tuple[str, object]]:
        if isinstance(value, dict):
            refill = partial(_refill, value, value.update)
            items = self._watch(name, partial(dict, value), refill, [value])
            return [
                (f"{name}[{k!r}]" if isinstance(k, _PLAIN) else name, v) for k, v in items.items()
            ]
        if not isinstance(value, tuple | frozenset):
            fill = value.update if isinstance(value, set) else value.extend
            self._watch(name, partial(list, value), partial(_refill, value, fill), [value])
        return [(name, item) for item in value if not isinstance(item, _PLAIN)]

    def _note_settings(self, name: str, optimizer: Any) -> None:
        """An optimiser's floats are inputs of its step, but constants of any other code."""
        holders = [vars(optimizer), *getattr(optimizer, "param_groups", ())]
        settings = {key for key, value in holders[0].items() if isinstance(value, float | tuple)}
        if self._words_outside_rules & {*settings, "param_groups", "current_lr"}:
            for holder in holders:
                self._watch(name, partial(dict, holder), holder.update, [])

    def _note_array(self, name: str, array: np.ndarray[Any, Any]) -> None:
        self._bytes += array.nbytes
        if self._bytes > _MOST_BYTES:
            raise CompileError(
                f"it refers to over {_MOST_BYTES >> 20} MiB of NumPy arrays, such as {name}, "
                "which would have to be watched for changes (make them tensors)"
            )

        def write(old: list[Any]) -> None:
            array[...] = np.frombuffer(old[1], array.dtype).reshape(array.shape)

        self._watch(
            name,
            lambda: [str(array.shape), array.tobytes()],
            None if array.dtype.hasobject else write,
        )

    def _note_function(self, function: FunctionType) -> Iterator[tuple[str, object]]:
        code = function.__code__
        users = is_users(code.co_filename)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            content = _content(cell)
            if users:
                write = partial(setattr, cell, "cell_contents")
                self._watch(name, partial(_content, cell), write, [])
                self._glance.at_attribute(cell, "cell_contents")
            if users or callable(content):  # it may be the user's, behind a decorator
                yield name, content
        if users:
            self._watch(code.co_name, lambda: function.__code__, None, [])
            self._glance.at_attribute(function, "__code__")
            yield code.co_name, (function.__defaults__, function.__kwdefaults__, vars(function))
            names = names_in(code)
            self._words |= names.words
            if function not in self._rules:
                self._words_outside_rules |= names.words
            yield from self._note_variables("", function.__globals__, sorted(names.globals))
            for name in names.imports:
                yield name, sys.modules.get(name)
                self._watch(f"the module {name}", partial(_users_module, name), None)

    def _note_variables(
        self, prefix: str, variables: dict[str, Any], names: Iterable[str]
    ) -> Iterator[tuple[str, object]]:
        for name in names:
            read, write = partial(variables.get, name, _MISSING), partial(_put, variables, name)
            yield prefix + name, self._watch(prefix + name, read, write, [])
            self._glance.at_variable(variables, name)

    def _module_attributes(self) -> Iterator[tuple[str, object]]:
        for module, watched in self._modules.items():
            names = (self._words & vars(module).keys()) - watched
            watched |= names
            yield from self._note_variables(f"{module.__name__}.", vars(module), names)

    def _note_class(self, kind: type) -> Iterator[tuple[str, object]]:
        for base in filter(_is_users_class, kind.__mro__):
            if base not in self._classes:
                self._classes.add(base)
                read = partial(_class_attributes, base)
                write = partial(_reset_attributes, base, read)
                found = self._watch(base.__name__, read, write, [vars(base).values()])
                if hasattr(kind, "_with_symbolic_settings"):
                    self._rules.update(item for item in found.values() if callable(item))
                # An instance's `__init__` has run, and often names data that is never used again.
                yield from (
                    (f"{base.__name__}.{k}", v) for k, v in found.items() if k != "__init__"
                )

    def _note_instance(self, name: str, value: Any) -> Iterator[tuple[str, object]]:
        yield from self._note_class(type(value))
        self._outside.add(type(value).__module__)
        if type(value).__module__.partition(".")[0] in ("logging", "IPython", "ipykernel"):
            return  # these lead to all that there is
        slots = [
            s
            for kind in type(value).__mro__
            for s in vars(kind).get("__slots__", ())
            if s[:2] != "__"
        ]

        def attributes() -> dict[str, Any]:
            return {s: getattr(value, s) for s in slots if hasattr(value, s)} | getattr(
                value, "__dict__", {}
            )

        # An optimiser's floats are inputs of the graph, so it says itself what is fixed.
        fixed = (
            getattr(value, "_fixed_settings", None)
            if hasattr(type(value), "_fixed_settings")
            else None
        )
        views: list[Iterable[object]] | None = [getattr(value, "__dict__", {})]
        if fixed is None:
            restore = partial(_reset_attributes, value, attributes)
            found = self._watch(name, attributes, restore, None if slots else views)
        else:
            groups = getattr(value, "param_groups", [])
            self._optimizers.append((name, value))
            found = self._watch(name, fixed, None, [*(views or ()), groups, *groups])
        yield from ((f"{name}.{key}", item) for key, item in found.items())


def random_states(*, python: bool = True) -> Snapshot:
    """Python's and NumPy's own generators, which any function can reach."""
    roots: dict[str, object] = {PYTHONS_RANDOM: random.random.__self__} if python else {}  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        roots["NumPy's random state"] = np.random.random.__self__  # type: ignore[attr-defined]
    return Snapshot(roots)


def _random_state(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return lambda: [value.getstate()], lambda old: value.setstate(old[0])
    if "numpy.random" not in sys.modules:
        return None
    if isinstance(value, np.random.RandomState):
        return lambda: [_Pickled(value.get_state(legacy=False))], lambda old: value.set_state(
            old[0].value
        )
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: [_Pickled(bits.state)], lambda old: setattr(bits, "state", old[0].value)
    return None


class _Pickled:
    """A nest of dicts and arrays that is compared by its contents."""

    def __init__(self, value: Any) -> None:
        self.value, self.bytes = value, pickle.dumps(value)


def _same(old: Any, new: Any, top: bool = True) -> bool:
    """Plain values are the same if they are equal, and anything else only if it is itself."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if top and type(old) is dict:
        return _same(list(old.items()), list(new.items()))  # a loop over it would see its order
    if type(old) is tuple or (top and type(old) is list):
        return len(old) == len(new) and all(
            _same(a, b, False) for a, b in zip(old, new, strict=True)
        )
    if isinstance(old, _Pickled):
        return bool(old.bytes == new.bytes)
    return isinstance(old, _PLAIN) and bool(old == new)


def _refill(container: Any, fill: Callable[[Any], object], old: Any) -> None:
    container.clear()
    fill(old)


def _put(variables: dict[str, Any], name: str, value: Any) -> None:
    if value is _MISSING:
        variables.pop(name, None)
    else:
        variables[name] = value


def _users_module(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    return module if is_users(getattr(module, "__file__", None)) else None


def _class_attributes(kind: type) -> dict[str, Any]:
    """Without those that Python adds by itself when it first needs them."""
    return {k: v for k, v in vars(kind).items() if k not in ("__slotnames__", "__annotations__")}


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    in_notebook = kind.__module__ == "__main__" or module is None
    return in_notebook or is_users(getattr(module, "__file__", None))


def _reset_attributes(
    owner: object, read: Callable[[], dict[str, Any]], old: dict[str, Any]
) -> None:
    present = read()
    for name in present.keys() - old.keys():
        delattr(owner, name)
    for name, value in old.items():
        if present.get(name, _MISSING) is not value:
            setattr(owner, name, value)


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
