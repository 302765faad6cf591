"""An embedding's rows on a plane, and the nearest neighbours of one of them."""

from functools import partial

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.model import pictures
from nbtensor.display.explorer.model.pictures import choice, line, sets
from nbtensor.display.explorer.model.reading import Array, Reading
from nbtensor.display.explorer.scene import Rect, text_width

_WIDTH, _HEIGHT = 340, 150
_ALL_ROWS = 300  # of a larger table, only the sample's rows and the neighbours are drawn
_MOST_USED = 64
_NEIGHBOURS = 8
_MOST_AVOIDED = 1 + _NEIGHBOURS + _MOST_USED  # dots that no name may cover


def embedding_html(reading: Reading, item: Item, row: int | None) -> tuple[str, str]:
    """A caption and the picture. `row` is the chosen one; by default the sample's last."""
    table, ids = reading.value(item.inputs[0]), reading.value(item.inputs[1])
    table = table.reshape(len(table), -1)
    used = [i % len(table) for i in ids.reshape(-1).tolist()]
    row = row if row is not None and 0 <= row < len(table) else used[-1]
    near = neighbours(table, row)
    others = range(len(table) if len(table) <= _ALL_ROWS else 0)
    rows = list(dict.fromkeys([row, *near, *used[-_MOST_USED:], *others]))
    among = len(table) if item in reading.layers.from_data else None  # positions have no names
    name = partial(reading.label, among=among, spaces=True)
    points = _plane(table[rows]) * (_WIDTH - 16, _HEIGHT - 20) + (8, 10)
    dots, names, taken = [], [], [Rect(x - 2, y - 2, 4, 4) for x, y in points[:_MOST_AVOIDED]]
    for i, (x, y) in zip(rows, points.tolist(), strict=True):
        colour = palette.GRADIENT if i == row else palette.POSITIVE if i in near else palette.GREY
        dots.append(
            f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{4 if i == row else 2.5}" fill="{colour}"/>'
        )
        text = name(i)
        wide = text_width(text, 11)
        places = (
            Rect(x + dx, y + dy, wide, 13)
            for dx, dy in ((6, -7), (-6 - wide, -7), (-wide / 2, 4), (-wide / 2, -17))
        )
        area = next((area for area in places if _is_free(area, taken)), None)
        if area is None and i == row:  # it is named even if that covers a dot
            left = max(0, min(x - wide / 2, _WIDTH - wide))
            area = Rect(left, y - 17 if y > 17 else y + 4, wide, 13)
        if area:
            taken.append(area)
            names.append(
                f'<span style="position:absolute;left:{area.x:.0f}px;top:{area.y:.0f}px;'
                f'{html.MONO};font-size:11px;line-height:14px;white-space:pre"{sets(row=i)}>'
                f"{html.escape(text)}</span>"
            )
    plot = pictures.drawing("".join(dots[::-1]), _WIDTH, _HEIGHT, "map of the embedding")
    listed = (
        choice(f"{name(i)}: {numbers.fixed(cosine, 2)}", False, row=i) for i, cosine in near.items()
    )
    return (
        f"{len(rows):,} of {len(table):,} rows, on their 2 principal axes",
        f'<div style="position:relative;margin-bottom:6px">{plot}{"".join(names)}</div>'
        + html.note(f"Nearest to “{name(row)}”, by cosine")
        + line(*listed, style="flex-wrap:wrap;gap:4px;margin-top:4px"),
    )


def neighbours(table: Array, row: int) -> dict[int, float]:
    """The nearest other rows, with their cosines."""
    lengths = np.sqrt(np.einsum("ij,ij->i", table, table))
    cosines = np.nan_to_num(table @ table[row] / (lengths * lengths[row]))
    order = np.argsort(-cosines, kind="stable")[: _NEIGHBOURS + 1].tolist()
    return {i: float(cosines[i]) for i in [i for i in order if i != row][:_NEIGHBOURS]}


def _plane(rows: Array) -> Array:
    """The first two principal components, each from 0 to 1."""
    centred = np.nan_to_num(rows - rows.mean(0), posinf=0, neginf=0).astype(np.float64)
    left, sizes, _ = np.linalg.svd(centred, full_matrices=False)
    points = np.zeros((len(rows), 2))
    points[:, : len(sizes[:2])] = left[:, :2] * sizes[:2]
    scaled: Array = (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-30)
    return scaled


def _is_free(area: Rect, taken: list[Rect]) -> bool:
    is_inside = 0 <= area.x <= _WIDTH - area.width and 0 <= area.y <= _HEIGHT - area.height
    return is_inside and not any(
        area.x < r.right and r.x < area.right and area.y < r.bottom and r.y < area.bottom
        for r in taken
    )
