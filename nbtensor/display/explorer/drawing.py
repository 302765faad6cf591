"""From an outline to scenes: frames at the back, then links, then boxes."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping

from nbtensor.display import palette
from nbtensor.display.explorer.boxes import paint_box, paint_frame
from nbtensor.display.explorer.layout import Layout, arrange
from nbtensor.display.explorer.outline import (
    Box,
    BoxContent,
    Flow,
    Frame,
    Link,
    Outline,
    StepStatus,
)
from nbtensor.display.explorer.routing import LINE, Point, Route, along
from nbtensor.display.explorer.scene import Graphic, Rect, Scene, SvgPath, Text, text_width

_MARGIN = 8
_NAME = 16  # room for a name above the top box, and for a footnote beneath the lowest
_TURN = 16  # room beside the rows for the link from one to the next
_GUTTER = 54
_BEND = 10
_REMEMBERED = 5000
# Opaque, so that a line and its arrowhead do not darken where they meet.
_LINK, _DONE, _AMOUNT = "#969696", "#A584F0", "#8757EE"


class Drawing:
    """An outline with its places worked out, to be painted with any contents."""

    def __init__(self, outline: Outline) -> None:
        rows, self._downward = arrange(outline)
        self._side = _MARGIN + (_TURN if len(rows) > 1 else 0)
        tops = [_NAME + _MARGIN + 6, *(row.height + _GUTTER for row in rows)]
        *self._tops, end = itertools.accumulate(tops)
        self.width = max(row.width for row in rows) + 2 * self._side
        self.height = end - _GUTTER + _NAME + 2
        self._rows = [_moved(row, self._side, y) for row, y in zip(rows, self._tops, strict=True)]
        self._graphics: dict[Hashable, Graphic] = {}

    def scene(
        self,
        contents: Mapping[Box | Frame, BoxContent] | None = None,
        flows: Mapping[Link, Flow] | None = None,
    ) -> Scene:
        """With no contents and flows, the outline's own."""
        contents, flows = contents or {}, flows or {}
        if len(self._graphics) > _REMEMBERED:
            self._graphics.clear()
        graphics, begun = [], set[Frame]()
        for row in self._rows:
            for frame, area in row.frames.items():
                content = contents.get(frame, frame.content)
                graphics.append(
                    self._once(paint_frame, frame, content, area, continued=frame in begun)
                )
            begun.update(row.frames)
        for place, row in enumerate(self._rows):
            for route in row.routes:
                flow = flows.get(route.link) or Flow(route.link.label)
                if (route.link, flow) not in self._graphics:
                    self._graphics[route.link, flow] = self._paint_link(route, flow, place)
                graphics.append(self._graphics[route.link, flow])
        align = "left" if self._downward else "center"
        for row in self._rows:
            for box, area in row.boxes.items():
                content, at = contents.get(box, box.content), row.captions.get(box)
                graphics.append(
                    self._once(paint_box, box, content, area, align_name=align, name_at=at)
                )
        return Scene(self.width, self.height, graphics)

    def _once(self, paint: Callable[..., Graphic], *args: Hashable, **options: object) -> Graphic:
        if args not in self._graphics:
            self._graphics[args] = paint(*args, **options)
        return self._graphics[args]

    def _paint_link(self, route: Route, flow: Flow, place: int) -> Graphic:
        graphic, curve, label = Graphic(), route.curve, route.label
        lead, start, away = f"M{_points(curve[0])}", curve[0], _first_step(curve)
        if route.link.source not in self._rows[place].boxes:
            lead, start, label = self._turn(place, route)
            away = start[0] + 1, start[1]
        colour, width = _ink(flow)
        if route.link.transfer:
            colour, width = palette.TRANSFER if flow.state is StepStatus.PLAIN else colour, 2.6
        if route.link.orders_only:
            colour, width = palette.LOSS, max(width, 1.4)
        elif route.link.orders:  # a value passes too, so the dashes run beside its line
            graphic.shapes.append(
                SvgPath(_beside(curve, route.tip), "", palette.LOSS, 1.4, dashed=True)
            )
        line = f"{lead}C{_points(*curve[1:])}" + (f"L{_points(route.tip)}" if flow.backward else "")
        graphic.shapes.append(SvgPath(line, "", colour, width, dashed=route.link.orders_only))
        tip, back = (start, away) if flow.backward else (route.tip, curve[-1])
        graphic.path(_arrowhead(tip, back, 7.5 + width), colour)
        if flow.amount:
            (x, y), room = route.tip, text_width(flow.amount, 11)
            if abs(x - curve[-1][0]) < abs(y - curve[-1][1]):  # it arrives from above or below
                area = Rect(x + 6, y - (LINE + 5 if y > start[1] else -5), room, LINE)
            else:
                area = Rect(max(0, x - room - 6), y - LINE - 3, room, LINE)
            area = label or area
            now = flow.state is StepStatus.NOW
            graphic.words.append(Text(flow.amount, area, 11, bold=now, colour=_AMOUNT))
        elif label and flow.label:
            graphic.words.append(Text(flow.label, label, 11, bold=route.link.transfer))
        return graphic

    def _turn(self, place: int, route: Route) -> tuple[str, Point, Rect | None]:
        """The way from the end of the row above, back along the gutter, to the start of this."""
        above, below, r = self._rows[place - 1], self._rows[place], _BEND
        entry = route.curve[0]
        end = list(above.boxes.values())[-1]
        right, y = 2 * self._side + above.width - _MARGIN, self._tops[place] - 24
        lead = (
            f"M{_points((end.right, end.middle))}H{right - r:g}q{r} 0 {r} {r}V{y - r:g}"
            f"q0 {r} {-r} {r}H{_MARGIN + r}q{-r} 0 {-r} {r}V{entry[1] - r:g}q0 {r} {r} {r}"
            f"H{entry[0]:g}"
        )
        first = next(each for each in below.routes if each.link.source not in below.boxes)
        label = Rect(0, y - LINE - 2, right, LINE) if route is first else None
        return lead, (end.right, end.middle), label


def _beside(curve: list[Point], tip: Point) -> str:
    angle = math.atan2(tip[1] - curve[0][1], tip[0] - curve[0][0])
    first, *rest = ((x - 5 * math.sin(angle), y + 5 * math.cos(angle)) for x, y in curve)
    return f"M{_points(first)}C{_points(*rest)}"


def _ink(flow: Flow) -> tuple[str, float]:
    if flow.state is StepStatus.NOW:
        return palette.GRADIENT if flow.backward else palette.LOSS, 2.4
    if flow.state is StepStatus.DONE:
        return _DONE if flow.backward else "#DDA54A", 1.5
    return _LINK, 1


def _arrowhead(tip: Point, back: Point, length: float) -> str:
    (x, y), angle = tip, math.atan2(back[1] - tip[1], back[0] - tip[0])
    barbs = [
        (x + length * math.cos(angle + a), y + length * math.sin(angle + a)) for a in (-0.42, 0.42)
    ]
    return f"M{_points(tip)}L{_points(barbs[0])}L{_points(barbs[1])}z"


def _first_step(curve: list[Point]) -> Point:
    return next((at for at in along(curve) if math.dist(at, curve[0]) > 7), curve[-1])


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
        row.captions,
    )


def _points(*points: Point) -> str:
    return " ".join(f"{round(x, 1):g} {round(y, 1):g}" for x, y in points)
