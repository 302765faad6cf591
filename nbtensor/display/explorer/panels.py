"""The numbers inside a box: every one of a tiny array, and a few words about a larger one."""

import cmath

import numpy as np

from nbtensor.display import numbers, palette
from nbtensor.display.card.digits import DigitWriter
from nbtensor.display.card.overview import alarm_text
from nbtensor.display.card.sources import Array
from nbtensor.display.card.statistics import measure
from nbtensor.display.explorer.items import Quantity
from nbtensor.display.explorer.outline import Panel, PanelCell
from nbtensor.graph.node import TINY

_LONGEST_SIDE = 6
_WRAP = 4
_DEPTH = 0.22  # of the tint behind a number that has no neighbours to be compared with


def word_panel(text: str) -> Panel:
    return Panel(((PanelCell(text, palette.ZERO, muted=True),),), text)


FREED = word_panel("freed")
NOT_KEPT = word_panel("not kept")
NO_GRADIENT = word_panel(numbers.MISSING)
FAILED = Panel(((PanelCell("error", palette.ALARM_FILL, alarm=True),),), "error")


def alarm_panel(of: Panel) -> Panel:
    """One word for what is wrong in a panel."""
    word = "NaN" if "NaN" in of.text else "inf" if "inf" in of.text else of.text
    return Panel(((PanelCell(word, palette.ALARM_FILL, alarm=True),),), word)


def blank_panel(like: Panel) -> Panel:
    """A panel of the same layout that does not know its numbers yet."""
    dash = NO_GRADIENT.rows[0][0]
    return Panel(tuple((dash,) * len(row) for row in like.rows), dash.text)


def number_panel(
    quantity: Quantity, most_digits: int = TINY, *, is_gradient: bool, calm: bool = False
) -> Panel:
    """With `calm` an infinity is meant, as in a mask, and is not red."""
    colour = palette.GRADIENT if is_gradient else None
    if quantity.size == 0:
        return word_panel("empty")
    with np.errstate(all="ignore"):
        if quantity.size <= most_digits and quantity.array is not None:
            return _digits(quantity.array, colour, calm)
        return _summary_panel(quantity, colour, calm)


def amount_text(quantity: Quantity) -> str:
    """A contribution to a gradient: `+28`, or the norm of several numbers."""
    if quantity.size != 1 or quantity.array is None:
        return f"norm {numbers.number(quantity.norm)}"
    value = quantity.array.item()
    return ("+" if value >= 0 else "") + numbers.number(value)


def _digits(values: Array, colour: str | None, calm: bool) -> Panel:
    largest = measure(values).largest
    writer = DigitWriter(values, colour, largest)

    def cell(value: complex) -> PanelCell:
        text = writer.text(value)
        if not cmath.isfinite(value):
            return PanelCell(text, palette.ZERO if calm else palette.ALARM_FILL, alarm=not calm)
        size = abs(value) if isinstance(value, complex) else value
        if values.size > 1 or size == 0:
            return PanelCell(text, palette.tint(size, largest, colour), muted=size == 0)
        hue = colour or (palette.POSITIVE if size > 0 else palette.NEGATIVE)
        return PanelCell(text, palette.translucent(hue, _DEPTH))

    cells = [cell(value) for value in values.reshape(-1).tolist()]
    columns = values.shape[-1] if values.ndim else 1
    text = cells[0].text if len(cells) == 1 else _nested([c.text for c in cells], values.shape)
    if max(columns, len(cells) // columns) > _LONGEST_SIDE:
        columns = _WRAP
    return Panel(tuple(tuple(cells[i : i + columns]) for i in range(0, len(cells), columns)), text)


def _nested(texts: list[str], shape: tuple[int, ...]) -> str:
    for size in reversed(shape):
        texts = [f"[{' '.join(texts[i : i + size])}]" for i in range(0, len(texts), size)]
    return texts[0]


def _summary_panel(quantity: Quantity, colour: str | None, calm: bool) -> Panel:
    found = quantity.statistics
    if bad := alarm_text(found):
        cell = PanelCell(bad, palette.ZERO if calm else palette.ALARM_FILL, alarm=not calm)
    elif colour:
        norm = numbers.number(quantity.norm)
        cell = PanelCell(f"norm {norm}", palette.translucent(colour, _DEPTH))
    else:
        low, high = numbers.number(found.low), numbers.number(found.high)
        span = f"all {low}" if found.low == found.high else f"{low} … {high}"
        cell = PanelCell(span, palette.translucent(palette.POSITIVE, _DEPTH))
    return Panel(((cell,),), cell.text)
