"""The training dashboard: a `Board` is its small summary, and `render` draws one as HTML.

The live view and the saved picture are the same markup, so a panel is written once.
"""

from nbtensor.display.dashboard.board import Board, View
from nbtensor.display.dashboard.layout import pieces, render

__all__ = ["Board", "View", "pieces", "render"]
