"""Matrix products and reductions.

Both work on a tile of results at a time, whose running totals stay in registers, so that each
element that is loaded serves several of them. The vectors run either across the results, or along
the axis that is folded away, in which case their lanes are combined at the end.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from nbtensor.compiler.llvm import elementwise
from nbtensor.compiler.llvm.ir import Count, Vector
from nbtensor.compiler.llvm.kernels import KernelWriter, Point, Run, moved
from nbtensor.compiler.loops import Access
from nbtensor.graph.dtypes import DType

_IN_FLIGHT = 8  # separate totals that it takes to keep the multipliers busy


class FoldWriter(KernelWriter):
    def write(self) -> None:
        if self.kernel.dot is not None:
            self._write_dots()
        elif self.kernel.axis is not None:
            self._write_tiles()
        else:
            self.nest((), lambda point: self.statements(point, self._totals([point], self.run)[0]))

    def _registers_each(self, lanes: int) -> int:
        return max(1, self.kernel.head.target.dtype.itemsize * lanes // (4 * self.machine.lanes))

    def _row_axis(self) -> int | None:
        """The tile's other axis: if possible, one along which the same vectors are used again."""
        kernel = self.kernel
        along = [x for x in kernel.head.operands if x.varies(kernel.axis or 0)]
        return max(
            (axis for axis in range(len(kernel.dims)) if axis != kernel.axis),
            key=lambda axis: (
                not any(x.varies(axis) for x in along),
                min(kernel.dims[axis], 8),
                axis,
            ),
            default=None,
        )

    def _each_tile(self, rows: int | None, height: int, width: int, step: int, body: Any) -> None:
        """body(corner, height, width) for all tiles. A tile has `width` columns, `step` apart."""
        function, dims, columns = self.function, self.kernel.dims, self.kernel.axis

        def across(point: Point) -> None:
            def down(left: Count, length: int) -> None:
                corner = moved(point, columns, left)
                function.tiles(
                    1 if rows is None else dims[rows],
                    height,
                    lambda top, count: body(moved(corner, rows, top), count, length // step),
                )

            function.tiles(-(-self.run.size // step) * step, width * step, down)

        self.nest([axis for axis in range(len(dims)) if axis not in (rows, columns)], across)

    # Vectors across the results

    def _write_tiles(self) -> None:
        function, (axis, _, lanes), rows = self.function, self.run, self._row_axis()
        dtype = self.kernel.head.target.dtype
        height, width = self._tile_shape(rows)
        parked = function.scratch(height * width * lanes * dtype.itemsize)

        def tile(corner: Point, height: int, width: int) -> None:
            points = [
                moved(moved(corner, rows, i), axis, j * lanes)
                for i in range(height)
                for j in range(width)
            ]
            totals = self._totals(points, self.run)
            if len(points) <= 2 or len(self.kernel.statements) == 1:
                for point, total in zip(points, totals, strict=True):
                    self.statements(point, total)
                return
            # What follows the fold is written once, in a loop. That keeps compiling quick.
            for place, total in enumerate(totals):
                function.store(total, function.advance(parked, place * lanes, dtype.itemsize))

            def finish(i: Count, j: Count) -> None:
                place = function.address(parked, [i, j], [width * lanes, 1], dtype)
                point = moved(moved(corner, rows, i), axis, j)
                self.statements(point, function.load(place, dtype, lanes))

            function.each(
                height, 1, lambda i: function.each(width * lanes, lanes, lambda j: finish(i, j))
            )

        self._each_tile(rows, height, width, lanes, tile)

    def _tile_shape(self, rows: int | None) -> tuple[int, int]:
        """The rows, and the vectors in each, that get through the work in the fewest cycles."""
        kernel, axis = self.kernel, self.run.axis or 0
        row_count = 1 if rows is None else kernel.dims[rows]
        vector_count = self.machine.vectors_in(self.run.size)
        registers = self.machine.registers // self._registers_each(self.run.lanes) - 2

        def cycles(height: int, width: int) -> float:
            loads = sum(
                (height if rows is not None and x.varies(rows) else 1)
                * (width if x.varies(axis) else 1)
                for x in kernel.head.operands
            )
            return max(height * width, loads) / 2 + loads / 8 + 0.5

        def total(shape: tuple[int, int]) -> float:
            heights, widths = _pieces(row_count, shape[0]), _pieces(vector_count, shape[1])
            work = sum(m * n * cycles(h, w) for h, m in heights for w, n in widths)
            code = sum(h * w for h, _ in heights for w, _ in widths)
            return work * math.prod(kernel.head.inner) * (1 + code / 1000) + code

        shapes = [
            (height, width)
            for width in range(1, min(vector_count, 8) + 1)
            for height in range(1, min(row_count, 16) + 1)
            if (height + 1) * width <= max(registers, 2)
        ]
        return min(shapes, key=total)

    # Vectors along the folded axis

    def _write_dots(self) -> None:
        kernel, run = self.kernel, self.run_along(self.kernel.dot)
        rows = self._row_axis() if len(kernel.head.operands) > 1 else None
        most = max(1, self.machine.registers // 2 // self._registers_each(run.lanes))
        width = min(self.run.lanes, most if rows is None else 4, most)
        height = 1 if rows is None else min(most // width, 4)

        def tile(corner: Point, height: int, columns: int) -> None:
            starts = [moved(corner, rows, i) for i in range(height)]
            points = [moved(start, kernel.axis, j) for start in starts for j in range(columns)]
            totals = self._totals(points, run)
            spare = totals[0].like(_neutral(kernel.head.op, totals[0].dtype))
            padded = []
            for i in range(1 << (height - 1).bit_length()):
                padded += [*totals[i * columns : (i + 1) * columns], *[spare] * width][:width]
            sums = self._across_lanes(padded)
            if not kernel.dims:
                return self.statements(corner, sums)
            for i, start in enumerate(starts):
                row = sums.shuffle(range(i * width, (i + 1) * width))
                self.function.store(row, self.address(kernel.head.target, start)[0])

        self._each_tile(rows, height, width, 1, tile)

    def _across_lanes(self, vectors: list[Vector]) -> Vector:
        """One vector with a lane for each of `vectors`: the fold of its lanes."""
        op, each = self.kernel.head.op, vectors[0].lanes  # lanes that still make up one result
        while len(vectors) > 1 or each > 1:
            pairs = list(zip_longest(vectors[::2], vectors[1::2]))
            count = vectors[0].lanes * min(len(vectors), 2)
            if each == 1:
                vectors = [a.shuffle(range(count), b) for a, b in pairs]
                continue
            halves = [[a.shuffle(range(odd, count, 2), b) for odd in (0, 1)] for a, b in pairs]
            vectors, each = [elementwise.compute(op, pair) for pair in halves], each // 2
        return vectors[0]

    # The loop over the folded axes

    def _totals(self, points: Sequence[Point], run: Run) -> list[Vector]:
        function, head = self.function, self.kernel.head
        sizes = dict(enumerate(head.inner, len(head.dims)))
        last = max(reversed(sizes), key=sizes.__getitem__) if run.axis not in sizes else run.axis
        assert last is not None
        step = run.lanes if last == run.axis else 1
        rounds, count = sizes[last] // step, len(points)
        # With few results, each gets several totals, or every step would wait for the one before.
        split = max(1, min(_IN_FLIGHT // count, rounds // 2))

        def innermost(shift: Point, totals: list[Vector]) -> list[Vector]:
            def advance(start: Count, totals: list[Vector], parts: int) -> list[Vector]:
                for part in range(parts):
                    at = moved(shift, last, start.plus(part * step))
                    chosen = slice(part * count, (part + 1) * count)
                    totals[chosen] = self._step(points, at, totals[chosen], run)
                return totals

            looped = rounds // split * split * step
            totals = function.loop(
                looped, split * step, lambda k, totals: advance(k, list(totals), split), totals
            )
            return advance(Count((), looped), totals, -(-(sizes[last] - looped) // step))

        def enter(axes: list[int], shift: Point, totals: list[Vector]) -> list[Vector]:
            if not axes:
                return innermost(shift, totals)
            return function.loop(
                sizes[axes[0]], 1, lambda k, t: enter(axes[1:], moved(shift, axes[0], k), t), totals
            )

        dtype = head.target.dtype
        start = [function.constant(_neutral(head.op, dtype), dtype, run.lanes)] * (count * split)
        totals = enter([axis for axis in sizes if axis != last], [Count()] * len(points[0]), start)
        while len(totals) > count:
            pairs = zip(totals[:count], totals[count : 2 * count], strict=True)
            totals = totals[2 * count :] + [elementwise.compute(head.op, [a, b]) for a, b in pairs]
        return totals

    def _step(
        self, points: Sequence[Point], shift: Point, totals: list[Vector], run: Run
    ) -> list[Vector]:
        head = self.kernel.head
        loaded: dict[tuple[int, tuple[Count, ...]], Vector] = {}
        moves = [[a for a in range(len(head.dims)) if x.varies(a)] for x in head.operands]

        def fetch(position: int, operand: Access, point: Point) -> Vector:
            key = (position, tuple(point[axis] for axis in moves[position]))
            if key not in loaded:
                at = [counter.plus(by) for counter, by in zip(point, shift, strict=True)]
                loaded[key] = self.load(operand, at, run)
            return loaded[key]

        # Only the last vector of the folded axis can overhang, and it is never in the loop.
        overhangs = self.kernel.dot is not None and not shift[self.kernel.dot].variables
        mask = self.mask(shift, run) if overhangs else None
        results = []
        for point, total in zip(points, totals, strict=True):
            a, *b = (fetch(position, x, point) for position, x in enumerate(head.operands))
            new = a.times_plus(b[0], total) if b else elementwise.compute(head.op, [total, a])
            results.append(new if mask is None else mask.select(new, total))
        return results


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    """(length, how many) for `total` cut into pieces of `size`."""
    return [(size, total // size)] + [(total % size, 1)] * bool(total % size)


def _neutral(op: str, dtype: DType) -> Any:
    if op == "add":
        return 0
    if dtype.kind == "f":
        return -math.inf if op == "maximum" else math.inf
    if dtype.kind == "b":
        return op == "minimum"
    return np.iinfo(dtype).min if op == "maximum" else np.iinfo(dtype).max
