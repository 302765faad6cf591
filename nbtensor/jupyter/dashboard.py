"""A board as a cell's output, and what its controls do."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbtensor.display.dashboard import Board, View, pieces
from nbtensor.jupyter.stage import Stage, is_number

Steer = Callable[[str, float | None], None]


class Dashboard:
    """Shows a board in a notebook, and passes what is asked of the run to `steer`."""

    def __init__(self, board: Board, view: View | None = None) -> None:
        self._board = board
        self.stage = Stage(board.text(), lambda view: pieces(board, view), self._act, view)
        self.lock = self.stage.lock
        self.steer: Steer | None = None

    def open(self) -> None:
        self.stage.text = self._board.text()
        self.stage.open()

    def show(self) -> None:
        self.stage.show()

    def tend(self) -> None:
        self.stage.tend()

    def close(self) -> None:
        self.steer = None
        self.stage.rest()

    def _act(self, do: str, value: Any) -> None:
        if do == "replay":
            with self.lock:
                items = self._board.shots.items
                earlier = is_number(value) and 0 <= value < len(items) - 1
                step = items[int(value)][0] if earlier else None
                self.stage.view = replace(self.stage.view, replay=step)
        elif (steer := self.steer) is not None:
            if do in ("pause", "resume", "step", "stop"):
                steer(do, None)
            elif do in ("lr", "pace") and is_number(value) and value >= 0:
                steer(do, float(value))
