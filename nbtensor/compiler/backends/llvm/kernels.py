"""One kernel as one function: its loops, its loads and stores, and its elementwise statements."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from nbtensor.capture.fingerprints import frozen
from nbtensor.compiler.backends.llvm import elementwise
from nbtensor.compiler.backends.llvm.ir import Count, IRFunction, in_memory
from nbtensor.compiler.backends.llvm.vector import Vector, joined
from nbtensor.compiler.ir import (
    Access,
    Buffer,
    Dims,
    Form,
    Kernel,
    Ramp,
    Scalar,
    Statement,
    buffer_of,
)
from nbtensor.compiler.passes.vectors import cycles_of
from nbtensor.graph.dtypes import bool_, int32, int64, uint64
from nbtensor.native import Machine

Point = Sequence[Count]  # a counter for each loop axis
FLAG = 0  # the offset in the arena of the byte that a failed check sets
UNFINISHED = 1  # and of the one that stays set unless NumPy has finished its statement
_LONG_CHAIN = 5  # cycles for a vector, from which on several are computed side by side


class VectorAxis(NamedTuple):
    """The direction of the vectors: along loop axis `axis`, which has `size` elements."""

    axis: int | None
    size: int
    lanes: int


class Pointer(NamedTuple):
    """So many bytes into a buffer, or into the arena itself."""

    buffer: Buffer | None
    offset: int
    strides: tuple[tuple[int, int], ...] = ()  # a loop's depth, and the bytes that each turn adds


class KernelWriter:
    """The function takes one pointer for each place in memory that it uses.

    So kernels that do the same to different buffers, as in like layers, share their code.
    """

    def __init__(self, kernel: Kernel, machine: Machine, declarations: dict[str, None]) -> None:
        self.kernel, self.machine = kernel, machine
        self.function = IRFunction(machine, declarations)
        self.run = self.run_along(kernel.axis)
        # Its arguments: places in memory, and the numbers from which its ramps count.
        can_fail = any(s.can_fail for s in kernel.statements)
        self.pointers: list[Pointer] = [Pointer(None, FLAG)] if can_fail else []
        self.numbers: list[int] = []
        self._places: dict[Access, tuple[str, Dims]] = {}
        self.key = self._describe()

    def _describe(self) -> Hashable:
        """Gives each access its argument. Kernels with the same description have the same code."""
        kernel, seen = self.kernel, dict[Access, Hashable]()
        in_memory = {*(s.operands[place] for s, place in kernel.loads()), *kernel.stores()}
        in_memory.update(kernel.sequences)

        def describe(access: Access) -> Hashable:
            source = access.source
            if access not in seen and (access in in_memory or isinstance(source, Ramp)):
                offset, steps = access.flat()
                if isinstance(source, Buffer):
                    self._places[access] = f"%p{len(self.pointers)}", steps
                    size, glued = source.dtype.itemsize, tuple(source.glued)
                    strides = tuple((depth, n * size) for depth, n in access.turn_strides())
                    self.pointers.append(Pointer(source, offset * size, strides))
                    traits = source.axis, source.dense, source.rewritten
                    layout: Hashable = (source.dims, glued, traits)
                else:
                    self._places[access], layout = (f"%n{len(self.numbers)}", steps), None
                    self.numbers.append(offset)
                moves = tuple(part.steps for part in access.at)
                seen[access] = (len(seen), source.dtype, steps, moves, layout)
            return seen.setdefault(access, source if isinstance(source, Scalar) else len(seen))

        rows = tuple((describe(row), row.turn_strides()) for row in kernel.sequences)
        return (kernel.dims, kernel.axis, kernel.dot, kernel.blocks, kernel.winograd, rows), *(
            (
                s.form,
                s.op,
                s.inner,
                frozen(s.detail),
                frozen(s.formula),
                s.commits,
                s.target.dtype,
                s.target.source in kernel.stored,
                *map(describe, s.operands + s.targets),
            )
            for s in kernel.statements
        )

    def strides(self) -> dict[str, Dims]:
        """What a step along each loop axis adds to each argument that belongs to an access."""
        return {
            name: tuple(
                n * (x.dtype.itemsize if isinstance(x.source, Buffer) else 1) for n in steps
            )
            for x, (name, steps) in self._places.items()
        }

    def run_along(self, axis: int | None) -> VectorAxis:
        size = 1 if axis is None else (self.kernel.dims + self.kernel.head.inner)[axis]
        return VectorAxis(axis, size, self.machine.lanes_for(size))

    def write(self) -> None:
        """The loops of a kernel that has no fold."""
        (axis, size, lanes), rank = self.run, len(self.kernel.dims)
        if axis is None:
            return self.nest(range(rank), lambda point: self.statements([point]))
        outer = [a for a in range(rank) if a != axis]
        rows = outer.pop() if outer else None
        height = 1 if rows is None else self.kernel.dims[rows]
        width = self.machine.vectors_in(size)

        def block(corner: Point) -> None:
            def body(places: list[tuple[Count, Count]]) -> None:
                self.statements([moved(moved(corner, rows, i), axis, j) for i, j in places])

            self.each_group(height, width, lanes, body)

        self.nest(outer, block)

    def each_group(
        self, height: int, width: int, lanes: int, body: Callable[[list[tuple[Count, Count]]], None]
    ) -> None:
        """Loops over `height` rows of `width` vectors, and hands `body` a few (row, start) at once.

        One vector's chain of instructions, such as a tanh, leaves the processor mostly waiting.
        """
        function, statements = self.function, self.kernel.statements
        simple = all(s.form in (Form.MAP, Form.FOLD) and not s.can_fail for s in statements)
        cycles = sum(map(cycles_of, statements))
        most = self.machine.registers // 8 if simple and lanes == self.machine.lanes else 1
        most = most if cycles >= _LONG_CHAIN or width <= 2 else min(most, 1)
        across = next(n for n in range(min(most, width), 0, -1) if width % n == 0 or width > 8)
        down = max(1, most // across) if across == width else 1

        def rows(top: Count, count: int) -> None:
            def group(left: Count, length: int) -> None:
                body(
                    [
                        (top.plus(i), left.plus(j))
                        for i in range(count)
                        for j in range(0, length, lanes)
                    ]
                )

            function.tiles(width * lanes, across * lanes, group)

        function.tiles(height, down, rows)

    def nest(self, axes: Sequence[int], body: Callable[[Point], object], start: Point = ()) -> None:
        """Loops over these axes, the first outermost."""
        dims = self.kernel.dims

        def enter(depth: int, point: Point) -> None:
            if depth == len(axes):
                body(point)
            else:
                axis = axes[depth]
                self.function.each(dims[axis], 1, lambda i: enter(depth + 1, moved(point, axis, i)))

        enter(0, start or [Count()] * len(dims + self.kernel.head.inner))

    def statements(self, points: Sequence[Point], folded: Sequence[Vector] = ()) -> None:
        """Every statement for the vectors at `points`, joined into one. `folded` is the head's."""
        values: dict[Access, Vector] = {}
        point, lanes = points[0], self.run.lanes

        def fetch(access: Access) -> Vector:
            if access not in values:
                values[access] = joined([self.load(access, at, self.run) for at in points])
            return values[access]

        results = []
        for statement in self.kernel.statements:
            if statement.form is Form.SCATTER:
                return self._scatter(statement, point, list(map(fetch, statement.operands)))
            if statement.form is Form.FOLD:
                value = joined(folded)
            elif statement.form is Form.GATHER:
                value = self._gather(statement, point, list(map(fetch, statement.operands[1:])))
            else:
                value = self._map(statement, point, list(map(fetch, statement.operands)))
            values[statement.target] = value
            results.append((statement, value))
        for statement, value in results:  # last, so that they cannot hold back the loads
            if statement.target.source in self.kernel.stored:
                for at, part in zip(points, value.split(lanes), strict=False):
                    self.store(statement, at, part)

    def _map(self, statement: Statement, point: Point, operands: list[Vector]) -> Vector:
        if statement.op not in elementwise.CHECKS:
            return elementwise.compute(statement.op, operands, statement.detail)
        value, wrong = elementwise.CHECKS[statement.op](*operands, **statement.detail)
        function, flag = self.function, "%p0"
        failed = (wrong & self.lanes_in_use(point, self.run)).any()
        # Other threads may be setting the flag, so it is left alone unless this one fails.
        function.if_(failed, lambda: function.store(function.constant(True, bool_, 1), flag))
        return value

    # Memory

    def address(self, access: Access, point: Point) -> tuple[str, Dims]:
        """Where the element at `point` is, and the steps to its neighbours along each axis."""
        start, steps = self._places[access]
        return self.function.address(start, point, steps, access.dtype), steps

    def mask(self, point: Point, run: VectorAxis) -> Vector | None:
        """The lanes that lie inside the axis; None if all do. The others hold anything at all."""
        if run.axis is None or run.size % run.lanes == 0:
            return None
        function, start = self.function, point[run.axis]
        if not start.variables:
            left = run.size - start.offset
            inside = [lane < left for lane in range(run.lanes)]
            return None if all(inside) else function.constants(inside, bool_)
        counter = function.spread(function.integer([start], [1]), int64, 1)
        left_now = run.size - counter
        few = (left_now < run.lanes).select(left_now, run.lanes).astype(int32)
        return function.constants(range(run.lanes), int32) < few.shuffle([0] * run.lanes)

    def lanes_in_use(self, point: Point, run: VectorAxis) -> Vector:
        return self.mask(point, run) or self.function.constant(True, bool_, run.lanes)

    def _lane_steps(self, step: int, lanes: int) -> Vector:
        return self.function.constants((lane * step for lane in range(lanes)), int64)

    def load(self, access: Access, point: Point, run: VectorAxis) -> Vector:
        function, source = self.function, access.source
        if isinstance(source, Scalar):
            return function.constant(source.value, source.dtype, run.lanes)
        if isinstance(source, Ramp):
            number, steps = self._places[access]
            start = function.spread(function.integer(point, steps), int64, 1)
            start = start + function.spread(number, int64, 1)
            lanes = np.arange(run.lanes) * (0 if run.axis is None else steps[run.axis])
            first = start.astype(source.dtype).shuffle([0] * run.lanes)
            return first + function.constants(lanes.astype(source.dtype), source.dtype)
        return self._load_at(*self.address(access, point), access, point, run)

    def _load_at(
        self, pointer: str, steps: Dims, access: Access, point: Point, run: VectorAxis
    ) -> Vector:
        step = 0 if run.axis is None else steps[run.axis]
        if step == 0:
            return self.function.load_one(pointer, access.dtype, run.lanes)
        if step == 1:
            return self.function.load(pointer, access.dtype, run.lanes)
        places = self._lane_steps(step, run.lanes)
        return self.function.gather(pointer, places, access.dtype, self.lanes_in_use(point, run))

    def store(self, statement: Statement, point: Point, value: Vector) -> None:
        target, axis = statement.target, self.run.axis
        buffer = buffer_of(target)
        pointer, steps = self.address(target, point)
        whole_rows = (
            axis is not None
            and not buffer.dense
            and (own := target.follows(axis)) is not None
            and own == buffer.axis
            and (own,) in buffer.runs()
            and self.run.size == buffer.dims[own]
        )
        if not whole_rows:
            return self._store_at(pointer, steps, point, value)
        # The spare lanes land in the row's padding. In state, or in a carry, they could decay to
        # slow denormals.
        if (statement.commits or buffer.rewritten) and (mask := self.mask(point, self.run)):
            value = mask.select(value, 0)
        self.function.store(value, pointer)

    def _store_at(self, pointer: str, steps: Dims, point: Point, value: Vector) -> None:
        run = self.run
        if run.axis is None or steps[run.axis] == 1:
            return self.function.store(value, pointer, self.mask(point, run))
        places = self._lane_steps(steps[run.axis], run.lanes)
        self.function.scatter(value, pointer, places, self.lanes_in_use(point, run))

    # Arrays of indices

    def _indexed(self, statement: Statement, steps: Dims, indices: list[Vector]) -> Vector:
        """How far the indices lead. They are kept inside their axes, whatever their values."""
        total = self.function.constant(0, int64, indices[0].lanes)
        inner_steps = steps[len(statement.dims) :]
        for index, size, step in zip(indices, statement.inner, inner_steps, strict=True):
            wide = index.astype(int64)
            wide = (wide < 0).select(wide + size, wide)
            total = total + (wide.view(uint64) < size).select(wide, 0) * step
        return total

    def _gather(self, statement: Statement, point: Point, indices: list[Vector]) -> Vector:
        table, run = statement.operands[0], self.run
        pointer, steps = self.address(table, point[: len(statement.dims)])
        if run.axis is None or not any(i.varies(run.axis) for i in statement.operands[1:]):
            place = self._indexed(statement, steps, [x.shuffle([0]) for x in indices]).first()
            pointer = self.function.advance(pointer, place, table.dtype.itemsize)
            return self._load_at(pointer, steps, table, point, run)
        places = self._indexed(statement, steps, indices)
        places = places + self._lane_steps(steps[run.axis], run.lanes)
        return self.function.gather(pointer, places, table.dtype, self.lanes_in_use(point, run))

    def _scatter(self, statement: Statement, point: Point, operands: list[Vector]) -> None:
        target, (value, *indices) = statement.target, operands
        pointer, steps = self.address(target, point)
        place = self._indexed(statement, steps, [x.shuffle([0]) for x in indices]).first()
        pointer = self.function.advance(pointer, place, target.dtype.itemsize)
        if statement.op == "add":
            value = self._load_at(pointer, steps, target, point, self.run) + value
        self._store_at(pointer, steps, point, value)


