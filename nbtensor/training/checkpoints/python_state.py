"""State that a model keeps outside its parameters and buffers, such as a counter or a generator.

Everything that can change behind the model, its loss and its schedule is found by following
attributes, containers, closures and globals, and is copied. Whatever differs later is state.
"""

import dis
import io
import random
import sys
import sysconfig
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import CPU, Device, move
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training.state import Learner, put

Arrays = dict[str, Any]  # that the JSON refers to by name

_MOST_ITEMS, _MOST_BYTES = 10_000, 64 << 20  # more is taken for data, and not looked into
_LIBRARY_DEPTH = 2  # to which another library's objects are searched for generators
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib"))
_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_ABSENT: Any = object()


class _Names(NamedTuple):
    """Some of the attributes of an object or the entries of a dict; with None, all of them."""

    owner: Any
    names: list[str] | None = None


class PythonState:
    """A copy of all that can change, as it is now.

    Attributes:
        iterators: The paths of those that the code uses. They can be neither copied nor set.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._packages = {_package(type(x)) for x in (*learner.modules.values(), learner.loss)}
        self._things: dict[str, Any] = {}
        self.iterators: list[str] = []
        self._find()
        self._copies = {path: _read(thing) for path, thing in self._things.items()}
        self._loaded: dict[tuple[str, Any], None] = {}  # saved even if it never changes again

    def undo(self) -> None:
        for path, key in self._changes():
            _write(self._things[path], key, self._copies[path].get(key, _ABSENT))

    def save(self, arrays: Arrays) -> list[Any]:
        """The changes as JSON. If one that no file can hold matters, the computation shows it."""
        records, known = [], set(map(id, self._learner.tensors.values()))
        read = lru_cache(None)(lambda path: _read(self._things[path]))
        for path, key in self._loaded | dict.fromkeys(self._changes()):
            if id(value := read(path).get(key, _ABSENT)) not in known:
                parts: Arrays = {}
                with suppress(TypeError, RecursionError):
                    change = (path, key) if value is _ABSENT else (path, key, value)
                    records.append(_encode(change, parts, len(arrays)))
                    arrays |= parts
        return records

    def load(self, records: list[Any], arrays: Arrays) -> None:
        device = self._learner.optimizer.params[0].device
        for record in records:
            with suppress(LookupError, TypeError, ValueError):  # likewise if the code was edited
                path, key, *value = _decode(record, arrays, device)
                _write(self._things[path], key, value[0] if value else _ABSENT)
                self._loaded[path, key] = None

    def _changes(self) -> list[tuple[str, Any]]:
        found = []
        for path, thing in self._things.items():
            old, new = self._copies[path], _read(thing)
            by_value = not isinstance(thing, _Names | list | set | deque)
            for key in old | new:
                a, b = old.get(key, _ABSENT), new.get(key, _ABSENT)
                if not (a is b if isinstance(thing, _Names) else _same(a, b, by_value)):
                    found.append((path, key))
        return found

    def _find(self) -> None:
        learner = self._learner
        seen: dict[int, Any] = {id(tensor): tensor for tensor in learner.tensors.values()}
        roots = {"model": learner.model, "loss": learner.loss, "optimizer": learner.optimizer}
        waiting = [(path, value, 0) for path, value in roots.items()]
        for path, value, depth in waiting:  # `depth` counts the steps into another library
            if type(value) in _PLAIN or id(value) in seen:
                continue
            seen[id(value)] = value
            is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
            if is_iterator and not depth and _is_plumbing(type(value)):
                self.iterators.append(path)
            thing, members = self._open(value)
            if thing is not None and (not depth or isinstance(thing, _GENERATORS)):
                self._things[path] = thing
            if depth or not (thing is not None or _is_plumbing(type(value))):
                depth += 1
            if depth <= _LIBRARY_DEPTH:
                waiting += [(f"{path}.{key}", member, depth) for key, member in members.items()]

    def _open(self, value: Any) -> tuple[Any, dict[Any, Any]]:
        """The thing that can change, if any, and what it refers to."""
        kind = type(value)
        if kind is _Names:
            return value, _read(value)
        if issubclass(kind, _GENERATORS):  # the global ones are saved anyway
            shared = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]
            return None if value in shared or kind is random.SystemRandom else value, {}
        if issubclass(kind, np.ndarray | Tensor):
            data = value._data if isinstance(value, Tensor) else value
            small = data is not None and data.nbytes <= _MOST_BYTES and data.dtype.kind in "biufc"
            return value if small and not isinstance(value, np.memmap | Parameter) else None, {}
        if issubclass(kind, list | tuple | deque | set):
            inside = value if len(value) <= _MOST_ITEMS and not isinstance(value, set) else ()
            return None if isinstance(value, tuple) else value, dict(enumerate(inside))
        if issubclass(kind, dict):
            items = list(value.items()) if len(value) <= _MOST_ITEMS else []
            return _Names(value), {key: x for key, x in items if type(key) in _PLAIN}
        if kind is CellType:
            return (thing := _Names(value, ["cell_contents"])), _read(thing)
        if kind is FunctionType:
            return self._open_function(value)
        if kind in (MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod):
            names = ["__self__", "__func__", "fget", "func", "args", "keywords"]
            return None, _read(_Names(value, names))
        if issubclass(kind, type):
            if not self._is_users(value):
                return None, {}
            names = [name for name in vars(value) if name == "__call__" or name[:2] != "__"]
            members = {name: vars(value)[name] for name in names}
            thing = _Names(value, [n for n, x in members.items() if not hasattr(x, "__get__")])
            return thing, members | {"bases": value.__bases__}
        if issubclass(kind, ModuleType):
            return None, {}
        attributes = vars(value) if kind.__dictoffset__ else {}
        if issubclass(kind, Optimizer):  # its `state_dict` has the rest
            names = [n for n in attributes if n[0] == "_" and n not in ("_states", "_steps")]
            return _Names(value, names), _read(_Names(value, [*names, "schedule"]))
        if issubclass(kind, Module | SimpleNamespace) or self._is_users(kind):
            slots = [n for base in kind.__mro__ for n in vars(base).get("__slots__", ())]
            thing = _Names(attributes) if kind.__dictoffset__ else _Names(value, slots)
            return thing, _read(thing) | {"class": kind}
        if _is_plumbing(kind):  # it may wrap a function of the user's
            return None, {key: x for key, x in attributes.items() if callable(x)}
        return None, dict(attributes)

    def _open_function(self, function: FunctionType) -> tuple[Any, dict[str, Any]]:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_users(function):
            return None, {"wrapped": vars(function).get("__wrapped__")}
        variables, words = _names_in(function.__code__)
        thing = _Names(function.__globals__, variables)
        members = _read(thing)
        for name, value in members.items():
            if isinstance(value, ModuleType) and self._is_users(value):  # as in utils.rng
                members[name] = _Names(vars(value), words)
        defaults = function.__defaults__, function.__kwdefaults__
        return thing, members | cells | {"defaults": defaults, "attributes": vars(function)}

    def _is_users(self, thing: Any) -> bool:
        """Of the installed packages, only those that the model comes from count."""
        file = getattr(sys.modules.get(package := _package(thing)), "__file__", None) or ""
        own = package in (*self._packages, "__main__") or not file.startswith(_INSTALLED)
        return own and not _is_plumbing(thing)


def _is_plumbing(thing: Any) -> bool:
    return _package(thing) in sys.stdlib_module_names or _package(thing) == "nbtensor"


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return str(name).partition(".")[0]


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that it uses, and all names, also in the functions inside it."""
    variables = {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
    words = set(code.co_names)
    for inner in (_names_in(x) for x in code.co_consts if isinstance(x, CodeType)):
        variables.update(inner[0])
        words.update(inner[1])
    return sorted(variables), sorted(words)


# Reading and writing one thing


def _read(thing: Any) -> dict[Any, Any]:
    """A shallow copy, by key. What has no keys is under None."""
    if isinstance(thing, _Names):
        owner, names = thing
        if isinstance(owner, dict):
            return dict(owner) if names is None else {n: owner[n] for n in names if n in owner}
        found = {}
        for name in names or ():
            with suppress(AttributeError, ValueError):  # the latter is an empty cell's
                found[name] = getattr(owner, name)
        return found
    if isinstance(thing, random.Random):
        return {None: thing.getstate()}
    if isinstance(thing, np.random.RandomState):
        return {None: thing.get_state(legacy=False)}
    if isinstance(thing, np.random.Generator):
        return {None: thing.bit_generator.state}
    if isinstance(thing, np.ndarray | Tensor):
        return {None: np.array(move(thing._data, CPU) if isinstance(thing, Tensor) else thing)}
    return {None: list(thing)}


def _same(old: Any, new: Any, by_value: bool) -> bool:
    if not by_value:
        return len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))
    if isinstance(old, dict):
        return all(_same(old[key], new[key], by_value) for key in old)
    return bool(old.tobytes() == new.tobytes() if isinstance(old, np.ndarray) else old == new)


