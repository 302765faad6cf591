"""The explorer's view of a real model, layer by layer: an outline, a canvas and details.

`layers.py` nests the operations by module, and `reading.py` gives the numbers of one sample from
the replay. It asks `batch.py` what the axes mean, which follows them through the operations
(`following.py`). `canvas.py`, `details.py` and `outcome.py` draw them, `view.py` answers the
browser, and `export.py` writes files.
"""

from nbtensor.display.explorer.model.view import ModelView, frame_html

__all__ = ["ModelView", "frame_html"]
