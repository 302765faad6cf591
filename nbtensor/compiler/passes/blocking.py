"""Choosing the matrix products that are too large for the caches, and the size of their blocks."""

import math

from nbtensor.compiler.ir import CACHE, Blocking, Buffer, Form, Kernel, buffer_of
from nbtensor.native import Machine

_LARGE = 2**18  # bytes in the two operands of one product
# AVX-512's tiles are four times as large. They keep up with the second-level cache, so with few
# rows, blocks pay only for operands that are far larger than it.
_LARGE_FOR_WIDE = 2**22
_FEWEST_ROWS = 48  # among which the cost of copying a panel is shared
_MANY_ROWS = 192  # for which it hardly counts, so blocks pay as soon as the arrays leave the cache
_LONGEST_STRETCH = 384  # so that a band of rows stays in the first-level cache
_SHALLOWEST = 48  # with fewer terms, a tile is over before its memory can arrive


def choose_blocks(kernel: Kernel, machine: Machine) -> None:
    """Set `blocks` if the kernel gains by it, and give its unfinished sums a place to wait."""
    head, axis = kernel.head, kernel.axis
    if head.form is not Form.FOLD or axis is None or kernel.dot is not None:
        return
    if not head.is_product or len(head.inner) != 1 or head.target.dtype.kind != "f":
        return
    shared = int(head.operands[1].varies(axis))
    own = [a for a in range(len(head.dims)) if not head.operands[shared].varies(a)]
    if head.operands[1 - shared].varies(axis) or not own:
        return
    rows, (depth,) = max(reversed(own), key=head.dims.__getitem__), head.inner
    size = (head.dims[rows] + head.dims[axis]) * depth * head.target.dtype.itemsize
    count = math.prod(head.dims[a] for a in own)
    is_large = size > (_LARGE_FOR_WIDE if machine.lanes >= 16 else _LARGE)
    touched = sum(x.nbytes for x in (*head.operands, head.target))
    # A narrow operand that the cache holds whole is as good as a panel.
    is_narrow = head.dims[axis] <= 8 * machine.lanes and head.operands[shared].nbytes < 1.5 * CACHE
    streams = count >= _MANY_ROWS and depth >= _SHALLOWEST and touched > 3 * CACHE and not is_narrow
    if not (is_large or streams) or count < _FEWEST_ROWS or head.dims[axis] < 2 * machine.lanes:
        return
    if not all(isinstance(x.source, Buffer) for x in head.operands):
        return
    stretches = math.ceil(depth / _LONGEST_STRETCH)
    kernel.blocks = Blocking(rows, shared, math.ceil(depth / stretches))
    if stretches > 1 and (sums := buffer_of(head.target)) not in kernel.stored:
        sums.axis, sums.glued = axis, []
        kernel.stored = kernel.stored | {sums}
