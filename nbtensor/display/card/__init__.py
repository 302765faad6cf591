"""The card of an array: `summarise` reads it once, and `card_html` draws what was found."""

from nbtensor.display.card.page import Card, card_html
from nbtensor.display.card.subjects import Subject, subject_of
from nbtensor.display.card.summary import is_numeric, summarise

__all__ = ["Card", "Subject", "card_html", "is_numeric", "subject_of", "summarise"]
