"""Everything in Python that a traced function could depend on, or change.

A trace holds only tensor ops, and takes all else for granted: attributes, closures, globals. A
snapshot finds those, by following references, and sets a watch on each.
"""

import gc
import random
import sys
import threading
import weakref
from array import ArrayType
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from nbtensor.arrays.tensor import Tensor
from nbtensor.compiler.user_code import is_users, is_users_class, names_in
from nbtensor.compiler.watches import MISSING, PLAIN, Pickled, Read, Watches, Write
from nbtensor.graph.errors import CompileError

PYTHONS_RANDOM = "Python's random state"

_MOST_OBJECTS = 100_000
_MOST_BYTES = 64 * 2**20  # of NumPy arrays, which are copied and compared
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
# These show what a dict holds, and only the garbage collector can tell which dict.
_WINDOWS: tuple[type, ...] = (
    MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)


class Snapshot(Watches):
    """The state of all that `roots`, by name, refer to."""

    def __init__(self, roots: dict[str, object]) -> None:
        super().__init__()
        self._bytes = 0
        self._words: set[str] = set()  # the names that the user's code mentions
        self._words_outside_rules: set[str] = set()
        self._rules: dict[object, str] = {}  # the methods of the user's optimisers, with names
        self._words_in_rules: dict[str, set[str]] = {}  # by those names
        self._classes: set[type] = set()
        self._optimizers: list[tuple[str, Any]] = []
        self._outside: set[str] = set()  # the parts of Python that it refers to, such as "time"
        self._modules: dict[ModuleType, set[str]] = {}  # the user's own, with the names watched

        self._follow(roots)
        for part in self._outside & _OUTSIDE.keys():
            deed, words = _OUTSIDE[part]
            if self._words & set(words.split()):
                raise CompileError(f"it {deed}")
        if self._words & {"getattr", "hasattr", "vars", "__dict__"}:  # any name may be meant
            for module in self._modules:
                self._watch(module.__name__, vars(module).copy, None, [vars(module)])
        self._sort_rules()
        for name, optimizer in self._optimizers:
            self._note_settings(name, optimizer)

    def _follow(self, roots: dict[str, object]) -> None:
        """Note each object that can be reached from `roots`, once."""
        seen: dict[int, object] = {}
        waiting = deque(roots.items())
        while waiting:
            name, value = waiting.popleft()
            if not isinstance(value, PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._note(name, value)
                if len(seen) + len(waiting) > _MOST_OBJECTS:
                    raise CompileError(
                        f"it refers to over {_MOST_OBJECTS:,} objects, through {name}"
                    )
            if not waiting:
                waiting += self._module_attributes()

    def _note(self, name: str, value: Any) -> Iterable[tuple[str, object]]:
        """Watch `value`, and return what it refers to."""
        if isinstance(value, Tensor):  # its values are inputs of the graph
            self._watch(name, lambda: [value._cell, value._step, value._cell.tracked], None, [])
            self._glance.at_attribute(value, "_cell")
            self._glance.at_attribute(value._cell, "tracked")
        elif isinstance(value, np.ndarray):
            self._note_array(name, value)
            return [(name, item) for item in value.flat] if value.dtype == object else ()
        elif isinstance(value, ArrayType):
            self._watch(name, value.tobytes, partial(_refill_bytes, value))
        elif isinstance(value, _WINDOWS):
            return [(name, shown) for shown in gc.get_referents(value)]
        elif isinstance(value, weakref.ref | ContextVar):
            read = partial(value.get, MISSING) if isinstance(value, ContextVar) else value
            return [(name, self._watch_object(name, read, None, glanced=False))]
        elif generator := _random_state(value):
            self._watch(name, *generator)
        elif isinstance(value, dict | list | set | deque | bytearray | tuple | frozenset):
            found = self._note_container(name, value)
            if is_users_class(type(value)) or getattr(value, "__dict__", None):
                found += self._note_instance(name, value)
            return found
        elif isinstance(value, BuiltinMethodType | MethodWrapperType):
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
            makers = [vars(kind).get("__init__") for kind in value.__mro__ if is_users_class(kind)]
            found = [*self._note_class(value), *self._note_class(type(value))]
            return found + [(name, maker) for maker in makers]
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
                (f"{name}[{k!r}]" if isinstance(k, PLAIN) else name, v) for k, v in items.items()
            ] + [(name, key) for key in items if not isinstance(key, PLAIN)]
        if not isinstance(value, tuple | frozenset):
            fill = value.update if isinstance(value, set) else value.extend
            self._watch(name, partial(list, value), partial(_refill, value, fill), [value])
        return [(name, item) for item in value if not isinstance(item, PLAIN)]

    def _sort_rules(self) -> None:
        """Only `update`, and what it alone calls, meets an optimiser's floats as inputs."""
        methods, own = self._words_in_rules, {"update", "initial_state", "__init__"}

        def reached(names: set[str]) -> set[str]:
            more = names.union(*(methods.get(name, ()) for name in names))
            return names if more == names else reached(more)

        others = methods.keys() - reached(own)
        methods = {name: words for name, words in methods.items() if name not in own}
        self._words_outside_rules = reached({"step", *others, *self._words_outside_rules})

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
                self._watch_object(name, partial(_content, cell), write, glanced=True)
                self._glance.at_attribute(cell, "cell_contents")
            if users or callable(content):  # it may be the user's, behind a decorator
                yield name, content
        if users:
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, part) is not None:
                    self._note_attribute(code.co_name, function, part)
            yield code.co_name, (function.__defaults__, function.__kwdefaults__, vars(function))
            names = names_in(code)
            self._words |= names.words
            if function in self._rules:
                self._words_in_rules.setdefault(self._rules[function], set()).update(names.words)
            else:
                self._words_outside_rules |= names.words
            for lookup in names.globals & {"globals", "eval", "exec"} - function.__globals__.keys():
                raise CompileError(f"it calls {lookup}(), which hides the variables that it uses")
            yield from self._note_variables("", function.__globals__, sorted(names.globals))
            for name in names.imports:
                yield name, sys.modules.get(name)
                self._watch(f"the module {name}", partial(_users_module, name), None)

    def _note_attribute(self, name: str, holder: object, part: str) -> None:
        read = partial(object.__getattribute__, holder, part)
        self._watch_object(name, read, None, glanced=True)
        self._glance.at_attribute(holder, part)

    def _note_variables(
        self, prefix: str, variables: dict[str, Any], names: Iterable[str]
    ) -> Iterator[tuple[str, object]]:
        for name in names:
            read, write = partial(variables.get, name, MISSING), partial(_put, variables, name)
            yield prefix + name, self._watch_object(prefix + name, read, write, glanced=True)
            self._glance.at_variable(variables, name)

    def _module_attributes(self) -> Iterator[tuple[str, object]]:
        for module, watched in self._modules.items():
            names = (self._words & vars(module).keys()) - watched
            watched |= names
            yield from self._note_variables(f"{module.__name__}.", vars(module), names)

    def _note_class(self, kind: type) -> Iterator[tuple[str, object]]:
        for base in filter(is_users_class, kind.__mro__):
            if base not in self._classes:
                self._classes.add(base)
                read = partial(_class_attributes, base)
                write = partial(_reset_attributes, base, read)
                found = self._watch(base.__name__, read, write, gc.get_referents(vars(base)))
                if hasattr(kind, "_with_symbolic_settings"):
                    self._rules |= {v: k for k, v in found.items() if isinstance(v, FunctionType)}
                # An instance's `__init__` has run, and often names data that is never used again.
                yield from (
                    (f"{base.__name__}.{k}", v) for k, v in found.items() if k != "__init__"
                )

    def _note_instance(self, name: str, value: Any) -> Iterator[tuple[str, object]]:
        yield from self._note_class(type(value))
        self._outside.add(type(value).__module__)
        if type(value).__module__.partition(".")[0] in ("logging", "IPython", "ipykernel"):
            return  # these lead to all that there is
        self._note_attribute(name, value, "__class__")
        if hasattr(type(value), "_fixed_settings"):
            # An optimiser's floats are inputs of the graph, so it says itself what is fixed.
            groups = getattr(value, "param_groups", [])
            self._optimizers.append((name, value))
            views = [getattr(value, "__dict__", {}), groups, *groups]
            if groups:  # compiled code reads its floats from these very groups
                self._watch(name, lambda: [value.param_groups, *value.param_groups], None, [])
            found = self._watch(name, value._fixed_settings, None, views)
        else:
            slots = _slots(type(value))
            read = partial(_attributes, value, slots)
            write = partial(_reset_attributes, value, read)
            views = [getattr(value, "__dict__", {})]
            glanced = not (slots or isinstance(value, threading.local))
            found = self._watch(name, read, write, views if glanced else None)
            if glanced and type(value).__dictoffset__ and views[0] is getattr(value, "__dict__", 0):
                self._note_attribute(name, value, "__dict__")
        yield from ((f"{name}.{key}", item) for key, item in found.items())


