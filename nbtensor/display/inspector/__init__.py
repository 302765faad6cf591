"""What the inspector shows: its static picture, its opening state, and its tiles."""

from nbtensor.display.inspector.page import Survey, panes_of, survey
from nbtensor.display.inspector.tiles import answer

__all__ = ["Survey", "answer", "panes_of", "survey"]
