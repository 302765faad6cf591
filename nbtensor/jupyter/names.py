"""What the user calls an object. Arrays have no names, but the variables that hold them do."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import TypeVar

from nbtensor.arrays.tensor import Tensor
from nbtensor.nn.module import Module

T = TypeVar("T")


def user_namespace() -> Mapping[str, object]:
    """The variables of the running notebook; none outside IPython."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell.user_ns if shell else {}


def variables(namespace: Mapping[str, object], kind: type[T]) -> list[tuple[str, T]]:
    """The variables that hold a `kind`. Those that the running cell mentions last come first."""
    # A leading underscore marks IPython's own `_` and `_3`. The copy lets other threads assign,
    # and asking `type` first leaves lazy proxies asleep.
    found = [
        (name, value)
        for name, value in dict(namespace).items()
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


def _running_cell() -> str:
    history = user_namespace().get("_ih")
    return str(history[-1]) if isinstance(history, list) and history else ""
