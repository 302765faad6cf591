"""Finding the arrays that a notebook keeps alive. No value is read, and no user's code is run."""

import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.display import numbers
from nbtensor.display.card import Subject, subject_of
from nbtensor.display.listings import ArrayEntry, ArrayListing
from nbtensor.graph.devices import device_of
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.walk import ancestry

MOST_OBJECTS = 200_000  # looked at under one variable
_DEEPEST = 12
_MOST_LISTED = 16  # arrays under one variable, before they share a row
_HISTORY = re.compile(r"_{1,3}|_\d+|_i+|_i\d+|_[iod]h|In|Out|exit|quit|get_ipython|__\w+__")
_PLAIN = (int, float, complex, str, bytes, type(None), type, ModuleType, FunctionType)
_TORCH_TABLES = ("_parameters", "_buffers", "_modules")


def find_live_arrays(
    namespace: Mapping[str, Any], patterns: Sequence[str] = (), *, grouped: bool = True
) -> ArrayListing:
    """Memory is counted once, for the first that holds it: variables come before `Out`."""
    counter = _Counter()
    roots = [(n, value) for n, value in dict(namespace).items() if not _HISTORY.fullmatch(n)]
    roots.sort(key=lambda root: subject_of(root[1]) is None)  # a plain name is the best name
    outputs = namespace.get("_oh")
    history = [(f"Out[{n}]", value) for n, value in dict(outputs or {}).items()]
    history += [(name, namespace.get(name)) for name in ("_", "__", "___")]
    for keeper, held in (("", roots), ("Out", history), ("traceback", _in_last_traceback())):
        counter.count(held, keeper)

    entries = []
    for root, found in counter.entries.items():
        if patterns:
            found = [x for x in found if any(_matches(x.name, pattern) for pattern in patterns)]
        entries += _merged(root, found) if grouped and len(found) > _MOST_LISTED else found
    return ArrayListing(sorted(entries, key=lambda entry: -entry.held), counter.cut_short)


class _Counter:
    def __init__(self) -> None:
        self.entries: dict[str, list[ArrayEntry]] = {}  # by the variable that leads to them
        self.cut_short: list[str] = []
        # These keep the objects too, so that no id is used twice while we count.
        self._seen: dict[int, object] = {}
        self._holders: dict[int, tuple[str, object]] = {}
        self._nodes: set[Node] = set()

    def count(self, roots: list[tuple[str, object]], keeper: str) -> None:
        found = [(root, *each) for root, value in roots for each in self._arrays(root, value)]
        found.sort(key=lambda each: each[3].memory == "view")  # owners answer for their memory
        for root, name, array, subject in found:
            self.entries.setdefault(root, []).append(self._entry(name, array, subject, keeper))
        for root, name, array, _ in found:
            if isinstance(array, Tensor) and array._storage.node is not None:
                self.entries[root] += self._graph(name, array._storage.node, keeper)

    def _arrays(self, root: str, value: object) -> Iterator[tuple[str, object, Subject]]:
        waiting, budget = deque([(root, value, 0)]), MOST_OBJECTS
        while waiting:
            name, value, depth = waiting.popleft()
            if id(value) in self._seen or issubclass(type(value), _PLAIN):
                continue
            self._seen[id(value)] = value
            if (subject := subject_of(value)) is not None:
                if subject.nbytes is not None:
                    yield name, value, subject
                if subject.gradient is not None:
                    waiting.append((f"{name}.grad", value.grad, depth))  # type: ignore[attr-defined]
            elif depth < _DEEPEST:
                members = list(islice(_members(value), budget + 1))
                if len(members) > budget and root not in self.cut_short:
                    self.cut_short.append(root)
                budget = max(budget - len(members), 0)
                waiting += [
                    (name + step(key), member, depth + 1)
                    for step, key, member in members
                    if not issubclass(type(member), _PLAIN)
                ]

    def _entry(self, name: str, array: object, subject: Subject, keeper: str) -> ArrayEntry:
        memory = _memory(array if subject.buffer is None else subject.buffer)
        size = getattr(memory, "nbytes", subject.held_bytes)
        if isinstance(array, Tensor) and not array._storage.shared:
            size = subject.held_bytes  # without the few bytes that align it
        kind = type(array).__module__.partition(".")[0].replace("jaxlib", "jax")
        facts = name, kind, numbers.shape(subject.shape), subject.dtype, subject.device
        if id(memory) in self._holders:
            return ArrayEntry(*facts, 0, f"shares memory with {self._holders[id(memory)][0]}")
        self._holders[id(memory)] = name, memory
        is_part = (subject.nbytes or 0) < 0.99 * size
        return ArrayEntry(*facts, size, "a view that keeps a larger array" * is_part, keeper)

    def _graph(self, name: str, root: Node, keeper: str) -> list[ArrayEntry]:
        """What the recorded graph behind a tensor holds, and nothing else does."""
        nodes = set(ancestry([root], lambda node: node not in self._nodes)) - self._nodes
        self._nodes |= nodes
        held: dict[str, list[int]] = {}
        for node in nodes:
            saved = [each.array for each in (node.saved or {}).values()]
            for value in (node.value, *saved, *(node.gradients or {}).values()):
                for memory in map(_memory, value if isinstance(value, tuple) else (value,)):
                    if getattr(memory, "size", 0) > TINY and id(memory) not in self._holders:
                        self._holders[id(memory)] = f"the graph of {name}", memory
                        held.setdefault(str(device_of(memory)), []).append(memory.nbytes)
        note = "kept by record(keep=True)" if root.keep else "saved for backward()"
        return [
            ArrayEntry(
                f"graph of {name}", "nbtensor", "", "", device, sum(sizes), note, keeper, len(sizes)
            )
            for device, sizes in held.items()
        ]


