"""State that a model keeps outside its parameters and buffers, such as a counter or a generator.

Everything that can change behind the model, its loss, its schedule, the step and `on_evaluation` is
found by following attributes, containers, closures and globals, and is copied. Whatever differs
later is state.
"""

import io
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from nbtensor.capture import references
from nbtensor.capture.references import MISSING, Member, Variables, Walker, is_ours, is_standard
from nbtensor.capture.undo import (
    AttributesBackup,
    Backup,
    EntriesBackup,
    RandomBackup,
    ValueBackup,
    back_up,
    global_generators,
    is_generator,
    overwrite,
)
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import CPU, Device, move
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training.learner import Learner

Arrays = dict[str, Any]  # that the JSON refers to by name

_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# All that these hold is the user's, although their classes are not.
_HOLDERS = (
    *(list, tuple, deque, dict, SimpleNamespace, Module),
    *(CellType, MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod),
)


class PythonState(Backup):
    """A backup of all that can change, by path.

    A change is saved as (path, key, value), or (path, key) if the key is gone. The key is None for
    what has no entries or attributes, such as a list or a generator.

    Attributes:
        iterators: The paths of those that the code uses. They can be neither copied nor set.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._found: dict[str, tuple[Any, Backup]] = {}
        self._loaded: dict[tuple[str, Any], None] = {}  # saved even if it never changes again
        self.iterators: list[str] = []
        walker = Walker(learner.roots)
        walker.reach("on_evaluation", learner.on_evaluation)
        walker.packages |= Walker({"": learner.on_evaluation}).packages
        walker.packages |= {
            references.package_of(type(x).__module__) for x in learner.modules.values()
        }
        saved_anyway = {*map(id, learner.tensors.values()), *map(id, global_generators())}
        for found in walker:
            path, value, depth = found
            if id(value) in saved_anyway:
                continue
            if not depth and _is_iterator(type(value)):
                self.iterators.append(path)
            # Of another library's objects, only the generators count.
            if (not depth or is_generator(value)) and (backup := _backup(value, walker)):
                self._found[path] = value, backup
            walker.follow(found, _members(value, walker))
        self._aliases = walker.aliases

    def has_changed(self) -> bool:
        return bool(self._changes())

    def restore(self) -> None:
        for _, backup in self._found.values():
            backup.restore()

    def save(self, arrays: Arrays) -> list[Any]:
        """The changes as JSON. If one that no file can hold matters, the computation shows it."""
        records, known = [], set(map(id, self._learner.tensors.values()))
        read = cache(self._read)
        for path, key in self._loaded | dict.fromkeys(self._changes()):
            if id(value := read(path).get(key, MISSING)) not in known:
                parts: Arrays = {}
                with suppress(TypeError, RecursionError):
                    change = (path, key) if value is MISSING else (path, key, value)
                    records.append(encode(change, parts, len(arrays)))
                    arrays |= parts
        return records

    def load(self, records: list[Any], arrays: Arrays) -> None:
        device = self._learner.optimizer.params[0].device
        for record in records:
            with suppress(LookupError, TypeError, ValueError):  # likewise if the code was edited
                path, key, *value = decode(record, arrays, device)
                self._write(path := self._resolved(path), key, value[0] if value else MISSING)
                self._loaded[path, key] = None

    def _changes(self) -> list[tuple[str, Any]]:
        return [
            (path, key)
            for path, (_, backup) in self._found.items()
            if backup.has_changed()
            for key in (backup.changed_keys() if isinstance(backup, EntriesBackup) else [None])
        ]

    def _resolved(self, path: str) -> str:
        """An object may have been saved under any of the paths that lead to it."""
        if path in self._found:
            return path
        found, *steps = path.split(".")
        for step in steps:
            found = f"{self._aliases.get(found, found)}.{step}"
        return self._aliases.get(found, found)

    def _read(self, path: str) -> dict[Any, Any]:
        thing, backup = self._found[path]
        if not isinstance(backup, ValueBackup):
            return {None: np.array(move(thing._data, CPU) if isinstance(thing, Tensor) else thing)}
        return dict(backup.read()) if isinstance(backup, EntriesBackup) else {None: backup.read()}

    def _write(self, path: str, key: Any, value: Any) -> None:
        thing, backup = self._found[path]
        if isinstance(backup, EntriesBackup):
            backup.put(key, value)
        elif isinstance(backup, ValueBackup) and backup.write:
            backup.write(value)
        elif isinstance(thing, Tensor):
            overwrite(thing, value)
        else:
            thing[...] = value


def _backup(value: Any, walker: Walker) -> Backup | None:
    """None if `value` has no state of the user's."""
    kind = type(value)
    if issubclass(kind, np.ndarray | Tensor):
        data = value._data if issubclass(kind, Tensor) else value
        small = data is not None and data.nbytes <= references.MOST_BYTES
        wanted = (
            small and data.dtype.kind in "biufc" and not issubclass(kind, np.memmap | Parameter)
        )
        return back_up(value) if wanted else None
    if is_generator(value):
        return back_up(value)
    if issubclass(kind, random.SystemRandom):  # it has no state
        return None
    if kind is CellType:
        return AttributesBackup(value, ["cell_contents"])
    if kind is FunctionType and walker.is_users_function(value):
        return EntriesBackup(value.__globals__, references.names_in(value.__code__)[0])
    if issubclass(kind, type):
        names = [name for name, x in _members(value, walker) if not hasattr(type(x), "__get__")]
        return AttributesBackup(value, [str(name) for name in names]) if names else None
    if issubclass(kind, Optimizer):
        return AttributesBackup(value, _private_names(value))
    if kind is Variables or issubclass(kind, list | set | deque | dict | SimpleNamespace | Module):
        return back_up(value)
    return back_up(value) if walker.is_users(kind.__module__) else None


