"""An array whose rows or columns have names, as a table of its first slice."""

from collections.abc import Sequence

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.card.digits import DigitWriter
from nbtensor.display.card.sources import ArraySource

_MOST = 16  # rows, and columns
_LONGEST = 12  # letters of a label


def labelled_html(source: ArraySource, labels: Sequence[Sequence[str] | None]) -> str:
    """Nothing if the last two axes have no labels."""
    if not any(labels[-2:]) or not source.size or source.kind == "c":
        return ""
    first = (0,) * (source.ndim - 2)
    with source.working():
        part = np.asarray(source[(*first, *[slice(_MOST)] * (source.ndim - len(first)))].fetch())
    grid = np.atleast_2d(part)
    largest = float(np.abs(grid[np.isfinite(grid)].astype(np.float64)).max(initial=0))
    writer = DigitWriter(grid, None, largest)

    def names(axis: int) -> list[str]:
        given = labels[axis] or [str(i) for i in range(part.shape[axis])]
        return [x if len(x) <= _LONGEST else f"{x[: _LONGEST - 1]}…" for x in given[:_MOST]]

    def cell(text: str, fill: str = "transparent") -> str:
        look = f"padding:2px 6px;text-align:right;white-space:pre;background:{fill}"
        return f'<td style="{look}">{html.escape(text)}</td>'

    def digits(x: float) -> str:
        return cell(
            writer.text(x), palette.tint(x, largest) if np.isfinite(x) else palette.ALARM_FILL
        )

    rows = [cell("") + "".join(map(cell, names(-1)))]
    for name, row in zip(names(-2) if part.ndim == 2 else [""], grid.tolist(), strict=True):
        rows.append(cell(name) + "".join(map(digits, row)))
    body = "".join(f'<tr style="background:transparent">{row}</tr>' for row in rows)
    key = ", ".join([*map(str, first), *(f":{n}" for n in part.shape)])
    note = html.note(f"[{key}] of {numbers.shape(source.shape)}") * (part.size < source.size)
    return f'<table style="margin:0;font-size:11px;{html.MONO}">{body}</table>{note}'
