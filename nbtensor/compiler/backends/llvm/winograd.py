"""Convolutions by Winograd's method, which trades most products for a few additions.

With a 3 x 3 window, a tile of 4 x 4 results takes 36 products for each pair of channels, and not
144. A block of tiles at a time goes through three stages: a transform, a matrix product for each of
the 36 *points*, and a transform back. The phases of a stride count as further input channels.

The transforms subtract, so they spread a NaN over its tile and turn an infinity into one. Results
that are not finite are therefore computed again in the plain way. So are those beside far larger
inputs, such as a filler of -9999, whose rounding would drown them.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

from nbtensor.compiler.backends.llvm.folds import PanelWriter
from nbtensor.compiler.backends.llvm.ir import Count
from nbtensor.compiler.backends.llvm.kernels import Point, moved
from nbtensor.compiler.backends.llvm.polynomials import combined, evaluated, scaled, spread
from nbtensor.compiler.backends.llvm.vector import Vector
from nbtensor.compiler.ir import CACHE, Access, Kernel, Winograd, row_major
from nbtensor.compiler.passes.memory import LINE
from nbtensor.compiler.passes.winograd import tile_counts, tile_lengths
from nbtensor.graph.dtypes import bool_, float32
from nbtensor.native import Machine

_SHORT_BLOCK, _LONG_BLOCK, _SUMMED_BLOCK = 12, 48, 32  # tiles
_DROWNED = 128  # times a result, from which on the other inputs of its tile cost it too many digits
_INPUTS, _OUTPUTS, _WEIGHTS = range(3)
_FLOAT = float32.itemsize

Index = Sequence[Count]  # a counter for each axis of the image


class Layout:
    """The sizes of a kernel's blocks, and of its three arrays. Each has a matrix for each point."""

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        assert kernel.winograd is not None
        axes, sizes, lanes = kernel.winograd, kernel.dims + kernel.head.inner, machine.lanes
        self.sides, self.tile = [slide.side for slide in axes.slides], tile_lengths(axes.slides)
        self.points = math.prod(self.sides)
        self.counts = [sizes[axis] for axis in axes.images] + tile_counts(axes.slides)
        self.tiles = math.prod(self.counts)
        self.depth = sizes[axes.inputs] * math.prod(slide.stride for slide in axes.slides)
        # Outputs are taken `width` vectors at a time, and their products `height` rows at a time.
        vectors, widest = machine.vectors_in(sizes[axes.outputs]), machine.registers // 6
        self.width = math.ceil(vectors / math.ceil(vectors / widest))
        self.height = min((machine.registers - 2) // self.width - 1, 16)
        inputs = machine.vectors_in(self.depth + -sizes[axes.inputs] % lanes) * lanes
        self.columns = inputs, self.width * lanes, self.width * lanes
        # The weights stream through once for each block, which matters if the cache is too small.
        far = self.points * self.depth * self.width * lanes * _FLOAT > 2 * CACHE
        least = min(_LONG_BLOCK if far else _SHORT_BLOCK, self.tiles)
        self.block = self.height * math.ceil(least / self.height)
        if axes.of_weight:  # the same for all threads, so that their sums round alike
            self.block = _SUMMED_BLOCK
        # A spare cache line keeps the matrices from competing for the same few sets.
        shapes, line = (
            zip((self.block, self.block, self.depth), self.columns, strict=True),
            LINE // _FLOAT,
        )
        self.strides = [(math.ceil(rows * columns / line) + 1) * line for rows, columns in shapes]
        self.size = self.points * sum(self.strides) * _FLOAT
        self.is_far = self.size > 1.5 * CACHE


class WinogradWriter(PanelWriter):
    """Its panel holds its three arrays."""

    def write(self) -> None:
        kernel, function, lanes = self.kernel, self.function, self.machine.lanes
        assert kernel.winograd is not None
        self._axes: Winograd = kernel.winograd
        self._layout, self._sizes = Layout(kernel, self.machine), kernel.dims + kernel.head.inner
        self.run, axes = self.run._replace(lanes=lanes), self._axes
        self._between = function.scratch(self._layout.points * lanes * _FLOAT)
        self._parked = function.scratch(self._layout.points * lanes * _FLOAT)
        columns = self._weight_gradient if axes.of_weight else self._convolution
        named = (*axes.places, *axes.taps, axes.inputs, axes.outputs, *axes.images)

        def group(point: Point) -> None:
            function.tiles(
                self.machine.vectors_in(self.run.size) * lanes,
                self._layout.width * lanes,
                lambda left, n: columns(moved(point, axes.outputs, left), n // lanes),
            )

        self.nest([axis for axis in range(len(kernel.dims)) if axis not in named], group)

    # Counting and addressing

    def _sum(self, counters: Sequence[Count], steps: Sequence[int], offset: int = 0) -> Count:
        variable, constant = self.function.total(counters, steps)
        return Count((variable,) if variable else (), constant + offset)

    def _text(self, counter: Count | int) -> str:
        return str(counter) if isinstance(counter, int) else self.function.integer([counter], [1])

    def _least(self, a: Count, b: Count | int) -> Count:
        operands = (f"i64 {self._text(each)}" for each in (a, b))
        return Count((self.function.call("i64", "llvm.smin.i64", *operands),))

    def _divided(self, number: Count, by: int) -> tuple[Count, Count]:
        if by == 1:
            return number, Count()
        whole, rest = (
            self.function.once(f"{op} i64 {self._text(number)}, {by}") for op in ("udiv", "urem")
        )
        return Count((whole,)), Count((rest,))

    def _zero_unless(self, small: Count, large: Count | int, value: Vector) -> Vector:
        """`value` if small <= large."""
        holds = self.function.once(f"icmp sle i64 {self._text(small)}, {self._text(large)}")
        return self.function.spread(holds, bool_, value.lanes).select(value, 0)

    def _each(
        self, sizes: Sequence[int | str], body: Callable[[Index], object], index: Index = ()
    ) -> None:
        if not sizes:
            body(index)
        else:
            self.function.each(sizes[0], 1, lambda i: self._each(sizes[1:], body, [*index, i]))

    def _in(self, array: int, point: Index, row: Count, column: Count) -> str:
        """A place in one of the three arrays. `point` is an index, or else its number alone."""
        layout = self._layout
        start = self.function.advance(
            self._panel, layout.points * sum(layout.strides[:array]), _FLOAT
        )
        steps = [layout.strides[array] * step for step in row_major(layout.sides[: len(point)])]
        return self.function.address(
            start, [*point, row, column], [*steps, layout.columns[array], 1], float32
        )

    def _on_stack(self, start: str, index: Index) -> str:
        steps = row_major([*self._layout.sides, self.machine.lanes])
        return self.function.address(start, index, steps, float32)

    def _vector(self, pointer: str) -> Vector:
        return self.function.load(pointer, float32, self.machine.lanes)

    def _corner(self, point: Point, number: Count) -> tuple[Point, list[Count]]:
        """Where a tile starts. Also, along each axis, how far from there its new stops begin.

        The last tiles are moved back until they fit the image.
        """
        axes, layout, overlaps = self._axes, self._layout, list[Count]()
        for axis, count in reversed(
            list(zip(axes.images + axes.places, layout.counts, strict=True))
        ):
            number, index = self._divided(number, count)
            if axis in axes.places:
                which = axes.places.index(axis)
                gap = abs(axes.slides[which].gap)
                (run, offset), span = self._divided(index, gap), gap * layout.tile[which]
                wanted = self._sum([run], [span])
                start = self._least(wanted, self._sizes[axis] - span)
                index = start.plus(offset)
                overlaps.insert(0, self._sum([wanted, index], [1, -1]))
            point = moved(point, axis, index)
        return point, overlaps

    def _stop(self, corner: Point, index: Index) -> Point:
        """One of a tile's stops, which may also lie past its end."""
        for axis, slide, i in zip(self._axes.places, self._axes.slides, index, strict=True):
            corner = moved(corner, axis, self._sum([i], [abs(slide.gap)]))
        return corner

    def _tap(self, point: Point, phase: Index, index: Index) -> Point:
        """One of a phase's taps. They count in the order in which they lie on the image."""
        for axis, slide, first, i in zip(
            self._axes.taps, self._axes.slides, phase, index, strict=True
        ):
            forwards = self._sum([first, i], [1, slide.stride])
            point = moved(
                point,
                axis,
                self._sum([forwards], [-1], slide.length - 1) if slide.gap < 0 else forwards,
            )
        return point

    def _each_phase(self, body: Callable[[Index, Count, list[Count | None]], object]) -> None:
        """body(phase, its first channel, its last tap along each axis where phases differ)"""
        slides, inputs = self._axes.slides, self._sizes[self._axes.inputs]
        strides = [slide.stride for slide in slides]

        def one(phase: Index) -> None:
            lasts = [
                self._divided(self._sum([first], [-1], s.length - 1), s.stride)[0]
                if s.length % s.stride
                else None
                for s, first in zip(slides, phase, strict=True)
            ]
            body(phase, self._sum(phase, row_major([*strides, inputs])), lasts)

        self._each(strides, one)

    # What both kinds of kernel do

    def _transform(
        self,
        rule: Callable[[list[Vector], int], list[Vector]],
        before: Sequence[int],
        after: Sequence[int],
        load: Callable[[Index], Vector],
        store: Callable[[Index], str],
    ) -> None:
        """rule(values, how many to give) along each axis in turn, from one shape to another."""

        def along(axis: int) -> None:
            def line(others: Index) -> None:
                def at(i: int) -> Index:
                    return [*others[:axis], Count((), i), *others[axis:]]

                values = [
                    self._vector(self._on_stack(self._between, at(i))) if axis else load(at(i))
                    for i in range(before[axis])
                ]
                for i, value in enumerate(rule(values, after[axis])):
                    is_last = axis == len(before) - 1
                    place = store(at(i)) if is_last else self._on_stack(self._between, at(i))
                    self.function.store(value, place)

            self._each([*after[:axis], *before[axis + 1 :]], line)

        for axis in range(len(before)):
            along(axis)

    def _each_block(self, body: Callable[[Count, str], object]) -> None:
        """body(the number of its first tile, how many it has)"""
        tiles, block = self._layout.tiles, self._layout.block

        def one(first: Count) -> None:
            body(first, self._text(self._least(self._sum([first], [-1], tiles), block)))

        self.function.each(tiles, block, one)

    def _take_inputs(self, corner: Point, tile: Count) -> None:
        axes, layout, seen = self._axes, self._layout, self.kernel.head.operands[0]
        square = layout.sides

        def phase(phase: Index, first: Count, lasts: list[Count | None]) -> None:
            start = self._tap(corner, phase, [Count()] * len(phase))

            def channels(channel: Count) -> None:
                def load(index: Index) -> Vector:
                    # A phase that is a tap short has no use for a last input, and may lack one.
                    inside = [
                        i if last is None else self._least(i, last.plus(length - 1))
                        for i, last, length in zip(index, lasts, layout.tile, strict=True)
                    ]
                    at = self._stop(moved(start, axes.inputs, channel), inside)
                    return self._vector(self.address(seen, at)[0])

                self._transform(
                    lambda values, _: spread(values),
                    square,
                    square,
                    load,
                    lambda index: self._in(_INPUTS, index, tile, first.plus(channel)),
                )

            self.function.each(self._sizes[axes.inputs], self.machine.lanes, channels)

        self._each_phase(phase)

    def _each_point(
        self, point: Point, first: Count, width: int, body: Callable[[Count], object]
    ) -> None:
        """body(p) for each point. Meanwhile, what the next transforms use comes from memory."""
        layout, axes, (seen, other) = self._layout, self._axes, self.kernel.head.operands
        # A tile's rows, or the whole tile if it has one axis, are shared out among the points.
        height = math.prod(layout.tile[:-1])
        rows = math.ceil(layout.block * height / layout.points)
        outputs = [other] if axes.of_weight else self.beside()
        outputs = [x for x in outputs if all(map(x.varies, axes.places))]

        def row(number: Count) -> None:
            tile, i = self._divided(number, height)
            index = [i, Count()][-len(axes.slides) :]
            present, following = (
                self._stop(self._corner(point, first.plus(tile).plus(ahead))[0], index)
                for ahead in (0, layout.block)
            )
            start = following if axes.of_weight else present
            self._prefetch_row(outputs, start, axes.outputs, width * self.machine.lanes)
            # What the last taps see is what no earlier tile has seen.
            ends = [Count((), slide.taps - 1) for slide in axes.slides]
            self._each_phase(
                lambda phase, *_: self._prefetch_row(
                    [seen], self._tap(following, phase, ends), axes.inputs, self._sizes[axes.inputs]
                )
            )

        def one(p: Count) -> None:
            self.function.each(rows, 1, lambda n: row(self._sum([p, n], [rows, 1])))
            self.function.apart(lambda: body(p))

        self.function.apart(lambda: self.function.each(layout.points, 1, one))

    def _prefetch_row(self, arrays: list[Access], start: Point, axis: int, channels: int) -> None:
        def line(channel: Count) -> None:
            for x, j in product(arrays, range(self._layout.tile[-1])):
                at = moved(start, self._axes.places[-1], j * abs(self._axes.slides[-1].gap))
                self.function.prefetch(self.address(x, moved(at, axis, channel))[0])

        self.function.each(channels, LINE // _FLOAT, line)

    def _products(
        self,
        shape: tuple[int, int],
        depth: int | str,
        factor: Callable[[Count, int], str],
        vector: Callable[[Count, Count], str],
    ) -> dict[tuple[int, Count], Vector]:
        """For each row and vector j of `shape`, the sum over k of factor(k, row) * vector(k, j)."""
        function, lanes = self.function, self.machine.lanes
        rows, columns = range(shape[0]), [Count((), j * lanes) for j in range(shape[1])]

        def step(k: Count, totals: list[Vector]) -> list[Vector]:
            shared, earlier = [self._vector(vector(k, j)) for j in columns], iter(totals)
            factors = (function.load_one(factor(k, row), float32, lanes) for row in rows)
            return [x.times_plus(y, next(earlier)) for x in factors for y in shared]

        totals = function.loop(
            depth, 1, step, [function.constant(0, float32, lanes)] * math.prod(shape)
        )
        return dict(zip(product(rows, columns), totals, strict=True))

    def _finish(
        self,
        load: Callable[[Index], Vector],
        shape: Sequence[int],
        used: Sequence[int | str],
        point: Callable[[Index], Point],
    ) -> None:
        """Results of `shape` from the sum at each point. The statements run on those `used`."""
        function, square = self.function, self._layout.sides
        scale = scaled if self._axes.of_weight else list

        def parked(index: Index) -> str:
            return self._on_stack(self._parked, index)

        def plainly(index: Index) -> None:
            function.store(self._results([point(index)])[0], parked(index))

        # A few at a time, as one vector's chain of instructions leaves the processor waiting.
        most = 1 if self._axes.of_weight else 2 if self.kernel.statements[1:] else shape[-1]
        together = max(n for n in range(1, most + 1) if shape[-1] % n == 0)

        def some(index: Index, j: Count) -> None:
            places = [[*index, j.plus(n)] for n in range(together)]
            self.statements(list(map(point, places)), [self._vector(parked(at)) for at in places])

        self._transform(lambda values, n: combined(scale(values), n), square, shape, load, parked)
        ends = product(*((Count(), Count((), length - 1)) for length in shape))
        corners = [self._vector(parked(index)) for index in ends]
        in_use = self.lanes_in_use(point([Count()] * len(shape)), self.run)
        wrong = self._is_spoilt(corners, load([Count((), 1)] * len(shape)), in_use)
        function.if_(wrong, lambda: function.apart(lambda: self._each(used, plainly)))
        self._each(
            used[:-1], lambda index: function.each(used[-1], together, lambda j: some(index, j))
        )

    def _is_spoilt(self, corners: list[Vector], inner: Vector, in_use: Vector) -> str:
        """Whether a tile's results need the plain way. `inner` is the sum at an inner point.

        Each point goes into one corner at least, and an inner one has all the inputs that can reach
        a result from outside its window.
        """
        function, total = self.function, reduce(Vector.__add__, corners)
        spoilt = ((total - total).ne(0) & in_use).any()
        if self._axes.of_weight:  # each result is a sum over all the inputs anyway
            return spoilt
        # Less 1, or each window of zeros beside values of a usual size would take the plain way.
        least = inner.intrinsic("fabs").times_plus(1 / _DROWNED, -1)
        half = function.once(f"lshr i32 {in_use.count()}, 1")
        for corner in corners:  # in most channels, as any one may be small by chance
            small = ((corner.intrinsic("fabs") < least) & in_use).count()
            is_drowned = function.once(f"icmp ugt i32 {small}, {half}")
            spoilt = function.once(f"or i1 {spoilt}, {is_drowned}")
        return spoilt

    def _each_weight(
        self,
        point: Point,
        width: int,
        body: Callable[
            [Callable[[Index], Point], Callable[[Index], str], list[Count | None]], object
        ],
    ) -> None:
        """For each vector, body(a tap's place in the loop, a point's in the array, last taps)."""
        axes, lanes = self._axes, self.machine.lanes

        def phase(phase: Index, first: Count, lasts: list[Count | None]) -> None:
            def one(channels: Index) -> None:
                row, left = channels[0], self._sum(channels[1:], [lanes])
                start = moved(moved(point, axes.inputs, row), axes.outputs, left)
                body(
                    lambda index: self._tap(start, phase, index),
                    lambda index: self._in(_WEIGHTS, index, first.plus(row), left),
                    lasts,
                )

            self._each([self._sizes[axes.inputs], width], one)

        self._each_phase(phase)

    # A convolution, or its input's gradient

    def _convolution(self, point: Point, width: int) -> None:
        function, layout, axes, lanes = self.function, self._layout, self._axes, self.machine.lanes

        def multiply(p: Count, top: Count) -> None:
            totals = self._products(
                (layout.height, width),
                layout.depth,
                lambda k, row: self._in(_INPUTS, [p], top.plus(row), k),
                lambda k, j: self._in(_WEIGHTS, [p], k, j),
            )
            for (row, j), total in totals.items():
                function.store(total, self._in(_OUTPUTS, [p], top.plus(row), j))

        def give(first: Count, tile: Count) -> None:
            corner, _ = self._corner(point, first.plus(tile))

            def channels(left: Count) -> None:
                self._finish(
                    lambda index: self._vector(self._in(_OUTPUTS, index, tile, left)),
                    layout.tile,
                    layout.tile,
                    lambda index: self._stop(moved(corner, axes.outputs, left), index),
                )

            function.each(width * lanes, lanes, channels)

        def block(first: Count, count: str) -> None:
            def rows(p: Count) -> None:
                function.each(count, layout.height, lambda top: multiply(p, top))

            def take(tile: Count) -> None:
                self._take_inputs(self._corner(point, first.plus(tile))[0], tile)

            function.apart(lambda: function.each(count, 1, take))
            self._each_point(point, first, width, rows)
            function.each(count, 1, lambda tile: give(first, tile))

        function.apart(lambda: self._each_weight(point, width, self._take_weights))
        self._each_block(block)

    def _take_weights(
        self,
        tap: Callable[[Index], Point],
        place: Callable[[Index], str],
        lasts: list[Count | None],
    ) -> None:
        def load(index: Index) -> Vector:
            pairs = list(zip(index, lasts, strict=True))
            inside = [i if last is None else self._least(i, last) for i, last in pairs]
            value = self.load(self.kernel.head.operands[1], tap(inside), self.run)
            for i, last in pairs:
                value = value if last is None else self._zero_unless(i, last, value)
            return value

        taps, square = [slide.taps for slide in self._axes.slides], self._layout.sides
        self._transform(lambda values, n: scaled(evaluated(values, n)), taps, square, load, place)

    # A weight's gradient. The tiles are summed over before the transform back.

    def _weight_gradient(self, point: Point, width: int) -> None:
        function, layout, lanes = self.function, self._layout, self.machine.lanes
        height = math.ceil(layout.depth / math.ceil(layout.depth / layout.height))
        taps = [slide.taps for slide in self._axes.slides]

        def take(first: Count, tile: Count) -> None:
            corner, overlaps = self._corner(point, first.plus(tile))
            self._take_inputs(corner, tile)
            function.each(
                width * lanes, lanes, lambda j: self._take_gradients(corner, overlaps, tile, j)
            )

        def multiply(p: Count, top: Count, rows: int, count: str) -> None:
            def factor(k: Count, row: int) -> str:
                if row == 0 and layout.is_far:  # the sums so far, a line for each tile
                    function.prefetch(
                        self._in(_WEIGHTS, [p], top.plus(rows), self._sum([k], [lanes]))
                    )
                return self._in(_INPUTS, [p], k, top.plus(row))

            totals = self._products(
                (rows, width), count, factor, lambda k, j: self._in(_OUTPUTS, [p], k, j)
            )
            for (row, j), total in totals.items():
                place = self._in(_WEIGHTS, [p], top.plus(row), j)
                function.store(self._vector(place) + total, place)

        def block(first: Count, count: str) -> None:
            def rows(p: Count) -> None:
                function.tiles(layout.depth, height, lambda top, n: multiply(p, top, n, count))

            function.apart(lambda: function.each(count, 1, lambda tile: take(first, tile)))
            self._each_point(point, first, width, rows)

        def give(
            tap: Callable[[Index], Point], place: Callable[[Index], str], lasts: list[Count | None]
        ) -> None:
            used = [
                n if last is None else self._text(last.plus(1))
                for n, last in zip(taps, lasts, strict=True)
            ]
            self._finish(lambda index: self._vector(place(index)), taps, used, tap)

        def clear(at: Count) -> None:
            function.store(
                function.constant(0, float32, lanes), self._in(_WEIGHTS, [], Count(), at)
            )

        function.each(layout.points * layout.strides[_WEIGHTS], lanes, clear)
        self._each_block(block)
        self._each_weight(point, width, give)

    def _take_gradients(self, corner: Point, overlaps: Index, tile: Count, left: Count) -> None:
        axes, layout, given = self._axes, self._layout, self.kernel.head.operands[1]

        def load(index: Index) -> Vector:
            value = self.load(given, self._stop(moved(corner, axes.outputs, left), index), self.run)
            # Where a tile overlaps the one before it, nothing may be counted twice.
            for slide, length, i, new in zip(
                axes.slides, layout.tile, index, overlaps, strict=True
            ):
                if slide.stops % (length * slide.gap):
                    value = self._zero_unless(new, self._sum([i], [slide.gap]), value)
            return value

        square = layout.sides
        self._transform(
            evaluated,
            layout.tile,
            square,
            load,
            lambda index: self._in(_OUTPUTS, index, tile, left),
        )
