"""The size and the look of one box: a title, perhaps remarks, then value and gradient."""

from collections.abc import Sequence

from nbtensor.display import palette
from nbtensor.display.explorer.outline import Box, Face, Frame, Panel, Place, State
from nbtensor.display.explorer.parts import GROUPS, Role
from nbtensor.display.explorer.scene import Piece, Rect, Shape, Words, rounded, text_width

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
LOOKS = {"placeholder": palette.NEGATIVE, "variable": palette.POSITIVE, "update": palette.LOSS}


def measure_box(role: Role, faces: Sequence[Face]) -> tuple[tuple[int, int], bool]:
    """A size that holds each of `faces`, and whether their two panels go side by side."""
    pairs = [panels for face in faces if len(panels := _panels(face)) == 2]
    # A column sits beside its gradient. Anything wider sits above it.
    beside = all(len(p.rows[0]) == 1 and _panel_width(p) < 80 for pair in pairs for p in pair)
    sizes = [_size(role, face, beside) for face in faces]
    width, height = (max(lengths) for lengths in zip(*sizes, strict=True))
    return (width + width % 2, height + height % 2), beside  # even: the centre is a whole pixel


def heading_width(face: Face) -> int:
    remark = text_width(" · ".join(face.remarks), 11, sans=True)
    pill = _pill_width(face) + 8 if face.turns else 0
    return (
        _CHEVRON
        + text_width(face.title)
        + pill
        + remark
        + 12
        + sum(_tag_width(tag) + 8 for tag in face.tags)
    )


def caption_of(box: Box, face: Face) -> str:
    """What is written just outside a box: the user's name for its result, and any alarm."""
    name = "" if box.is_source or face.name == face.title else face.name
    return "" if face.turns else ": ".join(filter(None, (name, face.alarm)))


def paint_box(
    box: Box, face: Face, area: Rect, *, align_name: str, name_at: Rect | None = None
) -> Piece:
    piece, is_group = Piece(), box.role in GROUPS
    panels = _panels(face)
    top = area.y + _head_height(face)
    if face.look in ("placeholder", "variable"):
        piece.rect(_inset(area), _RADIUS, palette.translucent(LOOKS[face.look], 0.14))
    elif tint := _tint(face):
        piece.rect(_inset(area), _RADIUS, palette.translucent(tint, 0.14))
    if face.heat:
        lower = 0 if panels else _RADIUS
        head = area._replace(height=top - area.y) if panels else area
        piece.path(rounded(head, _RADIUS, _RADIUS, lower, lower), face.heat)
    if caption := caption_of(box, face):
        above, colour = area._replace(y=area.y - 18, height=16), face.alarm and palette.ALARM
        if name_at and text_width(caption) <= name_at.width:
            above = name_at._replace(x=area.x + name_at.x, y=area.y + name_at.y)
        elif align_name == "center":
            width = max(area.width, text_width(caption))
            above = above._replace(x=max(0, area.x + (area.width - width) / 2), width=width)
        piece.words.append(Words(caption, above, align=align_name, bold=True, colour=colour))
    _paint_head(piece, box, face, area, alone=top == area.y + _TITLE and not panels)
    _paint_panels(piece, panels, area, top, box.beside)
    _paint_ring(piece, box, face, area)
    if face.turns:
        _paint_stack(piece, area, _RADIUS)
        _paint_return(piece, face, area)
    if face.footnote:
        below = Rect(area.x, area.bottom + 2, area.width, 14)
        piece.words.append(Words(face.footnote, below, 11, "right", muted=True, sans=True))
    data = {"part": box.number, "item": face.item, "state": face.state.value}
    piece.target(area, face.hint, **data, label=face.name or face.title)
    if is_group:
        piece.target(area._replace(height=_TITLE + 2), f"Open {face.title}", open=box.number)
    return piece