def moved(point: Point, axis: int | None, by: Count | int) -> Point:
    return [counter.plus(by) if a == axis else counter for a, counter in enumerate(point)]


class TransposeWriter(KernelWriter):
    """Copies a buffer into another layout, one square of elements at a time."""

    def write(self) -> None:
        function, head = self.function, self.kernel.head
        source, target, dtype = head.operands[0], head.target, in_memory(head.target.dtype)
        old, new = self.run_along(source.flat().steps.index(1)), self.run

        def square(corner: Point, rows: int, columns: int) -> None:
            vectors = [
                function.load(self.address(source, moved(corner, new.axis, i))[0], dtype, old.lanes)
                for i in range(rows)
            ]
            side = max(old.lanes, new.lanes)
            vectors += [vectors[0].like(0)] * (side - rows)
            vectors = [x.shuffle([lane % old.lanes for lane in range(side)]) for x in vectors]
            # Taking the even lanes of each pair, then the odd, log2(side) times, transposes.
            for _ in range(side.bit_length() - 1):
                pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
                vectors = [
                    a.shuffle(range(odd, 2 * side, 2), b) for odd in (0, 1) for a, b in pairs
                ]
            for j in range(columns):
                point = moved(corner, old.axis, j)
                # Only a buffer that was made for this has room for the spare lanes.
                mask = None if head.op == "transpose" else self.mask(point, new)
                row = vectors[j].shuffle(range(new.lanes))
                function.store(row, self.address(target, point)[0], mask)

        def plane(point: Point) -> None:
            def band(top: Count, rows: int) -> None:
                left = moved(point, new.axis, top)
                function.tiles(
                    old.size, old.lanes, lambda j, n: square(moved(left, old.axis, j), rows, n)
                )

            function.tiles(new.size, new.lanes, band)

        self.nest([a for a in range(len(head.dims)) if a not in (old.axis, new.axis)], plane)
