"""The training dashboard: a `DashboardState` is its small summary, and `pieces` draws one as HTML.

The live view and the saved picture are the same markup, so a panel is written once.
"""

from nbtensor.display.dashboard.page import pieces
from nbtensor.display.dashboard.state import DashboardState, ViewOptions

__all__ = ["DashboardState", "ViewOptions", "pieces"]
