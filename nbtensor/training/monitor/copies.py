"""A deep copy of what is trained, also where a function refers to it."""

import copy
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from types import CellType, FunctionType
from typing import Any

from nbtensor.capture.references import MOST_OBJECTS, names_in, package_of, reachable
from nbtensor.core.tensor import Tensor


def copied_apart(originals: Any, tensors: Collection[Tensor]) -> Any:
    """Like `deepcopy`, which would share a function such as `lambda x: net(x)`, and so its `net`.

    Such a function gets a twin whose variables lead to the copies of `tensors`.
    """
    storages = {id(x._storage) for x in tensors}

    def leads_to_them(value: Any) -> bool:
        found = islice(reachable(value), MOST_OBJECTS)
        return any(isinstance(x, Tensor) and id(x._storage) in storages for x in found)

    def own(value: Any) -> Any:
        return copy.deepcopy(value, memo) if leads_to_them(value) else value

    functions = [
        x
        for x in islice(reachable(originals), MOST_OBJECTS)
        if isinstance(x, FunctionType)
        and package_of(x.__module__) != "nbtensor"
        and leads_to_them(x)
    ]
    memo: dict[int, Any] = {}
    for old in functions:  # all first, as they may refer to each other
        cells = tuple(CellType() for _ in old.__closure__ or ())
        memo[id(old)] = FunctionType(old.__code__, dict(old.__globals__), old.__name__, None, cells)
    for old in functions:
        new = memo[id(old)]
        new.__defaults__, new.__kwdefaults__ = own(old.__defaults__), own(old.__kwdefaults__)
        for name in old.__globals__.keys() & names_in(old.__code__)[0]:
            new.__globals__[name] = own(old.__globals__[name])
        for cell, source in zip(new.__closure__ or (), old.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                cell.cell_contents = own(source.cell_contents)
    copies = copy.deepcopy(originals, memo)
    if leads_to_them(copies):
        raise ValueError(
            "This run cannot be tried on a copy, as a copy of its model or loss would still use "
            "the original's weights, as a method does through a global. Make them attributes."
        )
    return copies
