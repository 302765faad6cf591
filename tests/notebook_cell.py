"""A stand-in for a notebook's cell, and for the browser that shows its dashboards."""

import json
import threading
from collections import deque
from types import SimpleNamespace

import IPython
import IPython.display
from display.markup import Markup

from nbtensor.display import guard
from nbtensor.jupyter import live_output
from nbtensor.jupyter.widgets import PIECES, DashboardWidget


def frame_of(widget):
    """The HTML that the browser would show."""
    return "".join(getattr(widget, f"piece{number}") for number in range(PIECES))


class Cell:
    """Records the displays, their updates, the widgets and their frames."""

    def __init__(self, monkeypatch):
        self.displays, self.pictures, self.widgets, self.frames = [], [], [], []
        self.namespace, self.changed = {}, threading.Condition()
        make, show = DashboardWidget.__init__, DashboardWidget.show

        def display(bundle, raw, display_id):
            self.displays.append(bundle)
            self.pictures.append(bundle)
            return SimpleNamespace(update=lambda bundle, raw: self.pictures.append(bundle))

        def made(widget, *args, **traits):
            make(widget, *args, **traits)
            self.widgets.append(widget)

        def shown(widget, pieces):
            show(widget, pieces)
            json.dumps(widget.get_state(), allow_nan=False)
            with self.changed:
                if widget in self.widgets:
                    self.frames.append(frame_of(widget))
                self.changed.notify_all()

        shell = SimpleNamespace(kernel=None, user_ns=self.namespace)
        monkeypatch.setattr(IPython, "get_ipython", lambda: shell)
        monkeypatch.setattr(IPython.display, "display", display)
        monkeypatch.setattr(DashboardWidget, "__init__", made)
        monkeypatch.setattr(DashboardWidget, "show", shown)
        monkeypatch.setattr(guard, "_reported", set())
        monkeypatch.setattr(live_output, "_idle", deque())

    @property
    def saved(self):
        return Markup(self.pictures[-1]["text/html"])

    def press(self, do, value=None):
        """Send what the browser sends, to the latest widget."""
        self.widgets[-1]._handle_custom_msg({"do": do, "value": value}, [])

    def shows(self, text):
        """Wait for a frame with these words, and return it."""
        with self.changed:
            found = self.changed.wait_for(lambda: self.frames and text in self._live.text, 60)
            assert found, f"{text!r} is not in {self._live.text!r}"
            return self._live

    @property
    def _live(self):
        return Markup(self.frames[-1])
