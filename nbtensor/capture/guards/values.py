"""Remembering values in Python, to tell later whether one has changed, and to put it back."""

import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor.capture.guards.identity import Glance

# Values that hold nothing else, and are the same if they are equal.
PLAIN = (int, float, complex, str, bytes, type(None), range, np.generic, np.dtype)
MISSING = object()  # stands for a variable or an entry that is not there

Read: TypeAlias = Callable[[], Any]
Write: TypeAlias = Callable[[Any], object]


class _Watch(NamedTuple):
    name: str
    read: Read
    write: Write | None
    value: Any  # what `read` gave at first


class Watches:
    """Named values, each with a way to read it again. A subclass chooses which."""

    def __init__(self) -> None:
        self._watches: list[_Watch] = []
        self._glance = Glance()  # it covers most watches
        self._others: list[_Watch] = []

    def holds(self) -> bool:
        """Whether all is as it was. Nearly always it is the very same objects, which is quick."""
        if self._glance.unchanged():
            return not self._others or all(_same(old, read()) for _, read, _, old in self._others)
        return self._glance.remember(lambda: self.change() is None)

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        for name, read, _, old in self._watches:
            if not _same(old, new := read()):
                key = _changed_key(old, new)
                return f"{name}.{key}" if isinstance(key, str) else name
        return None

    def restore(self) -> None:
        """Put back all that has changed, as far as it can be written."""
        for _, read, write, old in self._watches:
            if write is not None and not _same(old, read()):
                write(old)

    def _watch(
        self,
        name: str,
        read: Read,
        write: Write | None,
        views: list[Iterable[object]] | None = None,
    ) -> Any:
        """If a glance covers it, give `views`: the containers that it must look into for that."""
        self._watches.append(watch := _Watch(name, read, write, read()))
        if views is None:
            self._others.append(watch)
        for view in views or ():
            self._glance.at_contents(view)
        return watch.value

    def _watch_object(self, name: str, read: Read, write: Write | None, glanced: bool) -> Any:
        """`read` gives the object itself. An equal list in its place is another, and unwatched."""
        rewrite = None if write is None else lambda old: write(old[0])
        return self._watch(name, lambda: (read(),), rewrite, [] if glanced else None)[0]


class Pickled:
    """A nest of dicts and arrays that is compared by its contents."""

    def __init__(self, value: Any) -> None:
        self.value, self.bytes = value, pickle.dumps(value)


def _same(old: Any, new: Any, top: bool = True) -> bool:
    """Plain values are the same if they are equal, and anything else only if it is itself.

    A dict or a list at the top is a copy that a `read` made, so its items count instead.
    """
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if top and type(old) is dict:
        return _same(list(old.items()), list(new.items()))  # a loop over it would see its order
    if type(old) is tuple or (top and type(old) is list):
        pairs = zip(old, new, strict=True)
        return len(old) == len(new) and all(_same(a, b, top=False) for a, b in pairs)
    if isinstance(old, Pickled):
        return bool(old.bytes == new.bytes)
    if isinstance(old, float | complex | np.inexact):  # 0.0 equals -0.0, and NaN nothing
        return np.asarray(old).tobytes() == np.asarray(new).tobytes()
    return isinstance(old, PLAIN) and bool(old == new)


def _changed_key(old: Any, new: Any) -> Any:
    """The first key under which two dicts differ; None if there is none, or they are not dicts."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if not _same(old.get(key, MISSING), new.get(key, MISSING), top=False):
                return key
    return None
