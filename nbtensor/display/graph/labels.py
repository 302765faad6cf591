"""Placing the labels of a downward picture. Graphviz would bend the links round them."""

from collections.abc import Iterable, Mapping, Sequence

from nbtensor.display.graph.boxes import caption_of
from nbtensor.display.graph.outline import Box, Frame
from nbtensor.display.graph.routes import LINE, Point, Route, along
from nbtensor.display.graph.scene import Rect, text_width
from nbtensor.display.graph.stacks import label_width

_TRIES = 9  # places along a link, on each side of it
_GAP = 5


def caption_places(
    boxes: Mapping[Box, Rect], frames: Mapping[Frame, Rect], routes: Sequence[Route]
) -> dict[Box, Rect]:
    """Links arrive from above, so a result's name goes beside its box where there is room."""
    points = [point for route in routes for point in (*along(route.curve), route.tip)]
    found: dict[Box, Rect] = {}
    for box, area in boxes.items():
        if not (caption := caption_of(box, box.face)):
            continue
        width, around = text_width(caption), box.frame.lineage if box.frame else ()
        lefts = (area.right + 2 * _GAP, area.x - 2 * _GAP - width)
        places = [Rect(left, area.middle - 8, width, 16) for left in lefts if left >= 0]
        if box.frame:
            room = frames[box.frame]
            places = [place for place in places if room.x < place.x and place.right < room.right]
        places.append(Rect(area.x, area.y - 18, width, 16))
        taken = [*boxes.values(), *found.values(), *(frames[f] for f in frames if f not in around)]
        found[box] = min(places, key=lambda place: _cost(place, taken, points))
    return found


def labelled(routes: Sequence[Route], obstacles: Iterable[Rect]) -> list[Route]:
    """Each label goes where it covers least. A value with several readers is labelled once."""
    taken, lines = list(obstacles), [along(route.curve) for route in routes]
    points = [point for line in lines for point in line]
    said: set[object] = set()
    found = []
    for route, line in zip(routes, lines, strict=True):
        link = route.link
        if link.label and (link.source, link.label) not in said:
            said.add((link.source, link.label))
            places = _places(line, label_width(link))
            top, bottom = min(p.y for p in places), max(p.bottom for p in places)
            near = [point for point in points if top <= point[1] <= bottom]
            taken.append(min(places, key=lambda place: _cost(place, taken, near)))
            route = route._replace(label=taken[-1])
        found.append(route)
    return found


def _places(line: list[Point], width: int) -> list[Rect]:
    """The best first: near the middle of the first stretch, on the right.

    A slanting link would strike out a label that is level with it, so some lie above and below.
    """
    start, length = line[0][1], min(line[-1][1] - line[0][1], 120)
    shares = sorted((n / (_TRIES - 1) for n in range(_TRIES)), key=lambda share: abs(share - 0.5))
    spots = [min(line, key=lambda at: abs(at[1] - start - share * length)) for share in shares]
    places = [
        Rect(round(left), round(y) - lift, width, LINE)
        for lift in (LINE / 2, LINE, 0)
        for x, y in spots
        for left in (x + _GAP, x - _GAP - width)
    ]
    return [place for place in places if place.x >= 0]


def _cost(place: Rect, taken: list[Rect], points: list[Point]) -> float:
    covered = sum(
        max(0, min(place.right, other.right + 3) - max(place.x, other.x - 3))
        * max(0, min(place.bottom, other.bottom) - max(place.y, other.y))
        for other in taken
    )
    crossed = sum(place.x <= x <= place.right and place.y <= y <= place.bottom for x, y in points)
    return covered + 15 * crossed
