"""A board as one line on a terminal."""

import sys
import threading

from nbtensor.display import numbers
from nbtensor.display.dashboard.board import Board, reading
from nbtensor.graph.locks import fork_safe


class ProgressBar:
    """Shows the steps, the speed, the time left and the latest values, on standard error."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self.lock = fork_safe(threading.RLock())

    def open(self) -> None:
        from tqdm import tqdm

        self._bar = tqdm(
            desc="Training",
            total=self._board.total_steps,
            initial=self._board.steps,
            unit=" steps",
            file=sys.stderr,
            dynamic_ncols=True,
            mininterval=0,  # the caller sets the rate
            miniters=0,
        )

    def show(self) -> None:
        board = self._board
        words = [f"{name}={reading(name, s)}" for name, s in board.series.items() if s.count]
        if board.status not in ("running", "finished"):
            words.insert(0, board.status)
        self._bar.set_postfix_str(", ".join(words).replace(numbers.MINUS, "-"), refresh=False)
        self._bar.update(board.steps - self._bar.n)

    def tend(self) -> None:
        pass

    def close(self) -> None:
        self.show()
        self._bar.close()
