"""How far to go along a direction: until the loss is lower enough, and its slope flat enough.

Those are the strong Wolfe conditions. The search is that of Nocedal and Wright's Numerical
Optimization, with PyTorch's constants, so that both libraries take the same steps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from nbtensor.graph.devices import Array

_DECREASE = 1e-4  # the share of the fall that the first slope promises, which a step must achieve
_FLATNESS = 0.9  # the share of the first slope that may be left
_MOST_TRIES = 25
_MARGIN = 0.1  # of an interval: a try this near to an end would hardly narrow it


class Point(NamedTuple):
    """What was found `distance` along the direction."""

    distance: float
    loss: float
    slope: float
    gradient: Array


def strong_wolfe(
    evaluate: Callable[[float], Point], start: Point, guess: float, resolution: float
) -> Point:
    """A point that meets both conditions, or else the lowest that was found, which may be `start`.

    Distances that differ by less than `resolution` count as one.
    """

    def at(distance: float) -> Point:
        point = evaluate(distance)
        is_finite = math.isfinite(point.loss) and math.isfinite(point.slope)
        return point if is_finite else point._replace(loss=math.inf)  # so that it backs away

    def is_too_high(point: Point) -> bool:
        return point.loss > start.loss + _DECREASE * point.distance * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -_FLATNESS * start.slope

    # Go further and further, until a minimum lies between the last two points.
    before, point, tries = start, at(guess), 0
    while tries < _MOST_TRIES:
        if is_too_high(point) or (tries > 1 and point.loss >= before.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        nearest = point.distance + 0.01 * (point.distance - before.distance)
        before, point = point, at(_lowest(before, point, nearest, 10 * point.distance))
        tries += 1

    # Close in on it.
    low, high = _by_loss(before, point)
    was_near_end = False
    while tries < _MOST_TRIES and abs(high.distance - low.distance) >= resolution:
        left, right = sorted((low.distance, high.distance))
        distance, margin = _lowest(low, high, left, right), _MARGIN * (right - left)
        is_near_end = min(distance - left, right - distance) < margin
        if is_near_end and (was_near_end or distance in (left, right)):
            distance, is_near_end = min(max(distance, left + margin), right - margin), False
        point, was_near_end, tries = at(distance), is_near_end, tries + 1
        if is_too_high(point) or point.loss >= low.loss:
            low, high = _by_loss(low, point)
        elif is_flat(point):
            return point
        else:
            rises_towards_high = point.slope * (high.distance - low.distance) >= 0
            low, high = point, low if rises_towards_high else high
    return low


def _by_loss(a: Point, b: Point) -> tuple[Point, Point]:
    return (a, b) if a.loss <= b.loss else (b, a)


def _lowest(a: Point, b: Point, left: float, right: float) -> float:
    """The minimum of the cubic with the losses and slopes of two points, kept within bounds.

    If there is none, the middle of the bounds.
    """
    a, b = (a, b) if a.distance <= b.distance else (b, a)
    try:
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / (b.distance - a.distance)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        back = (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        back = math.nan
    if not math.isfinite(back):
        return (left + right) / 2
    return min(max(b.distance - (b.distance - a.distance) * back, left), right)
