"""The rows of a tree, found without reading any values."""

import math
import reprlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from nbtensor.display.card import Subject, subject_of
from nbtensor.display.card.sources import is_instance
from nbtensor.display.options import options
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter

_PLAIN = (list, tuple, dict, OrderedDict, defaultdict)
_DEEPEST = 12
_GLANCE = 200  # how many items are looked at to tell whether a collection holds arrays

Member = tuple[str, object]


@dataclass
class Leaf:
    """An array."""

    key: str
    subject: Subject
    role: str = ""  # "frozen" or "buffer"


@dataclass
class Words:
    """Anything that is only named: a number, a string, or an array that is listed elsewhere."""

    key: str
    text: str


@dataclass
class Branch:
    """A collection or a module."""

    key: str
    kind: str
    detail: str = ""  # a module's settings
    length: int = 0
    parameters: int | None = None  # how many numbers a module learns
    rows: list["Row"] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.kind}({self.detail})" if self.detail else self.kind

    @property
    def left_out(self) -> int:
        return self.length - len(self.rows)

    def leaves(self) -> Iterator[Leaf]:
        for row in self.rows:
            if isinstance(row, Branch):
                yield from row.leaves()
            elif isinstance(row, Leaf):
                yield row


Row = Leaf | Words | Branch


def is_module(value: object) -> bool:
    """Whether `value` is a module of ours or of PyTorch."""
    return issubclass(type(value), Module) or _is_torch_module(value)


def holds_arrays(value: object) -> bool:
    """Whether `value` is a plain collection with an array among its first items, at any depth."""
    waiting, looks = deque([value] if _is_collection(value) else []), _GLANCE
    while waiting and looks > 0:
        holder: Any = waiting.popleft()
        # A share for each, or a long list of lists would use up the glance on its top level.
        for item in islice(holder.values() if isinstance(holder, dict) else holder, _GLANCE // 4):
            looks -= 1
            if _is_collection(item):
                waiting.append(item)
            elif subject_of(item):
                return True
    return False


def outline(value: object, name: str) -> Branch:
    """The tree of a collection or a module, level by level until `options.rows` are used up."""
    root = _branch(name, value)
    waiting: deque[tuple[Branch, object, str, int]] = deque([(root, value, "", 0)])
    seen = {id(value): name or root.kind}
    room = options.rows
    while waiting:
        branch, holder, path, depth = waiting.popleft()
        # Half is kept back, so that the first of very many branches can still be opened.
        share = room if branch.length <= room else (room + 1) // 2
        for key, member in islice(_members(holder), share if depth < _DEEPEST else 0):
            place = f"{path}.{key}" if path else key
            row = _row(key, member, holder, seen.get(id(member)))
            if isinstance(row, Branch):
                waiting.append((row, member, place, depth + 1))
            if not isinstance(row, Words) and not (isinstance(row, Branch) and row.length == 0):
                seen[id(member)] = place
            branch.rows.append(row)
            room -= 1
    return root


def _row(key: str, value: object, holder: object, seen_as: str | None) -> Row:
    if seen_as is not None:
        return Words(key, f"the same as {seen_as}")
    if subject := subject_of(value):
        if not is_module(holder) or subject.attached:
            return Leaf(key, subject)
        is_parameter = isinstance(value, Parameter) or is_instance(value, "torch.nn", "Parameter")
        return Leaf(key, subject, "frozen" if is_parameter else "buffer")
    if is_module(value) or holds_arrays(value):
        return _branch(key, value)
    return Words(key, str(value) if isinstance(value, np.number) else _brief(value))


def _branch(key: str, value: Any) -> Branch:
    kind = type(value).__name__
    if not is_module(value):
        return Branch(key, kind, length=len(value))
    count = sum(_size(parameter) for _, parameter in value.named_parameters())
    return Branch(key, kind, value.extra_repr(), len(list(_members(value))), count)


def _size(parameter: Any) -> int:
    subject = subject_of(parameter)  # none for a lazy parameter, which has no shape yet
    return math.prod(parameter.shape) if subject else 0


def _members(holder: Any) -> Iterable[Member]:
    if isinstance(holder, Module):
        return [
            (name, member)
            for name, member in holder._members()
            if isinstance(member, Module | Parameter) or name in holder._buffer_names
        ]
    if _is_torch_module(holder):
        own = [*holder.named_parameters(recurse=False), *holder.named_buffers(recurse=False)]
        return [*own, *holder.named_children()]
    if isinstance(holder, dict):
        return ((key if isinstance(key, str) else _brief(key), x) for key, x in holder.items())
    return zip(getattr(holder, "_fields", map(str, range(len(holder)))), holder, strict=True)


def _is_collection(value: object) -> bool:
    kind = type(value)
    return kind in _PLAIN or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _is_torch_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def _brief(value: object) -> str:
    writer = reprlib.Repr()
    writer.maxstring = writer.maxother = 80
    return writer.repr(value)
