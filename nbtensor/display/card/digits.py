"""Values as grids of tinted digits, with their indices."""

import cmath
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.card.reading import all_whole, real
from nbtensor.display.card.sources import Array
from nbtensor.display.card.summary import is_long_vector

_WRAP = 10
_AXIS = f"font-size:10px;opacity:{palette.MUTED}"
_MASKED = f"border-radius:3px;padding:2px 7px;border:1px dashed {palette.BORDER}"
_BAD = f"border:2px solid {palette.ALARM};font-weight:bold;background:{palette.ALARM_FILL}"
_CHARACTER = 7.25  # the width of a digit, in pixels


class DigitWriter:
    """Writes and tints the values of one array alike, but for outliers beyond `largest`."""

    def __init__(self, values: Array, colour: str | None, largest: float, pad: int = 8) -> None:
        self.colour, self.largest, self.pad = colour, largest, pad
        values = values.compressed() if hasattr(values, "compressed") else values
        parts = np.abs(real(values))
        self.decimals = numbers.shared_decimals(float(parts[parts <= largest].max(initial=0)))
        if values.dtype.kind == "f" and self.decimals and all_whole(values):
            self.decimals = 0

    def text(self, value: complex) -> str:
        if isinstance(value, bool):
            return str(value)
        if isinstance(value, int):
            return numbers.integer(value)
        if isinstance(value, complex):
            imaginary = self.text(value.imag)
            sign = "" if imaginary.startswith(numbers.MINUS) else "+"
            return f"{self.text(value.real)}{sign}{imaginary}j"
        if abs(value) > self.largest:
            return numbers.exact(value)
        return numbers.fixed(value, self.decimals)

    def width(self, values: Array) -> float:
        """The pixels that each column of a grid of `values` takes, with its gap."""
        texts = [self.text(_python_number(v)) for v in values.flat if isinstance(v, np.generic)]
        return max(map(len, texts), default=1) * _CHARACTER + 2 * self.pad + 2

    def cell(self, element: object) -> str:
        if not isinstance(element, np.generic):
            return f'<span title="masked" style="{_MASKED}">{numbers.MISSING}</span>'
        value = _python_number(element)
        if not cmath.isfinite(value):
            look = f"padding:1px {self.pad - 2}px;{_BAD}"
        else:
            size = float(np.abs(np.complex128(value))) if isinstance(value, complex) else value
            tint = palette.tint(size, self.largest, self.colour)
            look = f"padding:3px {self.pad}px;background:{tint}"
            look += f";opacity:{palette.MUTED}" if value == 0 else ""
        return (
            f'<span title="{element!s}" style="border-radius:3px;{look}">{self.text(value)}</span>'
        )


def digits_html(values: Array, writer: DigitWriter) -> str:
    """A whole small array: one grid, a wrapped vector, or a grid for each slice."""
    if values.ndim == 0:
        return grid(values.reshape(1, 1), writer, None, None)
    if is_long_vector(values.shape):
        flat = values.reshape(-1)
        starts = range(0, flat.size, _WRAP)
        rows = [flat[start : start + _WRAP] for start in starts]
        return grid(rows, writer, starts, [f"+{i}" for i in range(_WRAP)])
    columns = range(values.shape[-1])
    if values.ndim == 1:
        return grid([values], writer, None, columns)
    if values.ndim == 2:
        return grid(values, writer, range(len(values)), columns)
    slices = [
        f'<div style="min-width:0"><div style="{html.MONO};{_AXIS}">'
        f"[{', '.join(map(str, index))}, :, :]</div>{digits_html(values[index], writer)}</div>"
        for index in itertools.product(*map(range, values.shape[:-2]))
    ]
    return html.row(*slices)


def grid(
    rows: Iterable[Array],
    writer: DigitWriter,
    row_labels: Sequence[object] | None,
    column_labels: Sequence[object] | None,
    *,
    fill: bool = False,
) -> str:
    """Rows of cells under `column_labels`, stretched if `fill`. The last row may be short."""
    parts, label_style = [], f"{_AXIS};padding:0 {writer.pad}px"
    if column_labels is not None:
        parts += ["<span></span>"] if row_labels is not None else []
        parts += [f'<span style="{label_style}">{label}</span>' for label in column_labels]
    for i, values in enumerate(rows):
        if row_labels is not None:
            parts.append(f'<span style="{_AXIS};padding:4px 3px 0">{row_labels[i]}</span>')
        parts += map(writer.cell, values)
    tracks = f"repeat({len(column_labels or [None])},1fr)"
    tracks = tracks if row_labels is None else f"auto {tracks}"
    display = "grid" if fill else "inline-grid"
    return (
        f'<div style="min-width:0;overflow-x:auto"><div style="display:{display};'
        f"vertical-align:top;grid-template-columns:{tracks};gap:2px;{html.MONO};"
        f'text-align:right;white-space:nowrap">{"".join(parts)}</div></div>'
    )


def _python_number(element: np.generic) -> complex:
    if isinstance(element, np.floating):  # `item` leaves a long double as it is
        return float(element)
    if isinstance(element, np.complexfloating):
        return complex(element)
    return bool(element) if isinstance(element, np.bool_) else int(element.item())
