"""Finding the convolutions that Winograd's method computes with far fewer products.

It is only another way to write the same fold, so no statement changes. A convolution and its
input's gradient have the image's axes outside and the window's inside. Its weight's gradient has
them the other way round.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

from nbtensor.compiler.ir import CACHE, Buffer, Kernel, Slide, Statement, Winograd, buffer_of
from nbtensor.graph.dtypes import float32

# The inputs that a tile can have along an axis, and how many operations it takes to transform each.
_SIDES = {4: 2.2, 6: 3, 8: 3.6}
_MOST_POINTS = 36  # in a tile. More would round too much.
_FEWEST_CHANNELS = 12  # on either side
_FEWEST_PRODUCTS = 2**23  # or the time to compile would hardly be won back
_MOST_TERMS = 1024  # which are added one after another
_WORTH_IT = 0.85  # times the plain way's time


def tile_lengths(slides: Sequence[Slide]) -> list[int]:
    """The stops that are computed together along each axis. They lie a dilation apart."""
    return [slide.side + 1 - slide.taps for slide in slides]


def tile_counts(slides: Sequence[Slide]) -> list[int]:
    pairs = zip(slides, tile_lengths(slides), strict=True)
    return [math.ceil(s.stops / (tile * abs(s.gap))) * abs(s.gap) for s, tile in pairs]


def best_tiling(
    slides: Sequence[Slide], images: int, inputs: int, outputs: int, lanes: int
) -> tuple[float, tuple[Slide, ...]] | None:
    """About what part of the plain way's time it takes, and the slides with their sides.

    None if it would gain little. A small tile saves fewer products, but may fit the image better.
    """
    if len(slides) not in (1, 2) or min(inputs, outputs) < _FEWEST_CHANNELS:
        return None
    if any(slide.taps == 1 or (slide.stride != 1 and slide.gap != 1) for slide in slides):
        return None
    products = images * math.prod(s.stops * s.length for s in slides) * inputs
    phases = math.prod(slide.stride for slide in slides)
    if products * outputs < _FEWEST_PRODUCTS or phases * inputs > _MOST_TERMS:
        return None
    vectors = math.ceil(outputs / lanes)

    def share(slides: Sequence[Slide]) -> float:
        # In products of vectors, for one point. Inputs are transformed anew for every four vectors.
        points, tiles = math.prod(s.side for s in slides), images * math.prod(tile_counts(slides))
        weights, each = phases * inputs * vectors, sum(_SIDES[s.side] for s in slides)
        transforms = each * (phases * math.ceil(inputs / lanes) * math.ceil(vectors / 4) + vectors)
        far = points * weights * lanes * float32.itemsize > CACHE
        cost = tiles * (weights * (1.3 if far else 1.15) + transforms)
        return points * (cost + weights * each * (1 + 3 * far)) / (products * vectors)

    def sides(slide: Slide) -> Iterator[Slide]:
        for sized in (slide._replace(side=side) for side in _SIDES):
            if 1 < tile_lengths([sized])[0] <= slide.stops // abs(slide.gap):
                yield sized

    tilings = product(*map(sides, slides))
    exact = (each for each in tilings if math.prod(s.side for s in each) <= _MOST_POINTS)
    best = min(((share(each), each) for each in exact), default=None)
    return best if best and best[0] < _WORTH_IT else None


def find_winograd(kernel: Kernel, lanes: int) -> Winograd | None:
    """The part that each loop axis plays, if the kernel is a convolution that gains by it."""
    head, rank = kernel.head, len(kernel.dims)
    is_plain = head.is_product and head.operands[0].dtype == float32  # not pairs of bfloat16
    if not is_plain or not (pairs := list(_sliding(head))):
        return None
    if not all(isinstance(x.source, Buffer) and not x.source.rewritten for x in head.operands):
        return None
    (seen, other), sizes = head.operands, head.dims + head.inner
    of_weight = all(sizes[kept] < sizes[folded] for (kept, _), (folded, _) in pairs)
    pairs = [pair[::-1] for pair in pairs] if of_weight else pairs
    slides = tuple(Slide(sizes[p], sizes[t], stride, gap) for (p, stride), (t, gap) in pairs)
    places, taps = (tuple(pair[side][0] for pair in pairs) for side in (0, 1))
    # Tiles overlap at an image's edges, where what follows the fold therefore runs twice.
    in_place = any(s.commits or buffer_of(s.target).rewritten for s in kernel.statements)
    backwards = any(slide.gap < 0 for slide in slides)
    if (backwards if of_weight else in_place) or any(slide.stride < 0 for slide in slides):
        return None
    # An axis is known by whether it is folded away, and by which operands vary along it.
    kinds = defaultdict(list)
    for axis in (axis for axis in range(len(sizes)) if axis not in (*places, *taps)):
        kinds[axis >= rank, seen.varies(axis), other.varies(axis)].append(axis)
    inputs, images = kinds.pop((True, True, True), []), kinds.pop((False, True, False), [])
    inputs, images = (images, inputs) if of_weight else (inputs, images)
    outputs, _groups = kinds.pop((False, False, True), []), kinds.pop((False, True, True), [])
    if kinds or len(inputs) != 1 or len(outputs) != 1 or len({*places, *taps}) < 2 * len(pairs):
        return None
    if seen.follows(inputs[0]) is None or other.follows(outputs[0]) is None:
        return None
    count = math.prod(sizes[axis] for axis in images)
    if (found := best_tiling(slides, count, sizes[inputs[0]], sizes[outputs[0]], lanes)) is None:
        return None
    share, slides = found
    return Winograd(slides, places, taps, inputs[0], outputs[0], tuple(images), of_weight, share)


def _sliding(fold: Statement) -> Iterator[tuple[tuple[int, int], ...]]:
    """A kept and a folded loop axis, with their steps, wherever two move along an image's axis."""
    (seen, other), rank = fold.operands, len(fold.dims)
    for part in seen.at:
        moving = [(axis, step) for axis, step in enumerate(part.steps) if step]
        own = [(a, step) for a, step in moving if other.varies(a) == (a >= rank)]
        alone = all(sum(bool(each.steps[a]) for each in seen.at) == 1 for a, _ in own)
        if [axis >= rank for axis, _ in own] == [False, True] and alone:
            yield tuple(own)
