"""Noticing a training loop in which `backward()` overwrites gradients that were meant to add up.

A gradient is unused from its backward pass until any `.grad` is read or any optimiser steps. So a
GAN may overwrite what the generator's loss left on the discriminator.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any
from weakref import ref

from nbtensor.core.storage import Storage
from nbtensor.graph.errors import GradientError, refusal

Key = ref[Storage]  # weak, so that no model is kept alive

_MOST_STEPS = 3  # in a row; fewer happen to anyone who runs a notebook's cells by hand


class UnusedGradients:
    """It is told of each backward pass, each read of a gradient and each step."""

    __slots__ = ("_lost", "_streaks", "_unused")

    def __init__(self) -> None:
        self._unused: set[Key] = set()
        self._lost: set[Key] = set()  # overwritten while unused, since their last step
        self._streaks: dict[Key, int] = {}  # how many steps in a row came after such a loss

    def overwritten(self, keys: Collection[Key]) -> None:
        """A backward pass has replaced these gradients."""
        if self._unused:
            self._lost.update(self._unused.intersection(keys))
            self._lost = {key for key in self._lost if key() is not None}
        self._unused.update(keys)

    def added(self, keys: Collection[Key]) -> None:
        """A backward pass has added to these gradients."""
        self._unused.update(keys)

    def cleared(self, keys: Collection[Key]) -> None:
        """These gradients were thrown away on purpose."""
        self._unused.difference_update(keys)
        self._lost.difference_update(keys)

    def read(self, keys: Collection[Key] = ()) -> None:
        """A `.grad` was read. Which one does not matter."""
        self._unused.clear()

    def stepping(self, keys: Iterable[Key]) -> None:
        """An optimiser of these parameters is about to step. Raises if it must not."""
        self._unused.clear()
        if not (self._lost or self._streaks):
            return
        own, before = set(keys), self._streaks
        lost = self._lost & own
        self._lost -= lost
        self._streaks = {k: n for k, n in before.items() if k not in own and k() is not None}
        self._streaks |= {key: before.get(key, 0) + 1 for key in lost}
        if count := sum(self._streaks[key] >= _MOST_STEPS for key in lost):
            raise GradientError(
                f"step(): before each of the last {_MOST_STEPS} steps, backward() overwrote a "
                f"gradient that nothing had used, on {count} of {len(own)} parameters. This step "
                "was not taken. To add the passes up, call backward(accumulate=True), or "
                "zero_grad() before the first. To keep only the last, call zero_grad() before it."
            )

    def may_refuse(self, keys: Iterable[Key]) -> bool:
        """Whether the next step of these parameters can raise."""
        streaks = self._streaks
        return bool(streaks) and any(streaks.get(key, 0) >= _MOST_STEPS - 1 for key in keys)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.gradients = UnusedGradients()


UNUSED = _PerThread()


class TracedUses:
    """What traced code did with gradients, for each call of the compiled code to repeat.

    `outside` gives the real storage that a traced one stands for, if there is one.
    """

    def __init__(self, outside: Callable[[Any], Storage | None]) -> None:
        self._outside, self._alone = outside, UnusedGradients()
        self.events: list[tuple[Callable[[UnusedGradients, Any], None], frozenset[Key]]] = []
        self.stepped: set[Key] = set()

    def overwritten(self, keys: Collection[Key]) -> None:
        self._note(UnusedGradients.overwritten, self._real(keys))

    def added(self, keys: Collection[Key]) -> None:
        self._note(UnusedGradients.added, self._real(keys))

    def cleared(self, keys: Collection[Key]) -> None:
        self._note(UnusedGradients.cleared, self._real(keys))

    def read(self) -> None:
        if not self.events or self.events[-1][0] is not UnusedGradients.read:
            self._note(UnusedGradients.read, frozenset())

    def stepping(self, keys: Iterable[Key]) -> None:
        real = self._real(keys)
        if not self._alone._lost.isdisjoint(real):  # a compiled loop could not count its steps
            raise refusal(
                "it overwrites a gradient that nothing has used; backward(accumulate=True) adds"
            )
        self.stepped |= real
        self._note(UnusedGradients.stepping, real)

    def repeat(self, swaps: Mapping[Key, Key] | None) -> None:
        """Tell this thread's record. `swaps` gives the storages of this call's arguments."""
        unused = UNUSED.gradients
        for tell, keys in self.events:
            tell(unused, [swaps.get(key, key) for key in keys] if swaps else keys)

    def _real(self, keys: Iterable[Key]) -> frozenset[Key]:
        return frozenset(
            ref(storage) for key in keys if (storage := self._outside(key())) is not None
        )

    def _note(self, tell: Callable[[UnusedGradients, Any], None], keys: frozenset[Key]) -> None:
        tell(self._alone, keys)
        self.events.append((tell, keys))
