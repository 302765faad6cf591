"""Checking that many places in Python each still hold the very same object."""

import sys
from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from typing import Any

from nbtensor.capture.guards.native_check import AccessKind, Place, native_check
from nbtensor.capture.references import MISSING, attribute

_CHECKS_IN_PYTHON = 16  # before native code is worth setting up
_QUICKER = {"__class__": AccessKind.CLASS, "__dict__": AccessKind.DICT}


class IdentityCheck:
    """Name the places, call `remember`, and ask `unchanged()` from then on."""

    def __init__(self) -> None:
        self._places: list[Place] = []
        self._checks = 0
        self.unchanged: Callable[[], bool] = lambda: False

    def at_contents(self, container: Iterable[object]) -> None:
        if type(container).__iter__ is dict.__iter__:
            self._places.append(Place(AccessKind.PAIRS, container))
        elif isinstance(container, dict):  # it keeps an order of its own
            self._places += (
                Place(AccessKind.ITEMS, x) for x in (container.keys(), container.values())
            )
        else:
            self._places.append(Place(AccessKind.ITEMS, container))

    def at_attribute(self, holder: object, name: str) -> None:
        self._places.append(
            Place(_QUICKER.get(name, AccessKind.ATTRIBUTE), holder, sys.intern(name))
        )

    def at_variable(self, variables: dict[str, Any], name: str) -> None:
        self._places.append(Place(AccessKind.VARIABLE, variables, name))

    def remember(self, is_right: Callable[[], bool] = lambda: True) -> bool:
        """If `is_right()`, `unchanged()` compares from now on with what is there at this moment.

        It looks first and asks then, or it could take in what another thread changes in between.
        """
        seen = self._objects()
        if not is_right():
            return False
        self._checks = 0

        def unchanged() -> bool:
            self._checks += 1
            if self._checks == _CHECKS_IN_PYTHON:
                self.unchanged = native_check(self._places, seen) or unchanged
            now = self._objects()
            return len(now) == len(seen) and all(map(is_, now, seen))

        self.unchanged = unchanged
        return True

    def _objects(self) -> list[object]:
        objects: list[object] = []
        for access, holder, name in self._places:
            if access in (AccessKind.ATTRIBUTE, AccessKind.CLASS, AccessKind.DICT):
                objects.append(attribute(holder, name))
            elif access is AccessKind.VARIABLE:
                objects.append(holder.get(name, MISSING))
            else:
                pairs = access is AccessKind.PAIRS
                objects += chain.from_iterable(list(dict.items(holder))) if pairs else holder
                objects.append(MISSING)  # marks the end, or an item could pass to the next holder
        return objects
