"""The tensors in what a layer takes or returns: tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbtensor.core.nests import unwrapped
from nbtensor.core.tensor import Tensor


def map_tensors(
    function: Callable[[Any], Any], value: Any, *, arrays: bool = False, kind: type = Tensor
) -> Any:
    """`value` with `function` applied to each tensor, and with `arrays` to NumPy's too.

    Unlike a nest, every container keeps its class, and is the same object if nothing in it changed.
    `kind` is the class of the tensors, if they are another library's.
    """
    if isinstance(value, kind) or (arrays and isinstance(value, np.ndarray)):
        return function(value)
    if kind is Tensor and (inside := unwrapped(value)) is not value:
        if (new := function(inside)) is inside:
            return value
        return value._wrap(new, value.context) if isinstance(new, Tensor) else new
    parts = _parts(value) or {}
    mapped = {
        key: map_tensors(function, part, arrays=arrays, kind=kind) for key, part in parts.items()
    }
    changed = {key: part for key, part in mapped.items() if part is not parts[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        plain = type(value) if hasattr(value, "n_fields") else tuple  # as `torch.max` returns
        return getattr(value, "_make", plain)(list(mapped.values()))
    twin = copy.copy(value)
    for key, part in changed.items():
        if isinstance(twin, dict | list):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)  # a dataclass may be frozen
    return twin


def with_tensors(value: Any, tensors: Iterable[Any]) -> Any:
    """The same containers, with others in the place of their tensors."""
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), value)


def tensors_in(value: Any, kind: type[Any] = Tensor) -> list[Tensor]:
    """From left to right."""
    return [leaf for leaf in leaves_in(value) if isinstance(leaf, kind)]


def leaves_in(value: Any) -> list[Any]:
    """The tensors, and whatever else is no container."""
    if (parts := _parts(value)) is None:
        return [unwrapped(value)]
    return [leaf for part in parts.values() for leaf in leaves_in(part)]


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else None
