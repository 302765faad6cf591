"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), from Lavin and Gray, arXiv:1509.09308.

A convolution is a product of polynomials, which is six products of their values at six points.
So a tile of 4 x 4 results takes 36 products for each pair of channels, and not 144. A block of
tiles at a time goes through three stages: a transform, 36 matrix products, and a transform back.

The transforms subtract, so they spread a NaN over its tile and turn an infinity into one. Results
that are not finite are therefore computed again in the plain way.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from nbtensor.compiler.backends.llvm.folds import FoldWriter
from nbtensor.compiler.backends.llvm.ir import Count
from nbtensor.compiler.backends.llvm.kernels import Point, Pointer, moved
from nbtensor.compiler.backends.llvm.vector import Vector
from nbtensor.compiler.ir import CACHE, Access, Kernel, Winograd
from nbtensor.compiler.passes.memory import LINE
from nbtensor.compiler.passes.winograd import TAPS, TILE
from nbtensor.graph.dtypes import bool_, float32
from nbtensor.native import Machine

# The points are 0, +-A, +-B and infinity. These round far less than the usual 1 and 2.
A, B = math.sqrt(0.5), math.sqrt(2)
_SCALES = (1, *[1 / (2 * A**2 * (A**2 - B**2))] * 2, *[1 / (2 * B**2 * (B**2 - A**2))] * 2, 1)
SIDE = TILE + TAPS - 1
_POINTS = SIDE * SIDE
_SHORT_BLOCK, _LONG_BLOCK, _SUMMED_BLOCK = 12, 48, 32  # tiles

Transform = Callable[[list[Vector]], list[Vector]]


def _spread(d: list[Vector]) -> list[Vector]:
    """Six neighbouring inputs, as the factor for each point."""
    ends = [d[i + 2].times_plus(-(A**2 + B**2), d[i] + d[i + 4]) for i in (0, 1)]
    middle = []
    for point, other in ((A, B), (B, A)):
        even, odd = (d[i].times_plus(-(other**2), d[i + 2]) for i in (2, 1))
        middle += [odd.times_plus(point, even), odd.times_plus(-point, even)]
    return [ends[0], *middle, ends[1]]


def _evaluated(c: list[Vector]) -> list[Vector]:
    """The polynomial with these three or four coefficients, at each point."""
    middle = []
    for point in (A, B):
        even = c[2].times_plus(point**2, c[0])
        odd = c[3].times_plus(point**2, c[1]) if c[3:] else c[1]
        middle += [odd.times_plus(point, even), odd.times_plus(-point, even)]
    return [c[0], *middle, c[-1]]


def _combined(m: list[Vector], count: int) -> list[Vector]:
    """Three or four results, from the product at each point."""
    pairs = [(m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])]
    results = [m[0] + pairs[0][0] + pairs[0][1]]
    for power in range(1, count):
        a, b = pairs[power % 2]
        first = a.times_plus(A**power, m[5]) if power == count - 1 else a * A**power
        results.append(b.times_plus(B**power, first))
    return results


def _scaled(values: list[Vector]) -> list[Vector]:
    return [x if scale == 1 else x * scale for x, scale in zip(values, _SCALES, strict=True)]


