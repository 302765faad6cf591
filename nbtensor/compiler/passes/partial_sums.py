"""Long folds with few results, such as a norm's statistics, in two stages.

Threads share a fold out by its results, so these would stay with one or two of them. The first
stage folds some parts, each by itself, and the second folds those. The parts are the same for any
number of threads.
"""

import math
from dataclasses import replace

from nbtensor.compiler.ir import Access, Buffer, Form, Kernel, Statement, affine
from nbtensor.compiler.passes.cuts import Costs
from nbtensor.native import Machine

_LONG = 50_000  # cycles
_PARTS = 32
_FEW = 16  # vectors of results
_FEW_TILES, _FEW_DOTS = 64, 1024  # results of a product of matrices, which must fill whole tiles
_DEEP = 64  # vectors in a part of a dot product, beside which adding up the lanes hardly counts


def in_stages(kernels: list[Kernel], machine: Machine) -> list[Kernel]:
    for kernel in kernels:
        kernel.bodies = [in_stages(body, machine) for body in kernel.bodies]
    return [stage for kernel in kernels for stage in _stages(kernel, machine)]


def _stages(kernel: Kernel, machine: Machine) -> list[Kernel]:
    head, dims, rank = kernel.head, kernel.dims, len(kernel.dims)
    if head.form is not Form.FOLD or kernel.winograd or (kernel.axis, kernel.dot) == (None, None):
        return [kernel]
    if not _has_few_results(kernel, machine) or Costs(kernel, machine).whole < _LONG:
        return [kernel]
    sizes = dims + head.inner
    units = {a: machine.lanes if a == kernel.dot else 1 for a in range(rank, len(sizes))}
    # The first axis that is long enough. That is often the batch, by which other kernels are cut.
    axis = max(units, key=lambda a: min(sizes[a] // units[a], _PARTS // 2))
    length = _part_length(sizes[axis], units[axis])
    parts, rest = divmod(sizes[axis], length)
    if parts < 2:
        return [kernel]
    along = 0 if kernel.axis is None else kernel.axis + 1
    sums = Buffer((parts + bool(rest), *dims), head.target.dtype, axis=along)
    whole = Access.whole(sums)

    def stage(first: int, count: int, size: int) -> Kernel:
        shape = (count, *(size if a == axis else n for a, n in enumerate(sizes)))
        counters = [affine(len(shape), {a + 1: 1}) for a in range(len(sizes))]
        counters[axis] = affine(len(shape), {0: length, axis + 1: 1}, first * length)
        fold = replace(
            head,
            dims=shape[: rank + 1],
            inner=shape[rank + 1 :],
            operands=[x.through(shape, counters) for x in head.operands],
            targets=[whole.sliced([slice(first, first + count), *[slice(None)] * rank])],
            channels=None if head.channels is None else head.channels + 1,
        )
        return Kernel([fold], {sums}, along, None if kernel.dot is None else kernel.dot + 1)

    terms = whole.along([*range(1, rank + 1), 0])
    total = Statement(Form.FOLD, head.op, dims, [terms], head.targets, sums.dims[:1])
    total.origin = head.origin
    last = Kernel([total, *kernel.statements[1:]], kernel.stored, kernel.axis)
    return [stage(0, parts, length), *([stage(parts, 1, rest)] if rest else []), last]


def _has_few_results(kernel: Kernel, machine: Machine) -> bool:
    head, dims = kernel.head, kernel.dims
    across = kernel.axis if kernel.dot is None else None
    results = math.prod(machine.vectors_in(n) if a == across else n for a, n in enumerate(dims))
    if not head.is_product or len(dims) == 1:
        return results < _FEW
    if kernel.dot is not None and math.prod(head.inner) >= _PARTS * _DEEP * machine.lanes:
        return results < _FEW_DOTS
    return results < _FEW_TILES


def _part_length(size: int, unit: int) -> int:
    """For `_PARTS` parts, or for somewhat more or fewer if that leaves no rest."""
    most = max(size // unit // _PARTS, 1) * unit
    lengths = [*range(most, most // 2, -unit), *range(most, 2 * most + 1, unit)]
    return next((n for n in lengths if size % n == 0), most)
