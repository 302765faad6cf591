"""The Python side of widgets/explorer.js."""

import traitlets

from nbtensor.jupyter import assets
from nbtensor.jupyter.view_widget import ViewWidget


class GraphWidget(ViewWidget):
    _esm = assets.module("explorer.js")
    _css = assets.read("explorer.css")

    opening = traitlets.Dict().tag(sync=True)  # the first view, so that it needs no idle kernel
