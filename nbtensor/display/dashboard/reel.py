"""What was seen at some steps of a run: a bounded, evenly spaced choice, and the latest."""

from typing import Generic, TypeVar

T = TypeVar("T")

FRAMES = 24  # in a run that reaches its planned end; up to twice as many in any other


class Snapshots(Generic[T]):
    """Keeps the first item in each stretch of steps, and doubles the stretches when it is full."""

    def __init__(self, total: int | None = None) -> None:
        self.total = total
        self._gap = total / FRAMES / 1024 if total else 1.0
        self.items: list[tuple[int, T]] = []  # (step, item)
        self.version = 0

    def add(self, step: int, item: T) -> None:
        earlier = [pair for pair in self.items if pair[0] < step]
        if step == self.total:
            self._gap = max(self._gap, step / FRAMES)
        while len(earlier := self._thinned(earlier)) > 2 * FRAMES:
            self._gap *= 2
        self.items = [*earlier, (step, item)]
        self.version += 1

    def index(self, step: int | None) -> int:
        """Which item is nearest to `step`. None asks for the latest."""
        if step is None:
            return len(self.items) - 1
        return min(range(len(self.items)), key=lambda i: abs(self.items[i][0] - step))

    def _thinned(self, items: list[tuple[int, T]]) -> list[tuple[int, T]]:
        first: dict[int, tuple[int, T]] = {}
        for pair in items:
            first.setdefault(int(pair[0] / self._gap + 1e-9), pair)
        return list(first.values())
