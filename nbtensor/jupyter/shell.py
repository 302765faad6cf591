"""The running IPython shell, and what its variables call things. Asking never imports IPython."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from nbtensor.core.nests import unwrapped
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.nn.module import Module

T = TypeVar("T")


def running_shell() -> Any:
    """None in plain Python."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def in_notebook() -> bool:
    """A terminal's IPython has no kernel."""
    return hasattr(running_shell(), "kernel") or in_marimo()


def in_marimo() -> bool:
    return bool(getattr(sys.modules.get("marimo"), "running_in_notebook", bool)())


def cell_number() -> int:
    """It grows with each cell that is run."""
    return int(getattr(running_shell(), "execution_count", 0))


def user_namespace() -> Mapping[str, object]:
    """The variables of the running notebook; none in plain Python."""
    if in_marimo():
        return vars(sys.modules["__main__"])
    shell = running_shell()
    return shell.user_ns if shell else {}


def variables(namespace: Mapping[str, object], kind: type[T]) -> list[tuple[str, T]]:
    """The variables that hold a `kind`. Those that the running cell mentions last come first."""
    # A leading underscore marks IPython's own `_` and `_3`. The copy lets other threads assign,
    # and asking `type` first leaves lazy proxies asleep.
    held = dict(namespace)
    if kind is Tensor:
        held = {name: unwrapped(value) for name, value in held.items()}
    found = [
        (name, value)
        for name, value in held.items()
        if issubclass(type(value), kind) and isinstance(value, kind) and not name.startswith("_")
    ]
    mentions = {word: place for place, word in enumerate(re.findall(r"\w+", _running_cell()))}
    return sorted(found, key=lambda variable: -mentions.get(variable[0], -1))


def named_tensors(namespace: Mapping[str, object]) -> Iterator[tuple[str, Tensor]]:
    """Variables, then the parameters of modules. A tensor's first name is its best."""
    yield from variables(namespace, Tensor)
    for name, module in variables(namespace, Module):
        for path, parameter in module.named_parameters():
            yield f"{name}.{path}", parameter


def name_of(value: object) -> str | None:
    """The best name of any object: a variable, a path into a model, or `w.grad`."""
    namespace = user_namespace()
    for name, held in variables(namespace, type(value)):
        if held is value:
            return name
    if isinstance(value := unwrapped(value), Tensor):
        named = list(named_tensors(namespace))
        names = [name for name, x in named if x is value]
        names += [f"{name}.grad" for name, x in named if x.grad is value]
        return names[0] if names else None
    if isinstance(value, Module):
        for name, model in variables(namespace, Module):
            for path, module in model.named_modules():
                if module is value:
                    return f"{name}.{path}"
    return None


def first_name(value: object) -> str | None:
    """The oldest variable that holds `value`, whatever the running cell calls it."""
    namespace = dict(user_namespace())
    return next((n for n, held in namespace.items() if held is value and n[:1] != "_"), None)


def owner_name(buffer: object) -> str | None:
    """The name of the array that owns `buffer`: a tensor's cell, or that array itself."""
    if not isinstance(buffer, Storage):
        return name_of(buffer)
    owners = (
        name for name, x in named_tensors(user_namespace()) if x._storage is buffer and not x._step
    )
    return next(owners, None)


def _running_cell() -> str:
    history = user_namespace().get("_ih")
    return str(history[-1]) if isinstance(history, list) and history else ""
