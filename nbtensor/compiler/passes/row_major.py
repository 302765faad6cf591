"""Making the most of row-major arrays, which are all that an eager op takes and gives.

Most convolutions still run along their channels, so their images are transposed on the way in and
out. Any other kernel runs along the rows, however short they are.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from nbtensor.compiler.ir import (
    CACHE,
    Access,
    Buffer,
    Form,
    Kernel,
    Ramp,
    Statement,
    buffer_of,
    each_kernel,
)
from nbtensor.core.tensor import symbolic
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Spec
from nbtensor.graph.subgraph import Subgraph, input_like
from nbtensor.graph.walk import interpret
from nbtensor.ops.convolution import Convolution, conv2d, conv2d_weight, conv_transpose2d
from nbtensor.ops.movement import reshape
from nbtensor.ops.reductions import sum_
from nbtensor.ops.windows import NO_PADDING

_PART = CACHE  # bytes of images for each core, at the least
_PART_OVER_WEIGHT = 8  # as each part lays the weight out anew
_LARGEST_WEIGHT = 2**20  # elements. Past that, BLAS does better, as it takes the weight in blocks.
_WIDEST_VECTOR = 16
_FEWEST_PIXELS = 128  # in an image, for its products to run along them


class Parts(NamedTuple):
    """A graph for a part of the batch."""

    graph: Subgraph
    number: int  # of parts
    inputs: list[bool]  # for each, whether it is cut. Any other is the same for all parts.
    outputs: list[bool]  # any other is the sum of what the parts give


def in_parts(graph: Subgraph, cores: int) -> Parts:
    """Convolutions take a few images at a time, whose transposed copies then stay in the cache."""
    inner = graph.nodes[len(graph.inputs) :]
    images = {node for node in inner if node.op in (conv2d, conv_transpose2d)}
    images |= {node.inputs[0] for node in images}
    images |= {x for node in inner if node.op is conv2d_weight for x in node.inputs}
    number = 1
    if images and all(isinstance(node.op, Convolution) or node.op is sum_ for node in inner):
        sizes = {node: math.prod(node.shape) * node.dtype.itemsize for node in graph.nodes}
        weight = max(size for node, size in sizes.items() if node not in images)
        most = max(map(sizes.__getitem__, images)) // max(_PART * cores, _PART_OVER_WEIGHT * weight)
        (batch,) = {node.shape[0] for node in images}
        number = max(n for n in range(1, max(most, 1) + 1) if batch % n == 0)
    if number == 1:
        return Parts(graph, 1, [False] * len(graph.inputs), [True] * len(graph.outputs))
    parts: dict[Node, Node] = {}
    for x in graph.inputs:
        shape = (x.shape[0] // number, *x.shape[1:]) if x in images else x.shape
        parts[x] = input_like(Spec(shape, x.dtype), x.device)
    outputs = interpret(graph.outputs, lambda y, xs: make_node(y.op, tuple(xs), y.attrs), parts)
    part = Subgraph(map(parts.__getitem__, graph.inputs), outputs)
    are_cut = ([node in images for node in nodes] for nodes in (graph.inputs, graph.outputs))
    return Parts(part, number, *are_cut)


def rewritten(graph: Subgraph) -> Subgraph:
    """A graph that fills the arrays of this one's results alike, though perhaps in other shapes."""
    graph = graph.rewrite(_pointwise_as_product)
    # A kernel would end at a reshape, and the output be copied by another.
    outputs = [y.inputs[0] if y.op is reshape else y for y in graph.outputs]
    for place, y in enumerate(outputs):
        if y.op is conv2d_weight and y.shape[0] % _WIDEST_VECTOR == 0:
            outputs[place] = symbolic(y).reshape(y.shape[0], -1)._node()  # long rows to transpose
    return Subgraph(graph.inputs, [*outputs, *graph.updates.values()])


def _pointwise_as_product(old: Node, inputs: list[Node], attrs: dict[str, Any]) -> Node:
    """A 1x1 convolution is a matrix product, with nothing to transpose."""
    node = old.with_inputs(inputs, attrs)
    if not isinstance(node.op, Convolution):
        return node
    first, second, *bias = map(symbolic, inputs)
    kernel, pixels = attrs.get("kernel", second.shape[2:]), math.prod(first.shape[2:])
    is_plain = (attrs["groups"], attrs["stride"], attrs["padding"]) == (1, (1, 1), NO_PADDING)
    fits = attrs.get("size", first.shape[2:]) == first.shape[2:]
    weights = math.prod(node.shape if node.op is conv2d_weight else second.shape)
    if kernel != (1, 1) and weights > _LARGEST_WEIGHT:
        raise CompileError("its weight would not stay in the cache")
    if not (is_plain and fits) or kernel != (1, 1) or pixels < _FEWEST_PIXELS:
        return node
    images = first.reshape(*first.shape[:2], pixels)
    if node.op is conv2d_weight:
        out = (second.reshape(*second.shape[:2], pixels) @ images.mT).sum(0)
    else:
        weight = second.reshape(second.shape[:2])
        out = (weight if node.op is conv2d else weight.T) @ images
        out = out + bias[0][:, None] if bias else out
    return out.reshape(node.shape)._node()