def paint_frame(frame: Frame, face: Face, area: Rect, *, continued: bool) -> Piece:
    piece = Piece()
    tint = _tint(face)
    fill = palette.translucent(tint or palette.GREY, 0.05)
    piece.rect(_inset(area), 8, fill, palette.translucent(tint, 0.7) if tint else palette.BORDER)
    x, y = area.x + 10, area.y + 6
    piece.path(f"M{x:g} {y + 6:g}l4 4l4 -4", stroke=palette.GREY, width=1.6)
    name = Rect(x + _CHEVRON + 1, y, text_width(face.title), 16)
    piece.words.append(Words(face.title, name, align="left", bold=True))
    x = name.right + 8
    for tag in face.tags:
        _paint_tag(piece, tag, x, y)
        x += _tag_width(tag) + 8
    if face.turns:
        _paint_stack(piece, area, 8)
        _paint_pill(piece, face, Rect(x, y - 1, _pill_width(face), 18))
        x += _pill_width(face) + 8
    if face.remarks and (face.turns or not continued):
        remark = " · ".join(face.remarks)
        rest = Rect(x, y, text_width(remark, 11, sans=True), 16)
        piece.words.append(Words(remark, rest, 11, "left", muted=True, sans=True))
    piece.target(area._replace(height=26), f"Close {face.title}", close=frame.number)
    return piece


def _paint_head(piece: Piece, box: Box, face: Face, area: Rect, *, alone: bool) -> None:
    head = area._replace(height=area.height if alone else _TITLE)
    inner, align = area, "center"
    if box.role in GROUPS:
        inner, align = area._replace(x=area.x + 9, width=area.width - 18), "left"
        piece.path(f"M{inner.x + 1:g} {head.middle - 3:g}l4 4l-4 4", stroke=palette.GREY, width=1.6)
        head = Rect(inner.x + _CHEVRON, head.y + 1, inner.width - _CHEVRON, head.height)
    named = box.is_source or box.role in GROUPS
    bold = named or face.state is State.NOW
    piece.words.append(Words(face.title, head, align=align, bold=bold, hint=face.hint))
    y = area.y + _TITLE - 2
    for remark in face.remarks:
        line = inner._replace(y=y, height=_REMARK)
        piece.words.append(Words(remark, line, 11, align, muted=True, sans=True))
        y += _REMARK
    if face.device:
        width = text_width(face.device, 11) + 10
        badge = Rect(area.x + (area.width - width) / 2, y + 1, width, _REMARK)
        colour = palette.GREY if face.device == "cpu" else palette.GPU
        fill = "" if face.device == "cpu" else palette.translucent(colour, 0.22)
        piece.rect(badge, 4, fill, colour)
        piece.words.append(Words(face.device, badge, 11))
        y += _REMARK + 2
    for tag in face.tags:
        room = 0 if align == "left" else inner.width - _tag_width(tag)
        _paint_tag(piece, tag, inner.x + room / 2, y + 1)
        y += _REMARK + 2
    if face.bar is not None:
        track = Rect(inner.x, y + 4, inner.width, 4)
        piece.rect(track, 2, palette.translucent(palette.GRADIENT, 0.16))
        if face.bar:
            piece.rect(track._replace(width=max(4, face.bar * track.width)), 2, palette.GRADIENT)


def _paint_tag(piece: Piece, tag: Place, x: float, y: float) -> None:
    area = Rect(x, y, _tag_width(tag), _REMARK)
    piece.rect(area, 4, palette.translucent(tag.colour, 0.28))
    piece.words.append(Words(tag.name, area, 11))


def _tag_width(tag: Place) -> int:
    return text_width(tag.name, 11) + 10


def _tint(face: Face) -> str:
    """The colour of the worker that has all of it, if one does."""
    colour = face.places[0].colour if len(face.places) == 1 else ""
    return "" if colour == palette.GREY else colour


def _paint_ring(piece: Piece, box: Box, face: Face, area: Rect) -> None:
    ring = _inset(area)
    if face.state is State.NOW:
        halo = palette.translucent(face.colour, 0.2)
        piece.rect(_inset(area, -2.5), _RADIUS + 3, stroke=halo, width=4)
    if face.alarm or face.state is State.NOW:
        piece.rect(ring, _RADIUS, stroke=palette.ALARM if face.alarm else face.colour, width=2)
    elif face.look:
        width, dashed = 2.2 if face.look == "update" else 1.4, face.look == "placeholder"
        outline = rounded(ring, *[_RADIUS] * 4)
        piece.shapes.append(Shape(outline, "", LOOKS[face.look], width, dashed=dashed))
    elif _tint(face) and box.role is not Role.CARRIED:
        piece.rect(ring, _RADIUS, stroke=_tint(face), width=1.4)
    elif box.role is Role.CARRIED:
        piece.shapes.append(Shape(rounded(ring, *[_RADIUS] * 4), "", palette.GREY, dashed=True))
    elif box.role in (Role.LEAF, Role.LOOP) or box.is_result:
        piece.rect(ring, _RADIUS, stroke=palette.GREY, width=1.4)
    else:
        piece.rect(ring, _RADIUS, stroke=_EDGE)


