"""Nests: lists, tuples and dicts, inside each other to any depth, with tensors as their leaves."""

from collections.abc import Callable, Iterable
from typing import Any


def unwrapped(value: Any) -> Any:
    """The tensor inside an MXNet array. Anything else, as it is."""
    return value.__nbtensor__() if hasattr(type(value), "__nbtensor__") else value


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """The same nest with `function` applied to each leaf. A list of plain numbers is one leaf."""
    if isinstance(nest, dict):
        return {name: map_leaves(function, item) for name, item in nest.items()}
    if isinstance(nest, tuple):
        items = [map_leaves(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)
    if isinstance(nest, list) and not (nest and _only_numbers(nest)):
        return [map_leaves(function, item) for item in nest]
    return function(nest)


def leaves_of(nest: Any) -> list[Any]:
    """The leaves, from left to right."""
    leaves: list[Any] = []
    map_leaves(leaves.append, nest)
    return leaves


def refilled(nest: Any, leaves: Iterable[Any]) -> Any:
    """The same nest with other leaves."""
    supply = iter(leaves)
    return map_leaves(lambda _: next(supply), nest)


def _only_numbers(items: list[Any]) -> bool:
    return all(
        _only_numbers(item) if isinstance(item, list) else isinstance(item, int | float)
        for item in items
    )
