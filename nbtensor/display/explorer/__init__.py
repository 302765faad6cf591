"""The explorer: the picture of a computation graph, and stepping through it.

1. `read_graph` (snapshot.py) copies the nodes as items (items.py), nests them by scope and rolls up
   the loops (nesting.py), which gives a hierarchy of parts (hierarchy.py).
2. A `Picture` (picture.py) is one way to fold that hierarchy (folding.py). Its outline of boxes
   and links (outline.py) is laid out once (layout.py, routing.py).
3. For a `Cursor`, which is a place in the forward or backward pass (steps.py), the boxes get their
   content (content.py), and are painted (boxes.py, drawing.py) as a scene (scene.py).
4. An `Explorer` (explorer.py) chooses pictures, and writes them as text (text.py), as static HTML
   (page.py), or as answers for the browser.
5. A real model is first shown layer by layer (model/), from values computed again (replay.py).
"""

from nbtensor.display.explorer.explorer import Explorer, archive
from nbtensor.display.explorer.items import Name
from nbtensor.display.explorer.scene import png_file, svg_file
from nbtensor.display.explorer.snapshot import GraphSnapshot, read_graph
from nbtensor.display.explorer.text import graph_dot

__all__ = [
    "Explorer",
    "GraphSnapshot",
    "Name",
    "archive",
    "graph_dot",
    "png_file",
    "read_graph",
    "svg_file",
]
