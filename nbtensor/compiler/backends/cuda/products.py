"""Large sums of products as stacks of matrices, which cuBLAS multiplies.

A fold of two operands has axes along which only the left one moves, the *rows*, or only the right
one, the *columns*. Its inner axes are the *depth*, and the rest count through the *stack*. An
operand is a stack of matrices as it lies if each of those groups runs on like a single axis. If it
does not, as the windows of a convolution never do, it is copied first.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nbtensor.compiler.backends.cuda.parallel import in_two_stages, replaced, scratch
from nbtensor.compiler.ir import Access, Buffer, Form, Statement
from nbtensor.ops.kernels import LONGEST_MATRIX_PRODUCT

# Multiply-adds. Below this, a kernel of ours is done sooner, and fuses with what follows.
SMALLEST = 2**22
NARROWEST = 8  # rows or columns
LARGEST_COPY = 2**26  # elements. Above this, a product is taken piece by piece.
_TILE, _TILES = 64, 128  # about how cuBLAS cuts up the result, and how many tiles fill a GPU
_PRODUCTS_A_COPY = 64  # multiply-adds in the time that it takes to copy one element


class LoopAxis(NamedTuple):
    size: int
    steps: tuple[int, ...]  # one for each of some accesses


def merged(axes: Sequence[LoopAxis]) -> list[LoopAxis]:
    """The same loop, with neighbours joined wherever every access runs on from one to the next."""
    joined: list[LoopAxis] = []
    for size, steps in axes:
        if joined and joined[-1].steps == tuple(step * size for step in steps):
            size *= joined.pop().size
        joined.append(LoopAxis(size, steps))
    return joined


class Matrices(NamedTuple):
    """A stack of matrices. Along the rows or along the columns, the step is 1."""

    shape: tuple[int, ...]  # (stack, rows, columns)
    steps: tuple[int, ...]  # in elements

    @property
    def transposed(self) -> "Matrices":
        return Matrices(*((own[0], own[2], own[1]) for own in self))


class Product(NamedTuple):
    """The `detail` of a fold that cuBLAS computes, as target = operands[0] @ operands[1]."""

    left: Matrices
    right: Matrices
    out: Matrices  # row-major


class _Groups(NamedTuple):
    stack: list[int]
    rows: list[int]
    columns: list[int]
    depth: list[int]

    @property
    def sides(self) -> list[list[list[int]]]:
        """The groups of the left operand, of the right one and of the result."""
        stack, rows, columns, depth = self
        return [[stack, rows, depth], [stack, depth, columns], [stack, rows, columns]]


def through_cublas(fold: Statement) -> list[Statement] | None:
    """Statements that do what `fold` does, with a `Product` among them. None if it is not one."""
    if fold.op != "add" or len(fold.operands) != 2 or fold.target.dtype.kind != "f":
        return None
    full = fold.dims + fold.inner
    if math.prod(full) < SMALLEST or not all(isinstance(x.source, Buffer) for x in fold.operands):
        return None
    accesses = [*fold.operands, fold.target.placed(full, range(len(fold.dims)))]
    groups = min(_groupings(fold), key=lambda groups: _cost(accesses, groups), default=None)
    if groups is None:
        return None
    for access, own in zip(fold.operands, groups.sides, strict=False):
        size = math.prod(full[axis] for axis in _axes(access, own))
        if size > LARGEST_COPY and not _as_matrices(access, own):
            axis = max(range(len(full)), key=lambda axis: abs(access.flat().steps[axis]))
            return _in_pieces(fold, axis, -(-size // LARGEST_COPY))
    return _multiplied(fold, accesses, groups)


def _groupings(fold: Statement) -> Iterator[_Groups]:
    """With no axis, or any one, moved to the stack. A batch of images is often best there."""
    left, right = fold.operands
    full, steps = left.shape, fold.target.flat().steps
    outer = sorted(range(len(steps)), key=lambda axis: -steps[axis])
    stack = [axis for axis in outer if left.varies(axis) and right.varies(axis)]
    rows, columns = ([axis for axis in outer if not x.varies(axis)] for x in (right, left))
    for operand in fold.operands:
        along = operand.flat().steps
        depth = sorted(range(len(steps), len(full)), key=lambda axis: -abs(along[axis]))
        for moved in (None, *rows, *columns, *depth):
            rest = [[axis for axis in group if axis != moved] for group in (rows, columns, depth)]
            height, width, terms = (math.prod(full[axis] for axis in group) for group in rest)
            if min(height, width) >= NARROWEST and 1 < terms <= LONGEST_MATRIX_PRODUCT:
                yield _Groups(stack if moved is None else [moved, *stack], *rest)


def _cost(accesses: list[Access], groups: _Groups) -> float:
    """About the time, in copied elements."""
    full = accesses[0].shape
    stack, rows, columns, depth = (math.prod(full[axis] for axis in group) for group in groups)
    tiles = stack * -(-rows // _TILE) * -(-columns // _TILE)
    cost = tiles * _TILE**2 * depth / _PRODUCTS_A_COPY * max(1, _TILES / tiles) ** 0.5
    for access, own in zip(accesses, groups.sides, strict=True):
        is_result = access is accesses[2]
        if not _as_matrices(access, own, is_result):
            cost += math.prod(full[axis] for axis in _axes(access, own, is_result))
    return cost


def _axes(access: Access, groups: list[list[int]], is_result: bool = False) -> list[int]:
    """The axes of a copy, in order. The last is one that is read in long, dense runs."""
    stack, *sides = groups
    steps = access.flat().steps
    sides.sort(key=lambda group: -abs(steps[group[-1]]) - 8 / access.shape[group[-1]])
    return [*stack * (is_result or any(map(access.varies, stack))), *sides[0], *sides[1]]


def _as_matrices(
    access: Access, groups: list[list[int]], is_result: bool = False
) -> Matrices | None:
    steps = access.flat().steps
    runs = [merged([LoopAxis(access.shape[a], (steps[a],)) for a in group]) for group in groups]
    if any(len(run) > 1 for run in runs):
        return None
    stack, *sides = ((run[0].size, run[0].steps[0]) if run else (1, 0) for run in runs)
    (length, near), (_, far) = sorted(sides, key=lambda side: side[1])
    if near != 1 or not length <= far < 2**31 or stack[1] < (is_result and stack[0] > 1):
        return None
    return Matrices(*zip(stack, *sides, strict=True))


def _multiplied(fold: Statement, accesses: list[Access], groups: _Groups) -> list[Statement]:
    full, rank, first, placed = accesses[0].shape, len(fold.dims), [], []
    for access, own in zip(accesses, groups.sides, strict=True):
        is_result = access is accesses[2]
        if not _as_matrices(access, own, is_result):
            axes = _axes(access, own, is_result)
            copy = scratch(tuple(full[axis] for axis in axes), access.dtype)
            if not is_result:
                first.append(Statement(Form.MAP, "copy", copy.shape, [access.along(axes)], [copy]))
            access = copy.placed(full, axes)
        matrices = _as_matrices(access, own, is_result)
        assert matrices is not None
        placed.append((access, matrices))
    (a, left), (b, right), (result, out) = placed
    if out.steps[2] != 1:
        a, b, left, right, out = b, a, right.transposed, left.transposed, out.transposed
    product = Product(left, right, out)
    if result is accesses[2]:
        return replaced(fold, first, operands=[a, b], detail=product)
    first.append(Statement(Form.FOLD, "add", full, [a, b], [result], detail=product))
    return _summed(
        fold, first, result.along([*range(rank), *(a for a in groups.stack if a >= rank)])
    )


def _summed(fold: Statement, first: list[Statement], results: Access) -> list[Statement]:
    """`fold` as the sum of `results` over its inner axis, or as a copy if it has none."""
    if inner := results.shape[len(fold.dims) :]:
        *first, _ = replaced(fold, first, operands=[results], inner=inner)
        return first + in_two_stages(fold)
    return replaced(fold, first, form=Form.MAP, op="copy", operands=[results], inner=())


def _in_pieces(fold: Statement, axis: int, count: int) -> list[Statement]:
    """So that the copy of one piece can take the memory of the one before."""
    full, rank = fold.dims + fold.inner, len(fold.dims)
    length = max(full[axis] // count, 1)
    starts = range(0, full[axis], length)
    results = scratch((*fold.dims, *[len(starts)] * (axis >= rank)), fold.target.dtype)
    first = []
    for number, start in enumerate(starts):
        key = [slice(start, start + length) if a == axis else slice(None) for a in range(len(full))]
        target = results.sliced([*key[:rank], *[number] * (axis >= rank)])
        operands = [x.sliced(key) for x in fold.operands]
        kept = [a for a, size in enumerate(operands[0].shape) if size > 1]
        target, operands = (
            target.along([a for a in kept if a < rank]),
            [x.along(kept) for x in operands],
        )
        inner = operands[0].shape[len(target.shape) :]
        piece = replace(fold, dims=target.shape, operands=operands, targets=[target], inner=inner)
        piece.after = {}
        if not inner:
            piece.form, piece.op = Form.MAP, "multiply"
        first += (through_cublas(piece) or in_two_stages(piece)) if inner else [piece]
    return _summed(fold, first, results)