def _paint_stack(piece: Piece, area: Rect, r: int) -> None:
    """The edges of two more sheets behind a loop."""
    for shift in (3, 6):
        right, bottom = area.right + shift - 0.5, area.bottom + shift - 0.5
        piece.path(
            f"M{right:g} {area.y + r + shift:g}V{bottom - r:g}"
            f"q0 {r} {-r} {r}H{area.x + r + shift:g}",
            stroke=_EDGE if shift == 3 else palette.BORDER,
        )


def _paint_return(piece: Piece, face: Face, area: Rect) -> None:
    """The arrow over a folded loop, from its end back to its start."""
    left, right, y = area.x + 12, area.right - 12, area.y - 15
    piece.path(
        f"M{right:g} {area.y:g}V{y + 7:g}q0 -7 -7 -7H{left + 7:g}q-7 0 -7 7v2", stroke=palette.GREY
    )
    piece.path(f"M{left:g} {area.y:g}l-3.5 -7h7z", palette.GREY)
    width = _pill_width(face)
    _paint_pill(piece, face, Rect((left + right - width) / 2, y - 9, width, 18))


def _paint_pill(piece: Piece, face: Face, area: Rect) -> None:
    piece.rect(area, 9, _PILL)
    piece.words.append(Words(_times(face), area, 11, bold=True, colour="#FFFFFF"))


def _paint_panels(piece: Piece, panels: list[Panel], box: Rect, top: float, beside: bool) -> None:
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
                piece.path(_cell_outline(place, box), cell.fill)
                alone = len(panel.rows) == len(cells) == 1
                size, align = (12, "center") if alone else (11, "right")
                place = place if alone else place._replace(width=width - 5)
                size = 11 if len(cell.text) > 6 or cell.text.isalpha() else size
                piece.words.append(Words(cell.text, place, size, align, cell.alarm, cell.muted))


def _cell_outline(cell: Rect, box: Rect) -> str:
    """A rectangle whose corners are round where they are the box's own."""
    lowest = abs(cell.bottom - box.bottom) < 1
    left = _RADIUS if lowest and abs(cell.x - box.x) < 1 else 0
    right = _RADIUS if lowest and abs(cell.right - box.right) < 1 else 0
    x, y = round(cell.x), round(cell.y)
    return rounded(Rect(x, y, round(cell.right) - x, round(cell.bottom) - y), 0, 0, right, left)


def _size(role: Role, face: Face, beside: bool) -> tuple[int, int]:
    panels = _panels(face)
    widths = [_panel_width(panel) for panel in panels]
    heights = [_CELL * len(panel.rows) for panel in panels] or [0]
    if beside and len(panels) == 2:
        widths, heights = [2 * max(widths)], [max(heights)]
    widths.append(text_width(face.title) + 2 * _PADDING + (_CHEVRON if role in GROUPS else 0))
    widths += [text_width(remark, 11, sans=True) + 18 for remark in face.remarks]
    widths.append(text_width(face.device, 11) + 2 * _PADDING)
    widths += [_tag_width(tag) + 18 for tag in face.tags]
    widths.append(_pill_width(face) + 44 if face.turns else 44)
    return max(widths), max(_BARE, _head_height(face) + sum(heights))


def _head_height(face: Face) -> int:
    lines = _REMARK * len(face.remarks) + (_REMARK + 2 if face.device else 0)
    lines += (_REMARK + 2) * len(face.tags) + 3 * bool(face.tags)
    lines += 0 if face.bar is None else _BAR
    return _TITLE + lines + (2 if lines else 0)


def _panels(face: Face) -> list[Panel]:
    return [panel for panel in (face.value, face.gradient) if panel]


def _panel_width(panel: Panel) -> int:
    widest = max(text_width(cell.text, 11) for row in panel.rows for cell in row) + 10
    columns = len(panel.rows[0])
    return max(_NARROWEST_CELL, widest + 3) if columns == 1 else columns * widest


def _inset(area: Rect, by: float = 0.5) -> Rect:
    return Rect(area.x + by, area.y + by, area.width - 2 * by, area.height - 2 * by)


def _times(face: Face) -> str:
    return f"× {face.turns:,}"


def _pill_width(face: Face) -> int:
    return text_width(_times(face), 11) + 14
