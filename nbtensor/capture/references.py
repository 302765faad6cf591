"""What a function or a model refers to, through attributes, containers, closures and globals.

Guards, checkpoints, sweeps and views all ask this, and differ only in how far they go:

    walker = Walker({"model": model})
    for found in walker:  # each object once, nearest first
        print(found.path)
        walker.follow(found)

The walk runs none of the user's code: no property, no `__getattr__` and no `__iter__`.
Checkpoints store state under these paths, so the names of members are part of their format.
"""

import gc
import inspect
import struct
import sys
import sysconfig
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, Self

import numpy as np

from nbtensor.capture.lookups import LookupKind, lookups_in, nested_in
from nbtensor.core.tensor import Tensor

MOST_ITEMS = 10_000  # a longer container is data, in which only functions and weights are found
MOST_OBJECTS = 100_000  # in all, at which a search that must be quick stops, and a guard refuses
MOST_BYTES = 64 << 20  # of arrays that can be watched only by copying them

# Values that hold nothing else, and are the same if they are equal.
PLAIN = (int, float, complex, str, bytes, type(None), range, np.generic, np.dtype)
MISSING: Any = object()  # stands for a variable, an attribute or an entry that is not there

Member = tuple[str | int | None, Any]  # None: it has no name that another process would repeat