class Layout:
    """The sizes of a kernel's blocks, and of its three arrays: each is 36 matrices of floats."""

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        assert kernel.winograd is not None
        axes, sizes, lanes = kernel.winograd, kernel.dims + kernel.head.inner, machine.lanes
        self.counts = [sizes[a] for a in axes.images] + [-(-sizes[a] // TILE) for a in axes.places]
        self.tiles = math.prod(self.counts)
        # Output channels are taken `width` vectors at a time.
        vectors, widest = machine.vectors_in(sizes[axes.outputs]), machine.registers // 8
        self.width = math.ceil(vectors / math.ceil(vectors / widest))
        self.height = min((machine.registers - 2) // self.width - 1, 16)  # of a tile of products
        self.inputs, self.outputs = (
            machine.vectors_in(sizes[axes.inputs]) * lanes,
            self.width * lanes,
        )
        weights = _POINTS * 4 * self.inputs * self.outputs
        # The weights stream through once for each block, which matters if the cache is too small.
        least = min(_LONG_BLOCK if weights > 2 * CACHE else _SHORT_BLOCK, self.tiles)
        self.block = self.height * math.ceil(least / self.height)
        if axes.taps[0] < len(kernel.dims):  # the same for all threads, so that sums round alike
            self.block = _SUMMED_BLOCK
        # A spare cache line keeps the 36 matrices from competing for the same few sets.
        shapes = (self.block, self.inputs), (self.block, self.outputs), (self.inputs, self.outputs)
        self.strides = [-(-rows * columns // 16) * 16 + 16 for rows, columns in shapes]
        self.size = _POINTS * 4 * sum(self.strides)


class WinogradWriter(FoldWriter):
    """`panel` is an offset in the arena, at which it keeps its three arrays."""

    def __init__(
        self, kernel: Kernel, machine: Machine, declarations: dict[str, None], panel: int
    ) -> None:
        super().__init__(kernel, machine, declarations)
        self._panel = f"%p{len(self.pointers)}"
        self.pointers.append(Pointer(None, panel))

    def write(self) -> None:
        kernel, function, lanes = self.kernel, self.function, self.machine.lanes
        assert kernel.winograd is not None
        self._axes: Winograd = kernel.winograd
        self._layout, self._sizes = Layout(kernel, self.machine), kernel.dims + kernel.head.inner
        self.run = self.run._replace(lanes=lanes)
        self._between = function.scratch(_POINTS * lanes * 4)
        self._parked = function.scratch(TILE * TILE * lanes * 4)
        axes, rank = self._axes, len(kernel.dims)
        columns = self._weight_gradient if axes.taps[0] < rank else self._convolution
        named = (*axes.places, *axes.taps, axes.inputs, axes.outputs, *axes.images)

        def group(point: Point) -> None:
            function.tiles(
                self.machine.vectors_in(self.run.size) * lanes,
                self._layout.width * lanes,
                lambda left, n: columns(moved(point, axes.outputs, left), n // lanes),
            )

        self.nest([axis for axis in range(rank) if axis not in named], group)

    # The three arrays. Each takes a point of the 6 x 6, a row and a column.

    def _array(self, which: int, point: Sequence[Count], row: Count, column: Count) -> str:
        layout = self._layout
        start = self.function.advance(self._panel, _POINTS * sum(layout.strides[:which]), 4)
        stride, length = layout.strides[which], layout.outputs if which else layout.inputs
        steps = [length, 1, stride, SIDE * stride]
        return self.function.address(start, [row, column, *reversed(point)], steps, float32)

    def _in_inputs(self, point: Sequence[Count], tile: Count, channel: Count) -> str:
        return self._array(0, point, tile, channel)

    def _in_outputs(self, point: Sequence[Count], tile: Count, channel: Count) -> str:
        return self._array(1, point, tile, channel)

    def _in_weights(self, point: Sequence[Count], row: Count, channel: Count) -> str:
        return self._array(2, point, row, channel)

    def _vector(self, pointer: str) -> Vector:
        return self.function.load(pointer, float32, self.machine.lanes)

    # What both kinds of kernel do

    def _transform(
        self,
        rule: Transform,
        sides: tuple[int, int],
        load: Callable[[Count, Count], Vector],
        store: Callable[[Count, Count, Vector], object],
    ) -> None:
        """`rule` down each column of a square and then along each row, from one side to another."""
        function, lanes = self.function, self.machine.lanes
        numbers = [Count((), i) for i in range(sides[0])]

        def between(i: Count, j: Count) -> str:
            return function.address(self._between, [i, j], [SIDE * lanes, lanes], float32)

        def column(j: Count) -> None:
            for i, value in enumerate(rule([load(i, j) for i in numbers])):
                function.store(value, between(Count((), i), j))

        def row(i: Count) -> None:
            for j, value in enumerate(rule([self._vector(between(i, j)) for j in numbers])):
                store(i, Count((), j), value)

        function.each(sides[0], 1, column)
        function.each(sides[1], 1, row)

    def _each_block(self, body: Callable[[Count, str], object]) -> None:
        """body(the number of its first tile, how many it has)"""
        function, layout = self.function, self._layout

        def block(first: Count) -> None:
            left = function.integer([first], [-1], layout.tiles)
            body(first, function.call("i64", "llvm.smin.i64", f"i64 {left}", f"i64 {layout.block}"))

        function.each(layout.tiles, layout.block, block)

    def _corner(self, point: Point, number: Count) -> tuple[Point, list[str]]:
        """Where a tile starts, and how far back it was moved along each axis to fit the image."""
        function, axes, moves = self.function, self._axes, list[str]()
        rest = function.integer([number], [1])
        for axis, count in zip(
            (*axes.images, *axes.places)[::-1], self._layout.counts[::-1], strict=True
        ):
            index = function.once(f"urem i64 {rest}, {count}")
            rest = function.once(f"udiv i64 {rest}, {count}")
            if axis in axes.places:
                wanted = function.once(f"mul i64 {index}, {TILE}")
                last = f"i64 {self._sizes[axis] - TILE}"
                index = function.call("i64", "llvm.smin.i64", f"i64 {wanted}", last)
                moves.insert(0, function.once(f"sub i64 {wanted}, {index}"))
            point = moved(point, axis, Count((index,)))
        return point, moves

    def _backwards(self) -> list[bool]:
        """Along each axis, whether later taps see earlier inputs, as in an input's gradient."""
        steps = self.kernel.head.operands[0].flat().steps
        return [steps[tap] < 0 for tap in self._axes.taps]

    def _window_start(self, point: Point) -> Point:
        ends = (Count((), (TAPS - 1) * backwards) for backwards in self._backwards())
        return _at(point, self._axes.taps, *ends)

    def _take_inputs(self, corner: Point, tile: Count) -> None:
        axes, seen = self._axes, self.kernel.head.operands[0]
        corner = self._window_start(corner)

        def channels(channel: Count) -> None:
            start = moved(corner, axes.inputs, channel)
            self._transform(
                _spread,
                (SIDE, SIDE),
                lambda i, j: self._vector(self.address(seen, _at(start, axes.places, i, j))[0]),
                lambda i, j, x: self.function.store(x, self._in_inputs((i, j), tile, channel)),
            )

        self.function.each(self._layout.inputs, self.machine.lanes, channels)

    def _each_point(
        self, point: Point, first: Count, width: int, body: Callable[[Count], object]
    ) -> None:
        """body(p) for the 36 points. Meanwhile, what the next transforms use comes from memory."""
        function, layout, axes = self.function, self._layout, self._axes
        seen, other = self.kernel.head.operands
        # Each is an array, its channels, and how many tiles and places ahead it is wanted.
        outputs = axes.outputs, width * self.machine.lanes
        wanted = [(seen, (axes.inputs, layout.inputs), layout.block, TAPS - 1)]
        if axes.taps[0] < len(self.kernel.dims):
            wanted.append((other, outputs, layout.block, 0))
        else:
            wanted += [(x, outputs, 0, 0) for x in self.beside() if all(map(x.varies, axes.places))]
        rows = math.ceil(layout.block * TILE / _POINTS)

        def row(p: Count, n: Count) -> None:
            number = function.integer([p, n], [rows, 1])
            tile, i = (
                Count((function.once(f"{op} i64 {number}, {TILE}"),)) for op in ("udiv", "urem")
            )
            for x, channels, ahead, inset in wanted:
                corner = self._corner(point, first.plus(tile).plus(ahead))[0]
                start = _at(corner, axes.places, i.plus(inset), Count((), inset))
                self._prefetch_row(x, self._window_start(start) if inset else start, *channels)

        def one(p: Count) -> None:
            function.each(rows, 1, lambda n: row(p, n))
            body(p)

        function.each(_POINTS, 1, one)

    def _prefetch_row(self, x: Access, start: Point, axis: int, channels: int) -> None:
        def line(channel: Count) -> None:
            for j in range(TILE):
                at = moved(moved(start, axis, channel), self._axes.places[1], j)
                self.function.prefetch(self.address(x, at)[0])

        self.function.each(channels, LINE // 4, line)

    def _products(
        self,
        totals: list[Vector],
        depth: int | str,
        factor: Callable[[Count, int], str],
        vector: Callable[[Count, Count], str],
        width: int,
    ) -> list[Vector]:
        """totals[row, j] += the sum over k of factor(k, row) * vector(k, j)"""
        function, lanes = self.function, self.machine.lanes

        def step(k: Count, totals: list[Vector]) -> list[Vector]:
            shared = [self._vector(vector(k, Count((), j * lanes))) for j in range(width)]
            results: list[Vector] = []
            for row in range(len(totals) // width):
                x = function.load_one(factor(k, row), float32, lanes)
                results += [x.times_plus(y, totals[row * width + j]) for j, y in enumerate(shared)]
            return results

        return function.loop(depth, 1, step, totals)

    def _finish(
        self, corner: Point, axes: Sequence[int], side: int, load: Callable[[Count, Count], Vector]
    ) -> None:
        """A square of results along `axes`, from its 36 sums, and what follows the fold."""
        function, lanes = self.function, self.machine.lanes
        scale = _scaled if side == TAPS else list

        def parked(i: Count, j: Count) -> str:
            return function.address(self._parked, [i, j], [side * lanes, lanes], float32)

        def rule(values: list[Vector]) -> list[Vector]:
            return _combined(scale(values), side)

        def plainly(i: Count, j: Count) -> None:
            function.store(self._results([_at(corner, axes, i, j)])[0], parked(i, j))

        def row(i: Count) -> None:
            together = 1 if side == TAPS else 4 if len(self.kernel.statements) == 1 else 2

            def some(j: Count) -> None:
                places = [j.plus(n) for n in range(together)]
                values = [self._vector(parked(i, each)) for each in places]
                self.statements([_at(corner, axes, i, each) for each in places], values)

            function.each(side, together, some)

        self._transform(rule, (SIDE, side), load, lambda i, j, x: function.store(x, parked(i, j)))
        # Each of the 36 sums goes into one of the corners at least.
        ends = Count(), Count((), side - 1)
        total = reduce(Vector.__add__, (self._vector(parked(i, j)) for i in ends for j in ends))
        wrong = (total - total).ne(0) & self.lanes_in_use(corner, self.run)
        function.if_(
            wrong.any(),
            lambda: function.each(
                side, 1, lambda i: function.each(side, 1, lambda j: plainly(i, j))
            ),
        )
        function.each(side, 1, row)

    # A convolution, or its input's gradient

    def _convolution(self, point: Point, width: int) -> None:
        function, layout, axes, lanes = self.function, self._layout, self._axes, self.machine.lanes
        inputs = self._sizes[axes.inputs]

        def multiply(p: Count, top: Count) -> None:
            totals = self._products(
                [function.constant(0, float32, lanes)] * (layout.height * width),
                inputs,
                lambda k, row: self._in_inputs([p], top.plus(row), k),
                lambda k, j: self._in_weights([p], k, j),
                width,
            )
            for place, total in enumerate(totals):
                row, j = divmod(place, width)
                function.store(total, self._in_outputs([p], top.plus(row), Count((), j * lanes)))

        def give(first: Count, tile: Count) -> None:
            corner, _ = self._corner(point, first.plus(tile))

            def channels(left: Count) -> None:
                start = moved(corner, axes.outputs, left)
                self._finish(
                    start,
                    axes.places,
                    TILE,
                    lambda i, j: self._vector(self._in_outputs((i, j), tile, left)),
                )

            function.each(width * lanes, lanes, channels)

        def block(first: Count, count: str) -> None:
            function.each(
                count, 1, lambda t: self._take_inputs(self._corner(point, first.plus(t))[0], t)
            )
            self._each_point(
                point,
                first,
                width,
                lambda p: function.each(count, layout.height, lambda t: multiply(p, t)),
            )
            function.each(count, 1, lambda tile: give(first, tile))

        function.each(
            inputs,
            1,
            lambda k: function.each(
                width * lanes, lanes, lambda j: self._take_weights(point, k, j)
            ),
        )
        self._each_block(block)

    def _take_weights(self, point: Point, row: Count, left: Count) -> None:
        function, axes, weight = self.function, self._axes, self.kernel.head.operands[1]
        start = moved(moved(point, axes.inputs, row), axes.outputs, left)

        def load(*taps: Count) -> Vector:
            turned = [
                Count((function.once(f"sub i64 {TAPS - 1}, {function.integer([tap], [1])}"),))
                if backwards
                else tap
                for tap, backwards in zip(taps, self._backwards(), strict=True)
            ]
            return self.load(weight, _at(start, axes.taps, *turned), self.run)

        self._transform(
            lambda values: _scaled(_evaluated(values)),
            (TAPS, SIDE),
            load,
            lambda i, j, x: function.store(x, self._in_weights((i, j), row, left)),
        )

    # A weight's gradient. The tiles are summed over before the transform back.

    def _weight_gradient(self, point: Point, width: int) -> None:
        function, layout, axes, lanes = self.function, self._layout, self._axes, self.machine.lanes
        inputs, zero = self._sizes[axes.inputs], function.constant(0, float32, lanes)
        height = math.ceil(inputs / math.ceil(inputs / layout.height))

        def take(first: Count, tile: Count) -> None:
            corner, moves = self._corner(point, first.plus(tile))
            self._take_inputs(corner, tile)
            function.each(
                width * lanes, lanes, lambda left: self._take_gradients(corner, moves, tile, left)
            )

        def multiply(p: Count, top: Count, rows: int, count: str) -> None:
            places = [
                self._in_weights([p], top.plus(row), Count((), j * lanes))
                for row in range(rows)
                for j in range(width)
            ]
            totals = self._products(
                [zero] * len(places),
                count,
                lambda k, row: self._in_inputs([p], k, top.plus(row)),
                lambda k, j: self._in_outputs([p], k, j),
                width,
            )
            for place, total in zip(places, totals, strict=True):
                function.store(self._vector(place) + total, place)

        def block(first: Count, count: str) -> None:
            function.each(count, 1, lambda tile: take(first, tile))
            self._each_point(
                point,
                first,
                width,
                lambda p: function.tiles(inputs, height, lambda top, n: multiply(p, top, n, count)),
            )

        def give(row: Count, left: Count) -> None:
            start = moved(moved(point, axes.inputs, row), axes.outputs, left)
            self._finish(
                start,
                axes.taps,
                TAPS,
                lambda i, j: self._vector(self._in_weights((i, j), row, left)),
            )

        sums = self._in_weights([Count()], Count(), Count())
        function.each(
            _POINTS * layout.strides[2],
            lanes,
            lambda at: function.store(zero, function.address(sums, [at], [1], float32)),
        )
        self._each_block(block)
        function.each(
            inputs, 1, lambda row: function.each(width * lanes, lanes, lambda j: give(row, j))
        )

    def _take_gradients(self, corner: Point, moves: list[str], tile: Count, left: Count) -> None:
        function, axes, given = self.function, self._axes, self.kernel.head.operands[1]
        start = moved(corner, axes.outputs, left)

        def load(*place: Count) -> Vector:
            value = self.load(given, _at(start, axes.places, *place), self.run)
            # Where a tile overlaps the one before it, nothing may be counted twice.
            for axis, counter, by in zip(axes.places, place, moves, strict=True):
                if self._sizes[axis] % TILE:
                    new = function.once(f"icmp sge i64 {function.integer([counter], [1])}, {by}")
                    value = function.spread(new, bool_, value.lanes).select(value, 0)
            return value

        self._transform(
            _evaluated,
            (TILE, SIDE),
            load,
            lambda i, j, x: function.store(x, self._in_outputs((i, j), tile, left)),
        )


def _at(point: Point, axes: Sequence[int], *by: Count) -> Point:
    for axis, counter in zip(axes, by, strict=True):
        point = moved(point, axis, counter)
    return point
