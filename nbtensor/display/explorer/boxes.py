"""The size and the look of one box: a title, perhaps remarks, then value and gradient."""

from collections.abc import Sequence

from nbtensor.display import palette
from nbtensor.display.explorer.hierarchy import GROUPS, Role
from nbtensor.display.explorer.outline import Box, BoxContent, Frame, Panel, StepStatus, WorkerTag
from nbtensor.display.explorer.scene import Graphic, Rect, SvgPath, Text, rounded, text_width

_RADIUS = 6
_TITLE = 22
_REMARK = 15
_CELL = 20
_BAR = 12
_BARE = 30  # the height of a box that has only its title
_PADDING = 10
_CHEVRON = 12
_NARROWEST_CELL = 38
_EDGE = palette.translucent(palette.GREY, 0.55)
_PILL = "#4A505A"  # white reads on it, and it stands out in both themes
# In a static graph, what is fed is blue. What is kept is amber, and so is what changes it.
KIND_COLOURS = {
    "placeholder": palette.NEGATIVE,
    "variable": palette.POSITIVE,
    "update": palette.LOSS,
}


def measure_box(role: Role, contents: Sequence[BoxContent]) -> tuple[tuple[int, int], bool]:
    """A size that holds each of `contents`, and whether their two panels go side by side."""
    pairs = [panels for content in contents if len(panels := _panels(content)) == 2]
    # A column sits beside its gradient. Anything wider sits above it.
    beside = all(len(p.rows[0]) == 1 and _panel_width(p) < 80 for pair in pairs for p in pair)
    sizes = [_size(role, content, beside) for content in contents]
    width, height = (max(lengths) for lengths in zip(*sizes, strict=True))
    return (width + width % 2, height + height % 2), beside  # even: the centre is a whole pixel


def heading_width(content: BoxContent) -> int:
    remark = text_width(" · ".join(content.remarks), 11, sans=True)
    pill = _pill_width(content) + 8 if content.turns else 0
    return (
        _CHEVRON
        + text_width(content.title)
        + pill
        + remark
        + 12
        + sum(_tag_width(tag) + 8 for tag in content.tags)
    )


def caption_of(box: Box, content: BoxContent) -> str:
    """What is written just outside a box: the user's name for its result, and any alarm."""
    name = "" if box.is_source or content.name == content.title else content.name
    return "" if content.turns else ": ".join(filter(None, (name, content.alarm)))


def paint_box(
    box: Box, content: BoxContent, area: Rect, *, align_name: str, name_at: Rect | None = None
) -> Graphic:
    graphic, is_group = Graphic(), box.role in GROUPS
    panels = _panels(content)
    top = area.y + _head_height(content)
    if content.kind in ("placeholder", "variable"):
        graphic.rect(_inset(area), _RADIUS, palette.translucent(KIND_COLOURS[content.kind], 0.14))
    elif tint := _tint(content):
        graphic.rect(_inset(area), _RADIUS, palette.translucent(tint, 0.14))
    if content.heat:
        lower = 0 if panels else _RADIUS
        head = area._replace(height=top - area.y) if panels else area
        graphic.path(rounded(head, _RADIUS, _RADIUS, lower, lower), content.heat)
    if caption := caption_of(box, content):
        above, colour = area._replace(y=area.y - 18, height=16), content.alarm and palette.ALARM
        if name_at and text_width(caption) <= name_at.width:
            above = name_at._replace(x=area.x + name_at.x, y=area.y + name_at.y)
        elif align_name == "center":
            width = max(area.width, text_width(caption))
            above = above._replace(x=max(0, area.x + (area.width - width) / 2), width=width)
        graphic.words.append(Text(caption, above, align=align_name, bold=True, colour=colour))
    _paint_head(graphic, box, content, area, alone=top == area.y + _TITLE and not panels)
    _paint_panels(graphic, panels, area, top, box.beside)
    _paint_ring(graphic, box, content, area)
    if content.turns:
        _paint_stack(graphic, area, _RADIUS)
        _paint_return(graphic, content, area)
    if content.footnote:
        below = Rect(area.x, area.bottom + 2, area.width, 14)
        graphic.words.append(Text(content.footnote, below, 11, "right", muted=True, sans=True))
    data = {"part": box.number, "item": content.item, "state": content.state.value}
    graphic.target(area, content.hint, **data, label=content.name or content.title)
    if is_group:
        graphic.target(area._replace(height=_TITLE + 2), f"Open {content.title}", open=box.number)
    return graphic


