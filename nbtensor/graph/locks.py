"""Locks that survive a fork, which takes no thread along but the one that asked for it."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar
from weakref import WeakSet

_L = TypeVar("_L")
_locks: WeakSet[Any] = WeakSet()


def in_forked_child(function: Callable[[], None]) -> Callable[[], None]:
    """Call `function` in each child, straight after the fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


def fork_safe(lock: _L) -> _L:
    """This lock of `threading`, which a child finds free whoever held it."""
    _locks.add(lock)
    return lock


@in_forked_child
def _free_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as `logging` does with its own


# Held while compiling, which imports modules and so takes locks that are not ours to free.
COMPILING = threading.RLock()
# A fork waits for these reentrant locks, in this order, so that no child sees work half done.
HELD_DURING_FORK: list[AbstractContextManager[Any]] = [COMPILING]
_forking = threading.local()


def _acquire_all() -> None:
    _forking.held = ExitStack()
    for lock in HELD_DURING_FORK:
        _forking.held.enter_context(lock)


def _release_all() -> None:
    _forking.held.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all
    )
