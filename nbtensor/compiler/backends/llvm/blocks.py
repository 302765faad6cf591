"""Large matrix products, a block at a time, so that what a tile reads is still in the cache.

The folded axis is cut into stretches, and the columns into blocks. A block of the operand that all
rows share is copied into a panel, which stays in the second-level cache. Each band of rows then
goes across it, tile by tile, so the other operand and the results stream through in order.
"""

from collections.abc import Callable
from functools import partial

from nbtensor.compiler.backends.llvm.bfloat16 import add_product
from nbtensor.compiler.backends.llvm.folds import PanelWriter
from nbtensor.compiler.backends.llvm.ir import Count, IRFunction
from nbtensor.compiler.backends.llvm.kernels import Point, moved
from nbtensor.compiler.backends.llvm.vector import Vector
from nbtensor.compiler.backends.llvm.winograd import Layout
from nbtensor.compiler.ir import Kernel
from nbtensor.compiler.passes.memory import LINE
from nbtensor.graph.dtypes import int64
from nbtensor.native import Machine, power_of_two

_PANEL = 25 * 2**10  # bytes for each lane: processors with wider vectors have larger caches
_WIDEST = 8  # vectors across a tile
_TALLEST = 16  # rows in a tile
_FEW_ROWS = 400  # beside whose products the wait for a panel counts
_AHEAD = 4  # rows of the shared operand that are on their way while one is copied


