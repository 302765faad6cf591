"""The picture of a computation graph, and the explorer that steps through it.

`read_graph` copies nodes into a `Survey`: items (items.py) in a tree of parts, with loops rolled up
(tree.py, loops.py). A `Picture` is one way to fold that tree, laid out once and then painted at
any moment of a pass (moments.py, faces.py). An `Explorer` chooses pictures, and writes them as
text, as static HTML, or as answers for the browser.
"""

from nbtensor.display.explorer.explorer import Explorer, archive
from nbtensor.display.explorer.items import Name
from nbtensor.display.explorer.scene import png_file, svg_file
from nbtensor.display.explorer.snapshot import Survey, read_graph
from nbtensor.display.explorer.text import graph_dot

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
