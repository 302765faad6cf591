"""The Python side of widgets/inspector.js."""

import traitlets

from nbtensor.jupyter import assets
from nbtensor.jupyter.view_widget import ViewWidget


class InspectorWidget(ViewWidget):
    _esm = assets.module("inspector.js")
    _css = assets.read("inspector.css")

    picture = traitlets.Unicode().tag(sync=True)  # shown until the kernel first answers
    survey = traitlets.Dict().tag(sync=True)
    names = traitlets.List(traitlets.Unicode()).tag(sync=True)
