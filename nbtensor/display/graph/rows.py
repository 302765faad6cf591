"""Fitting a long graph to the width of a cell, by wrapping it into rows as one wraps text."""

import itertools
from collections.abc import Sequence

from nbtensor.display.graph.layout import Layout, lay_out
from nbtensor.display.graph.outline import Box, Outline

WIDTH = 850  # pixels; what is still wider scrolls

_TURNS = 60  # the room that a row needs for the links that come in and go on


def arrange(outline: Outline) -> tuple[list[Layout], bool]:
    """The rows of the picture, and whether the graph flows down the page instead."""
    boxes, links = outline.boxes, outline.links
    whole = lay_out(boxes, links)
    if whole.width <= WIDTH:
        return [whole], False
    parts = _balanced(boxes, _waists(outline), whole)
    rows = [lay_out(part, links) for part in parts] if len(parts) > 1 else [whole]
    widest = max(row.width for row in rows)
    if widest > WIDTH:
        column = lay_out(boxes, links, downward=True)
        if column.width < widest:
            return [column], True
    return rows, False


def _waists(outline: Outline) -> list[int]:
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


def _balanced(boxes: Sequence[Box], waists: list[int], whole: Layout) -> list[Sequence[Box]]:
    """The fewest rows that fit, and of those the ones that are most alike in width."""

    def cost(start: int, stop: int) -> float:
        areas = [whole.boxes[box] for box in boxes[start:stop]]
        width = max(area.right for area in areas) - min(area.x for area in areas) + _TURNS
        too_wide = max(0, width - WIDTH)
        frame = boxes[stop - 1].frame
        cut = set(frame.lineage if frame else ()) if stop < len(boxes) else set()
        cut &= set(after.lineage if cut and (after := boxes[stop].frame) else ())
        breaks = sum(3 if each.face.turns else 0.1 for each in cut)  # a loop is best seen whole
        return 1 + breaks + (width / WIDTH) ** 2 / 2 + (10 + too_wide if too_wide else 0)

    best: dict[int, tuple[float, list[int]]] = {0: (0, [0])}
    for stop in [*waists, len(boxes)]:
        best[stop] = min(
            (total + cost(start, stop), [*cuts, stop]) for start, (total, cuts) in best.items()
        )
    return [boxes[start:stop] for start, stop in itertools.pairwise(best[len(boxes)][1])]
