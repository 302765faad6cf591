"""Sharing a step out among threads.

A large kernel is cut into pieces along one of its loop axes, and a small one stays with the first
thread. No sum is ever split, and no choice depends on timing, so a run repeats exactly.
"""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from nbtensor.compiler.ir import Access, Buffer, Form, Kernel, affine, buffer_of
from nbtensor.compiler.passes.vectors import kernel_cycles
from nbtensor.native import Machine

MOST_THREADS = 256
_WORTH_CUTTING = 8_000  # cycles in a piece of a kernel
_WORTH_A_THREAD = 400_000  # cycles in a step
_BYTES_A_CYCLE = 16  # that reach a core from outside its own caches
_BYTES_BETWEEN_CORES = 4  # in a cycle, from a cache of another core


class ParallelKernel(NamedTuple):
    kernel: Kernel
    pieces: list[Kernel]  # one for each of the first so many threads
    waits: bool  # all threads must have finished the earlier kernels


@cache
def cores() -> int:
    """Those that this process may use. A container or the user may allow it fewer than it shows."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count or 1, int(quota) // int(period))
    with suppress(KeyError, ValueError):
        count = min(count or 1, int(os.environ["OMP_NUM_THREADS"]))
    return max(count or 1, 1)


def threads_worth_using(kernels: Sequence[Kernel], machine: Machine, most: int) -> int:
    cycles = [kernel_cycles(kernel, machine) for kernel in kernels if _can_be_cut(kernel)]
    shareable = sum(n for n in cycles if n >= 2 * _WORTH_CUTTING)
    hosted = any(kernel.head.form is Form.HOST for kernel in kernels)  # NumPy has its own threads
    return 1 if hosted else max(1, min(most, int(shareable // _WORTH_A_THREAD)))


def parallelize(kernels: Sequence[Kernel], machine: Machine, threads: int) -> list[ParallelKernel]:
    """The buffers must have their places in the arena by now."""
    parallel = []
    # What has been read and written since the last wait, and whether by other threads too.
    reads: dict[Buffer, bool] = {}
    writes: dict[Buffer, bool] = {}
    unchecked = False
    cuts: dict[Buffer, int | None] = {}  # the axis along which several threads wrote it
    for kernel in kernels:
        axis, pieces = _cut(kernel, machine, threads, cuts)
        if axis is not None:
            cuts.update((buffer_of(x), _moved_by(x, axis)) for x in kernel.stores())
        shared, written = len(pieces) > 1, list(map(buffer_of, kernel.stores()))
        waits = threads > 1 and (
            _conflict(kernel.reads(), writes, shared)
            or _conflict(written, reads, shared)
            or _conflict(written, writes, shared)
            or (unchecked and any(statement.commits for statement in kernel.statements))
        )
        if waits:
            reads, writes, unchecked = {}, {}, False
        for buffers, seen in ((kernel.reads(), reads), (written, writes)):
            seen.update({buffer: shared or seen.get(buffer, False) for buffer in buffers})
        unchecked |= any(statement.can_fail for statement in kernel.statements)
        parallel.append(ParallelKernel(kernel, pieces, waits))
    return parallel


def _conflict(buffers: Sequence[Buffer], earlier: dict[Buffer, bool], shared: bool) -> bool:
    return any(
        (shared or was_shared) and a.offset < b.offset + b.size and b.offset < a.offset + a.size
        for a in buffers
        for b, was_shared in earlier.items()
    )


def _can_be_cut(kernel: Kernel) -> bool:
    plain = kernel.head.form not in (Form.HOST, Form.SCATTER)
    return plain and bool(kernel.dims) and not any(s.can_fail for s in kernel.statements)


def _moved_by(access: Access, axis: int) -> int | None:
    """The first axis of the buffer along which this loop axis moves."""
    return next((a for a, part in enumerate(access.at) if part.steps[axis]), None)


def _cut(
    kernel: Kernel, machine: Machine, threads: int, cuts: dict[Buffer, int | None]
) -> tuple[int | None, list[Kernel]]:
    """The loop axis to cut along, if any, and the pieces."""
    if threads == 1 or not _can_be_cut(kernel):
        return None, [kernel]
    touched = list(dict.fromkeys([*(s.operands[p] for s, p in kernel.loads()), *kernel.stores()]))
    cycles = kernel_cycles(kernel, machine)
    parts = min(
        threads, int((cycles + sum(x.nbytes for x in touched) / _BYTES_A_CYCLE) // _WORTH_CUTTING)
    )
    if parts < 2:
        return None, [kernel]

    def length(axis: int) -> int:
        """Of a piece. One that ends inside a vector would store over the start of the next."""
        vectors = axis == kernel.axis or kernel.head.form is Form.TRANSPOSE
        unit = machine.lanes if vectors else 1
        return min(math.ceil(kernel.dims[axis] / unit / parts) * unit, kernel.dims[axis])

    def cost(axis: int) -> float:
        share = length(axis) / kernel.dims[axis]
        traffic = sum(x.nbytes * (share if x.varies(axis) else 1) for x in touched)
        # Pieces of rows share their cache lines' neighbours, which the processor fetches too.
        traffic *= 1.3 if axis == kernel.axis else 1
        # Cut another way than it was written, most of a buffer comes from other cores' caches.
        foreign = sum(
            x.nbytes * (share if x.varies(axis) else 1) * (1 - share)
            for x in touched
            if buffer_of(x) in cuts and cuts[buffer_of(x)] != _moved_by(x, axis)
        )
        return cycles * share + traffic / _BYTES_A_CYCLE + foreign / _BYTES_BETWEEN_CORES

    axis = min(range(len(kernel.dims)), key=cost)
    size, step = kernel.dims[axis], length(axis)
    starts = range(0, size, step)
    return axis, [_piece(kernel, axis, start, min(step, size - start)) for start in starts]


def _piece(kernel: Kernel, axis: int, start: int, length: int) -> Kernel:
    def part(access: Access) -> Access:
        rank = len(access.shape)
        shape = tuple(length if a == axis else size for a, size in enumerate(access.shape))
        moved = access.through(
            access.shape, [affine(rank, {a: 1}, start * (a == axis)) for a in range(rank)]
        )
        return moved._replace(shape=shape)

    dims = tuple(length if a == axis else size for a, size in enumerate(kernel.dims))
    statements = [
        replace(s, dims=dims, operands=list(map(part, s.operands)), targets=[part(s.target)])
        for s in kernel.statements
    ]
    return replace(kernel, statements=statements)
