"""Finding the modules that a model refers to, when it is a function."""

from collections.abc import Iterable, Iterator
from functools import partial
from inspect import getclosurevars
from types import FunctionType, MethodType
from typing import Any

from nbtensor.nn.module import Module

_MOST_LOOKED_AT = 10_000  # objects


def modules_behind(model: Any) -> Iterator[tuple[str, Module]]:
    """The model itself if it is a module. Otherwise those in its variables and attributes."""
    waiting, seen, taken = [("", model)], set(), set()
    for name, value in waiting:
        if id(value) in seen or len(waiting) > _MOST_LOOKED_AT:
            continue
        seen.add(id(value))
        if isinstance(value, Module):
            while name in taken:  # two functions may each have a variable of this name
                name = f"_{name}"
            taken.add(name)
            yield name, value
        else:
            waiting += [
                (f"{name}{key}." if key != "" else name, inner)
                for key, inner in _referred_to(value, value is model)
                if callable(inner) or _holds_callables(inner)
            ]


def _holds_callables(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return (
        isinstance(value, list | tuple | dict) and len(value) < 1000 and any(map(callable, items))
    )


def _referred_to(value: Any, top: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return [(key, inner) for key, inner in value.items() if isinstance(key, str | int)]
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, MethodType):
        owner = value.__self__
        return [("", owner if isinstance(owner, Module) else getattr(owner, "__dict__", {}))]
    if isinstance(value, partial):
        return [("", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, FunctionType):
        if not top and (value.__module__ or "").startswith(("nbtensor.", "numpy")):
            return ()
        try:
            variables = getclosurevars(value)
        except ValueError:  # one of them has no value yet
            return ()
        return sorted({**variables.globals, **variables.nonlocals}.items(), key=lambda v: v[0])
    return () if isinstance(value, type) else getattr(value, "__dict__", {}).items()
