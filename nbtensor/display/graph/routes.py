"""The path of a link. Graphviz finds a way round obstacles; here it gets its finish."""

from typing import NamedTuple

from nbtensor.display.graph.outline import Box, Link
from nbtensor.display.graph.scene import Rect
from nbtensor.display.graph.stacks import label_width

Point = tuple[float, float]

LINE = 14  # the height of a label

_ARROW = 7
_NEARLY_LEVEL = 24


class Route(NamedTuple):
    link: Link
    curve: list[Point]  # a start, then three points for each cubic piece
    tip: Point
    label: Rect | None


def rising(link: Link, places: dict[Box, Rect]) -> Route:
    """From a hung leaf's label, which sits on top of it, up into its op."""
    leaf, op = places[link.source], places[link.target]
    x = leaf.x + leaf.width / 2
    label = Rect(x - label_width(link) / 2, leaf.y - LINE - 1, label_width(link), LINE)
    start = label.y if link.label else leaf.y
    end = min(max(x, op.x + 10), op.right - 10)
    bend = (start + op.bottom + _ARROW) / 2
    curve = [(x, start), (x, bend), (end, bend), (end, op.bottom + _ARROW)]
    return Route(link, curve, (end, op.bottom), label if link.label else None)


def to_the_sides(route: Route, places: dict[Box, Rect], entry: Point | None) -> Route:
    """Carry a route on from the sides of two stacks to the sides of their top boxes."""
    source, target = places.get(route.link.source), places[route.link.target]
    start = (source.right, source.middle) if source else entry or route.curve[0]
    end = target.x - _ARROW, target.middle
    bend = min(route.curve[-1][0], end[0]), end[1]
    curve = [start, start, route.curve[0], *route.curve[:-1], bend, bend, end, end]
    return route._replace(curve=curve, tip=(target.x, target.middle))


def direct(route: Route, places: dict[Box, Rect]) -> Route | None:
    """The route without its sag, if its ends are nearly level and no box is in the way."""
    (x0, y0), (x1, y1) = route.curve[0], route.curve[-1]
    top, bottom = min(y0, y1) - LINE, max(y0, y1) + 2
    if abs(y1 - y0) > _NEARLY_LEVEL or any(
        box.x < x1 and box.right > x0 and box.y < bottom and box.bottom > top
        for box in places.values()
    ):
        return None
    y0 = y1 if abs(y1 - y0) <= 1 else y0
    curve = [(x0, y0), ((x0 + x1) / 2, y0), ((x0 + x1) / 2, y1), (x1, y1)]
    return route._replace(curve=curve, label=route.label and route.label._replace(y=top - 1))
