"""Products in bfloat16, as statements.

The processor takes two bfloat16 numbers from each 32-bit lane, and adds both products to a float32
total. So each operand is packed: its element k shares a lane with its element k + depth / 2, which
an elementwise op can do in any layout. The fold then runs over half the depth, like any other.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbtensor.compiler.ir import Access, Affine, Slide, affine
from nbtensor.compiler.passes.winograd import best_tiling
from nbtensor.graph.dtypes import float32, uint32
from nbtensor.graph.node import Node
from nbtensor.ops.convolution import Convolution, conv2d_weight, conv_transpose2d

if TYPE_CHECKING:
    from nbtensor.compiler.passes.statements import Writer

_ALL = slice(None)
_FEWEST_CHANNELS = 4
_PACKED_SHARE = 0.5  # of the time that the plain way takes in float32, with the packing


def is_quicker_unpacked(node: Node, lanes: int) -> bool:
    """Whether it is a convolution with too few channels to pack, or one of Winograd's best cases.

    A convolution and its gradients get the same answer, so that they share their operands.
    """
    if not isinstance(node.op, Convolution) or node.dtype != float32:
        return False
    weight = node.shape if node.op is conv2d_weight else node.inputs[1].shape
    inputs, outputs = weight[1], weight[0] // node.attrs["groups"]
    if min(inputs, outputs) < _FEWEST_CHANNELS:
        return True
    result = {conv2d_weight: node.inputs[1], conv_transpose2d: node.inputs[0]}.get(node.op, node)
    images, _, *stops = result.shape
    slides = map(Slide, stops, weight[2:], node.attrs["stride"], node.attrs["dilation"])
    found = best_tiling([s for s in slides if s.length > 1], images, inputs, outputs, lanes)
    # An odd number of channels cannot be packed.
    return found is not None and (found[0] < _PACKED_SHARE or bool(inputs % 2 or outputs % 2))


def rounded(writer: "Writer", x: Access) -> Access:
    """Still in float32, for a product that is not packed."""
    return _converted(writer, "bfloat16", [x])


def product(
    writer: "Writer", operands: Sequence[Access], rank: int, channels: int | None
) -> Access:
    """What `Writer.fold` gives for two operands, if they are rounded first."""
    shape = operands[0].shape
    inner = [axis for axis in range(rank, len(shape)) if shape[axis] > 1]
    sliding = {a for x in operands for part in _overlapping(x) for a in _moving(x.at[part])}
    # An odd depth leaves a last term, which is cheap only if no other axis is folded.
    usable = [a for a in inner if shape[a] >= 4 and (shape[a] % 2 == 0 or len(inner) == 1)]
    if not usable:
        return writer.plain_fold("add", [rounded(writer, x) for x in operands], rank, channels)
    axis = max(usable, key=lambda axis: (axis not in sliding, shape[axis]))
    half = shape[axis] // 2

    def part(x: Access, start: int, stop: int) -> Access:
        return x.sliced([slice(start, stop) if a == axis else _ALL for a in range(len(shape))])

    halves = ([part(x, 0, half), part(x, half, 2 * half)] for x in operands)
    pairs = [_converted(writer, "bfloat16_pair", each) for each in halves]
    total = writer.plain_fold("add", pairs, rank, channels, float32)
    if shape[axis] % 2 == 0:
        return total
    last = product(writer, [part(x, 2 * half, shape[axis]) for x in operands], rank, None)
    return writer.map("add", total.shape, float32, [total, last])


def _moving(index: Affine) -> list[int]:
    return [axis for axis, step in enumerate(index.steps) if step]


def _overlapping(x: Access) -> list[int]:
    """The axes of the source along which a window slides, and so meets elements several times."""
    found = []
    for part, index in enumerate(x.at):
        axes = _moving(index)
        alone = all(sum(bool(each.steps[a]) for each in x.at) == 1 for a in axes)
        if alone and math.prod(x.shape[a] for a in axes) > len(x.reach(part)):
            found.append(part)
    return found


def _converted(writer: "Writer", op: str, operands: list[Access]) -> Access:
    """An elementwise op on accesses that differ only by an offset, once for each element."""
    x = operands[0]
    reaches = {part: x.reach(part) for part in _overlapping(x)}
    sliding = {axis for part in reaches for axis in _moving(x.at[part])}
    kept = [axis for axis in range(len(x.shape)) if x.varies(axis) and axis not in sliding]
    shape = (*(x.shape[axis] for axis in kept), *map(len, reaches.values()))

    def once_each(operand: Access) -> Access:
        at = list(operand.placed(shape, [*map({a: n for n, a in enumerate(kept)}.get, axes)]).at)
        for axis, (part, reach) in enumerate(reaches.items(), len(kept)):
            start = reach.start + operand.at[part].offset - x.at[part].offset
            at[part] = affine(len(shape), {axis: 1}, start)
        return operand._replace(shape=shape, at=tuple(at))

    axes = range(len(x.shape))
    dtype = uint32 if len(operands) == 2 else float32
    result = writer.shared_map(op, dtype, list(map(once_each, operands)))
    counters = [affine(len(axes), {axis: 1}) for axis in kept]
    counters += [Affine(x.at[p].offset - r.start, x.at[p].steps) for p, r in reaches.items()]
    return result.through(x.shape, counters)
