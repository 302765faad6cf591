"""From an outline to a scene: frames at the back, then links, then boxes."""

import itertools
import math

from nbtensor.display import palette
from nbtensor.display.graph.boxes import paint_box
from nbtensor.display.graph.layout import Layout
from nbtensor.display.graph.outline import Frame, Outline
from nbtensor.display.graph.routes import Point, Route
from nbtensor.display.graph.rows import arrange
from nbtensor.display.graph.scene import Rect, Scene, Words, text_width

_MARGIN = 4
_NAME = 16  # room for a name above the top box
_TURN = 18  # room beside the rows for the link from one to the next
_GUTTER = 48
_BEND = 10
_LINK = "#969696"  # opaque, so that a line and its arrowhead do not darken where they meet


def draw(outline: Outline) -> Scene:
    rows, downward = arrange(outline)
    side = _MARGIN + (_TURN if len(rows) > 1 else 0)
    tops = [_NAME + _MARGIN, *(row.height + _GUTTER for row in rows)]
    *tops, end = itertools.accumulate(tops)
    scene = Scene(max(row.width for row in rows) + 2 * side, end - _GUTTER + _MARGIN)
    rows = [_moved(row, side, top) for row, top in zip(rows, tops, strict=True)]
    begun: set[Frame] = set()
    for row in rows:
        for frame, area in row.frames.items():
            _paint_frame(scene, frame.name, "" if frame in begun else frame.remark, area)
        begun.update(row.frames)
    for (above, below), top in zip(itertools.pairwise(rows), tops[1:], strict=True):
        _paint_turn(scene, above, below, right=2 * side + above.width - _MARGIN, y=top - 22)
    for row in rows:
        for route in row.routes:
            _paint_route(scene, route)
        for box, area in row.boxes.items():
            is_result = box is outline.boxes[-1]
            align = "left" if downward else "center"
            paint_box(scene, box, area, is_result=is_result, align_name=align)
    return scene


def _moved(row: Layout, x: float, y: float) -> Layout:
    def point(at: Point) -> Point:
        return at[0] + x, at[1] + y

    def rect(area: Rect) -> Rect:
        return area._replace(x=area.x + x, y=area.y + y)

    return Layout(
        row.width,
        row.height,
        {box: rect(area) for box, area in row.boxes.items()},
        {frame: rect(area) for frame, area in row.frames.items()},
        [
            Route(link, list(map(point, curve)), point(tip), label and rect(label))
            for link, curve, tip, label in row.routes
        ],
        row.entry and point(row.entry),
    )


def _paint_frame(scene: Scene, title: str, remark: str, area: Rect) -> None:
    ring = Rect(area.x + 0.5, area.y + 0.5, area.width - 1, area.height - 1)
    scene.rect(ring, 8, fill=palette.translucent(palette.GREY, 0.05), stroke=palette.BORDER)
    name = Rect(area.x + 10, area.y + 6, text_width(title), 16)
    scene.words.append(Words(title, name, align="left", bold=True))
    if remark:
        rest = name._replace(x=name.right + 8, width=text_width(remark, 11, sans=True))
        scene.words.append(Words(remark, rest, 11, "left", muted=True, sans=True))


def _paint_route(scene: Scene, route: Route) -> None:
    start, *rest = route.curve
    scene.path(f"M{_points(start)}C{_points(*rest)}", stroke=_LINK)
    (x, y), (back_x, back_y) = route.tip, route.curve[-1]
    angle = math.atan2(back_y - y, back_x - x)
    barbs = [(x + 8.5 * math.cos(angle + a), y + 8.5 * math.sin(angle + a)) for a in (-0.42, 0.42)]
    scene.path(f"M{_points(route.tip, *barbs)}z", fill=_LINK)
    if route.label:
        scene.words.append(Words(route.link.label, route.label, 11))


def _paint_turn(scene: Scene, above: Layout, below: Layout, right: float, y: float) -> None:
    """The link from the end of one row, back along the gutter, to the start of the next."""
    assert below.entry is not None
    box, end = list(above.boxes.items())[-1]
    r = _BEND
    scene.path(
        f"M{_points((end.right, end.middle))}H{right - r:g}q{r} 0 {r} {r}V{y - r:g}q0 {r} {-r} {r}"
        f"H{_MARGIN + r}q{-r} 0 {-r} {r}V{below.entry[1] - r:g}q0 {r} {r} {r}H{below.entry[0]:g}",
        stroke=_LINK,
    )
    label = next(route.link.label for route in below.routes if route.link.source is box)
    if label:
        scene.words.append(Words(label, Rect(0, y - 16, right, 14), 11))


def _points(*points: Point) -> str:
    return " ".join(f"{round(x, 1):g} {round(y, 1):g}" for x, y in points)
