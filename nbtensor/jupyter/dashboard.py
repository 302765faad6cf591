"""The dashboard as a cell's output: a static picture, which a widget takes over while it runs."""

import time
import uuid
from collections import deque
from typing import TYPE_CHECKING, Any

from nbtensor.display import guard, html
from nbtensor.display.dashboard import Board, render

if TYPE_CHECKING:
    from nbtensor.jupyter.dashboard_widget import DashboardWidget

# A busy kernel cannot hear whether the widget took over, so the picture is always refreshed.
REFRESH_SECONDS = 1.0
# A finished widget may not have reached the browser yet, so it is closed only by later ones.
_KEPT_OPEN = 4
_finished: deque["DashboardWidget"] = deque()


class Dashboard:
    """Shows a board in a notebook, as often as it is asked to."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._text = board.text()
        self._host = f"nbt-host-{uuid.uuid4().hex}"
        self._display: Any = None
        self._refreshed_at = 0.0
        self._hidden: DashboardWidget | None = None  # takes the picture over
        self._placed: DashboardWidget | None = None  # the user's to display

    def open(self) -> None:
        from IPython.display import display

        if self._placed is None:
            frame = self._frame()
            self._display = display(self._picture(frame), raw=True, display_id=True)
            self._refreshed_at = time.monotonic()
            self._hidden = guard.attempt("the live dashboard", lambda: self._new_widget(frame))

    def show(self) -> None:
        frame = self._frame()
        for widget in (self._hidden, self._placed):
            if widget is not None:
                widget.frame = frame
        if time.monotonic() - self._refreshed_at >= REFRESH_SECONDS or frame["final"]:
            self._refresh(self._picture(frame))

    def close(self) -> None:
        self.show()
        self._retire_hidden()

    def widget(self) -> "DashboardWidget":
        """An ordinary widget. Until the run has ended, it replaces the cell's own picture."""
        if self._placed is None:
            self._placed = self._new_widget(self._frame(), takes_over=False)
            if self._board.status == "running":
                self._refresh({"text/plain": self._text, "text/html": "<div></div>"})
                self._display = None
                if self._hidden is not None:
                    self._hidden.frame = {"html": "", "final": True}
                self._retire_hidden()
        return self._placed

    def _frame(self) -> dict[str, Any]:
        markup = guard.attempt("the dashboard", lambda: render(self._board))
        return {"html": markup or html.escape(self._text), "final": self._board.status != "running"}

    def _picture(self, frame: dict[str, Any]) -> dict[str, str]:
        # The final picture has no host, so that no late frame can ever cover it.
        markup = frame["html"]
        if not frame["final"]:
            markup = f'<div class="{self._host}">{markup}</div>'
        return {"text/plain": self._text, "text/html": markup}

    def _refresh(self, bundle: dict[str, str]) -> None:
        if self._display is not None:
            self._display.update(bundle, raw=True)
            self._refreshed_at = time.monotonic()

    def _new_widget(self, frame: dict[str, Any], *, takes_over: bool = True) -> "DashboardWidget":
        from nbtensor.jupyter.dashboard_widget import DashboardWidget

        return DashboardWidget(host=self._host if takes_over else "", frame=frame, text=self._text)

    def _retire_hidden(self) -> None:
        if self._hidden is not None:
            _finished.append(self._hidden)
            self._hidden = None
        while len(_finished) > _KEPT_OPEN:
            _finished.popleft().close()