def _write(thing: Any, key: Any, value: Any) -> None:
    if isinstance(thing, _Names):
        owner = thing.owner
        if value is not _ABSENT:
            (owner.__setitem__ if isinstance(owner, dict) else partial(setattr, owner))(key, value)
        elif key in _read(thing):
            (owner.pop if isinstance(owner, dict) else partial(delattr, owner))(key)
    elif isinstance(thing, random.Random):
        thing.setstate(value)
    elif isinstance(thing, np.random.RandomState):
        thing.set_state(value)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = value
    elif isinstance(thing, Tensor):
        put(thing, move(value, thing.device))
    elif isinstance(thing, np.ndarray):
        thing[...] = value
    else:
        thing.clear()
        (thing.update if isinstance(thing, set) else thing.extend)(value)


# As JSON, which runs no code when it is read


def _encode(value: Any, arrays: Arrays, first: int) -> Any:
    """A plain value as it is, and any other as a list that begins with its kind."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in (*_SEQUENCES.values(), *_MAPPINGS.values(), deque):
        parts = list(value.items() if isinstance(value, dict) else value)
        items = [_encode(part, arrays, first) for part in parts]
        return [kind.__name__, items, getattr(value, "maxlen", 0)]
    if kind in _GENERATORS:
        return [kind.__name__, _encode(_read(value)[None], arrays, first), 0]
    array = move(value._data, CPU) if kind is Tensor and value._data is not None else value
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "biuf":
        raise TypeError(kind)
    arrays[name := str(first + len(arrays))] = np.array(array)
    on_gpu = kind is Tensor and value.device is not CPU
    return ["scalar" if isinstance(value, np.generic) else kind.__name__, name, on_gpu]


def _decode(code: Any, arrays: Arrays, gpu: Device) -> Any:
    if not isinstance(code, list):
        return code
    kind, content, detail = code
    if isinstance(content, str):
        array = np.array(arrays[content])
        if kind == "Tensor":
            return wrap(move(array, gpu if detail else CPU))
        return array[()] if kind == "scalar" else array
    makers = {"Random": random.Random, "RandomState": np.random.RandomState}
    if maker := (makers | {"Generator": np.random.default_rng}).get(kind):
        _write(made := maker(), None, _decode(content, arrays, gpu))
        return made
    items = [_decode(item, arrays, gpu) for item in content]
    if kind == "deque":
        return deque(items, detail)
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _SEQUENCES[kind](items)
