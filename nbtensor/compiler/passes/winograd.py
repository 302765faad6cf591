"""Finding the 3 x 3 convolutions that take a quarter of the products with Winograd's method.

It is only another way to write the same fold, so no statement changes. A convolution and its
input's gradient have the image's axes outside and the window's inside. Its weight's gradient has
them the other way round.
"""

import math
from collections import defaultdict

from nbtensor.compiler.ir import Access, Buffer, Kernel, Winograd, buffer_of
from nbtensor.graph.dtypes import float32

TAPS, TILE = 3, 4  # along each axis: a window's size, and the results that are computed together
FEWEST_CHANNELS = 12  # on either side. With fewer, the transforms cost what the products save.
_FEWEST_TILES = 32  # among which the cost of transforming the weights is shared
_FEWEST_PRODUCTS = 2**23  # or the time to compile would hardly be won back
_MOST_INPUTS = 1024  # which are added one after another


def find_winograd(kernel: Kernel) -> Winograd | None:
    """The part that each loop axis plays, if the kernel is such a convolution and gains by it."""
    head, rank = kernel.head, len(kernel.dims)
    if not head.is_product or head.target.dtype != float32 or len(head.inner) < 2:
        return None
    seen, other = head.operands
    sizes = head.dims + head.inner
    if not all(isinstance(x.source, Buffer) and not x.source.rewritten for x in head.operands):
        return None
    slides = _slides(seen, other, sizes, rank)
    if len(slides) != 2:
        return None
    places, taps = (tuple(each) for each in zip(*slides, strict=True))
    of_weight = taps[0] < rank
    # Tiles overlap at an image's edges, where what follows the fold therefore runs twice.
    in_place = any(s.commits or buffer_of(s.target).rewritten for s in kernel.statements)
    if in_place and not of_weight:
        return None
    # An axis is known by whether it is folded away, and by which operands vary along it.
    kinds = defaultdict(list)
    for axis in (axis for axis in range(len(sizes)) if axis not in (*places, *taps)):
        kinds[axis >= rank, seen.varies(axis), other.varies(axis)].append(axis)
    inputs, images = kinds.pop((True, True, True), []), kinds.pop((False, True, False), [])
    inputs, images = (images, inputs) if of_weight else (inputs, images)
    outputs, _groups = kinds.pop((False, False, True), []), kinds.pop((False, True, True), [])
    if kinds or len(inputs) != 1 or len(outputs) != 1:
        return None
    found = Winograd(places, taps, inputs[0], outputs[0], tuple(images))
    channels = sizes[found.inputs], sizes[found.outputs]
    tiles = math.prod([*(sizes[a] for a in images), *(-(-sizes[a] // TILE) for a in places)])
    stops = math.prod(sizes[a] for a in (*images, *places))
    pays = (
        min(channels) >= FEWEST_CHANNELS
        and channels[0] <= _MOST_INPUTS
        and tiles >= _FEWEST_TILES
        and tiles * TILE**2 <= 1.8 * stops
        and math.prod(sizes) >= _FEWEST_PRODUCTS
    )
    in_vectors = seen.follows(found.inputs) is not None and other.follows(found.outputs) is not None
    return found if pays and in_vectors else None


def _slides(
    seen: Access, other: Access, sizes: tuple[int, ...], rank: int
) -> list[tuple[int, int]]:
    """For each axis of the image, the loop axes of the window's place and of its taps."""
    slides = []
    for part in seen.at:
        moving = [axis for axis, step in enumerate(part.steps) if step]
        for tap in (axis for axis in moving if sizes[axis] == TAPS):
            slides += [
                (place, tap)
                for place in moving
                if sizes[place] >= TILE
                and (place < rank) != (tap < rank)
                and part.steps[place] == 1
                and part.steps[tap] in ((1,) if tap < rank else (1, -1))
                and other.varies(max(place, tap))
                and not other.varies(min(place, tap))
            ]
    return slides if len({tap < rank for _, tap in slides}) == 1 else []