def outputs_apart(statements: list[Statement]) -> list[Statement]:
    """Keep an output's copy out of a convolution's kernel, which would store it lane by lane."""
    if any(statement.channels is not None for statement in statements):
        for statement in statements:
            if statement.op == "copy" and buffer_of(statement.target).dense:
                statement.after = dict.fromkeys(statement.after, False)
    return statements


def transposed_directly(kernels: list[Kernel]) -> list[Kernel]:
    """A copy into padding or an output does its own transposing, in place of a pass before it."""
    if any(kernel.bodies for kernel in kernels):
        return kernels
    made = {k.head.target.source: k for k in kernels if k.head.form is Form.TRANSPOSE}
    readers = Counter[object](buffer for kernel in kernels for buffer in kernel.reads())
    spared = set()
    for kernel in kernels:
        copy = kernel.head
        if len(kernel.statements) > 1 or (copy.form, copy.op) != (Form.MAP, "copy"):
            continue
        (operand,) = copy.operands
        before = made.get(operand.source) if readers[operand.source] == 1 else None
        if before is not None:
            operand = operand._replace(source=before.head.operands[0].source)
        old, new = _running_axis(operand), _running_axis(copy.target)
        if old is not None and new is not None and old != new:
            kernel.statements = [replace(copy, form=Form.TRANSPOSE, operands=[operand])]
            kernel.axis = new
            spared.add(before)
    return [kernel for kernel in kernels if kernel not in spared]


def _running_axis(x: Access) -> int | None:
    """The one loop axis along which neighbours in memory follow each other."""
    if not isinstance(x.source, Buffer) or x.source.axis is None:
        return None
    axes = [axis for axis in range(len(x.shape)) if x.follows(axis) == x.source.axis]
    return axes[0] if len(axes) == 1 else None


def join_rows(kernel: Kernel) -> None:
    """Let the vectors run on into the next row, wherever all arrays do. They have their strides."""
    head, forms = kernel.head, {statement.form for statement in kernel.statements}
    along = kernel.axis if kernel.dot is None else kernel.dot
    if along is None or head.is_product or not forms <= {Form.MAP, Form.FOLD}:
        return
    used = [*(s.operands[place] for s, place in kernel.loads()), *kernel.stores()]
    used += [x for s in kernel.statements for x in s.operands if isinstance(x.source, Ramp)]
    steps = [x.flat().steps for x in used if along < len(x.shape)]
    sizes, rank = [*kernel.dims, *head.inner], len(kernel.dims)
    for axis in reversed(range(rank if along >= rank else 0, along)):
        if all(step[axis] == step[along] * sizes[along] for step in steps):
            sizes[along], sizes[axis] = sizes[along] * sizes[axis], 1

    def joined(x: Access) -> Access:
        return x._replace(shape=tuple(sizes[: len(x.shape)]))

    for statement in kernel.statements:
        statement.dims = tuple(sizes[:rank])
        statement.operands = list(map(joined, statement.operands))
        statement.targets = list(map(joined, statement.targets))
    head.inner = tuple(sizes[rank:])


def can_overwrite(feed: Access, output: Access, kernels: list[Kernel]) -> bool:
    """Whether the two may be one array, as each element is last read just where it is written."""
    source, target = buffer_of(feed), buffer_of(output)
    writers = [kernel for kernel in each_kernel(kernels) if target in kernel.stored]
    if feed.shape != output.shape or feed.dtype != output.dtype or len(writers) != 1:
        return False
    if any(kernel.bodies for kernel in kernels):
        return False
    writer, *later = kernels[kernels.index(writers[0]) :]
    places = {x.flat() for s in writer.statements for x in s.operands if x.source is source}
    places |= {x.flat() for x in writer.stores() if x.source is target}
    is_elementwise = all(statement.form is Form.MAP for statement in writer.statements)
    return is_elementwise and len(places) == 1 and not any(source in k.reads() for k in later)
