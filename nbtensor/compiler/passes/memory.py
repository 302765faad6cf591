"""Giving every buffer its strides and its place in one arena."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import attrgetter

from nbtensor.compiler.backends.interface import Direct, ProgramSpec
from nbtensor.compiler.ir import (
    Access,
    Buffer,
    Form,
    Kernel,
    Statement,
    affine,
    buffer_of,
    each_kernel,
    row_major,
)
from nbtensor.compiler.passes.vectors import wanted_axis
from nbtensor.native import Machine

LINE = 64  # bytes in a cache line
SLACK = 4 * LINE  # the last vector of a row may read past it, though no one uses those lanes
_WORTH_BORROWING = 2**15  # bytes. A smaller copy is cheap, and leaves values in the nearest cache.
_SMALL_TURN = 2**22  # bytes that a turn of a loop writes

_MOST_KEPT = 2**28  # bytes of weights that one program keeps a second time
_LARGE = 2**17  # bytes, from which on a buffer's lifetime and place are chosen to save memory


def hasten(kernels: list[Kernel]) -> list[Kernel]:
    """Run each update that reads a large array as soon as it can.

    Fusion leaves the updates, with the products that give their gradients, to the end of the step.
    Every layer's input and its gradient would have to be kept until then.
    """
    # A kernel's turn is its place in the list, or else that of what it waits for and then its own.
    turns: dict[Statement, tuple[int, int]] = {}
    for place, kernel in enumerate(kernels):
        turn = place
        frees = any(not b.lasting and _bytes(b) >= _LARGE for b in kernel.reads())
        if frees and not kernel.bodies and all(map(_is_for_good, kernel.stored)):
            earlier = (turns[e][0] for s in kernel.statements for e in s.after if e in turns)
            turn = max(earlier, default=place)
        turns.update(dict.fromkeys(kernel.statements, (turn, place)))
    return sorted(kernels, key=lambda kernel: turns[kernel.head])


def _bytes(buffer: Buffer) -> int:
    return math.prod(buffer.dims) * buffer.dtype.itemsize


def _is_for_good(buffer: Buffer) -> bool:
    return buffer.lasting and buffer.border is None


def arrange(setup: list[Kernel], body: list[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
    """Add the kernels that bring operands into the layouts that their readers want."""
    transposed: dict[tuple[Buffer, int], Buffer] = {}
    new_setup: list[Kernel] = []
    new_body: list[Kernel] = []
    # The lists that are being filled, outermost first, each with the buffers written in it.
    around: list[tuple[list[Kernel], set[Buffer]]] = []

    def place_for(buffer: Buffer) -> list[Kernel]:
        """A copy is made outside all loops that leave the buffer as it is."""
        inner = (done for done, written in reversed(around) if buffer in written)
        return new_setup if buffer.steady else next(inner, around[0][0])

    def arranged(kernels: list[Kernel], done: list[Kernel]) -> list[Kernel]:
        around.append((done, {buffer for k in each_kernel(kernels) for buffer in k.stored}))
        for kernel in kernels:
            kernel.bodies = [arranged(inside, []) for inside in kernel.bodies]
            for statement, position in kernel.loads():
                operand = statement.operands[position]
                along = wanted_axis(kernel, statement, position)
                buffer = buffer_of(operand)
                axis = None if along is None else operand.follows(along)
                if axis is None or axis == buffer.axis or buffer.rewritten:
                    continue
                if (buffer, axis) not in transposed:
                    transpose = _transposing(buffer, axis)
                    place_for(buffer).append(transpose)
                    transposed[buffer, axis] = buffer_of(transpose.head.target)
                statement.operands[position] = operand._replace(source=transposed[buffer, axis])
            done += _split_after_dot(kernel)
        return around.pop()[0]

    return arranged(setup, new_setup), arranged(body, new_body)


def _transposing(buffer: Buffer, axis: int) -> Kernel:
    copy = Buffer(buffer.dims, buffer.dtype, steady=buffer.steady, glued=buffer.glued, axis=axis)
    ends = [run[-1] for run in buffer.runs()]
    shape = tuple(map(buffer.length, buffer.runs()))
    at = tuple(
        affine(len(shape), {ends.index(a): 1} if a in ends else {}) for a in range(len(buffer.dims))
    )
    transpose = Statement(
        Form.TRANSPOSE, "transpose", shape, [Access(buffer, shape, at)], [Access(copy, shape, at)]
    )
    return Kernel([transpose], {copy}, ends.index(axis))


def _split_after_dot(kernel: Kernel) -> list[Kernel]:
    """Dot products do not come out as whole vectors, so what follows them runs separately."""
    if kernel.dot is None or len(kernel.statements) == 1 or not kernel.dims:
        return [kernel]
    sums = buffer_of(kernel.head.target)
    if sums not in kernel.stored:
        sums.axis, sums.glued = kernel.axis, []
    return [
        Kernel([kernel.head], {sums}, kernel.axis, kernel.dot),
        Kernel(kernel.statements[1:], kernel.stored - {sums}, kernel.axis),
    ]


def _uses(kernels: Sequence[Kernel]) -> list[list[Buffer]]:
    """The buffers that are needed at each moment.

    What a body shares with the outside, or with its next turn, is needed from its start to its
    end. Its other buffers take turns in memory like any others, unless they are small and in a
    counted loop: with places of their own, threads can go round it without waiting for each other.
    """
    uses = []
    for kernel in kernels:
        own = [*kernel.reads(), *map(buffer_of, kernel.stores())]
        if kernel.bodies:
            inside = each_kernel([kernel])
            written = {buffer for each in inside for buffer in each.stored}
            own += [buffer for each in inside for buffer in each.reads() if buffer not in written]
            own += [buffer for x in kernel.head.targets if (buffer := buffer_of(x)) in written]
            size = sum(x.nbytes for each in inside for x in each.stores())
            if kernel.head.form is Form.LOOP and size <= _SMALL_TURN:
                own += [buffer_of(x) for each in inside for x in each.stores()]
            uses += [own, *(moment for body in kernel.bodies for moment in _uses(body))]
        uses.append(own)
    return uses


class Arena:
    """Hands out offsets. Buffers that are never needed at the same time share their memory."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._end = LINE  # the first line holds the flag that a failed check sets

    @property
    def size(self) -> int:
        return self._end + SLACK

    def keep(self, buffer: Buffer) -> None:
        """Give `buffer` a place for good."""
        if buffer.offset < 0:
            self._shape(buffer)
            buffer.offset, self._end = self._end, self._end + buffer.size

    def keep_padded(self, setup: list[Kernel], body: list[Kernel]) -> list[Kernel]:
        """Padded arrays with the same padding take turns in one place, as no step writes to that.

        Returns the set-up that is left, when each place is filled only once.
        """
        uses = _uses(body)
        last = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
        places: dict[Hashable, list[Buffer]] = defaultdict(list)  # with the latest in each
        followers = set()
        for time, buffers in enumerate(uses):
            for buffer in (b for b in buffers if b.border is not None and b.offset < 0):
                self._shape(buffer)
                alike = places[buffer.border, buffer.strides]
                # The one that was used last is the likeliest to be in the cache.
                free = max((b for b in alike if last[b] < time), key=last.__getitem__, default=None)
                if free is None:
                    self.keep(buffer)
                else:
                    buffer.offset = free.offset
                    alike.remove(free)
                    followers.add(buffer)
                alike.append(buffer)
        return [kernel for kernel in setup if not (kernel.stored and kernel.stored <= followers)]

    def share_in_turn(self, graphs: Sequence[tuple[Sequence[Buffer], Sequence[Kernel]]]) -> None:
        """`share` for each graph. Only one runs at a time, so they use the same memory."""
        for _, kernels in graphs:
            for buffer in (buffer for buffers in _uses(kernels) for buffer in buffers):
                if buffer.lasting or buffer.steady:
                    self.keep(buffer)
        start = end = self._end
        for feeds, kernels in graphs:
            self._end = start
            self.share(feeds, kernels)
            end = max(end, self._end)
        self._end = end

    def share(self, feeds: Sequence[Buffer], kernels: Sequence[Kernel]) -> None:
        """Give the buffers of one graph their places."""
        uses = [list(feeds), *_uses(kernels)]
        last = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
        for buffer in last:
            if buffer.lasting or buffer.steady:
                self.keep(buffer)
        first = {b: time for time, buffers in reversed(list(enumerate(uses))) for b in buffers}
        large = [b for b in last if b.offset < 0 and _bytes(b) >= _LARGE]
        self._pack({buffer: (first[buffer], last[buffer]) for buffer in large})
        start, live = self._end, list[Buffer]()
        for time, buffers in enumerate(uses):
            for buffer in buffers:
                if buffer.offset < 0:
                    self._shape(buffer)
                    self._fit(buffer, live, start)
            live = [buffer for buffer in live if last[buffer] > time]

    def _pack(self, lives: dict[Buffer, tuple[int, int]]) -> None:
        """The largest go first, and others fill the gaps. Taken in order of time, gaps are left."""
        for buffer in lives:
            self._shape(buffer)
        start, placed = self._end, list[Buffer]()
        for buffer in sorted(lives, key=lambda b: -b.size):
            first, last = lives[buffer]
            beside = [b for b in placed if lives[b][0] <= last and first <= lives[b][1]]
            self._fit(buffer, beside, start)
            insort(placed, buffer, key=attrgetter("offset"))

    def _fit(self, buffer: Buffer, live: list[Buffer], start: int) -> None:
        """Put `buffer` in the first gap among the live ones, which are sorted by offset."""
        place = 0
        while place < len(live) and live[place].offset - start < buffer.size:
            start = max(start, live[place].offset + live[place].size)
            place += 1
        buffer.offset = start
        live.insert(place, buffer)
        self._end = max(self._end, start + buffer.size)

    def _shape(self, buffer: Buffer) -> None:
        dims, itemsize = buffer.dims, buffer.dtype.itemsize
        if buffer.dense or not dims:
            buffer.strides, count = row_major(dims), math.prod(dims)
        else:
            buffer.axis = buffer.last_axis() if buffer.axis is None else buffer.axis
            (inner,) = (run for run in buffer.runs() if buffer.axis in run)
            outer = [run for run in reversed(buffer.runs()) if run != inner]
            lanes = self._machine.lanes_for(buffer.length(inner))
            row = -(-buffer.length(inner) // lanes) * lanes
            strides = dict(zip(inner, row_major([dims[axis] for axis in inner]), strict=True))
            count = row
            for run in outer:
                if count * itemsize % (8 * LINE) == 0:  # rows would compete for a few cache sets
                    count += LINE // itemsize
                for axis in reversed(run):
                    strides[axis], count = count, count * dims[axis]
            buffer.strides = tuple(strides[axis] for axis in range(len(dims)))
        if buffer.borrowed and not buffer.overrun:  # it never needs a copy
            count = 0
        buffer.size = -(-count * itemsize // LINE) * LINE + LINE * buffer.borrowed


def choose_steady(feeds: Sequence[Access]) -> None:
    """Of the feeds that seldom change, those whose copies in other layouts are to be kept."""
    room = _MOST_KEPT
    for feed in feeds:
        if feed.nbytes <= room:
            buffer_of(feed).steady = True
            room -= feed.nbytes


def worth_writing_directly(spec: ProgramSpec) -> tuple[Direct, ...]:
    sizes = [math.prod(y.shape) * y.dtype.itemsize for y in spec.graphs[0].outputs]
    return tuple(each for each in spec.direct if sizes[each.output] >= _WORTH_BORROWING)


def choose_borrowed(
    arrays: Sequence[Access], batched: bool, kernels: Sequence[Kernel], machine: Machine
) -> None:
    """Choose the large feeds and outputs that kernels use where they lie, with no copy.

    A batch of several rows is gathered from all over the data, so it does not qualify.
    """
    needs_a_copy, overrun = set(), set()
    for kernel in kernels:
        for statement, position in kernel.loads():
            source = statement.operands[position].source
            if statement.form is Form.HOST or _needs_alignment(kernel, statement, position):
                needs_a_copy.add(source)
            if not _in_whole_vectors(kernel, machine):
                overrun.add(source)
    for array in arrays:
        buffer = buffer_of(array)
        large = array.nbytes >= _WORTH_BORROWING
        buffer.borrowed = (
            large and (not batched or array.shape[0] == 1) and buffer not in needs_a_copy
        )
        buffer.overrun = buffer.borrowed and buffer in overrun


def _in_whole_vectors(kernel: Kernel, machine: Machine) -> bool:
    """Whether it is sure to use every lane that it loads."""
    if kernel.axis is None or kernel.head.form not in (Form.MAP, Form.GATHER):
        return False
    return kernel.dims[kernel.axis] % machine.lanes == 0


def _needs_alignment(kernel: Kernel, statement: Statement, position: int) -> bool:
    """Whether a product loads the same vectors again and again.

    NumPy does not start an array on a cache line, so each of those loads could touch two.
    """
    operand, along = statement.operands[position], wanted_axis(kernel, statement, position)
    if statement.form is not Form.FOLD or statement.formula or kernel.blocks or along is None:
        return False
    return operand.varies(along) and not all(map(operand.varies, range(len(kernel.dims))))
