"""Cutting one kernel into pieces, along one or more of its loop axes.

No folded axis is cut, so each result comes from one thread, just as it would from the only one.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nbtensor.compiler.ir import (
    CACHE,
    Access,
    Buffer,
    Form,
    Kernel,
    buffer_of,
    row_major,
    weighted_sum,
)
from nbtensor.compiler.passes.vectors import kernel_cycles
from nbtensor.compiler.passes.winograd import tile_lengths
from nbtensor.native import Machine, power_of_two

_BYTES_A_CYCLE = 16  # that reach a core from outside its own caches
_BYTES_BETWEEN_CORES = 4  # in a cycle, from a cache of another core
_KEPT = 0.25  # times the cost, for an operand that stays in the cache from turn to turn
_SHUFFLED = 4  # times the cycles of a copy, for a change of layout
_TRANSFORMED = 4  # times the cost, for an operand of Winograd's method

# For each buffer that several threads have written, its axes along which they did.
Spread = Mapping[Buffer, set[int | None]]


class Cut(NamedTuple):
    """So many pieces along a loop axis. The last has what the others leave."""

    axis: int
    pieces: int
    length: int
    last: int


Cuts = tuple[Cut, ...]  # pieces are numbered in row-major order


def count_pieces(cuts: Cuts) -> int:
    return math.prod(cut.pieces for cut in cuts)


def touched(kernel: Kernel) -> list[Access]:
    return list(dict.fromkeys([*(s.operands[p] for s, p in kernel.loads()), *kernel.stores()]))


def moved_by(access: Access, axis: int) -> int | None:
    """The first axis of the buffer along which this loop axis moves."""
    return next((a for a, part in enumerate(access.at) if part.steps[axis]), None)


def free_axes(kernel: Kernel) -> list[int]:
    """Those along which it may be cut."""
    head, axes = kernel.head, range(len(kernel.dims))
    if head.form is Form.HOST:
        return []
    if head.form is Form.SCATTER:  # two threads must not meet at one place
        return list(filter(head.target.varies, axes))
    return [a for a in axes if kernel.winograd is None or a not in kernel.winograd.taps]


def piece_length(kernel: Kernel, axis: int, least: int, machine: Machine) -> int:
    """The shortest that is allowed, from `least` on."""
    found, head, unit = kernel.winograd, kernel.head, 1
    is_across = head.form is Form.TRANSPOSE and head.operands[0].flat().steps[axis] == 1
    if found and axis in found.places:
        which = found.places.index(axis)
        unit = tile_lengths(found.slides)[which] * abs(found.slides[which].gap)
    # A piece that ended inside a vector would store over the start of the next.
    elif axis == kernel.axis and kernel.dot is not None:
        unit = min(machine.lanes, power_of_two(least))
    elif axis == kernel.axis or is_across or (found and axis == found.inputs):
        unit = machine.lanes
    return math.ceil(least / unit) * unit


def cut_along(kernel: Kernel, axis: int, least: int, machine: Machine) -> Cut:
    """Into pieces of at least this length, but for the last."""
    size, length = kernel.dims[axis], piece_length(kernel, axis, least, machine)
    # Winograd's last tile overlaps the one before it, so the two belong to one piece.
    is_tiled = kernel.winograd is not None and axis in kernel.winograd.places
    shortest = piece_length(kernel, axis, 1, machine) if is_tiled else 1
    count = (size - shortest) // length + 1
    return Cut(axis, count, length, size - (count - 1) * length)


def piece(kernel: Kernel, lengths: Mapping[int, int]) -> Kernel:
    """Its start, as far as these lengths along some axes. Any other piece only lies elsewhere."""

    def shortened(shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(lengths.get(axis, size) for axis, size in enumerate(shape))

    def part(access: Access) -> Access:
        return access._replace(shape=shortened(access.shape))

    dims, found = shortened(kernel.dims), kernel.winograd
    statements = [
        replace(s, dims=dims, operands=list(map(part, s.operands)), targets=[part(s.target)])
        for s in kernel.statements
    ]
    if found:
        pairs = zip(found.places, found.slides, strict=True)
        slides = (slide._replace(stops=lengths.get(axis, slide.stops)) for axis, slide in pairs)
        found = found._replace(slides=tuple(slides))
    return replace(kernel, statements=statements, winograd=found)


def ownership(access: Access, cuts: Cuts) -> Hashable:
    """Which block of its buffer each piece keeps to; None if two pieces may touch one element.

    Where two accesses have the same, an element is touched by the same piece of both kernels.
    """
    buffer, blocks = buffer_of(access), []
    for cut in cuts:
        if (block := next(_blocks(access, cut), None)) is None:
            return None
        blocks.append(block)
    layout = buffer.offset, buffer.strides, buffer.dims, buffer.dtype.itemsize, buffer.borrowed
    return layout, *blocks


def _blocks(access: Access, cut: Cut) -> Iterator[Hashable]:
    """The axes of the buffer that the cut divides, each with the start and length of the blocks."""
    buffer, rank = buffer_of(access), len(access.shape)
    # Glued axes count as one. They can also count one by one, if the access reads them so.
    apart = [run for run in buffer.glued if any(_moves(access, axis) for axis in run[:-1])]
    apart = [run for run in apart if all(map(access.stays_inside, run))]
    for run in [*buffer.runs(), *((axis,) for axes in apart for axis in axes)]:
        weights = row_major([buffer.dims[axis] for axis in run])
        offset, steps = weighted_sum([access.at[axis] for axis in run], weights, rank)
        others = [steps[a] * (access.shape[a] - 1) for a in range(rank) if a != cut.axis]
        moves = any(shift.steps[axis] for shift in access.shifts for axis in run)
        if sum(map(abs, others)) < steps[cut.axis] and not moves:
            start = offset + sum(reach for reach in others if reach < 0)
            yield run, start, steps[cut.axis] * cut.length, cut.pieces


def _moves(access: Access, axis: int) -> bool:
    return any(access.at[axis].steps) or any(shift.steps[axis] for shift in access.shifts)


class Costs:
    """About how many cycles a kernel's largest piece takes."""

    def __init__(self, kernel: Kernel, machine: Machine, in_loop: bool = False) -> None:
        self._kernel, self._machine = kernel, machine
        self._cycles = kernel_cycles(kernel, machine)
        self._cycles *= _SHUFFLED if kernel.head.form is Form.TRANSPOSE else 1
        self._arrays = []
        for x in touched(kernel):
            weight = _KEPT if in_loop and not x.shifts and x.nbytes <= CACHE else 1
            if kernel.winograd and x in kernel.head.operands:
                weight = _TRANSFORMED
            self._arrays.append((x, x.nbytes, weight))
        self.whole = self.of((), {})

    def of(self, cuts: Cuts, spread: Spread) -> float:
        dims = self._kernel.dims
        shares = {cut.axis: max(cut.length, cut.last) / dims[cut.axis] for cut in cuts}
        # Pieces of rows share their cache lines' neighbours, which the processor fetches too.
        fetched = 1.3 if self._kernel.axis in shares else 1
        cycles = self._cycles * math.prod(shares.values())
        for x, size, weight in self._arrays:
            moved = [(moved_by(x, axis), share) for axis, share in shares.items()]
            part = size * math.prod(share for axis, share in moved if axis is not None)
            cycles += part * weight * fetched / _BYTES_A_CYCLE
            # Cut another way than it was written, most of a buffer comes from other cores' caches.
            if (written := spread.get(buffer_of(x))) is not None:
                near = math.prod(share for axis, share in moved if axis not in written)
                cycles += part * (1 - near) / _BYTES_BETWEEN_CORES
        return cycles

    def best_cuts(self, pieces: int, spread: Spread) -> Cuts:
        """Into at most so many. Each prime factor of that goes to the axis where it does most."""
        kernel, dims, machine = self._kernel, self._kernel.dims, self._machine
        best: dict[int, Cut] = {}
        counts = dict.fromkeys(free_axes(kernel), 1)
        for factor in _prime_factors(pieces):
            options = [
                cut
                for axis, count in counts.items()
                for cut in [cut_along(kernel, axis, -(-dims[axis] // (count * factor)), machine)]
                if cut.pieces > (best[axis].pieces if axis in best else 1)
            ]
            if options:
                cut = min(options, key=lambda c: self.of((*(best | {c.axis: c}).values(),), spread))
                best[cut.axis], counts[cut.axis] = cut, counts[cut.axis] * factor
        return tuple(sorted(best.values()))


def _prime_factors(number: int) -> list[int]:
    """The largest first."""
    least = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [] if least is None else [*_prime_factors(number // least), least]
