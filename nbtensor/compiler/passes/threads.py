"""Sharing a step out among threads.

A large kernel is cut into pieces, and a small one stays with one thread. Threads wait for each
other only where one needs memory that another has used. The count of threads changes no sum, so
the results are the same with any.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from nbtensor.compiler.ir import CACHE, Buffer, Form, Kernel, buffer_of, each_kernel, with_counts
from nbtensor.compiler.passes.cuts import (
    Costs,
    Cuts,
    cut_along,
    free_axes,
    moved_by,
    ownership,
    piece_length,
    touched,
)
from nbtensor.compiler.passes.vectors import kernel_cycles
from nbtensor.native import Machine

MOST_THREADS = 256
_WORTH_CUTTING = 8_000  # cycles in a piece of a kernel, or in a thread's part of a whole loop
_WORTH_A_THREAD = 400_000  # cycles in a step
_BARRIER = 1_000  # cycles, for each doubling of the threads


class ParallelKernel(NamedTuple):
    kernel: Kernel
    cuts: Cuts = ()
    waits: bool = False  # all threads must have finished the earlier kernels
    bodies: Sequence[list["ParallelKernel"]] = ()
    thread: int = 0  # that runs it, if it is not cut

    @property
    def is_shared(self) -> bool:
        """Whether other threads than the first have a part in it."""
        inside = (each.is_shared for body in self.bodies for each in body)
        return bool(self.cuts or self.thread) or any(inside)


def threads_worth_using(kernels: Sequence[Kernel], machine: Machine, most: int) -> int:
    everything = each_kernel(kernels)
    if most == 1 or any(k.head.form is Form.HOST for k in everything):  # NumPy has its own threads
        return 1
    loops = (kernel.bodies[0] for kernel in everything if kernel.head.form is Form.LOOP)
    by_rows = {
        kernel
        for body in loops
        for cuts in _cuts_by_rows(body, machine, most)
        if len(cuts) == len(body)
        for kernel in body
    }
    shareable = 0.0
    for kernel, count in with_counts(kernels):
        # What has to come from beyond a core's own cache counts too, as in a batch of one.
        is_far = any(x.nbytes > CACHE for x in kernel.head.operands)
        cycles = Costs(kernel, machine).whole if is_far else kernel_cycles(kernel, machine)
        if free_axes(kernel) and (cycles >= 2 * _WORTH_CUTTING or kernel in by_rows):
            shareable += cycles * count
    return max(1, min(most, int(shareable // _WORTH_A_THREAD)))


def parallelize(kernels: Sequence[Kernel], machine: Machine, threads: int) -> list[ParallelKernel]:
    """The buffers must have their places in the arena by now."""
    if threads == 1:
        return list(map(_uncut, kernels))
    return _with_waits(_Cutter(machine, threads).each(kernels))


def _uncut(kernel: Kernel) -> ParallelKernel:
    return ParallelKernel(kernel, bodies=[list(map(_uncut, body)) for body in kernel.bodies])


class _Cutter:
    def __init__(self, machine: Machine, threads: int) -> None:
        self._machine, self._threads = machine, threads
        self._updates = [0.0] * threads  # the cycles that each has been given
        self._spread: dict[Buffer, set[int | None]] = {}

    def each(
        self, kernels: Sequence[Kernel], in_loop: bool = False, finer: int = 1
    ) -> list[ParallelKernel]:
        return [self._note(self._one(kernel, in_loop, finer)) for kernel in kernels]

    def _note(self, parallel: ParallelKernel) -> ParallelKernel:
        for x in parallel.kernel.stores() if parallel.cuts else ():
            self._spread[buffer_of(x)] = {moved_by(x, cut.axis) for cut in parallel.cuts}
        return parallel

    def _one(self, kernel: Kernel, in_loop: bool, finer: int) -> ParallelKernel:
        if kernel.head.form is Form.LOOP:
            return ParallelKernel(kernel, bodies=[self._turn(kernel.bodies[0], kernel.head.detail)])
        if kernel.bodies:
            bodies = [_with_waits(self.each(body, in_loop)) for body in kernel.bodies]
            return ParallelKernel(kernel, bodies=bodies)
        costs, threads = Costs(kernel, self._machine, in_loop), self._threads
        if (worth := int(costs.whole * finer // _WORTH_CUTTING)) < 2:
            return ParallelKernel(kernel, thread=self._thread_for(kernel, costs.whole))
        # With a divisor of the threads, kernels of unlike sizes still tend to be cut alike.
        pieces = next(n for n in range(min(worth, threads), threads + 1) if threads % n == 0)
        return ParallelKernel(kernel, costs.best_cuts(pieces, self._spread))

    def _thread_for(self, kernel: Kernel, cycles: float) -> int:
        """Nothing waits for the update of a small weight, so the threads take those in turn."""
        if cycles < _WORTH_CUTTING / 8 or not any(s.commits for s in kernel.statements):
            return 0
        thread = min(range(self._threads), key=self._updates.__getitem__)
        self._updates[thread] += cycles
        return thread

    def _turn(self, body: list[Kernel], turns: int) -> list[ParallelKernel]:
        """Each kernel is cut as suits it, or all alike, so that the threads need not meet."""
        self.each(body, True)  # a turn reads what the one before it wrote
        options = [apart := self.each(body, True)]
        costs = {kernel: Costs(kernel, self._machine, True) for kernel in body if not kernel.bodies}
        if turns * sum(each.whole for each in costs.values()) >= 2 * _WORTH_CUTTING:
            # Between two large kernels, a small one that is cut needs no more barriers than before.
            if not any(kernel.bodies for kernel in body):
                options.append(self.each(body, True, finer=32))
            for cuts in _cuts_by_rows(body, self._machine, self._threads):
                options.append([p._replace(cuts=cuts.get(p.kernel, p.cuts)) for p in apart])

        def cycles(turn: list[ParallelKernel]) -> float:
            waits = sum(each.waits for each in turn) * _BARRIER * math.log2(self._threads)
            spread = {
                buffer_of(x): {moved_by(x, cut.axis) for cut in each.cuts}
                for each in turn
                for x in each.kernel.stores()
            }
            return waits + sum(costs[p.kernel].of(p.cuts, spread) for p in turn if not p.bodies)

        best = min((_with_waits(option, 2) for option in options), key=cycles)
        return list(map(self._note, best))


def _cuts_by_rows(body: list[Kernel], machine: Machine, count: int) -> Iterator[dict[Kernel, Cuts]]:
    """Ways to cut a loop's kernels along the same axis of what they hand on, such as the batch."""
    written = {buffer for kernel in body for buffer in kernel.stored}
    arrays = {k: [x for x in touched(k) if x.source in written] for k in body if free_axes(k)}
    largest = max(arrays, key=lambda kernel: kernel_cycles(kernel, machine), default=None)
    for start in free_axes(largest) if largest else ():
        assert largest is not None
        axes, size, found = {largest: start}, largest.dims[start], [largest]
        for kernel in found:
            rows = {(x.source, moved_by(x, axes[kernel])) for x in arrays[kernel]}
            for other in (other for other in arrays if other not in axes):
                for axis in (a for a in free_axes(other) if other.dims[a] == size):
                    moved = ((x.source, moved_by(x, axis)) for x in arrays[other] if x.varies(axis))
                    if other not in axes and not rows.isdisjoint(moved):
                        axes[other] = axis
                        found.append(other)
        least = math.ceil(size / count)
        length = max(piece_length(kernel, axis, least, machine) for kernel, axis in axes.items())
        cuts = {kernel: cut_along(kernel, axis, length, machine) for kernel, axis in axes.items()}
        if all(cut.pieces > 1 for cut in cuts.values()):
            yield {kernel: (cut,) for kernel, cut in cuts.items()}


