"""What the inspector shows: its static picture, its opening state, and its tiles."""

from nbtensor.display.inspector.answers import answer
from nbtensor.display.inspector.survey import Survey, panes_of, survey

__all__ = ["Survey", "answer", "panes_of", "survey"]