def paint_frame(frame: Frame, content: BoxContent, area: Rect, *, continued: bool) -> Graphic:
    graphic = Graphic()
    tint = _tint(content)
    fill = palette.translucent(tint or palette.GREY, 0.05)
    graphic.rect(_inset(area), 8, fill, palette.translucent(tint, 0.7) if tint else palette.BORDER)
    x, y = area.x + 10, area.y + 6
    graphic.path(f"M{x:g} {y + 6:g}l4 4l4 -4", stroke=palette.GREY, width=1.6)
    name = Rect(x + _CHEVRON + 1, y, text_width(content.title), 16)
    graphic.words.append(Text(content.title, name, align="left", bold=True))
    x = name.right + 8
    for tag in content.tags:
        _paint_tag(graphic, tag, x, y)
        x += _tag_width(tag) + 8
    if content.turns:
        _paint_stack(graphic, area, 8)
        _paint_pill(graphic, content, Rect(x, y - 1, _pill_width(content), 18))
        x += _pill_width(content) + 8
    if content.remarks and (content.turns or not continued):
        remark = " · ".join(content.remarks)
        rest = Rect(x, y, text_width(remark, 11, sans=True), 16)
        graphic.words.append(Text(remark, rest, 11, "left", muted=True, sans=True))
    graphic.target(area._replace(height=26), f"Close {content.title}", close=frame.number)
    return graphic


def _paint_head(
    graphic: Graphic, box: Box, content: BoxContent, area: Rect, *, alone: bool
) -> None:
    head = area._replace(height=area.height if alone else _TITLE)
    inner, align = area, "center"
    if box.role in GROUPS:
        inner, align = area._replace(x=area.x + 9, width=area.width - 18), "left"
        graphic.path(
            f"M{inner.x + 1:g} {head.middle - 3:g}l4 4l-4 4", stroke=palette.GREY, width=1.6
        )
        head = Rect(inner.x + _CHEVRON, head.y + 1, inner.width - _CHEVRON, head.height)
    named = box.is_source or box.role in GROUPS
    bold = named or content.state is StepStatus.NOW
    graphic.words.append(Text(content.title, head, align=align, bold=bold, hint=content.hint))
    y = area.y + _TITLE - 2
    for remark in content.remarks:
        line = inner._replace(y=y, height=_REMARK)
        graphic.words.append(Text(remark, line, 11, align, muted=True, sans=True))
        y += _REMARK
    if content.device:
        width = text_width(content.device, 11) + 10
        badge = Rect(area.x + (area.width - width) / 2, y + 1, width, _REMARK)
        colour = palette.GREY if content.device == "cpu" else palette.GPU
        fill = "" if content.device == "cpu" else palette.translucent(colour, 0.22)
        graphic.rect(badge, 4, fill, colour)
        graphic.words.append(Text(content.device, badge, 11))
        y += _REMARK + 2
    for tag in content.tags:
        room = 0 if align == "left" else inner.width - _tag_width(tag)
        _paint_tag(graphic, tag, inner.x + room / 2, y + 1)
        y += _REMARK + 2
    if content.bar is not None:
        track = Rect(inner.x, y + 4, inner.width, 4)
        graphic.rect(track, 2, palette.translucent(palette.GRADIENT, 0.16))
        if content.bar:
            graphic.rect(
                track._replace(width=max(4, content.bar * track.width)), 2, palette.GRADIENT
            )


def _paint_tag(graphic: Graphic, tag: WorkerTag, x: float, y: float) -> None:
    area = Rect(x, y, _tag_width(tag), _REMARK)
    graphic.rect(area, 4, palette.translucent(tag.colour, 0.28))
    graphic.words.append(Text(tag.name, area, 11))


def _tag_width(tag: WorkerTag) -> int:
    return text_width(tag.name, 11) + 10


def _tint(content: BoxContent) -> str:
    """The colour of the worker that has all of it, if one does."""
    colour = content.places[0].colour if len(content.places) == 1 else ""
    return "" if colour == palette.GREY else colour


def _paint_ring(graphic: Graphic, box: Box, content: BoxContent, area: Rect) -> None:
    ring = _inset(area)
    if content.state is StepStatus.NOW:
        halo = palette.translucent(content.colour, 0.2)
        graphic.rect(_inset(area, -2.5), _RADIUS + 3, stroke=halo, width=4)
    if content.alarm or content.state is StepStatus.NOW:
        graphic.rect(
            ring, _RADIUS, stroke=palette.ALARM if content.alarm else content.colour, width=2
        )
    elif content.kind:
        width, dashed = 2.2 if content.kind == "update" else 1.4, content.kind == "placeholder"
        outline = rounded(ring, *[_RADIUS] * 4)
        graphic.shapes.append(
            SvgPath(outline, "", KIND_COLOURS[content.kind], width, dashed=dashed)
        )
    elif _tint(content) and box.role is not Role.CARRIED:
        graphic.rect(ring, _RADIUS, stroke=_tint(content), width=1.4)
    elif box.role is Role.CARRIED:
        graphic.shapes.append(SvgPath(rounded(ring, *[_RADIUS] * 4), "", palette.GREY, dashed=True))
    elif box.role in (Role.LEAF, Role.LOOP) or box.is_result:
        graphic.rect(ring, _RADIUS, stroke=palette.GREY, width=1.4)
    else:
        graphic.rect(ring, _RADIUS, stroke=_EDGE)


