"""Asking Graphviz where things go, and wrapping a long graph into rows as one wraps text.

Graphviz is given sizes and no text, so fonts play no part.
"""

import itertools
import json
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbtensor.display.explorer.outline import Box, Frame, Link, Outline
from nbtensor.display.explorer.routing import (
    LINE,
    BoxStack,
    Point,
    Route,
    caption_places,
    direct,
    elbow,
    find_stacks,
    label_width,
    labelled,
    rising,
    to_the_sides,
    upright,
)
from nbtensor.display.explorer.scene import Rect
from nbtensor.display.explorer.text import Member, add_members

_INCH = 72
_LABEL_ROOM = 48  # to the left of a downward picture
_TABLE = 'TABLE BORDER="0" CELLPADDING="0" CELLSPACING="0"'

WIDTH = 850  # pixels; what is still wider scrolls

_TURNS = 60  # the room that a row needs for the links that come in and go on


@dataclass(frozen=True)
class Layout:
    """Places in pixels from the top left."""

    width: float
    height: float
    boxes: dict[Box, Rect]
    frames: dict[Frame, Rect]
    routes: list[Route]
    entry: Point | None  # where the links from a box that is not among `boxes` begin
    captions: dict[Box, Rect]  # in a downward picture, each from the corner of its box


def run_dot(source: str) -> Any:
    """Graphviz's layout. pygraphviz brings Graphviz with it, but has no wheel for Arm Windows."""
    try:
        import pygraphviz
    except ImportError:
        import graphviz

        if shutil.which("dot") is None:
            raise ImportError(
                "Laying out a graph needs pygraphviz, or Graphviz's dot on PATH. Install either."
            ) from None
        return json.loads(graphviz.pipe("dot", "json0", source.encode(), quiet=True))
    return json.loads(pygraphviz.AGraph(string=source).draw(format="json0", prog="dot"))


def lay_out(boxes: Sequence[Box], links: Sequence[Link], *, downward: bool = False) -> Layout:
    """Place `boxes`, and the `links` into them, from left to right or downward."""
    stacks = [BoxStack(box) for box in boxes] if downward else find_stacks(boxes, links)
    names = {stack.top: f"n{place}" for place, stack in enumerate(stacks)}
    hung = [link for stack in stacks for link in stack.hung]
    links = [link for link in links if link.target in names and link not in hung]
    level = [] if downward else _running_sums(stacks, links)
    source, frames = _source(stacks, names, links, level, downward)
    found = run_dot(source)
    objects = {each["name"]: each for each in found["objects"]}
    left, bottom, right, top = map(float, found["bb"].split(","))
    left -= _LABEL_ROOM if downward else 0

    def point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return round(float(x) - left), round(top - float(y))

    def around(text: str, width: float, height: float) -> Rect:
        x, y = point(text)
        return Rect(x - width / 2, y - height / 2, width, height)

    def bounds(text: str) -> Rect:
        x0, y0, x1, y1 = (round(float(n)) for n in text.split(","))
        return Rect(x0 - round(left), round(top) - y1, x1 - x0, y1 - y0)

    places: dict[Box, Rect] = {}
    for stack in stacks:
        places |= stack.places(around(objects[names[stack.top]]["pos"], *stack.size))
    entry = point(objects["entry"]["pos"]) if "entry" in objects else None
    routes = [rising(link, places) for link in hung]
    for edge in found.get("edges", []):
        link = links[int(edge["id"])]
        tip, *curve = map(point, edge["pos"].split())
        label = (
            around(edge["lp"], label_width(link), LINE)
            if "lp" in edge and link.label and link.source in names
            else None
        )
        route = Route(link, curve, tip, label)
        if link in level:
            route = upright(route, places)
        elif not downward:
            route = to_the_sides(route, places, entry)
            route = direct(route, places) or elbow(route, places, links) or route
        routes.append(route)
    areas = {frame: bounds(objects[name]["bb"]) for name, frame in frames.items()}
    captions = caption_places(places, areas, routes) if downward else {}
    if downward:
        headings = (Rect(a.x, a.y + 4, frame.width + 12, 20) for frame, a in areas.items())
        routes = labelled(routes, [*places.values(), *headings, *captions.values()])
    words = [*captions.values(), *(route.label for route in routes if route.label)]
    return Layout(
        width=max([round(right - left), *(place.right for place in words)]),
        height=round(top - bottom),
        boxes=places,
        frames=areas,
        routes=routes,
        entry=entry,
        captions={
            box: at._replace(x=at.x - places[box].x, y=at.y - places[box].y)
            for box, at in captions.items()
        },
    )


