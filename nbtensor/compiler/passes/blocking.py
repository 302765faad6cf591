"""Choosing the matrix products that are too large for the caches, and the size of their blocks."""

import math

from nbtensor.compiler.ir import Blocking, Form, Kernel, buffer_of
from nbtensor.native import Machine

_LARGE = 2**18  # bytes in the two operands of one product
_FEWEST_ROWS = 48  # among which the cost of copying a panel is shared
_LONGEST_STRETCH = 256  # so that a panel stays in the first-level cache
# AVX-512's tiles are four times as large. They keep up with the second-level cache, so blocks pay
# only for operands that are far larger than it, and a panel may live there.
_LARGE_FOR_WIDE, _LONGEST_STRETCH_FOR_WIDE = 2**22, 512


def choose_blocks(kernel: Kernel, machine: Machine) -> None:
    """Set `blocks` if the kernel gains by it, and give its unfinished sums a place to wait."""
    head, axis = kernel.head, kernel.axis
    large, longest = _LARGE, _LONGEST_STRETCH
    if machine.lanes >= 16:
        large, longest = _LARGE_FOR_WIDE, _LONGEST_STRETCH_FOR_WIDE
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
    if size <= large or head.dims[rows] < _FEWEST_ROWS or head.dims[axis] < 2 * machine.lanes:
        return
    stretches = math.ceil(depth / longest)
    kernel.blocks = Blocking(rows, shared, math.ceil(depth / stretches))
    if stretches > 1 and (sums := buffer_of(head.target)) not in kernel.stored:
        sums.axis, sums.glued = axis, []
        kernel.stored = kernel.stored | {sums}
