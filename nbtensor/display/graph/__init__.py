"""The picture of a computation graph, and the explorer that steps through it.

`read_graph` copies nodes into a `Survey`: items (items.py) in a tree of parts, with loops rolled up
(tree.py, loops.py). A `Picture` is one way to fold that tree, laid out once and then painted at
any moment of a pass (moments.py, faces.py). An `Explorer` chooses pictures, and writes them as
text, as static HTML, or as answers for the browser.
"""

from nbtensor.display.graph.archive import archive
from nbtensor.display.graph.dot import graph_dot
from nbtensor.display.graph.explorer import Explorer
from nbtensor.display.graph.items import Name
from nbtensor.display.graph.raster import png_file
from nbtensor.display.graph.scene import svg_file
from nbtensor.display.graph.survey import Survey, read_graph

__all__ = [
    "Explorer",
    "Name",
    "Survey",
    "archive",
    "graph_dot",
    "png_file",
    "read_graph",
    "svg_file",
]