def _source(
    stacks: list[BoxStack],
    names: dict[Box, str],
    links: Sequence[Link],
    level: Sequence[Link],
    downward: bool,
) -> tuple[str, dict[str, Frame]]:
    import graphviz

    has_labels = any(link.label for link in links)
    graph = graphviz.Digraph(
        graph_attr={
            "rankdir": "TB" if downward else "LR",
            "ranksep": f"{(40 if downward else 14 if has_labels else 44) / _INCH:.3f}",
            "nodesep": f"{(36 if downward else 26) / _INCH:.3f}",
            "newrank": "true",
            "labeljust": "l",
            "nslimit": "20",  # a bound on the search for straight links
        },
        node_attr={"shape": "plain"},
        edge_attr={"arrowsize": "0.6"},
    )
    members: list[Member] = [(names[s.top], s.top.frame, {"label": _shape(s)}) for s in stacks]
    if entering := [link for link in links if link.source not in names]:
        ends = [link.target for link in entering]
        frame = _shared_frame(ends if len(ends) > 1 else [entering[0].source, *ends])
        members.append(("entry", frame, {"label": _room(1, 1)}))
    captioned = {box.frame for box in names if box.is_captioned}

    def describe(frame: Frame) -> dict[str, str]:
        height = 2 * LINE + 6 if frame in captioned else LINE + 2
        return {"label": _room(frame.width, height), "margin": "12"}

    frames = add_members(graph, members, describe)
    if entering:
        graph.body.append("{rank=min entry}")
    into, out_of = Counter(k.target for k in links), Counter(k.source for k in links)
    for place, link in enumerate(links):
        # The links of an unbranched run are the first to be kept short and straight.
        weight = 1 if into[link.target] > 1 else 2 if out_of[link.source] > 1 else 4
        if link.source.is_source and out_of[link.source] > 2:
            fan = [other for other in links if other.source is link.source]
            weight += link is fan[len(fan) // 2]  # so that it lies level with one of its readers
        look = {"id": str(place), "weight": str(weight)}
        if link in level:
            graph.body.append(f"{{rank=same {names[link.source]} {names[link.target]}}}")
        elif link.label and link.source in names and not downward:
            look["label"] = _room(label_width(link), LINE)
        elif has_labels and not downward:
            look["label"] = _room(16, 1)  # the gap between ranks alone would not hold an arrow
        if not downward and link not in level:
            look |= {"tailport": "top:e", "headport": "top:w"}
        graph.edge(names.get(link.source, "entry"), names[link.target], **look)
    return graph.source, frames


def _running_sums(stacks: list[BoxStack], links: Sequence[Link]) -> list[Link]:
    """The links of a + b + c + ..., whose boxes go in one column, as a sum does on paper."""
    into, out_of = Counter(k.target for k in links), Counter(k.source for k in links)
    sums = {
        box
        for box in (stack.top for stack in stacks if not stack.hung)
        if box.function in ("add", "subtract") and into[box] == 2 and box.frame is None
    }
    found = [k for k in links if {k.source, k.target} <= sums and out_of[k.source] == 1]
    chained = Counter(link.target for link in found)
    unlabelled = not any(link.label for link in links)
    return [k for k in found if unlabelled and chained[k.target] == 1 and not k.target.content.name]


def _shared_frame(boxes: list[Box]) -> Frame | None:
    lineages = [box.frame.lineage if box.frame else () for box in boxes]
    shared = [level[0] for level in zip(*lineages, strict=False) if len(set(level)) == 1]
    return shared[-1] if shared else None


def _shape(stack: BoxStack) -> str:
    """A label as large as the stack. Links meet it level with the top box."""
    (width, height), top = stack.size, stack.top.size[1]
    return _room(width, top, height - top) if stack.hung else _room(width, top)


def _room(width: int, *heights: int) -> str:
    """A label that is empty but takes up this much space. Its first row is the port `top`."""
    ports = [' PORT="top"', ""]
    rows = "".join(
        f'<TR><TD FIXEDSIZE="TRUE" WIDTH="{width}" HEIGHT="{height}"{port}></TD></TR>'
        for height, port in zip(heights, ports, strict=False)
    )
    return f"<<{_TABLE}>{rows}</TABLE>>"


def arrange(outline: Outline) -> tuple[list[Layout], bool]:
    """The rows of the picture, and whether the graph flows down the page instead."""
    boxes, links = outline.boxes, outline.links
    whole = lay_out(boxes, links)
    if whole.width <= WIDTH:
        return [whole], False
    parts = _balanced(boxes, _cut_points(outline), whole)
    rows = [lay_out(part, links) for part in parts] if len(parts) > 1 else [whole]
    widest = max(row.width for row in rows)
    if widest > WIDTH:
        column = lay_out(boxes, links, downward=True)
        if column.width < widest:
            return [column], True
    return rows, False


def _cut_points(outline: Outline) -> list[int]:
    """The places where a row may end: all that crosses comes from the last box before them."""
    places = {box: place for place, box in enumerate(outline.boxes)}
    blocked: set[int] = set()
    for link in outline.links:
        first, last = sorted((places[link.source], places[link.target]))
        blocked.update(range(first + (2 if first == places[link.source] else 1), last + 1))
    feeding = {link.source for link in outline.links}
    return [
        place + 1
        for box, place in places.items()
        if box.arguments and box in feeding and place + 1 not in blocked and place + 1 < len(places)
    ]


def _balanced(boxes: Sequence[Box], cut_points: list[int], whole: Layout) -> list[Sequence[Box]]:
    """The fewest rows that fit, and of those the ones that are most alike in width."""

    def cost(start: int, stop: int) -> float:
        areas = [whole.boxes[box] for box in boxes[start:stop]]
        width = max(area.right for area in areas) - min(area.x for area in areas) + _TURNS
        too_wide = max(0, width - WIDTH)
        frame = boxes[stop - 1].frame
        cut = set(frame.lineage if frame else ()) if stop < len(boxes) else set()
        cut &= set(after.lineage if cut and (after := boxes[stop].frame) else ())
        breaks = sum(3 if each.content.turns else 0.1 for each in cut)  # a loop is best seen whole
        return 1 + breaks + (width / WIDTH) ** 2 / 2 + (10 + too_wide if too_wide else 0)

    best: dict[int, tuple[float, list[int]]] = {0: (0, [0])}
    for stop in [*cut_points, len(boxes)]:
        best[stop] = min(
            (total + cost(start, stop), [*cuts, stop]) for start, (total, cuts) in best.items()
        )
    return [boxes[start:stop] for start, stop in itertools.pairwise(best[len(boxes)][1])]
