"""The Python side of widgets/inspector.js."""

import anywidget
import traitlets

from nbtensor.jupyter import assets


class InspectorWidget(anywidget.AnyWidget):
    """An inspector where it is displayed, and in place of any static picture of class `host`."""

    _esm = assets.module("inspector.js")
    _css = assets.read("inspector.css")

    host = traitlets.Unicode().tag(sync=True)
    picture = traitlets.Unicode().tag(sync=True)  # shown until the kernel first answers
    survey = traitlets.Dict().tag(sync=True)
    names = traitlets.List(traitlets.Unicode()).tag(sync=True)
    text = traitlets.Unicode()

    def __repr__(self) -> str:
        return self.text  # the default holds an address, which differs on every run
