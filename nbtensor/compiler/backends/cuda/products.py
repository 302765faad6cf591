"""The folds that are plain matrix products. cuBLAS computes those, through `cupy.matmul`."""

from collections.abc import Sequence
from typing import NamedTuple

from nbtensor.compiler.ir import Access, Buffer, Dims, Form, Statement


class Matrices(NamedTuple):
    """A stack of matrices that starts at the first element of `access`."""

    access: Access
    shape: Dims
    steps: Dims  # in elements


class Product(NamedTuple):
    left: Matrices
    right: Matrices
    out: Matrices


class LoopAxis(NamedTuple):
    size: int
    steps: Dims  # one for each of some accesses


def merged(axes: Sequence[LoopAxis]) -> list[LoopAxis]:
    """The same loop, with neighbours joined wherever every access runs on from one to the next."""
    joined: list[LoopAxis] = []
    for size, steps in axes:
        if joined and joined[-1].steps == tuple(step * size for step in steps):
            size *= joined.pop().size
        joined.append(LoopAxis(size, steps))
    return joined


def as_product(fold: Statement) -> Product | None:
    """`fold` as out = left @ right, if it is that. Its buffers must have their strides."""
    operands, rank = fold.operands, len(fold.dims)
    if fold.form is not Form.FOLD or fold.op != "add" or len(operands) != 2:
        return None
    if fold.target.dtype.kind != "f" or not all(isinstance(x.source, Buffer) for x in operands):
        return None
    accesses = (fold.target, *operands)
    steps = [(*x.flat().steps, *[0] * len(fold.inner)) for x in accesses]
    axes = [
        LoopAxis(size, tuple(s[a] for s in steps)) for a, size in enumerate(fold.dims + fold.inner)
    ]
    if any(step < 0 for axis in axes for step in axis.steps):
        return None
    outer, inner = (
        merged(sorted(part, key=lambda axis: axis.steps, reverse=True))
        for part in (axes[:rank], axes[rank:])
    )
    # The axes along which only one operand moves. The other axes count through the stack.
    own = {side: [axis for axis in outer if not axis.steps[3 - side]] for side in (1, 2)}
    if len(inner) != 1 or not all(inner[0].steps[1:]) or not all(own.values()):
        return None
    left, right = sorted(own, key=lambda side: -own[side][-1].steps[0])  # `out` is row-major
    rows, columns = own[left][-1], own[right][-1]
    stack = [axis for axis in outer if axis is not rows and axis is not columns]

    def matrices(side: int, *last: LoopAxis) -> Matrices:
        shape = tuple(axis.size if axis.steps[side] else 1 for axis in (*stack, *last))
        return Matrices(accesses[side], shape, tuple(axis.steps[side] for axis in (*stack, *last)))

    return Product(
        matrices(left, rows, *inner), matrices(right, *inner, columns), matrices(0, rows, columns)
    )
