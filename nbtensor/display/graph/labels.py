"""Placing the labels of a downward picture. Graphviz would bend the links round them."""

from collections.abc import Iterable, Sequence

from nbtensor.display.graph.routes import LINE, Point, Route, along
from nbtensor.display.graph.scene import Rect
from nbtensor.display.graph.stacks import label_width

_TRIES = 9  # places along a link, on each side of it
_GAP = 5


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
    """The best first: near the middle of the first stretch, on the right."""
    start, length = line[0][1], min(line[-1][1] - line[0][1], 120)
    shares = sorted((n / (_TRIES - 1) for n in range(_TRIES)), key=lambda share: abs(share - 0.5))
    spots = [min(line, key=lambda at: abs(at[1] - start - share * length)) for share in shares]
    places = [
        Rect(round(left), round(y) - LINE / 2, width, LINE)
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
    crossed = any(place.x <= x <= place.right and place.y <= y <= place.bottom for x, y in points)
    return covered + 30 * crossed