def _panel_bytes(kernel: Kernel, machine: Machine) -> int:
    assert kernel.blocks is not None
    one_tile = kernel.blocks.stretch * _WIDEST * machine.lanes * kernel.head.target.dtype.itemsize
    return -(-max(_PANEL * machine.lanes, 2 * one_tile) // LINE) * LINE


def panel_size(kernel: Kernel, machine: Machine) -> int:
    """The most bytes that its panel can take, in whole cache lines."""
    if kernel.winograd is not None:
        return Layout(kernel, machine).size
    if kernel.blocks is None:
        return 0
    band = kernel.blocks.stretch * _TALLEST * kernel.head.target.dtype.itemsize
    return _panel_bytes(kernel, machine) + band


class BlockWriter(PanelWriter):
    """A large product, whose panel holds the block of an operand that is in use."""

    def write(self) -> None:
        kernel, function, (axis, size, lanes) = self.kernel, self.function, self.run
        assert kernel.blocks is not None
        self._rows, self._stretch = kernel.blocks.rows, kernel.blocks.stretch
        self._shared = kernel.head.operands[kernel.blocks.shared]
        self._own = kernel.head.operands[1 - kernel.blocks.shared]
        self._folded, (self._depth,) = len(kernel.dims), kernel.head.inner
        vectors = self.machine.vectors_in(size)
        # Where neighbours in memory belong to different rows, a band is copied too. That is
        # quickest if no column of it crosses from one cache line into the next.
        is_across = self._own.flat().steps[self._rows] == 1
        is_wide = self.machine.registers >= 32 and min(vectors, kernel.dims[self._rows] // 8) >= 6
        heights = (8,) if is_across and is_wide else ()
        self._height, self._width = self.tile_shape(self._rows, self.run, vectors, _WIDEST, heights)
        span = self._width * lanes
        self._parked = function.scratch(self._height * span * kernel.head.target.dtype.itemsize)

        room = _panel_bytes(kernel, self.machine)
        self._band = function.advance(self._panel, room) if is_across else None

        tiles, self._narrow = divmod(vectors, self._width)  # a narrow tile ends the last block
        fitting = room // (self._stretch * span * self._shared.dtype.itemsize) - bool(self._narrow)
        self._columns, self._block = tiles * span, -(-tiles // -(-tiles // fitting)) * span

        def product(point: Point) -> None:
            def block(left: Count) -> None:
                corner = moved(point, axis, left)
                function.each(
                    self._depth,
                    self._stretch,
                    lambda k: self._write_block(moved(corner, self._folded, k)),
                )

            function.each(self._columns, self._block, block)

        others = [a for a in range(len(kernel.dims)) if a not in (self._rows, axis)]
        self._sharing = [a for a in others if not self._shared.varies(a)]
        self.nest([a for a in others if a not in self._sharing], product)

    def _part(self, start: Count, most: int, total: int) -> tuple[int | str, str]:
        """The length of the part of `total` from `start` on, and whether it is the last."""
        function = self.function
        if total <= most:
            return total, "true"
        left = function.once(f"sub i64 {total}, {function.integer([start], [1])}")
        is_last = function.once(f"icmp ule i64 {left}, {most}")
        if total % most == 0:
            return most, is_last
        return function.once(f"select i1 {is_last}, i64 {left}, i64 {most}"), is_last

    def _write_block(self, corner: Point) -> None:
        function, (axis, _, lanes), rows = self.function, self.run, self._rows
        assert axis is not None
        length, self._is_last = self._part(corner[self._folded], self._stretch, self._depth)
        columns, ends_row = self._part(corner[axis], self._block, self._columns)

        def each_tile(body: Callable[[Count, int], None]) -> None:
            function.each(columns, self._width * lanes, lambda left: body(left, self._width))
            if self._narrow:
                left = Count((), self._columns % self._block or self._block)
                function.if_(ends_row, lambda: body(left, self._narrow))

        def fill(k: Count, left: Count, width: int) -> None:
            for j in range(width):
                at = moved(moved(corner, self._folded, k), axis, left.plus(j * lanes))
                function.prefetch(self.address(self._shared, moved(at, self._folded, _AHEAD))[0])
                value = self.load(self._shared, at, self.run)
                function.store(value, self._in_panel(left, k, j, width))

        def band(point: Point, top: Count, height: int) -> None:
            start = moved(point, rows, top)
            if self._band:
                function.each(length, 1, partial(self._fill_band, start))
            each_tile(lambda left, width: self._tile(start, left, length, height, width))

        def bands(point: Point) -> None:
            function.tiles(self.kernel.dims[rows], self._height, partial(band, point))

        function.each(length, 1, lambda k: each_tile(partial(fill, k)))
        self.nest(self._sharing, bands, corner)

    def _in_panel(self, left: Count, k: Count, j: int, width: int) -> str:
        lanes, dtype = self.run.lanes, self._shared.dtype
        steps = [self._stretch, width * lanes, lanes]
        return self.function.address(self._panel, [left, k, Count((), j)], steps, dtype)

    def _in_band(self, k: Count, i: int) -> str:
        assert self._band is not None
        steps = [power_of_two(self._height), 1]
        return self.function.address(self._band, [k, Count((), i)], steps, self._own.dtype)

    def _fill_band(self, start: Point, k: Count) -> None:
        place = self.address(self._own, moved(start, self._folded, k))[0]
        column = self.function.load(place, self._own.dtype, power_of_two(self._height))
        self.function.store(column, self._in_band(k, 0))

    def _fetch_next_panel(self, row: Point, width: int) -> None:
        """This row's share of the next stretch of a tile's columns, if few rows share a panel."""
        count = self.kernel.dims[self._rows]
        if self._sharing or self._depth <= self._stretch or count > _FEW_ROWS:
            return
        each = -(-self._stretch // count)
        first = _times(self.function, row[self._rows], each).plus(self._stretch)
        self.prefetch([self._shared], moved(row, self._folded, first), self._folded, each, width)

    def _tile(self, start: Point, left: Count, length: int | str, height: int, width: int) -> None:
        function, head, (axis, _, lanes) = self.function, self.kernel.head, self.run
        rows, folded, own = self._rows, self._folded, self._own
        corner = moved(start, axis, left)
        starts = [moved(corner, rows, i) for i in range(height)]
        points = [moved(first, axis, j * lanes) for first in starts for j in range(width)]

        def step(k: Count, totals: list[Vector]) -> list[Vector]:
            places = (self._in_panel(left, k, j, width) for j in range(width))
            shared = [function.load(place, self._shared.dtype, lanes) for place in places]
            earlier, results = iter(totals), []
            for i, first in enumerate(starts):
                if self._band:
                    factor = function.load_one(self._in_band(k, i), own.dtype, lanes)
                else:
                    factor = self.load(own, moved(first, folded, k), self.run)
                results += [add_product(factor, vector, next(earlier)) for vector in shared]
            return results

        # The loop has a part for each row, during which that row's memory is sent for: this tile's
        # results, and the next band's operand. All at once, the requests would hold each other up.
        share = -(-self._stretch // height)

        def part(i: Count, totals: list[Vector]) -> list[Vector]:
            row, first = moved(corner, rows, i), _times(function, i, share)
            if self._depth > self._stretch:
                self.prefetch([head.target], row, None, 1, width)
            function.if_(self._is_last, lambda: self.prefetch(self.beside(), row, None, 1, width))
            self._fetch_next_panel(row, width)

            def turn(k: Count, totals: list[Vector]) -> list[Vector]:
                if self._band:
                    later = moved(moved(start, rows, height + _TALLEST), folded, first.plus(k))
                else:
                    later = moved(start, rows, i.plus(height))
                    later = moved(later, folded, _times(function, k, height))
                function.prefetch(self.address(own, later)[0])
                return step(first.plus(k), totals)

            rest = function.once(f"sub i64 {length}, {function.integer([first], [1])}")
            turns = function.call("i64", "llvm.umin.i64", f"i64 {rest}", f"i64 {share}")
            return function.loop(turns, 1, turn, totals)

        def fold() -> list[Vector]:
            parts = function.once(
                f"udiv i64 {function.once(f'add i64 {length}, {share - 1}')}, {share}"
            )
            zeros = [function.constant(0, head.target.dtype, lanes)] * len(points)
            totals = function.loop(parts, 1, part, zeros)
            # Between stretches the sums wait in the product's buffer. At first it holds anything.
            if done != Count():
                count = function.spread(function.integer([done], [1]), int64, 1)
                begun = count.ne(0).shuffle([0] * lanes)
                totals = [
                    total + begun.select(self.load(head.target, point, self.run), 0)
                    for point, total in zip(points, totals, strict=True)
                ]
            return totals

        done = corner[folded]
        totals = self.with_all_registers(fold, len(points), self._parked)

        def finish() -> None:
            self.finish(totals, self._parked, corner, rows, height, width)

        def wait() -> None:
            dtype = head.target.dtype
            for n, point in enumerate(points):
                place = function.advance(self._parked, n * lanes, dtype.itemsize)
                self.store(head, point, totals[n] if totals else function.load(place, dtype, lanes))

        if done == Count() or len(self.kernel.statements) == 1:
            return finish()
        function.if_(self._is_last, finish)
        function.if_(function.once(f"xor i1 {self._is_last}, true"), wait)


def _times(function: IRFunction, count: Count, factor: int) -> Count:
    return Count((function.integer([count], [factor]),))
