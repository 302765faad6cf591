"""Choosing the axis along which each kernel's vectors run, and with it each buffer's layout.

Vectors along a layer of 20 units waste 12 of 32 lanes; along the batch they waste none. But a
kernel must then find its operands laid out that way, or have them transposed first. All this is
given a rough cost in cycles, and the kernels take turns at improving their choice until none can.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nbtensor.compiler.ir import Access, Buffer, Form, Kernel, Statement, Winograd, buffer_of
from nbtensor.compiler.passes.winograd import find_winograd
from nbtensor.native import Machine

# Cycles for one vector, where it is more than half a cycle.
_SLOW = {"divide": 5, "sqrt": 8, "uniform": 8, "exp": 7, "log": 12, "log1p": 16, "tanh": 9}
_SLOW |= {"sin": 16, "cos": 16, "bfloat16": 1, "bfloat16_pair": 1}
_SMALL = 10_000  # cycles
_OUT_OF_CACHE = 1.6  # times as long for a large convolution that does not run along its channels
_LANE_BY_LANE = 1.5  # cycles for each element that is not loaded or stored beside its neighbours


def cycles_of(statement: Statement) -> float:
    """For one vector of an elementwise statement."""
    return _SLOW.get(statement.op, 0.5)


class _Choice(NamedTuple):
    axis: int | None
    dot: int | None
    cycles: float  # if every buffer has the axis that it wants
    # The axis that each buffer should have, and the cycles that going lane by lane would take.
    reads: list[tuple[Buffer, int, float]]
    writes: list[tuple[Buffer, int, float]]


def choose_vectors(
    kernels: Sequence[tuple[Kernel, float]], machine: Machine, eager: bool = False
) -> None:
    """Set `axis` and `dot` on kernels that run this often, and `axis` on their buffers.

    In `eager` code, not even the rounding of an image depends on anything outside its window.
    """
    for kernel, _ in kernels:
        found = find_winograd(kernel, machine.lanes)
        kernel.winograd = found if found and (found.of_weight or not eager) else None
    choices = {kernel: list(_choices(kernel, often, machine)) for kernel, often in kernels}
    weight: Counter[int] = Counter()
    for kernel, often in kernels:
        for size in kernel.dims:
            weight[size] += round(often * math.prod(kernel.dims))

    # Changing one kernel at a time cannot turn a whole chain of them, so start from several ends.
    starts: list[Callable[[Kernel, _Choice], bool] | None] = [
        lambda kernel, choice: choice.dot is None and choice.axis == len(kernel.dims) - 1,
        lambda kernel, choice: True,
        *(_along(size) for size, _ in weight.most_common(2)),
    ]
    if eager:  # its arrays come and go in row-major order
        starts.append(lambda _, choice: all(x.last_axis() == axis for x, axis, _ in choice.reads))
    if any(kernel.head.channels is not None for kernel in choices):
        starts = [None]
    best = min((_Search(choices, start, machine) for start in starts), key=_Search.improve)
    for kernel, choice in best.chosen.items():
        kernel.axis, kernel.dot = choice.axis, choice.dot
        kernel.winograd = _winograd(kernel)
        for buffer in (*kernel.reads(), *kernel.stored):
            buffer.axis = best.axis_of(buffer)


def _along(size: int) -> Callable[[Kernel, _Choice], bool]:
    def fits(kernel: Kernel, choice: _Choice) -> bool:
        axis = choice.axis if choice.dot is None else choice.dot
        return axis is not None and (kernel.dims + kernel.head.inner)[axis] == size

    return fits


def _along_channels(kernel: Kernel, choice: _Choice) -> bool:
    return (choice.axis, choice.dot) == (kernel.head.channels, None)


def _winograd(kernel: Kernel) -> Winograd | None:
    """It holds only while the kernel's vectors run along the output channels."""
    found = kernel.winograd
    return found if found and (kernel.axis, kernel.dot) == (found.outputs, None) else None


def wanted_axis(kernel: Kernel, statement: Statement, position: int) -> int | None:
    """The loop axis along which this statement loads one of its operands."""
    if statement is kernel.head and position == 0 and (found := _winograd(kernel)):
        return found.inputs
    return kernel.dot if statement.form is Form.FOLD and kernel.dot is not None else kernel.axis


def _choices(kernel: Kernel, often: float, machine: Machine) -> Iterator[_Choice]:
    head, rank = kernel.head, len(kernel.dims)
    axes: list[int | None] = list(range(rank))
    if head.form is Form.SCATTER:  # two lanes of one vector must not meet at one place
        axes = [axis for axis in range(rank) if head.target.varies(axis)]
    dots: list[int | None] = [None]
    if head.form is Form.FOLD:
        dots += range(rank, rank + len(head.inner))
    loads, stores = kernel.loads(), kernel.stores()
    for axis in axes or [None]:
        for dot in dots:
            kernel.axis, kernel.dot = axis, dot
            cycles = kernel_cycles(kernel, machine)
            if head.channels is not None and (axis, dot) != (head.channels, None):
                cycles *= _OUT_OF_CACHE
            reads: list[tuple[Buffer, int, float]] = []
            writes: list[tuple[Buffer, int, float]] = []
            used = [(s.operands[place], wanted_axis(kernel, s, place), reads) for s, place in loads]
            for access, along, preferences in used + [(target, axis, writes) for target in stores]:
                if along is not None and access.varies(along):
                    slowly = _LANE_BY_LANE * _elements(access)
                    if (source_axis := access.follows(along)) is None:
                        cycles += slowly
                    elif len(buffer_of(access).dims) > 1:
                        preferences.append((buffer_of(access), source_axis, often * slowly))
            yield _Choice(axis, dot, often * cycles, reads, writes)


