"""Nests: lists, tuples and dicts, inside each other to any depth, with tensors as their leaves."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

_NESTS = (dict, tuple, list)


def unwrapped(value: Any) -> Any:
    """The tensor inside an MXNet array. Anything else, as it is."""
    return value.__nbtensor__() if hasattr(type(value), "__nbtensor__") else value


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """The same nest with `function` applied to each leaf. A list of plain numbers is one leaf."""
    if not isinstance(nest, _NESTS):
        return function(nest)
    if isinstance(nest, dict):
        return {name: map_leaves(function, item) for name, item in nest.items()}
    if isinstance(nest, tuple):
        items = [map_leaves(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)
    if nest and _only_numbers(nest):
        return function(nest)
    return [map_leaves(function, item) for item in nest]


def leaves_of(nest: Any) -> list[Any]:
    """The leaves, from left to right."""
    leaves: list[Any] = []
    map_leaves(leaves.append, nest)
    return leaves


def outline_of(nest: Any, leaves: list[Any]) -> Hashable:
    """Equal for nests of one structure. On the way, their leaves are added to `leaves`."""
    if not isinstance(nest, _NESTS) or (isinstance(nest, list) and nest and _only_numbers(nest)):
        leaves.append(nest)
        return None
    if isinstance(nest, dict):
        return repr([*nest]), *[outline_of(item, leaves) for item in nest.values()]
    return type(nest), *[outline_of(item, leaves) for item in nest]


def refilled(nest: Any, leaves: Iterable[Any]) -> Any:
    """The same nest with other leaves."""
    supply = iter(leaves)
    return map_leaves(lambda _: next(supply), nest)


def _only_numbers(items: list[Any]) -> bool:
    for item in items:
        if not (_only_numbers(item) if isinstance(item, list) else isinstance(item, (int, float))):
            return False
    return True
