"""The worker's side: a session's variables and compiled parts, and the tasks that use them.

A task only sets new values aside. They take effect when a later task brings word that the whole
run succeeded, so a run that fails anywhere changes nothing anywhere.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from nbtensor.cluster.sending import portable
from nbtensor.cluster.split.packing import unpacked
from nbtensor.graph.devices import CPU, Array, Device, copied, device_of, move, using
from nbtensor.graph.node import Node
from nbtensor.static.executor import Compiling, LocalRun

Values = dict[int, Array]  # by the client's number for the node

SHELVES: "WeakValueDictionary[str, Shelf]" = WeakValueDictionary()
RETIRING = "nbtensor-retiring"  # Dask's topic on which a closing worker calls for its clients
_HANDOVER_SECONDS = 60.0


class Failure(NamedTuple):
    error: Exception | None  # None if the worker no longer has the session's shelf
    shelf: str
    node: int | None = None  # the op that raised it


@dataclass
class Load:
    """What a task gives. A failure is a value too, or Dask would log a user's slip as a crash."""

    values: Values = field(default_factory=dict)
    backends: frozenset[str] = frozenset()
    failure: Failure | None = None

    def __sizeof__(self) -> int:  # for Dask's account of memory
        return sum(array.nbytes for array in self.values.values())


@dataclass
class Turn:
    """What each task is told."""

    shelf: str
    number: int
    succeeded: int  # the last turn on this shelf that did
    parts: frozenset[int]  # that the session still keeps ready


@dataclass
class Recipe:
    """A part, as a worker is told it once."""

    nodes: bytes
    numbers: list[int]  # of the node in each row
    takes: list[int]
    reads: list[int]
    gives: list[int]
    writes: list[int]
    compiling: Compiling


class Routine:
    """A part that is ready to run, on a worker or on the client."""

    def __init__(self, recipe: Recipe, variables: Mapping[int, Array]) -> None:
        work, rows = unpacked(recipe.nodes)

        def note(error: Exception, node: Node) -> None:
            vars(error)["nbtensor_node"] = recipe.numbers[rows[node]]

        self._recipe, self._inputs = recipe, work.inputs
        reads, count = [variables[n] for n in recipe.reads], len(recipe.gives) + len(recipe.writes)
        self._run = LocalRun(work, reads, [], count, recipe.compiling, note)

    def __call__(self, loads: Collection[Load], shelf: str) -> tuple[Load, Values]:
        """What it gives, and the new values of its variables."""
        recipe = self._recipe
        known = {number: array for load in loads for number, array in load.values.items()}
        pairs = zip(recipe.takes, self._inputs, strict=False)
        try:
            made = self._run([move(known[number], node.device) for number, node in pairs])
        except Exception as error:
            return Load(failure=Failure(error, shelf, vars(error).pop("nbtensor_node", None))), {}
        given = {n: move(x, CPU) for n, x in zip(recipe.gives, made, strict=False)}
        backends = frozenset({self._run.backend}).union(*(load.backends for load in loads))
        return Load(given, backends), dict(zip(recipe.writes, made[len(given) :], strict=True))


@dataclass
class Handover:
    """What a shelf had when its worker closed."""

    aside: Values
    turn: int
    variables: Values

    def values(self, succeeded: int) -> Values:
        return self.variables | self.aside if self.turn == succeeded else self.variables


class Shelf:
    """It is a Dask actor, which is never spilled or copied, and goes when its client does."""

    def __init__(self, key: str) -> None:
        from distributed import get_worker

        self.worker = get_worker()
        plugins: dict[str, Any] = self.worker.plugins
        plugins.setdefault(RETIRING, _Retirement())
        self.retired = False
        self.variables: Values = {}
        self.routines: dict[int, Routine] = {}
        self.aside: Values = {}
        self.turn = 0
        self.lock = threading.Lock()
        SHELVES[key] = self

    def begin(self, turn: Turn) -> None:
        if self.turn == turn.succeeded:
            for number, value in self.aside.items():
                if number not in self.variables:
                    self.variables[number] = value
                else:  # in place, as compiled code knows the address
                    with using(device_of(value)):
                        self.variables[number][...] = value
        self.turn = turn.number  # in this order, for `hand_over`
        self.aside = {}
        self.routines = {n: routine for n, routine in self.routines.items() if n in turn.parts}

    async def hand_over(self, succeeded: int) -> Handover:
        """It runs on the event loop, and does not wait for a part, which can no longer succeed."""
        self.retired = True
        aside, turn, variables = self.aside.copy(), self.turn, self.variables.copy()
        if turn == succeeded:  # time is short, so nothing travels twice
            aside, variables = {}, variables | aside
        aside, variables = ({n: move(x, CPU) for n, x in xs.items()} for xs in (aside, variables))
        return Handover(aside, turn, variables)


class _Retirement:
    """A plugin that keeps a closing worker until each client has fetched its variables."""

    async def teardown(self, worker: Any) -> None:
        def keys() -> list[str]:
            return [key for key, shelf in list(SHELVES.items()) if shelf.worker is worker]

        for key in keys():
            worker.log_event(RETIRING, {"shelf": key})
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while keys() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)


def compute(turn: Turn, part: int, recipe: Recipe | None, *loads: Load) -> Load:
    def act(shelf: Shelf) -> Load:
        if recipe is not None and part not in shelf.routines:
            shelf.routines[part] = Routine(recipe, shelf.variables)
        load, new = shelf.routines[part](loads, turn.shelf)
        shelf.aside |= new
        return load

    return next((Load(failure=x.failure) for x in loads if x.failure), None) or _at(turn, act)


def put(turn: Turn, devices: list[Device], load: Load) -> Load:
    def act(shelf: Shelf) -> Load:
        for (number, value), device in zip(load.values.items(), devices, strict=True):
            shelf.aside[number] = move(np.array(value, order="C"), device)
        return Load()

    return _at(turn, act)


def get(turn: Turn, numbers: list[int]) -> Load:
    return _at(
        turn, lambda shelf: Load({n: move(copied(shelf.variables[n]), CPU) for n in numbers})
    )


def select(load: Load, numbers: list[int]) -> Load:
    """Only these values need to travel."""
    return load if load.failure else replace(load, values={n: load.values[n] for n in numbers})


def clear(keys: Collection[str]) -> None:
    for key in keys:
        if (shelf := SHELVES.pop(key, None)) is not None:
            shelf.variables, shelf.routines, shelf.aside = {}, {}, {}


def _at(turn: Turn, act: Callable[[Shelf], Load]) -> Load:
    if (shelf := SHELVES.get(turn.shelf)) is None:
        return Load(failure=Failure(None, turn.shelf))
    with shelf.lock:
        if turn.number < shelf.turn:  # left over from an interrupted run, so nobody is waiting
            return Load(failure=Failure(None, turn.shelf))
        if turn.number > shelf.turn:
            shelf.begin(turn)
        try:
            load = act(shelf)
        except Exception as error:
            load = Load(failure=Failure(error, turn.shelf))
    if shelf.retired:
        return Load(failure=Failure(None, turn.shelf))
    if load.failure is not None and load.failure.error is not None:
        load.failure = load.failure._replace(error=portable(load.failure.error))
    return load
