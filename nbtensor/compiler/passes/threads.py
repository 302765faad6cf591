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

from nbtensor.compiler.ir import (
    Access,
    Buffer,
    Form,
    Kernel,
    affine,
    buffer_of,
    each_kernel,
    with_counts,
)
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
    bodies: list[list["ParallelKernel"]]  # all threads go through them, if it has a piece for each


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
    cycles = [(kernel_cycles(k, machine), n) for k, n in with_counts(kernels) if _can_be_cut(k)]
    shareable = sum(each * count for each, count in cycles if each >= 2 * _WORTH_CUTTING)
    hosted = any(
        k.head.form is Form.HOST for k in each_kernel(kernels)
    )  # NumPy has its own threads
    return 1 if hosted else max(1, min(most, int(shareable // _WORTH_A_THREAD)))


def parallelize(
    kernels: Sequence[Kernel],
    machine: Machine,
    threads: int,
    cuts: dict[Buffer, int | None] | None = None,
) -> list[ParallelKernel]:
    """The buffers must have their places in the arena by now.

    `cuts` has, for each buffer that several threads have written, the axis along which they did.
    """
    parallel = []
    # What has been read and written since the last wait, and whether by other threads too.
    reads: dict[Buffer, bool] = {}
    writes: dict[Buffer, bool] = {}
    unchecked = False
    cuts = {} if cuts is None else cuts
    for kernel in kernels:
        axis, pieces = _cut(kernel, machine, threads, cuts)
        if axis is not None:
            cuts.update((buffer_of(x), _moved_by(x, axis)) for x in kernel.stores())
        bodies = [parallelize(body, machine, threads, cuts) for body in kernel.bodies]
        if any(len(each.pieces) > 1 for body in bodies for each in body):
            # Again, as a turn reads what the one before it wrote.
            bodies = [parallelize(body, machine, threads, cuts) for body in kernel.bodies]
            pieces = [kernel] * threads
        shared, whole = len(pieces) > 1, each_kernel([kernel])
        read = [buffer for each in whole for buffer in each.reads()]
        written = [buffer_of(x) for each in whole for x in each.stores()]
        waits = threads > 1 and (
            _conflict(read, writes, shared)
            or _conflict(written, reads, shared)
            or _conflict(written, writes, shared)
            or (unchecked and any(statement.commits for statement in kernel.statements))
        )
        if waits:
            reads, writes, unchecked = {}, {}, False
        for buffers, seen in ((read, reads), (written, writes)):
            seen.update({buffer: shared or seen.get(buffer, False) for buffer in buffers})
        unchecked |= any(statement.can_fail for statement in kernel.statements)
        parallel.append(ParallelKernel(kernel, pieces, waits, bodies))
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

    tiled = (*kernel.winograd.places, *kernel.winograd.taps) if kernel.winograd else ()
    axis = min((axis for axis in range(len(kernel.dims)) if axis not in tiled), key=cost)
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
