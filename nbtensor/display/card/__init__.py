"""The card of an array: `summarise` reads it once, and `card_html` draws what was found."""

from nbtensor.display.card.layout import Card, card_html
from nbtensor.display.card.summary import is_numeric, summarise

__all__ = ["Card", "card_html", "is_numeric", "summarise"]