_LIBRARY_DEPTH = 2  # steps into the objects of another library, which could lead anywhere
_KEYS = frozenset([type(None), bool, int, float, str])  # that can be part of a path
_CONTAINERS: tuple[Any, ...] = (list, tuple, dict, deque, set, frozenset)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    CellType: ("cell_contents",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
HUBS = ("logging", "IPython", "ipykernel")  # the objects of these packages lead to all there is
_TRACERS = ("nbtensor.capture.", "nbtensor.compiler.", "nbtensor.static.")


class Reference(NamedTuple):
    path: str
    value: Any
    depth: int = 0  # the steps that it lies inside another library


class Variables(NamedTuple):
    """Those variables of a module that some function names."""

    namespace: dict[str, Any]
    names: list[str]


class Walker:
    """An iterator over `roots`, and over all that `reach` and `follow` add on the way.

    Attributes:
        packages: Installed packages that count as the user's, since the model comes from them.
        aliases: For each further path to an object, the one under which it was given.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.packages = {package_of(_home(root)) for root in roots.values() if callable(root)}
        self.packages.discard("torch")  # whose functions lead to 100,000 objects
        self.aliases: dict[str, str] = {}
        self._seen: dict[int, Reference] = {}
        self._waiting = deque(Reference(path, root) for path, root in roots.items())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reference:
        while self._waiting:
            found = self._waiting.popleft()
            first = self._seen.get(id(found.value))
            if first is None or found.depth < first.depth:
                self._seen[id(found.value)] = found
                return found
            self.aliases[found.path] = first.path
        raise StopIteration

    @property
    def count(self) -> int:
        """The objects so far, with those that are still to come."""
        return len(self._seen) + len(self._waiting)

    def reach(self, path: str, value: object, depth: int = 0) -> None:
        if type(value) not in _KEYS and value is not MISSING:
            self._waiting.append(Reference(path, value, depth))

    def follow(self, found: Reference, members: Iterable[Member] | None = None) -> None:
        """Go on to all the members of `found`, or to these."""
        module = type(found.value).__module__
        is_known = is_trusted(module) or self.is_users(module) or self._adopts(type(found.value))
        depth = 0 if is_known and not found.depth else found.depth + 1
        if depth <= _LIBRARY_DEPTH:
            for key, member in self.members(found.value) if members is None else members:
                if type(member) not in _KEYS:
                    home = _home(member) if depth else None
                    is_back = home is not None and (is_ours(home) or self.is_users(home))
                    self.reach(f"{found.path}.{key}", member, 0 if is_back else depth)

    def members(self, value: Any) -> Iterable[Member]:
        """What `value` refers to directly."""
        kind = type(value)  # `isinstance` would wake a lazy proxy
        if kind in _CONTAINERS:
            return _items(value)
        if kind is Variables:
            return [(name, value.namespace.get(name, MISSING)) for name in value.names]
        if kind is FunctionType:
            return self._members_of_function(value)
        if issubclass(kind, type):
            own = self.is_users(value.__module__)
            return [*vars(value).items(), ("bases", value.__bases__)] if own else []
        if issubclass(kind, Tensor | ModuleType | FrameType) or package_of(kind.__module__) in HUBS:
            return []
        found: list[Member] = [*attributes(value).items()]
        if str(kind.__module__).startswith(_TRACERS):  # their graphs hold only stand-ins
            return [(name, member) for name, member in found if callable(member)]
        if self.is_users(kind.__module__) or self._adopts(kind):
            found.append(("class", kind))
        if issubclass(kind, _CONTAINERS):
            return [*_items(value), *found]
        if issubclass(kind, tuple(_WRAPPERS)):
            return [*wrapped(value), *found]
        if is_trusted(kind.__module__) and has_hidden_state(kind):  # as a cache or an iterator has
            found += [(None, part) for part in gc.get_referents(value)]
        return found

    def is_users(self, module: str | None) -> bool:
        """Whether this module is neither ours, nor Python's, nor that of another library."""
        if is_trusted(module) or is_standard(module):
            return False
        return package_of(module) in self.packages or not _is_installed(module)

    def is_users_function(self, function: FunctionType) -> bool:
        """A decorator's wrapper counts too, if it has taken the name of the user's function."""
        return self.is_users(_home(function)) or self.is_users(function.__module__)

    def _adopts(self, kind: type) -> bool:
        """A package that defines layers is the user's, even if it is installed."""
        if derives_from_ours(kind) and not is_ours(kind.__module__):
            self.packages.add(package_of(kind.__module__))
            return True
        return False

    def _members_of_function(self, function: FunctionType) -> list[Member]:
        found: list[Member] = [*closure(function).items()]
        found.append(("defaults", (function.__defaults__, function.__kwdefaults__)))
        if not self.is_users_function(function):
            return [("wrapped", vars(function).get("__wrapped__")), *found]
        variables, words = names_in(function.__code__)
        used: list[Member] = []
        for name in variables:
            value = function.__globals__.get(name, MISSING)
            if issubclass(type(value), ModuleType) and self.is_users(_home(value)):
                value = Variables(vars(value), words)  # as in utils.rng
            used.append((name, value))
        return [*used, *found, ("attributes", vars(function))]


def reachable(*roots: object) -> Iterable[Any]:
    """The roots and all that they refer to."""
    walker = Walker({str(number): root for number, root in enumerate(roots)})
    for found in walker:
        yield found.value
        walker.follow(found)


def search(*roots: object) -> Iterable[Any]:
    """Like `reachable`, for when no weight may be missed.

    It goes into containers of any length, and into arrays of objects. To pass quickly over a data
    set, it leaves out the rows themselves, and all tensors that are not weights.
    """
    walker = Walker({str(number): root for number, root in enumerate(roots)})
    opened: dict[int, Any] = {}

    def is_row(kind: type) -> bool:
        bases = (base for base in kind.__mro__[:-1] if base not in _CONTAINERS)
        return all(walker.is_users(base.__module__) for base in bases)

    def behind(items: list[Any]) -> Iterable[Member]:
        while items:  # a whole level at a time
            level = {id(x): x for x in filter(gc.is_tracked, items) if id(x) not in opened}
            kinds = set(filter(is_row, set(map(type, level.values()))))
            rows = {key: x for key, x in level.items() if type(x) in kinds}
            yield from ((None, x) for key, x in level.items() if key not in rows)
            opened.update(rows)
            items = gc.get_referents(*rows.values())

    for found in walker:
        yield (value := found.value)
        members = [*walker.members(value)]
        if issubclass(type(value), _CONTAINERS) and _base(value).__len__(value) > MOST_ITEMS:
            members += behind(gc.get_referents(value))
        elif issubclass(type(value), np.ndarray) and value.dtype == object:
            members += behind(np.asarray(value).ravel().tolist())
        walker.follow(found, [member for member in members if _may_hold_weights(member[1])])


def _may_hold_weights(value: Any) -> bool:
    if issubclass(kind := type(value), Tensor):
        return _is_weight(value)
    return value.dtype == object if issubclass(kind, np.ndarray) else gc.is_tracked(value)


# Looking into one object


def own_dict(owner: object) -> dict[str, Any]:
    if issubclass(type(owner), threading.local):
        return vars(owner)
    variables = attribute(owner, "__dict__")
    return variables if issubclass(type(variables), dict) else {}


def attribute(owner: object, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # an empty closure cell raises the second
        return MISSING


def attributes(owner: object) -> dict[str, Any]:
    """A copy of what is in its slots and in its dict."""
    in_slots = ((name, attribute(owner, name)) for name in slots(type(owner)))
    return entries(own_dict(owner)) | {name: x for name, x in in_slots if x is not MISSING}


def slots(kind: type) -> list[str]:
    """By their descriptors, as `__slots__` may be one string, and has private names unmangled."""
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [k for base in bases for k, v in base.items() if type(v) is MemberDescriptorType]


def entries(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """A copy, in the order in which a loop would see it."""
    if type(mapping) is dict:
        return mapping.copy()
    return dict((OrderedDict if isinstance(mapping, OrderedDict) else dict).items(mapping))


def closure(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def outer_variables(function: Callable[..., Any]) -> dict[str, Any]:
    """The variables outside a function or a method that its own body names."""
    with suppress(TypeError, ValueError):  # it is neither, or a variable has no value yet
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}
    return {}


def wrapped(wrapper: object) -> list[Member]:
    """The parts of a method, a partial, a property or the like."""
    names = next(names for kind, names in _WRAPPERS.items() if issubclass(type(wrapper), kind))
    return [(name, attribute(wrapper, name)) for name in names]


def has_hidden_state(kind: type) -> bool:
    """Whether its instances are larger than their attributes, as those of a C extension are."""
    pointers = len(slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    visible = object.__basicsize__ + pointers * struct.calcsize("P")
    return bool(kind.__itemsize__) or kind.__basicsize__ > visible


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that it uses, and all its names, also in the functions inside it."""
    lookups = (lookup for found in lookups_in(code).values() for lookup in found)
    variables, words = {x.name for x in lookups if x.kind is LookupKind.GLOBAL}, set(code.co_names)
    for inner_variables, inner_words in map(names_in, nested_in(code)):
        variables.update(inner_variables)
        words.update(inner_words)
    return sorted(variables), sorted(words)


def _base(container: Any) -> Any:
    """The built-in class whose methods read it without running the user's code."""
    kind = type(container)
    return kind if kind in _CONTAINERS else next(x for x in _CONTAINERS if issubclass(kind, x))


def _items(container: Any) -> Iterable[Member]:
    base = _base(container)
    if base.__len__(container) > MOST_ITEMS:
        items = list(dict.values(container) if base is dict else base.__iter__(container))
        has_tensors = any(issubclass(kind, Tensor) for kind in set(map(type, items)))
        weights = filter(_is_weight, items if has_tensors else ())
        return [(None, item) for item in (*filter(callable, items), *weights)]
    if base is dict:
        pairs = entries(container).items()
        keys: list[Member] = [(None, key) for key, _ in pairs if type(key) not in _KEYS]
        return [(str(key) if type(key) in _KEYS else None, x) for key, x in pairs] + keys
    items = list(base.__iter__(container))
    if _KEYS.issuperset(map(type, items)):
        return []
    return [(None, item) for item in items] if base in (set, frozenset) else enumerate(items)


def _is_weight(value: Any) -> bool:
    return issubclass(type(value), Tensor) and value._storage.attached


# Whose code it is

# Their results depend on their arguments alone, but for the exceptions in `guards.purity`.
_PURE_STANDARD = {
    *("abc", "array", "bisect", "builtins", "cmath", "collections", "contextlib", "contextvars"),
    *("copy", "copyreg", "dataclasses", "decimal", "enum", "fractions", "functools", "hashlib"),
    *("heapq", "inspect", "itertools", "json", "keyword", "math", "numbers", "operator", "re"),
    *("reprlib", "statistics", "string", "struct", "textwrap", "types", "typing", "weakref"),
    "weakrefset",
}


def package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_ours(module: object) -> bool:
    return package_of(module) == "nbtensor"


def derives_from_ours(kind: type) -> bool:
    return any(is_ours(base.__module__) for base in kind.__mro__)


@cache
def is_standard(module: str | None) -> bool:
    """Whether this module is Python's own, and not one of the user's that has such a name."""
    file = getattr(sys.modules.get(package := package_of(module)), "__file__", None)
    folders = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib"))
    is_source = file is not None and file.endswith(".py")
    return package in sys.stdlib_module_names and (not is_source or str(file).startswith(folders))


@cache
def is_trusted(module: str | None) -> bool:
    """Whether the code of this module is known to keep no state that a result depends on."""
    package = package_of(module)
    return package in ("nbtensor", "numpy") or (
        package.lstrip("_") in _PURE_STANDARD and is_standard(module)
    )


@cache
def _is_installed(module: str | None) -> bool:
    if (package := package_of(module)) == "__main__":  # on a worker, that is a script of Dask's
        return False
    folders = tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib"))
    files = (own_dict(sys.modules.get(str(name))).get("__file__") for name in (module, package))
    return any(str(file).startswith(folders) for file in files)


def _home(value: Any) -> str | None:
    """The name of the module in which its code was written."""
    kind = type(value)
    if kind is MethodType or kind is partial:
        return _home(value.__func__ if kind is MethodType else value.func)
    if kind is FunctionType or issubclass(kind, ModuleType):
        name = (value.__globals__ if kind is FunctionType else vars(value)).get("__name__")
    else:
        name = (value if issubclass(kind, type) else kind).__module__
    return name if isinstance(name, str) else None
