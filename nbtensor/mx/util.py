"""`mx.util`: the switches between MXNet's two array interfaces, `nd` and `np`."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from nbtensor.graph.devices import gpus


class _Switch:
    """A flag of the whole process, so that a loader's threads see it. A scope overrides it."""

    def __init__(self, name: str) -> None:
        self.everywhere = False
        self.scoped: ContextVar[bool | None] = ContextVar(name, default=None)

    def get(self) -> bool:
        scoped = self.scoped.get()
        return self.everywhere if scoped is None else scoped

    def set(self, active: bool) -> None:
        if self.scoped.get() is None:
            self.everywhere = bool(active)
        else:
            self.scoped.set(bool(active))

    @contextmanager
    def scope(self, active: bool) -> Iterator[None]:
        token = self.scoped.set(bool(active))
        try:
            yield
        finally:
            self.scoped.reset(token)


_SHAPE, _ARRAY = _Switch("np_shape"), _Switch("np_array")


def is_np_shape() -> bool:
    """Whether an unknown size is -1, so that 0 is a size like any other."""
    return _SHAPE.get()


def is_np_array() -> bool:
    """Whether Gluon makes `mx.np` arrays, and not `nd` arrays."""
    return _ARRAY.get()


def set_np_shape(active: bool) -> bool:
    """Switch NumPy's reading of shapes on or off, and return what it was.

    Args:
        active: The new state.
    """
    if not active and is_np_array():
        raise ValueError(
            "set_np_shape(False): mx.np arrays are in use, and they need NumPy's shapes. "
            "Switch both off with npx.reset_np()."
        )
    before = is_np_shape()
    _SHAPE.set(active)
    return before


def set_np(shape: bool = True, array: bool = True) -> None:
    """Make Gluon work with `mx.np` arrays from now on.

    Args:
        shape: Whether an unknown size is -1, and not 0.
        array: Whether parameters, layers and loaders give `mx.np` arrays.
    """
    if array and not shape:
        raise ValueError(
            "set_np: array=True needs shape=True, as mx.np arrays may be 0-d or empty."
        )
    _ARRAY.set(array)
    _SHAPE.set(shape)


def reset_np() -> None:
    """Undo `set_np`."""
    set_np(shape=False, array=False)


def np_shape(active: bool = True) -> Any:
    """A `with` block in which `is_np_shape()` is `active`."""
    return _SHAPE.scope(active)


def np_array(active: bool = True) -> Any:
    """A `with` block in which `is_np_array()` is `active`."""
    return _ARRAY.scope(active)


def use_np_shape(func: Any) -> Any:
    """Decorate a function, or every method of a class, to run under `np_shape()`."""
    return _under(np_shape, func)


def use_np_array(func: Any) -> Any:
    """Decorate a function, or every method of a class, to run under `np_array()`."""
    return _under(np_array, func)


def use_np(func: Any) -> Any:
    """Decorate a function, or every method of a class, to run as after `set_np()`."""
    return use_np_shape(use_np_array(func))


def _under(scope: Callable[[], Any], target: Any) -> Any:
    if inspect.isclass(target):
        for name in dir(target):
            member = inspect.getattr_static(target, name)
            if isinstance(member, property) and member.fget:
                setattr(target, name, member.getter(_under(scope, member.fget)))
            elif isinstance(member, staticmethod | classmethod):
                setattr(target, name, type(member)(_under(scope, member.__func__)))
            elif inspect.isfunction(member):
                setattr(target, name, _under(scope, member))
        return target
    if not callable(target):
        raise TypeError(f"use_np decorates a class or a function, not a {type(target).__name__}.")

    @functools.wraps(target)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with scope():
            return target(*args, **kwargs)

    return scoped


def get_gpu_count() -> int:
    """The number of GPUs that can be used."""
    return len(gpus())


def makedirs(d: str) -> None:
    """Make the folder `d` and its parents, unless it is there."""
    os.makedirs(os.path.expanduser(d), exist_ok=True)


def getenv(name: str) -> str | None:
    """An environment variable, or None."""
    return os.environ.get(name)


def setenv(name: str, value: str | None) -> None:
    """Set an environment variable; None removes it."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
