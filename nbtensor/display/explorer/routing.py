"""Finishing Graphviz's layout: weights beneath their op, straighter links, and labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbtensor.display.explorer.boxes import caption_of
from nbtensor.display.explorer.outline import Box, Frame, Link
from nbtensor.display.explorer.scene import Rect, text_width

DROP = 46  # from the op to the leaves beneath it

_MOST_HUNG = 3
_LEAF_GAP = 10

Point = tuple[float, float]

LINE = 14  # the height of a label

_ARROW = 7
_CORNER = 12
_NEARLY_LEVEL = 24

_TRIES = 9  # places along a link, on each side of it
_LABEL_GAP = 5


@dataclass(frozen=True)
class BoxStack:
    """What Graphviz places as one node."""

    top: Box
    hung: tuple[Link, ...] = ()

    @property
    def size(self) -> tuple[int, int]:
        width, height = self.top.size
        if not self.hung:
            return width, height
        lowest = max(link.source.size[1] for link in self.hung)
        return max(width, self._span), height + DROP + lowest

    def places(self, area: Rect) -> dict[Box, Rect]:
        """Where each box lies if the stack fills `area`. The top one comes last."""
        width, height = self.top.size
        places, x = {}, area.x + (area.width - self._span) / 2
        for link in self.hung:
            size, slot = link.source.size, _slot(link)
            places[link.source] = Rect(x + (slot - size[0]) / 2, area.y + height + DROP, *size)
            x += slot + _LEAF_GAP
        return {**places, self.top: Rect(area.x + (area.width - width) / 2, area.y, width, height)}

    @property
    def _span(self) -> int:
        return sum(_slot(link) + _LEAF_GAP for link in self.hung) - _LEAF_GAP


def find_stacks(boxes: Sequence[Box], links: Sequence[Link]) -> list[BoxStack]:
    """Hang each leaf that one op alone reads under that op, if one other link leads into it."""
    readers = Counter(link.source for link in links)
    into = defaultdict(list)
    for link in links:
        into[link.target].append(link)
    stacks = {}
    for box in boxes:
        hung = [
            link
            for link in into[box]
            if link.source.is_source
            and not into[link.source]
            and not link.orders_only
            and readers[link.source] == 1
            and link.source.frame is box.frame
        ]
        if len(hung) == len(into[box]):
            hung = hung[1:]
        suits = len(into[box]) - len(hung) == 1 and len(hung) <= _MOST_HUNG
        stacks[box] = BoxStack(box, tuple(hung) if suits else ())
    beneath = {link.source for stack in stacks.values() for link in stack.hung}
    return [stack for box, stack in stacks.items() if box not in beneath]


def label_width(link: Link) -> int:
    return text_width(link.label, 11)


def _slot(link: Link) -> int:
    width = max(link.source.size[0], label_width(link) + 4)
    return width + width % 2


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


def caption_places(
    boxes: Mapping[Box, Rect], frames: Mapping[Frame, Rect], routes: Sequence[Route]
) -> dict[Box, Rect]:
    """Links arrive from above, so a result's name goes beside its box where there is room."""
    points = [point for route in routes for point in (*along(route.curve), route.tip)]
    found: dict[Box, Rect] = {}
    for box, area in boxes.items():
        if not (caption := caption_of(box, box.content)):
            continue
        width, around = text_width(caption), box.frame.lineage if box.frame else ()
        lefts = (area.right + 2 * _LABEL_GAP, area.x - 2 * _LABEL_GAP - width)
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
        for left in (x + _LABEL_GAP, x - _LABEL_GAP - width)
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
