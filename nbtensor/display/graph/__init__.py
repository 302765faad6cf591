"""The picture of a computation graph.

`read_graph` turns nodes into an `Outline`, which says what to show and holds only text. `draw` lays
an outline out as a `Scene`, which says where. The rest write those two as HTML, SVG, DOT or text.
"""

from nbtensor.display.graph.dot import graph_dot
from nbtensor.display.graph.drawing import draw
from nbtensor.display.graph.outline import Outline
from nbtensor.display.graph.page import graph_html
from nbtensor.display.graph.reading import read_graph
from nbtensor.display.graph.scene import Scene
from nbtensor.display.graph.structure import Name
from nbtensor.display.graph.text import graph_text

__all__ = [
    "Name",
    "Outline",
    "Scene",
    "draw",
    "graph_dot",
    "graph_html",
    "graph_text",
    "read_graph",
]