def _paint_stack(graphic: Graphic, area: Rect, r: int) -> None:
    """The edges of two more boxes behind a loop."""
    for shift in (3, 6):
        right, bottom = area.right + shift - 0.5, area.bottom + shift - 0.5
        graphic.path(
            f"M{right:g} {area.y + r + shift:g}V{bottom - r:g}"
            f"q0 {r} {-r} {r}H{area.x + r + shift:g}",
            stroke=_EDGE if shift == 3 else palette.BORDER,
        )


def _paint_return(graphic: Graphic, content: BoxContent, area: Rect) -> None:
    """The arrow over a folded loop, from its end back to its start."""
    left, right, y = area.x + 12, area.right - 12, area.y - 15
    graphic.path(
        f"M{right:g} {area.y:g}V{y + 7:g}q0 -7 -7 -7H{left + 7:g}q-7 0 -7 7v2", stroke=palette.GREY
    )
    graphic.path(f"M{left:g} {area.y:g}l-3.5 -7h7z", palette.GREY)
    width = _pill_width(content)
    _paint_pill(graphic, content, Rect((left + right - width) / 2, y - 9, width, 18))


def _paint_pill(graphic: Graphic, content: BoxContent, area: Rect) -> None:
    graphic.rect(area, 9, _PILL)
    graphic.words.append(Text(_times(content), area, 11, bold=True, colour="#FFFFFF"))


def _paint_panels(
    graphic: Graphic, panels: list[Panel], box: Rect, top: float, beside: bool
) -> None:
    beside = beside and len(panels) == 2
    each = (box.bottom - top) / max(1, sum(len(panel.rows) for panel in panels))
    for i, panel in enumerate(panels):
        if beside:
            area = Rect(box.x + i * box.width / 2, top, box.width / 2, box.bottom - top)
        else:
            area = Rect(box.x, top, box.width, each * len(panel.rows))
            top = area.bottom
        width, height = area.width / len(panel.rows[0]), area.height / len(panel.rows)
        for row, cells in enumerate(panel.rows):
            for column, cell in enumerate(cells):
                place = Rect(area.x + column * width, area.y + row * height, width, height)
                graphic.path(_cell_outline(place, box), cell.fill)
                alone = len(panel.rows) == len(cells) == 1
                size, align = (12, "center") if alone else (11, "right")
                place = place if alone else place._replace(width=width - 5)
                size = 11 if len(cell.text) > 6 or cell.text.isalpha() else size
                graphic.words.append(Text(cell.text, place, size, align, cell.alarm, cell.muted))


def _cell_outline(cell: Rect, box: Rect) -> str:
    """A rectangle whose corners are round where they are the box's own."""
    lowest = abs(cell.bottom - box.bottom) < 1
    left = _RADIUS if lowest and abs(cell.x - box.x) < 1 else 0
    right = _RADIUS if lowest and abs(cell.right - box.right) < 1 else 0
    x, y = round(cell.x), round(cell.y)
    return rounded(Rect(x, y, round(cell.right) - x, round(cell.bottom) - y), 0, 0, right, left)


def _size(role: Role, content: BoxContent, beside: bool) -> tuple[int, int]:
    panels = _panels(content)
    widths = [_panel_width(panel) for panel in panels]
    heights = [_CELL * len(panel.rows) for panel in panels] or [0]
    if beside and len(panels) == 2:
        widths, heights = [2 * max(widths)], [max(heights)]
    widths.append(text_width(content.title) + 2 * _PADDING + (_CHEVRON if role in GROUPS else 0))
    widths += [text_width(remark, 11, sans=True) + 18 for remark in content.remarks]
    widths.append(text_width(content.device, 11) + 2 * _PADDING)
    widths += [_tag_width(tag) + 18 for tag in content.tags]
    widths.append(_pill_width(content) + 44 if content.turns else 44)
    return max(widths), max(_BARE, _head_height(content) + sum(heights))


def _head_height(content: BoxContent) -> int:
    lines = _REMARK * len(content.remarks) + (_REMARK + 2 if content.device else 0)
    lines += (_REMARK + 2) * len(content.tags) + 3 * bool(content.tags)
    lines += 0 if content.bar is None else _BAR
    return _TITLE + lines + (2 if lines else 0)


def _panels(content: BoxContent) -> list[Panel]:
    return [panel for panel in (content.value, content.gradient) if panel]


def _panel_width(panel: Panel) -> int:
    widest = max(text_width(cell.text, 11) for row in panel.rows for cell in row) + 10
    columns = len(panel.rows[0])
    return max(_NARROWEST_CELL, widest + 3) if columns == 1 else columns * widest


def _inset(area: Rect, by: float = 0.5) -> Rect:
    return Rect(area.x + by, area.y + by, area.width - 2 * by, area.height - 2 * by)


def _times(content: BoxContent) -> str:
    return f"× {content.turns:,}"


def _pill_width(content: BoxContent) -> int:
    return text_width(_times(content), 11) + 14
