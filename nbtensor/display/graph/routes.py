"""The path of a link. Graphviz finds a way round obstacles; here it gets its finish."""

from collections.abc import Sequence
from typing import NamedTuple

from nbtensor.display.graph.outline import Box, Link
from nbtensor.display.graph.scene import Rect
from nbtensor.display.graph.stacks import label_width

Point = tuple[float, float]

LINE = 14  # the height of a label

_ARROW = 7
_CORNER = 12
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


def upright(route: Route, places: dict[Box, Rect]) -> Route:
    """Straight down, or up, between two boxes of one column, unless a third is in the way."""
    source, target = places[route.link.source], places[route.link.target]
    x, down = source.x + source.width / 2, source.y < target.y
    start, tip = (source.bottom, target.y) if down else (source.y, target.bottom)
    low, high = sorted((start, tip))
    if any(box.x < x < box.right and low < box.middle < high for box in places.values()):
        return route
    end = tip - _ARROW if down else tip + _ARROW
    return Route(route.link, [(x, start), (x, start), (x, end), (x, end)], (x, tip), None)


def elbow(route: Route, places: dict[Box, Rect], links: Sequence[Link]) -> Route | None:
    """One right angle, out of a box that fans out or into one that gathers, if the way is clear."""
    link = route.link
    source, target = places.get(link.source), places[link.target]
    if source is None or link.label or link.source.frame is not link.target.frame:
        return None
    down, r = target.middle > source.middle, _CORNER
    turn = r if down else -r
    readers = [places[k.target].middle for k in links if k.source is link.source]
    if len(readers) > 1:
        further = sum((y - target.middle) * turn > 0 for y in readers)
        x, y = source.x + _CORNER * (1.4 + further), target.middle
        start, tip, turning = (x, source.bottom if down else source.y), (target.x, y), link.source
        before, after, end = (x, y - turn), (x + r, y), (target.x - _ARROW, y)
        fits = (y - start[1]) * turn > r * r and x < source.x + source.width * 0.55
    else:
        x, y = target.x + target.width / 2, source.middle
        start, tip, turning = (
            (source.right, y),
            (x, target.y if down else target.bottom),
            link.target,
        )
        before, after, end = (x - r, y), (x, y + turn), (x, tip[1] - _ARROW * turn / r)
        fits = (end[1] - y) * turn > r * r and sum(k.target is link.target for k in links) == 2
    if not fits or turning.is_captioned:
        return None
    others = [area for box, area in places.items() if box not in (link.source, link.target)]
    if _blocked(start, (x, y), others) or _blocked((x, y), tip, others):
        return None
    curve = [start, start, before, before, (x, y), (x, y), after, after, end, end]
    return Route(link, curve, tip, None)


def _blocked(start: Point, end: Point, boxes: list[Rect]) -> bool:
    (left, right), (top, bottom) = (sorted(pair) for pair in zip(start, end, strict=True))
    return any(
        box.x - 8 < right and left < box.right + 8 and box.y - 8 < bottom and top < box.bottom + 8
        for box in boxes
    )


def along(curve: list[Point]) -> list[Point]:
    """Points at short distances along a run of cubic pieces."""
    found = []
    for first in range(0, len(curve) - 1, 3):
        xs, ys = zip(*curve[first : first + 4], strict=True)
        count = 8 + int(abs(ys[-1] - ys[0]) / 6)
        for t in (n / count for n in range(count + 1)):
            weights = (1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t**3
            x, y = (sum(w * n for w, n in zip(weights, ns, strict=True)) for ns in (xs, ys))
            found.append((x, y))
    return found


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
