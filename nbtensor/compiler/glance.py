"""A quick look at many places in Python, to see that each still holds the very same object."""

import sys
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

from nbtensor.compiler.llvm.identity import MISSING, Look, Place, native_check

_CHECKS_IN_PYTHON = 16  # before native code is worth setting up


class Glance:
    def __init__(self) -> None:
        self._places: list[Place] = []
        self._checks = 0
        self.unchanged: Callable[[], bool] = lambda: False

    def at_contents(self, container: Iterable[object]) -> None:
        if type(container) is dict:
            self._places.append(Place(Look.PAIRS, container))
        elif isinstance(container, dict):  # a subclass may keep an order of its own
            self._places += (Place(Look.ITEMS, x) for x in (container.keys(), container.values()))
        else:
            self._places.append(Place(Look.ITEMS, container))

    def at_attribute(self, holder: object, name: str) -> None:
        self._places.append(Place(Look.ATTRIBUTE, holder, sys.intern(name)))

    def at_variable(self, variables: dict[str, Any], name: str) -> None:
        self._places.append(Place(Look.VARIABLE, variables, name))

    def remember(self) -> None:
        """From now on, `unchanged()` compares with what is there at this moment."""
        seen, self._checks = self._objects(), 0

        def unchanged() -> bool:
            self._checks += 1
            if self._checks == _CHECKS_IN_PYTHON:
                self.unchanged = native_check(self._places, seen) or unchanged
            now = self._objects()
            return len(now) == len(seen) and all(map(is_, now, seen))

        self.unchanged = unchanged

    def _objects(self) -> list[object]:
        objects: list[object] = []
        for look, holder, name in self._places:
            if look is Look.ATTRIBUTE:
                objects.append(_attribute(holder, name))
            elif look is Look.VARIABLE:
                objects.append(holder.get(name, MISSING))
            else:
                objects += (
                    [x for pair in holder.items() for x in pair] if look is Look.PAIRS else holder
                )
                objects.append(MISSING)  # marks the end, or an item could pass to the next holder
        return objects


def _attribute(holder: object, name: str) -> object:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # an empty closure cell raises the second
        return MISSING
