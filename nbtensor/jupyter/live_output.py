"""A cell's output that moves and answers: a static picture, which a widget takes over.

The dashboard, the comparison and the playground each give it a function that draws them.
"""

import contextvars
import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeGuard

from nbtensor.display import guard, html
from nbtensor.display.dashboard import ViewOptions
from nbtensor.graph.locks import fork_safe
from nbtensor.jupyter import channel, front_end
from nbtensor.jupyter.shell import in_marimo, running_shell
from nbtensor.training.monitor.probes import FRAME_SECONDS

if TYPE_CHECKING:
    from nbtensor.jupyter.widgets import DashboardWidget

# Until a browser answers, the static picture may be all that anyone sees. After that it is only
# for saving, and replacing it would disturb a hand on a slider.
REFRESH_SECONDS, SAVING_SECONDS = 1.0, 10.0
_FIRST_SAVING_SECONDS = 2.0  # as the first picture is of no step at all
_REBUILD_SECONDS = 60.0  # where the output is the widget, which each new picture builds again
SILENCE_SECONDS = 4.0
_CALL_SECONDS = 2.0  # between tries to reach a page that has been loaded again, at first
KEPT_LIVE = 12  # outputs at rest; older ones go back to being pictures
_idle: deque["LiveOutput"] = deque()
_lasting: set["LiveOutput"] = set()  # that move after their cells' ends


