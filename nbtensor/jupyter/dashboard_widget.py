"""The Python side of widgets/dashboard.js."""

import anywidget
import traitlets

from nbtensor.jupyter import assets


class DashboardWidget(anywidget.AnyWidget):
    """Shows `frame` where it is displayed, and in place of any static picture of class `host`.

    The frame is state and not a message, so a view that comes late still gets the latest one.
    """

    _esm = assets.module("dashboard.js")
    _css = assets.read("dashboard.css")

    host = traitlets.Unicode().tag(sync=True)
    frame = traitlets.Dict().tag(sync=True)
    text = traitlets.Unicode()

    def __repr__(self) -> str:
        return self.text  # the default holds an address, which differs on every run
