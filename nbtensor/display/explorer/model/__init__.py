"""The explorer's view of a real model, layer by layer: an outline, a canvas and details.

`layers.py` nests the operations by module, and `reading.py` gives the numbers of one sample from
the replay. `canvas.py` and `details.py` draw them, and `view.py` answers the browser.
"""

from nbtensor.display.explorer.model.view import ModelView, frame_html

__all__ = ["ModelView", "frame_html"]