def _members(value: Any, walker: Walker) -> Iterable[Member]:
    """Those behind which there may be state, and which the next process will know by name."""
    kind = type(value)
    members = [(name, x) for name, x in walker.members(value) if name is not None]
    if issubclass(kind, type):  # a constructor does not run in a step
        return [(name, x) for name, x in members if name == "__call__" or str(name)[:2] != "__"]
    if issubclass(kind, Optimizer):
        return [(name, x) for name, x in members if name in (*_private_names(value), "schedule")]
    if kind is FunctionType and not walker.is_users_function(value):
        return [(name, x) for name, x in members if name == "wrapped"]
    if _is_plumbing(kind) and not issubclass(kind, (*_HOLDERS, FunctionType)):
        return [(name, x) for name, x in members if callable(x)]  # it may wrap the user's function
    return members


def _private_names(optimizer: Optimizer) -> list[str]:
    """Its `state_dict` has the rest."""
    saved = ("_states", "_steps", "_plateau")
    return [name for name in vars(optimizer) if name[0] == "_" and name not in saved]


def _is_plumbing(kind: type) -> bool:
    return is_standard(kind.__module__) or is_ours(kind.__module__)


def _is_iterator(kind: type) -> bool:
    return issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and _is_plumbing(kind)


# As JSON, which runs no code when it is read


def encode(value: Any, arrays: Arrays, first: int) -> Any:
    """A plain value as it is, and any other as a list that begins with its kind."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in (*_SEQUENCES.values(), *_MAPPINGS.values(), deque):
        parts = list(value.items() if isinstance(value, dict) else value)
        items = [encode(part, arrays, first) for part in parts]
        return [kind.__name__, items, getattr(value, "maxlen", 0)]
    if kind in _GENERATORS:
        return [kind.__name__, encode(RandomBackup(value).value, arrays, first), 0]
    array = move(value._data, CPU) if kind is Tensor and value._data is not None else value
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "biuf":
        raise TypeError(kind)
    arrays[name := str(first + len(arrays))] = np.array(array)
    on_gpu = kind is Tensor and value.device is not CPU
    return ["scalar" if isinstance(value, np.generic) else kind.__name__, name, on_gpu]


def decode(code: Any, arrays: Arrays, gpu: Device) -> Any:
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
        RandomBackup(made := maker()).write(decode(content, arrays, gpu))
        return made
    items = [decode(item, arrays, gpu) for item in content]
    if kind == "deque":
        return deque(items, detail)
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _SEQUENCES[kind](items)