def random_states(*, python: bool = True) -> Snapshot:
    """Python's and NumPy's own generators, which any function can reach."""
    roots: dict[str, object] = {PYTHONS_RANDOM: random.random.__self__} if python else {}  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        roots["NumPy's random state"] = np.random.random.__self__  # type: ignore[attr-defined]
    return Snapshot(roots)


def _random_state(value: Any) -> tuple[Read, Write] | None:
    """How to read the state of a random generator, and put it back. None for anything else."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if "numpy.random" not in sys.modules:
        return None
    if isinstance(value, np.random.RandomState):
        state = partial(value.get_state, legacy=False)
        return lambda: Pickled(state()), lambda old: value.set_state(old.value)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: Pickled(bits.state), lambda old: setattr(bits, "state", old.value)
    return None


def _refill(container: Any, fill: Callable[[Any], object], old: Any) -> None:
    container.clear()
    fill(old)


def _refill_bytes(array: "ArrayType[Any]", old: bytes) -> None:
    array[:] = ArrayType(array.typecode, old)


def _put(variables: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        variables.pop(name, None)
    else:
        variables[name] = value


def _users_module(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    return module if is_users(getattr(module, "__file__", None)) else None


def _slots(kind: type) -> list[str]:
    """By their descriptors, as `__slots__` may be one string, and has private names unmangled."""
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [k for base in bases for k, v in base.items() if isinstance(v, MemberDescriptorType)]


def _attributes(owner: object, slots: list[str]) -> dict[str, Any]:
    in_slots = {name: getattr(owner, name) for name in slots if hasattr(owner, name)}
    return in_slots | getattr(owner, "__dict__", {})


def _class_attributes(kind: type) -> dict[str, Any]:
    """Without those that Python adds by itself when it first needs them."""
    return {k: v for k, v in vars(kind).items() if k not in ("__slotnames__", "__annotations__")}


def _reset_attributes(
    owner: object, read: Callable[[], dict[str, Any]], old: dict[str, Any]
) -> None:
    present = read()
    for name in present.keys() - old.keys():
        delattr(owner, name)
    for name, value in old.items():
        if present.get(name, MISSING) is not value:
            setattr(owner, name, value)


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
