"""The Python side of widgets/explorer.js."""

import anywidget
import traitlets

from nbtensor.jupyter import assets


class GraphWidget(anywidget.AnyWidget):
    """An explorer where it is displayed, and in place of any static picture of class `host`."""

    _esm = assets.module("explorer.js")
    _css = assets.read("explorer.css")

    host = traitlets.Unicode().tag(sync=True)
    opening = traitlets.Dict().tag(sync=True)  # the first view, so that it needs no idle kernel
    text = traitlets.Unicode()

    def __repr__(self) -> str:
        return self.text  # the default holds an address, which differs on every run
