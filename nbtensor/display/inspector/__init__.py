"""What the inspector shows: its static picture, its opening state, and its tiles."""

from nbtensor.display.inspector.page import Inspection, inspect_arrays, panes_of
from nbtensor.display.inspector.tiles import answer

__all__ = ["Inspection", "answer", "inspect_arrays", "panes_of"]