def _memory(array: Any) -> Any:
    """The array that owns the memory."""
    array = array.buffer if isinstance(array, Storage) else array
    while hasattr(getattr(array, "base", None), "base"):
        array = array.base
    return array


def _item(key: object) -> str:
    return f"[{repr(key)[:40]}]" if type(key) in (str, int) else "[…]"


def _attribute(key: object) -> str:
    if key in _TORCH_TABLES:
        return ""
    return f"[{key}]" if str(key).isdigit() else f".{key}"


def _members(value: Any) -> Iterator[tuple[Any, object, object]]:
    """What `value` holds, each with its key and the function that writes that key."""
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((_item, key, member) for key, member in dict.items(value))
    for base in (list, tuple, deque, set, frozenset):
        if issubclass(kind, base):
            yield from ((_item, i, member) for i, member in enumerate(base.__iter__(value)))
    if kind.__module__.partition(".")[0] in ("IPython", "ipykernel", "logging", "matplotlib"):
        return  # these lead to all that there is
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return
    for key, member in attributes.items():
        if key in _TORCH_TABLES and issubclass(type(member), dict):
            yield from ((_attribute, name, inner) for name, inner in member.items())
        else:
            yield _attribute, key, member


def _in_last_traceback() -> list[tuple[str, object]]:
    """The variables of the functions that the last error went through. Python keeps them."""
    found: list[tuple[str, object]] = []
    entry = getattr(sys, "last_traceback", None)
    while entry is not None:
        frame, entry = entry.tb_frame, entry.tb_next
        if frame.f_globals.get("__name__") == "__main__" and frame.f_locals is not frame.f_globals:
            found += [(f"{frame.f_code.co_name}: {n}", x) for n, x in frame.f_locals.items()]
    return found


def _matches(name: str, pattern: str) -> bool:
    """`net` also matches `net.weight` and `net[0]`."""
    return fnmatchcase(name, pattern) or (name + ".").startswith((f"{pattern}.", f"{pattern}["))


def _merged(root: str, entries: list[ArrayEntry]) -> list[ArrayEntry]:
    """One row for each device."""
    rows = []
    for device in dict.fromkeys(entry.device for entry in entries):
        group = [entry for entry in entries if entry.device == device]
        shared = {
            field: values.pop() if len(values := {getattr(x, field) for x in group}) == 1 else ""
            for field in ("kind", "shape", "dtype")
        }
        held, count = sum(x.held for x in group), sum(x.count for x in group)
        keeper = max(x.keeper for x in group)
        rows.append(
            replace(group[0], name=root, held=held, note="", keeper=keeper, count=count, **shared)
        )
    return rows
