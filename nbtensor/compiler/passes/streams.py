"""Fetching memory ahead while a product keeps the multipliers busy.

A core has few requests to memory under way at once, so a kernel that asks for many lines together
waits for them. A product's inner loop has time to spare, and can ask for a line now and then.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nbtensor.compiler.ir import CACHE, Access, Kernel, affine, buffer_of, each_kernel
from nbtensor.compiler.passes.cuts import touched

_LONGEST = CACHE // 2  # bytes that are fetched ahead from one array
_MOST_STREAMS = 3


class Stream(NamedTuple):
    """What the next turn of some loop will need from an array."""

    access: Access
    loops: int  # how many of the kernel's outer loops stand still meanwhile
    start: int  # in bytes from the first element of the present turn
    size: int


def note_sequences(kernels: Sequence[Kernel]) -> None:
    """In each loop, let the largest product fetch the next rows of the long sequences."""
    for loop in (kernel for kernel in each_kernel(kernels) if kernel.bodies):
        inside = [kernel for kernel in loop.bodies[0] if not kernel.bodies]
        if products := [kernel for kernel in inside if kernel.head.is_product]:
            host = max(products, key=lambda kernel: sum(x.nbytes for x in kernel.head.operands))
            rows = (_row(x, host) for kernel in inside for x in touched(kernel) if x.shifts)
            host.sequences = list(dict.fromkeys(filter(None, rows)))


def _row(x: Access, host: Kernel) -> Access | None:
    """The start of the row that `x` is in, if each row lies in one piece."""
    buffer, (_, steps) = buffer_of(x), max(x.shifts)
    moved = [stride for stride, step in zip(buffer.strides, steps, strict=True) if step]
    if buffer.size <= CACHE // 2 or moved != [max(buffer.strides)]:
        return None
    starts = (part.offset if step else 0 for part, step in zip(x.at, steps, strict=True))
    return x._replace(shape=host.dims, at=tuple(affine(len(host.dims), {}, n) for n in starts))


def find_streams(kernel: Kernel, outer: Sequence[int]) -> list[Stream]:
    """The longest, for a product whose outer loops run over these axes."""
    found = []
    for row in kernel.sequences:
        step = max(row.turn_strides())[1] * row.dtype.itemsize
        found.append(Stream(row, 0, step, abs(step)))
    # In a weight's gradient, a window's taps only go over the same part of the images again.
    given = kernel.head.operands[1]
    taps = [a for a in outer if given.nbytes > kernel.head.target.nbytes and not given.varies(a)]
    for x in (x for x in touched(kernel) if x.nbytes > CACHE):
        steps = [step * x.dtype.itemsize for step in x.flat().steps]
        for loops, axis in reversed(list(enumerate(outer, 1))):
            inner = [a for a in range(len(steps)) if a not in outer[:loops]]
            reach = sum(max(steps[a], 0) * (x.shape[a] - 1) for a in inner)
            # A turn must use most of what it passes over, and no more than a few windows' height.
            is_dense = steps[axis] <= 2 * reach <= 16 * steps[axis]
            if is_dense and all(map(x.varies, outer[:loops])) and axis not in taps:
                found.append(Stream(x, loops, max(reach, steps[axis]), steps[axis]))
                break
    found = [stream for stream in found if stream.size <= _LONGEST]
    return sorted(found, key=lambda stream: -stream.size)[:_MOST_STREAMS]