class _Use(NamedTuple):
    """Of some bytes of the arena."""

    start: int
    stop: int
    writes: bool
    owners: Hashable  # None if they are not known

    def conflicts(self, other: "_Use") -> bool:
        overlap = self.start < other.stop and other.start < self.stop
        same_threads = self.owners is not None and self.owners == other.owners
        return overlap and (self.writes or other.writes) and not same_threads


def _uses(parallel: ParallelKernel) -> set[_Use]:
    uses = set()
    for kernel in each_kernel([parallel.kernel]):
        stores = kernel.stores()
        for x in touched(kernel):
            owners = ownership(x, parallel.cuts) if parallel.cuts else parallel.thread
            buffer = buffer_of(x)
            uses.add(_Use(buffer.offset, buffer.offset + buffer.size, x in stores, owners))
    return uses


def needs_checks(kernel: Kernel) -> bool:
    """Whether it must not start in a step that has failed."""
    is_native = kernel.head.form is not Form.HOST and not kernel.bodies
    return not is_native or any(statement.commits for statement in kernel.statements)


def _with_waits(kernels: list[ParallelKernel], rounds: int = 1) -> list[ParallelKernel]:
    """A loop's body takes two `rounds`, as its start also follows its end."""
    kernels, uses = list(kernels), list(map(_uses, kernels))
    if not any(each.is_shared for each in kernels):
        return kernels
    earlier, unchecked = set[_Use](), False  # since the last wait
    for place in [*range(len(kernels))] * rounds:
        each = kernels[place]
        together = bool(each.bodies) and each.is_shared  # such a one starts and ends with a wait
        if (
            each.waits
            or together
            or (unchecked and needs_checks(each.kernel))
            or any(use.conflicts(other) for use in uses[place] for other in earlier)
        ):
            kernels[place], earlier, unchecked = each._replace(waits=True), set(), False
        if not together:
            earlier |= uses[place]
            unchecked |= any(statement.can_fail for statement in each.kernel.statements)
    return kernels
