"""When code is compiled, and when it runs eagerly instead.

`jit`, `fit`, `Session` and the cluster all follow this one policy:

- What was compiled for one kind of call serves for as long as its guard holds.
- The first few compilations happen at once. After those, a kind must have been called 20 times
  since it was last compiled. Each time that it has to wait for that, the number doubles.
- Sizes may never stop changing, as with episodes of varying length. So of kinds that differ only in
  sizes, the first is compiled at once, and the second as soon as either has come up again with no
  third in sight. Any other is compiled when calls have paid for it: about as many as take as long
  as compiling. They are its own eager calls, or calls that compiled code has sped up. This is the
  rule for renting skis, and it never takes much over twice as long as the better choice.
- A kind that cannot be compiled runs eagerly, and the reason is given once. It is tried again, a
  few times, when something that the attempt read has changed.
- With `compile=True` nothing waits, and what cannot be compiled raises `CompileError`.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from nbtensor.capture.guards.guard import Guard
from nbtensor.graph.errors import CompileError
from nbtensor.graph.subgraph import Subgraph

_T = TypeVar("_T")
NewGuard: TypeAlias = Callable[[dict[str, object]], Guard]  # takes the guard's roots

_MOST_KINDS = 16
_MOST_EACH = 4  # versions of one kind
_PATIENCE = 20  # calls
_MOST_RETRIES = 3
_SIZES_AT_ONCE = 2  # that of a whole batch, and that of the last
_MOST_COUNTED = 4096  # kinds that wait for their sizes to come up again
_FEW_SIZES = 4  # that may wait without a word to the user
# Compiling an op costs so many eager calls of it, and a call as much as so many elements.
_CALLS_TO_COMPILE, _ELEMENTS_A_CALL = 600, 4000
_FIXED_OPS = 20  # what any compilation costs, counted in ops

_CHANGING = "its shapes, or the values it refers to, keep changing"
_RARE = "these sizes have not come up often enough to pay for compiling"


class LRU(Generic[_T]):
    """Keeps the values that were used last. It has no lock, so a lookup is quick and fork-safe.

    Args:
        capacity: How many values it keeps.
        is_too_much: Whether some values are too much even so. The newest always stays.
    """

    def __init__(
        self, capacity: float, is_too_much: Callable[[list[_T]], bool] = lambda values: False
    ) -> None:
        self._capacity, self._is_too_much = capacity, is_too_much
        self._slots: dict[Any, list[Any]] = {}  # [the time of its last use, the value]
        self._clock = itertools.count()

    def get(self, key: Hashable) -> _T | None:
        if (slot := self._slots.get(key)) is None:
            return None
        slot[0] = next(self._clock)
        return slot[1]

    def put(self, key: Hashable, value: _T) -> _T:
        self._slots[key] = [next(self._clock), value]
        slots = sorted(self._slots.copy().items(), key=lambda item: item[1][0])
        values = [slot[1] for _, slot in slots]
        for old, _ in slots[:-1]:
            if len(values) <= self._capacity and not self._is_too_much(values):
                break
            self._slots.pop(old, None)
            del values[0]
        return value

    def __iter__(self) -> Iterator[Any]:
        return iter(self._slots.copy())

    def clear(self) -> None:
        self._slots.clear()


@dataclass(slots=True)
class _Kind(Generic[_T]):
    """All that is known about one kind of call."""

    versions: list[tuple[_T, Guard | None]] = field(default_factory=list)
    calls: int = 1  # since it was last compiled
    patience: int = _PATIENCE
    waited: bool = False
    failure: str | None = None  # why it could not be compiled
    failed_under: Guard | None = None  # what that attempt read; None if the failure is final


@dataclass(slots=True)
class _Family:
    """Kinds of call that differ only in sizes."""

    sizes: int = 0  # that have come up
    attempts: int = 0
    price: int = _CALLS_TO_COMPILE  # of compiling one more, in eager calls


@dataclass(slots=True)
class _Waiting:
    """A kind of call that has not been compiled, as only its sizes are new."""

    family: _Family
    calls: int = 0


def price_of(graph: Subgraph) -> int:
    """How many eager calls take as long as compiling. No clock is asked, so that runs repeat."""
    ops = [node for node in graph.nodes if node.inputs]
    elements = sum(math.prod(node.shape) for node in ops)
    eager = len(ops) + elements / _ELEMENTS_A_CALL
    return max(int(_CALLS_TO_COMPILE * (len(ops) + _FIXED_OPS) / max(eager, 1)), _PATIENCE)


class CompileCache(Generic[_T]):
    """What has been compiled of one function. Each call asks `find`, and failing that `compile`.

    Args:
        mode: "auto", True to insist on compiling, or False never to compile.
        at_once: How many compilations need not wait.
        refusal: The message for when `mode` is True and compiling fails, with {} for the reason.
        fits: Whether one of a kind's versions suits a call's arguments.
        capacity: How many kinds are kept.
        graph_of: The graph of what was compiled, which tells what another size would cost.

    Attributes:
        reason: Why the last call that ran eagerly did.
    """

    def __init__(
        self,
        mode: bool | str,
        at_once: int,
        refusal: str,
        fits: Callable[[_T, Any], bool] = lambda compiled, arguments: True,
        capacity: float = _MOST_KINDS,
        graph_of: Callable[[_T], Subgraph] | None = None,
    ) -> None:
        self.mode, self._at_once, self._refusal, self._fits = mode, at_once, refusal, fits
        self.reason: str | None = None
        self._kinds = LRU[_Kind[_T]](capacity)
        self._retries = 0
        self._failing = False  # the last attempt failed
        self._reported: set[str | None] = {None, _RARE}
        self._graph_of, self._families = graph_of, LRU[_Family](_MOST_KINDS)
        self._waiting: dict[Hashable, _Waiting] = {}
        self._savings = 0  # compiled calls that have not yet paid for another size

    def find(self, key: Hashable, arguments: Any = None) -> _T | None:
        """What was compiled for this kind of call, if it still stands for the function."""
        if (kind := self._kinds.get(key)) is not None:
            kind.calls += 1
            for compiled, guard in kind.versions:
                if self._fits(compiled, arguments) and (guard is None or guard.holds()):
                    self._savings += 1
                    return compiled
        return None

    def compile(
        self,
        key: Hashable,
        build: Callable[[NewGuard], _T],
        arguments: Any = None,
        family: Callable[[], Hashable] | None = None,
    ) -> _T | None:
        """What `build` makes; None if this call is to run eagerly.

        If `build` traces, it does so under a guard from the function that it is given. The last
        such guard is the one that counts. `family` gives the key without its sizes.
        """
        if not self.mode:
            return None
        kind, relatives = self._kinds.get(key), None
        if kind is None and family is not None and self.mode is not True:
            waiting = self._waiting.get(key) or self._start_waiting(key, family())
            if not self._is_paid_for(waiting):
                return None
            self._waiting.pop(key, None)
            relatives = waiting.family
            relatives.attempts += 1
            self._at_once = max(self._at_once, relatives.attempts > _SIZES_AT_ONCE)
        kind = kind or self._kinds.put(key, _Kind())
        if kind.versions:  # one that fits is stale, or it would have been found
            kind.versions = [pair for pair in kind.versions if not self._fits(pair[0], arguments)]
        if not self._should_try(kind):
            return None
        guards: list[Guard | None] = [None]

        def new_guard(roots: dict[str, object]) -> Guard:
            guards.append(guard := Guard(roots))
            return guard

        try:
            compiled = build(new_guard)
        except Exception as error:
            self.reason = kind.failure = self._reason_for(error)
            kind.failed_under = guards[-1] if self._retries < _MOST_RETRIES else None
            self._failing = True
            return None
        kind.versions = [(compiled, guards[-1]), *kind.versions[: _MOST_EACH - 1]]
        self._failing = False
        if relatives and self._graph_of:
            relatives.price = price_of(self._graph_of(compiled))
        return compiled

    def alias(self, key: Hashable, other: Hashable) -> None:
        """Let `other` find what was compiled under `key`."""
        if (kind := self._kinds.get(key)) is not None:
            self._kinds.put(other, kind)

    def clear(self) -> None:
        self._kinds.clear()

    def new_reason(self) -> str | None:
        """`reason`, the first time. Ask after the eager call, when it is clear that it works."""
        if self.reason in self._reported:
            return None
        self._reported.add(self.reason)
        return self.reason

    def _start_waiting(self, key: Hashable, family: Hashable) -> _Waiting:
        if len(self._waiting) >= _MOST_COUNTED:
            self._waiting.clear()
        relatives = self._families.get(family) or self._families.put(family, _Family())
        relatives.sizes += 1
        return self._waiting.setdefault(key, _Waiting(relatives))

    def _is_paid_for(self, waiting: _Waiting) -> bool:
        """If so, it is charged. More sizes than are kept push each other out, so they cost more."""
        family = waiting.family
        is_steady = family.sizes <= _SIZES_AT_ONCE and (self._savings or waiting.calls)
        if not family.attempts or is_steady:
            return True
        waiting.calls += 1
        due = family.price * 2 ** (family.attempts // _MOST_KINDS) - waiting.calls
        if due <= self._savings:
            self._savings -= max(due, 0)
            return True
        if not self._failing:
            self.reason = _CHANGING if len(self._waiting) > _FEW_SIZES else _RARE
        return False

    def _should_try(self, kind: _Kind[_T]) -> bool:
        if kind.failure is not None:
            if kind.failed_under is None or kind.failed_under.holds():
                self.reason = kind.failure
                return False
            kind.failure = kind.failed_under = None
            self._retries += 1
        if self._at_once <= 0 and kind.calls <= kind.patience and self.mode is not True:
            kind.waited = True
            if not self._failing:
                self.reason = _CHANGING
            return False
        self._at_once -= 1
        kind.patience *= 2 if kind.waited else 1
        kind.calls, kind.waited = 0, False
        return True

    def _reason_for(self, error: Exception) -> str:
        """Any error will do under "auto", as the eager call shows whether it is a mistake."""
        refused = isinstance(error, CompileError)
        reason = str(error) if refused else f"tracing it raised {error!r}"
        if self.mode is not True:
            return reason
        if not refused and type(error).__module__ == CompileError.__module__:
            raise error  # one of ours, such as a `ShapeError`, which eager code would meet too
        raise CompileError(self._refusal.format(reason)) from error
