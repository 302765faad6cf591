"""Choosing the large inputs that kernels read where they lie, without a copy in the arena."""

from collections.abc import Sequence

from nbtensor.compiler.ir import Access, Form, Kernel, Statement, buffer_of
from nbtensor.compiler.passes.vectors import wanted_axis

_LARGE = 2**15  # bytes. A smaller copy costs little, and leaves the values in the nearest cache.


def choose_borrowed(feeds: Sequence[Access], kernels: Sequence[Kernel]) -> None:
    """A feed of several rows is gathered from all over the data, so only single rows qualify."""
    needs_a_copy = {
        statement.operands[position].source
        for kernel in kernels
        for statement, position in kernel.loads()
        if statement.form is Form.HOST or _needs_alignment(kernel, statement, position)
    }
    for feed in feeds:
        buffer = buffer_of(feed)
        large = feed.nbytes >= _LARGE
        buffer.borrowed = large and feed.shape[0] == 1 and buffer not in needs_a_copy


def _needs_alignment(kernel: Kernel, statement: Statement, position: int) -> bool:
    """Whether a product loads the same vectors again and again.

    NumPy does not start an array on a cache line, so each of those loads could touch two.
    """
    operand, along = statement.operands[position], wanted_axis(kernel, statement)
    if statement.form is not Form.FOLD or kernel.blocks or along is None:
        return False
    return operand.varies(along) and not all(map(operand.varies, range(len(kernel.dims))))