class LiveOutput:
    """Any thread may call it. Hold `lock` while changing what `draw` reads.

    `act(do, value)` gets the messages that are not about the view, on the thread that brings them.
    """

    def __init__(
        self,
        text: str,
        draw: Callable[[ViewOptions], list[str]],
        act: Callable[[str, Any], None] | None = None,
        view: ViewOptions | None = None,
    ) -> None:
        self.text, self._draw, self._act = text, draw, act
        self.view = self._first_view = view or ViewOptions()
        self.lock = fork_safe(threading.RLock())
        self._name = f"nbt-host-{uuid.uuid4().hex}"
        self._display: Any = None
        self._cell: str | None = None
        self._hidden: DashboardWidget | None = None  # takes the picture over
        self._placed: DashboardWidget | None = None  # the user's to display
        self._inline: DashboardWidget | None = None  # the output, where none can be taken over
        self._active = self._answering = False
        self._timer: threading.Timer | None = None
        self._saving: threading.Timer | None = None
        self._opened_at = self._shown_at = self._refreshed_at = self._heard_at = -math.inf
        self._left_at: float | None = None  # when the page went away, if it has not come back
        self._called_at = -math.inf
        self._rescuing = False  # the page that shows the output is not the one that ran the cell
        self._in_marimo = in_marimo()  # which only a cell's own thread can tell
        self._copies = 0  # of the inline widget, on all pages
        self._cleared = False  # the last of them has gone

    # Showing

    def open(self, *, again: bool = False, lasting: bool = False) -> None:
        """Put the picture in the running cell, unless the user has taken the widget.

        With `again` it is put there anyway, and any earlier picture of it comes alive too.
        One that is `lasting` comes back if it is cleared, until `set_idle`.
        """
        with self.lock:
            self._active = True
            self._cell = channel.running_cell()
            if lasting and self._placed is None:
                _lasting.add(self)
            self.view = replace(self.view, heard=False)  # the kernel may be busy now
            if self._placed is not None and not again:
                self._placed.route = {**self._placed.route, "call": uuid.uuid4().hex}
            elif front_end.needs_widget():
                self._open_inline()
                if lasting and not in_marimo():
                    _watch_cells()
            else:
                from IPython.display import display

                self._display = display(self.picture(), raw=True, display_id=self._name)
                self._replace_hidden()
            self._opened_at = self._refreshed_at = time.monotonic()

    def show(self) -> None:
        """Send a frame: now, or as soon as the rate allows."""
        with self.lock:
            wait = self._shown_at + FRAME_SECONDS - time.monotonic()
            if wait <= 0:
                self._send()
            elif self._timer is None:
                self._timer = later(wait, self._send)

    def maintain(self) -> None:
        """What must be done now and then while it moves, whether or not there is a new frame."""
        now, view = time.monotonic(), self.view
        with self.lock:
            if not (view.heard or view.silent) and now - self._opened_at > SILENCE_SECONDS:
                self.view = replace(self.view, silent=True)
                self.show()
            if self._inline is not None:
                if now - max(self._refreshed_at, self._heard_at) >= _REBUILD_SECONDS:
                    self._refresh()
            elif self._left_at is not None and self._display is not None:
                # A new page cannot ask a busy kernel for its widgets, but it does take new ones.
                if now - self._called_at > _CALL_SECONDS + min((now - self._left_at) / 20, 30):
                    self._called_at = now
                    self._replace_hidden()
            else:
                is_first = self._refreshed_at == self._opened_at
                wait = _FIRST_SAVING_SECONDS if is_first else SAVING_SECONDS
                if now - max(self._refreshed_at, self._heard_at) >= (
                    wait if view.heard else REFRESH_SECONDS
                ):
                    self._refresh()

    @property
    def is_lost(self) -> bool:
        """marimo has dropped it with its cell's variables, and no other cell can show it."""
        is_closed = self._inline is not None and not self._inline.is_open
        return self._in_marimo and self in _lasting and is_closed

    def keep_picture(self) -> None:
        """Make the present state the picture that is saved, if that disturbs nobody."""
        with self.lock:
            if self._inline is None:
                self._refresh()

    def set_idle(self) -> None:
        """Show the present state, and make it the picture that is saved."""
        with self.lock:
            self._active = False
            _lasting.discard(self)
            if self._hidden is not None:
                self._hidden.lasting = False
            self.view = replace(self.view, silent=False)
            self._send()
            if self._inline is not None and self._answering:
                self.changed()  # do not build the widget again under the hand that is using it
            else:
                self._refresh()
        if (self._hidden or self._inline) and self not in _idle:
            _idle.append(self)
        while len(_idle) > KEPT_LIVE:
            _idle.popleft()._retire()

    def set_active(self) -> None:
        """It is about to move again."""
        self._active = True

    def changed(self) -> None:
        """What is drawn has changed. If it is at rest, the saved picture follows in a moment."""
        with self.lock:
            if self._saving is not None:
                self._saving.cancel()
            wait = REFRESH_SECONDS if self._inline is None else SAVING_SECONDS
            self._saving = None if self._active else later(wait, self._refresh)

    def picture(self) -> dict[str, str]:
        """The static picture. It never shows a passing zoom or replay."""
        with self.lock:
            view = replace(self._first_view, silent=self.view.silent, moved=self.view.moved)
            markup = "".join(self._pieces(view))
        return {"text/plain": self.text, "text/html": f'<div class="{self._name}">{markup}</div>'}

    def widget(self, *, instead: bool) -> "DashboardWidget":
        """An ordinary widget, which may be shown `instead` of the cell's own picture."""
        with self.lock:
            if self._placed is None or not self._placed.is_open:
                self._placed = self._new_widget(host="")
                if instead and self._display is not None:
                    empty = {"text/plain": self.text, "text/html": "<div></div>"}
                    self._display.update(empty, raw=True)
                    self._display = None  # closing a widget as it loads is an error, so it waits
            return self._placed

    def inline(self) -> "DashboardWidget":
        """The widget that is the cell's output, in the front ends that need one."""
        with self.lock:
            if self._inline is None or not self._inline.is_open:
                self._inline = self._new_widget(host="")
            return self._inline

    # Listening

    def receive(self, message: object) -> None:
        if isinstance(message, dict) and isinstance(do := message.get("do"), str):
            self._answering = True
            guard.attempt("the answer to a control", lambda: self._handle(do, message.get("value")))
            self._answering = False

    def _handle(self, do: str, value: Any) -> None:
        now = self._heard_at = time.monotonic()
        with self.lock:
            view = self.view
            if do == "hello":
                self.view, self._left_at = replace(view, heard=True, silent=False), None
                self._rescue()
            elif do == "goodbye" and self._inline is None:
                self.view, self._rescuing = replace(view, heard=self._placed is not None), True
                self._opened_at = math.inf  # its silence says nothing about the next page
                self._left_at, self._called_at = now if self._active else None, now
                self._rescue()
            elif do == "moved" and isinstance(value, str):
                self.view, self._cell, self._rescuing = replace(view, moved=True), value, True
                self._rescue()
            elif do == "touch":  # it only puts the next refresh off
                return
            elif do in ("shown", "gone"):
                self._copies += 1 if do == "shown" else -1
                self._cleared = self._copies <= 0
                return
            elif do == "log" and isinstance(value, bool):
                self.view = replace(view, log=value)
            elif do == "smoothing" and is_number(value) and 0 <= value <= 1:
                self.view = replace(view, smoothing=value)
            elif do == "zoom":
                self.view = replace(view, zoom=_step_range(value))
        if self._act is not None:
            self._act(do, value)
        self.show()

    # The parts

    def _pieces(self, view: ViewOptions) -> list[str]:
        return guard.attempt("the dashboard", lambda: self._draw(view)) or [html.escape(self.text)]

    def _send(self) -> None:
        with self.lock:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._shown_at = None, time.monotonic()
            hidden = None if self._display is None else self._hidden
            widgets = [widget for widget in (hidden, self._inline, self._placed) if widget]
            widgets = [widget for widget in widgets if widget.is_open]
            if widgets and (self._left_at is None or not self._active or self._placed):
                pieces = self._pieces(replace(self.view, live=True))
                for widget in widgets:
                    widget.show(pieces)

    def _open_inline(self) -> None:
        widget = self.inline()
        widget.route = {**widget.route, "call": uuid.uuid4().hex}
        if in_marimo():  # it has no picture to save, as its notebooks are code alone
            return front_end.append_in_marimo(widget)
        from IPython.display import display

        data, metadata = front_end.with_widget(self.picture(), widget)
        self._display = display(data, metadata=metadata, raw=True, display_id=self._name)

    def _show_if_cleared(self) -> None:
        """Show the inline widget in the cell that is starting, if that held it or it has gone.

        A picture needs none of this, as widgets/dashboard/output.js puts it back at once.
        """
        with self.lock:
            cell = channel.running_cell()
            if self not in _lasting or self._inline is None:
                return
            if self._cleared or (cell is not None and cell == self._cell):
                self.view, self._cell, self._cleared = replace(self.view, moved=True), cell, False
                self._open_inline()
                self._send()

    def _refresh(self) -> None:
        self._refreshed_at = time.monotonic()
        if self._display is not None and self._inline is not None:
            data, metadata = front_end.with_widget(self.picture(), self._inline)
            self._display.update(data, metadata=metadata, raw=True)
        elif self._display is not None:
            self._display.update(self.picture(), raw=True)
            self._rescue()

    def _rescue(self) -> None:
        if self._hidden is not None:
            self._hidden.rescue = self._rescue_state()

    def _rescue_state(self) -> dict[str, Any]:
        """A page hears of updates only to the outputs that it saw arrive. Others go this way."""
        if not self._rescuing or self._display is None:
            return {}
        return {"cell": self._cell, "data": self.picture(), "add": self._left_at is not None}

    def _new_widget(self, **traits: Any) -> "DashboardWidget":
        from nbtensor.jupyter.widgets import DashboardWidget

        pieces = self._pieces(replace(self.view, live=True))
        route = channel.listen(self._name, self)
        widget = DashboardWidget(pieces, route=route, text=self.text, **traits)
        widget.listener = self.receive
        return widget

    def _replace_hidden(self) -> None:
        self._close_hidden()
        place = {"host": self._name, "cell": self._cell or "", "lasting": self in _lasting}
        self._hidden = guard.attempt(
            "the live dashboard", lambda: self._new_widget(rescue=self._rescue_state(), **place)
        )

    def _close_hidden(self) -> None:
        hidden, self._hidden = self._hidden, None
        if hidden is not None:
            hidden.discard()

    def _retire(self) -> None:
        if not self._active:
            self._close_hidden()
            inline, self._inline = self._inline, None
            if inline is not None:
                inline.retire(lambda: self.picture()["text/html"])


def _watch_cells() -> None:
    events = running_shell().events
    if _bring_back not in events.callbacks["pre_run_cell"]:
        events.register("pre_run_cell", _bring_back)


def _bring_back(_: object) -> None:
    for output in list(_lasting):
        guard.attempt("an earlier run", output._show_if_cleared)


def later(seconds: float, call: Callable[[], None]) -> threading.Timer:
    # The context tells the kernel which cell the output belongs to.
    timer = threading.Timer(seconds, contextvars.copy_context().run, [call])
    timer.daemon = True
    timer.start()
    return timer


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def is_pair(value: object) -> TypeGuard[list[float]]:
    return isinstance(value, list) and len(value) == 2 and all(map(is_number, value))


def _step_range(value: object) -> tuple[int, int] | None:
    """Whole steps round a pair of numbers."""
    if not is_pair(value):
        return None
    first = min(max(math.floor(min(value)), 0), 10**15)
    return first, min(max(math.ceil(max(value)), first + 2), 10**15 + 2)
