"""The numbers inside a box: every one of a tiny array, and a few words about a larger one."""

import cmath
import math

import numpy as np

from nbtensor.display import numbers, palette
from nbtensor.display.card.digits import Writer
from nbtensor.display.card.overview import alarm_text
from nbtensor.display.card.reading import Array, sample
from nbtensor.display.card.statistics import measure
from nbtensor.display.graph.outline import Cell, Panel
from nbtensor.graph.devices import CPU, move

READ_LIMIT = 1_000_000  # a larger array is sampled

_LONGEST_SIDE = 6
_WRAP = 4
_DEPTH = 0.22  # of the tint behind a number that has no neighbours to be compared with


def words(text: str) -> Panel:
    return Panel(((Cell(text, palette.ZERO, muted=True),),), text)


FREED = words("freed")
NO_GRADIENT = words(numbers.MISSING)


def panel(array: Array, most_digits: int, *, is_gradient: bool) -> Panel:
    colour = palette.GRADIENT if is_gradient else None
    if array.size == 0:
        return words("empty")
    with np.errstate(all="ignore"):
        if array.size <= most_digits:
            return _digits(np.asarray(move(array, CPU)), colour)
        return _digest(array, colour)


def _digits(values: Array, colour: str | None) -> Panel:
    largest = measure(values).largest
    writer = Writer(values, colour, largest)

    def cell(value: complex) -> Cell:
        text = writer.text(value)
        if not cmath.isfinite(value):
            return Cell(text, palette.ALARM_FILL, alarm=True)
        size = abs(value) if isinstance(value, complex) else value
        if values.size > 1 or size == 0:
            return Cell(text, palette.tint(size, largest, colour), muted=size == 0)
        hue = colour or (palette.POSITIVE if size > 0 else palette.NEGATIVE)
        return Cell(text, palette.translucent(hue, _DEPTH))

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


def _digest(array: Array, colour: str | None) -> Panel:
    found = measure(move(sample(array, READ_LIMIT)[0], CPU))
    remark = " (sampled)" if found.size < array.size else ""
    if alarm := alarm_text(found):
        cell = Cell(alarm + remark, palette.ALARM_FILL, alarm=True)
    elif colour:
        norm = numbers.number(found.norm * math.sqrt(array.size / found.size))
        cell = Cell(f"norm {norm}{remark}", palette.translucent(colour, _DEPTH))
    else:
        low, high = numbers.number(found.low), numbers.number(found.high)
        span = f"all {low}" if found.low == found.high else f"{low} … {high}"
        cell = Cell(span + remark, palette.translucent(palette.POSITIVE, _DEPTH))
    return Panel(((cell,),), cell.text)