def _elements(access: Access) -> float:
    """How many are loaded. Along an axis on which they stay the same, a tile shares them."""
    return math.prod(n if access.varies(a) else max(n / 4, 1) for a, n in enumerate(access.shape))


def kernel_cycles(kernel: Kernel, machine: Machine) -> float:
    def vectors(dims: tuple[int, ...], axis: int | None) -> int:
        return math.prod(machine.vectors_in(n) if a == axis else n for a, n in enumerate(dims))

    head, dims = kernel.head, kernel.dims
    each = sum(map(cycles_of, kernel.statements)) + len(kernel.stored)
    cycles = vectors(dims, kernel.axis) * each
    if head.form is Form.FOLD:
        term = 0.5 + sum(_SLOW.get(each.op, 0.5) for each in head.formula)
        term *= found.share if (found := _winograd(kernel)) else 1
        if kernel.dot is None:
            return cycles + term * vectors(dims + head.inner, kernel.axis)
        return (
            cycles + 1.2 * term * vectors(dims + head.inner, kernel.dot) + 2 * math.prod(dims) + 12
        )
    for statement in kernel.statements:
        indices = statement.operands[1:] if statement.form is Form.GATHER else []
        if kernel.axis is not None and any(index.varies(kernel.axis) for index in indices):
            cycles += _LANE_BY_LANE * math.prod(dims)
    return cycles


class _Search:
    def __init__(
        self,
        choices: dict[Kernel, list[_Choice]],
        start: Callable[[Kernel, _Choice], bool] | None,
        machine: Machine,
    ) -> None:
        """With no `start`, convolutions run along their channels, and the others follow them."""
        self._choices, self._machine = choices, machine
        self._reads: dict[Buffer, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._writes: dict[Buffer, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self.chosen: dict[Kernel, _Choice] = {}
        for kernel, options in choices.items():
            if start is not None or kernel.head.channels is not None:
                fits = start or _along_channels
                self.chosen[kernel] = min(options, key=lambda c: (not fits(kernel, c), c.cycles))
                self._count(self.chosen[kernel], 1)
        # Small kernels come last, as they can afford to follow any layout.
        for kernel in sorted(choices, key=lambda k: choices[k][0].cycles < _SMALL):
            if kernel not in self.chosen:
                self._reconsider(kernel)

    def improve(self) -> float:
        """Change choices while that helps. Returns the cycles that are left."""
        waiting = [kernel for kernel, options in self._choices.items() if len(options) > 1]
        users = defaultdict(list)
        for kernel in waiting:
            for buffer in self._touched(kernel):
                users[buffer].append(kernel)
        unsettled = set(waiting)  # a neighbour has changed since each was last considered
        while unsettled:
            for kernel in filter(unsettled.__contains__, waiting):
                if self._reconsider(kernel):
                    unsettled.update(*(users[buffer] for buffer in self._touched(kernel)))
                unsettled.remove(kernel)
            waiting.reverse()
        buffers = dict.fromkeys((*self._reads, *self._writes))
        return sum(c.cycles for c in self.chosen.values()) + sum(map(self._layout_cost, buffers))

    def axis_of(self, buffer: Buffer) -> int | None:
        """A buffer is laid out for those who write it, or failing that for those who read it."""
        if not buffer.dense:
            for preferences in (self._writes.get(buffer), self._reads.get(buffer)):
                if preferences and max(preferences.values()) > 1e-6:
                    return max(preferences, key=preferences.__getitem__)
        return buffer.last_axis()

    def _count(self, choice: _Choice, sign: int) -> None:
        for preferences, totals in ((choice.reads, self._reads), (choice.writes, self._writes)):
            for buffer, axis, slowly in preferences:
                totals[buffer][axis] += sign * slowly

    def _touched(self, kernel: Kernel) -> dict[Buffer, None]:
        return dict.fromkeys(wish[0] for c in self._choices[kernel] for wish in c.reads + c.writes)

    def _reconsider(self, kernel: Kernel) -> bool:
        options, present = self._choices[kernel], self.chosen.get(kernel)
        touched = self._touched(kernel)

        def cycles(choice: _Choice) -> float:
            self._count(choice, 1)
            total = choice.cycles + sum(map(self._layout_cost, touched))
            self._count(choice, -1)
            return total - 1e-3 * (choice is present)

        if present is not None:
            self._count(present, -1)
        self.chosen[kernel] = min(options, key=cycles)
        self._count(self.chosen[kernel], 1)
        return self.chosen[kernel] is not present

    def _layout_cost(self, buffer: Buffer) -> float:
        """The cycles lost by those who want this buffer laid out another way."""
        if buffer.steady:
            return 0.0
        own = self.axis_of(buffer)
        lost = sum(slowly for axis, slowly in self._writes[buffer].items() if axis != own)
        for axis, slowly in self._reads[buffer].items():
            if axis != own and own is not None and slowly > 1e-6:
                lost += min(slowly, transposing_cycles(buffer, own, axis, self._machine))
        return lost


def transposing_cycles(buffer: Buffer, old: int, new: int, machine: Machine) -> float:
    """To copy a buffer that lies along axis `old` into one that lies along `new`."""
    if buffer.rewritten:
        return math.inf
    lengths = {run[-1]: buffer.length(run) for run in buffer.runs()}
    sizes = (machine.vectors_in(n) if a in (old, new) else n for a, n in lengths.items())
    return (20 + math.prod(sizes) * machine.lanes * 5) * buffer.refills
