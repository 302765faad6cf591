"""The size and the look of one box: a title, perhaps remarks, then value and gradient."""

from nbtensor.display import palette
from nbtensor.display.graph.outline import Box, Panel, Role
from nbtensor.display.graph.scene import Rect, Scene, Words, text_width

_RADIUS = 6
_TITLE = 22
_REMARK = 15
_CELL = 20
_BARE = 30  # the height of a box that has only its title
_PADDING = 10
_NARROWEST_CELL = 38
_EDGE = palette.translucent(palette.GREY, 0.55)


def box_size(box: Box) -> tuple[int, int]:
    panels = _panels(box)
    widths = [_panel_width(panel) for panel in panels]
    heights = [_CELL * len(panel.rows) for panel in panels] or [0]
    if _side_by_side(panels):
        widths, heights = [2 * max(widths)], [max(heights)]
    widths.append(text_width(_title(box)) + 2 * _PADDING)
    widths += [text_width(remark, 11, sans=True) + 2 * _PADDING for remark in _remarks(box)]
    width, height = max(44, *widths), max(_BARE, _head_height(box) + sum(heights))
    return width + width % 2, height + height % 2  # even, so that the centre is on a whole pixel


def paint_box(scene: Scene, box: Box, area: Rect, *, is_result: bool, align_name: str) -> None:
    panels, remarks = _panels(box), _remarks(box)
    named = box.role in (Role.LEAF, Role.BLOCK)
    head = area._replace(height=_TITLE if panels or remarks else area.height)
    if box.name and box.role is not Role.LEAF:
        above = area._replace(y=area.y - 17, height=16)
        scene.words.append(Words(box.name, above, align=align_name, bold=True))
    scene.words.append(Words(_title(box), head, bold=named, hint=box.hint))
    for i, remark in enumerate(remarks):
        line = area._replace(y=area.y + _TITLE - 3 + i * _REMARK, height=_REMARK)
        scene.words.append(Words(remark, line, 11, muted=True, sans=True))
    _paint_panels(scene, panels, area, area.y + _head_height(box))
    ring = Rect(area.x + 0.5, area.y + 0.5, area.width - 1, area.height - 1)
    if any(panel.alarm for panel in panels):
        scene.rect(ring, _RADIUS, stroke=palette.ALARM, stroke_width=2)
    elif box.role is Role.EARLIER:
        scene.rect(ring, _RADIUS, stroke=palette.GREY, stroke_dasharray="4 3")
    elif box.role is Role.LEAF or is_result:
        scene.rect(ring, _RADIUS, stroke=palette.GREY, stroke_width=1.4)
    else:
        scene.rect(ring, _RADIUS, stroke=_EDGE)


def _paint_panels(scene: Scene, panels: list[Panel], box: Rect, top: float) -> None:
    beside = _side_by_side(panels)
    for i, panel in enumerate(panels):
        if beside:
            area = Rect(box.x + i * box.width / 2, top, box.width / 2, box.bottom - top)
        else:
            height = box.bottom - top if panel is panels[-1] else _CELL * len(panel.rows)
            area = Rect(box.x, top, box.width, height)
            top += height
            if i:
                scene.path(f"M{box.x:g} {area.y:g}h{box.width:g}", stroke=_EDGE)
        width, height = area.width / len(panel.rows[0]), area.height / len(panel.rows)
        for row, cells in enumerate(panel.rows):
            for column, cell in enumerate(cells):
                place = Rect(area.x + column * width, area.y + row * height, width, height)
                scene.path(_cell_outline(place, box), fill=cell.fill)
                alone = len(panel.rows) == len(cells) == 1
                size, align = (12, "center") if alone else (11, "right")
                place = place if alone else place._replace(width=width - 5)
                size = 11 if len(cell.text) > 8 or cell.text.isalpha() else size
                scene.words.append(Words(cell.text, place, size, align, cell.alarm, cell.muted))


def _cell_outline(cell: Rect, box: Rect) -> str:
    """A rectangle whose corners are round where they are the box's own."""
    lowest = abs(cell.bottom - box.bottom) < 1
    left = _RADIUS if lowest and abs(cell.x - box.x) < 1 else 0
    right = _RADIUS if lowest and abs(cell.right - box.right) < 1 else 0
    return (
        f"M{cell.x:.0f} {cell.y:.0f}H{cell.right:.0f}V{cell.bottom - right:.0f}"
        + (f"q0 {right} {-right} {right}" if right else "")
        + f"H{cell.x + left:.0f}"
        + (f"q{-left} 0 {-left} {-left}" if left else "")
        + "z"
    )


def _title(box: Box) -> str:
    return f"▸ {box.title}" if box.role is Role.BLOCK else box.title


def _remarks(box: Box) -> list[str]:
    return [*box.remarks, box.device] if box.device else list(box.remarks)


def _head_height(box: Box) -> int:
    remarks = _remarks(box)
    return _TITLE + _REMARK * len(remarks) + (2 if remarks else 0)


def _panels(box: Box) -> list[Panel]:
    return [panel for panel in (box.value, box.gradient) if panel]


def _side_by_side(panels: list[Panel]) -> bool:
    """A column sits beside its gradient. Anything wider sits above it."""
    return len(panels) == 2 and all(
        len(panel.rows[0]) == 1 and _panel_width(panel) < 72 for panel in panels
    )


def _panel_width(panel: Panel) -> int:
    widest = max(text_width(cell.text, 11) for row in panel.rows for cell in row) + 10
    columns = len(panel.rows[0])
    return max(_NARROWEST_CELL, widest + 5) if columns == 1 else columns * widest
