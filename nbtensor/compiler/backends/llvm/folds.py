"""Matrix products and reductions.

Both work on a tile of results at a time, whose running totals stay in registers, so that each
element that is loaded serves several of them. The vectors run either across the results, or along
the axis that is folded away, in which case their lanes are combined at the end. The totals of
a long float32 sum are emptied into float64 ones every so often, before their rounding shows.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product, zip_longest
from typing import Any

from nbtensor.compiler.backends.llvm import elementwise
from nbtensor.compiler.backends.llvm.bfloat16 import add_product
from nbtensor.compiler.backends.llvm.ir import Count
from nbtensor.compiler.backends.llvm.kernels import KernelWriter, Point, Pointer, VectorAxis, moved
from nbtensor.compiler.backends.llvm.vector import Vector, joined
from nbtensor.compiler.ir import (
    CACHE,
    Access,
    Buffer,
    Dims,
    Form,
    Kernel,
    buffer_of,
    neutral,
    row_major,
)
from nbtensor.compiler.passes.memory import LINE
from nbtensor.compiler.passes.streams import find_streams
from nbtensor.graph.dtypes import float64, int64, uint8
from nbtensor.native import Machine, power_of_two
from nbtensor.ops.kernels import LONGEST_CHAIN

_IN_FLIGHT = 8  # separate totals that it takes to keep the multipliers busy
_LEAST_AHEAD, _MOST_AHEAD = 2, 3 * LINE  # bytes for each term, for which it pays to fetch ahead
_NEAR, _FAR_LOAD = 2**15, 2.5  # bytes in the first-level cache, and cycles for a vector from beyond
_LONG_FORMULA, _DEEP = 8, 24  # statements after a fold, and terms beside which a call is cheap
_LONG_LOOP = 7  # turns, from which on the cost of entering a loop hardly counts


class FoldWriter(KernelWriter):
    # Where the present tile starts to fetch ahead, and the bytes that each term adds to that.
    _ahead: Sequence[tuple[str, int]] = ()

    def write(self) -> None:
        if self.kernel.dot is not None:
            self._write_dots()
        elif self.kernel.axis is not None:
            self._write_tiles()
        else:
            self.nest((), lambda point: self.statements([point], self._results([point])))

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
                kernel.head.is_product and not all(x.varies(axis) for x in along),
                min(kernel.dims[axis], 8),
                axis,
            ),
            default=None,
        )

    def _rows_first(self, rows: int | None) -> bool:
        """Whether to finish a band of rows before the next: then the results stream through.

        All columns' operands are read again for each band, so they must fit the cache.
        """
        if rows is None:
            return False
        again = sum(x.nbytes for x in self.kernel.head.operands if not x.varies(rows))
        streamed = sum(x.nbytes for x in (*self.kernel.head.operands, *self.beside())) - again
        return again <= CACHE < 2 * streamed

    def beside(self) -> list[Access]:
        """What the statements after the fold read and write in memory."""
        kernel = self.kernel
        loads = [s.operands[place] for s, place in kernel.loads() if s.form is Form.MAP]
        return list(dict.fromkeys(loads + kernel.stores()))

    def _outer_axes(self, rows: int | None, whole: Dims = ()) -> list[int]:
        """Those outside the tiles, outermost first."""
        kernel, head = self.kernel, self.kernel.head
        axes = [a for a in range(len(kernel.dims)) if a not in (rows, kernel.axis, *whole)]
        if head.channels is not None and head.is_product and head.operands[1].nbytes <= CACHE:
            steps = head.operands[0].flat().steps  # groups lie side by side in each row of an image
            if head.target.nbytes > head.operands[1].nbytes:
                return sorted(axes, key=lambda axis: -abs(steps[axis]))
        return axes

    def _fetching(self, outer: list[int], tiles: int) -> Callable[[Point], list[Access]]:
        """A function to call at each tile's corner. It gives the arrays that are being fetched.

        Each turn of the `outer` loops has so many tiles, which share the fetching equally.
        """
        function, kernel, terms = self.function, self.kernel, math.prod(self.kernel.head.inner)
        shares = []
        for stream in find_streams(kernel, outer) if kernel.head.is_product else ():
            count = tiles * math.prod(kernel.dims[axis] for axis in outer[stream.loops :])
            if _LEAST_AHEAD <= (step := math.ceil(stream.size / count / terms)) <= _MOST_AHEAD:
                shares.append((stream, count, step))
        if not shares:
            return lambda _: []
        counter = function.scratch(int64.itemsize)
        function.store(function.constant(0, int64, 1), counter)

        def start(corner: Point) -> list[Access]:
            done, self._ahead = function.load(counter, int64, 1), []
            function.store(done + 1, counter)
            for stream, count, step in shares:
                still = outer[: stream.loops]
                first = [at if axis in still else Count() for axis, at in enumerate(corner)]
                number = Count((function.once(f"urem i64 {done.first()}, {count}"),))
                by = function.integer([number], [step * terms], stream.start)
                self._ahead.append(
                    (function.advance(self.address(stream.access, first)[0], by), step)
                )
            return [stream.access for stream, _, _ in shares]

        return start

    def _each_tile(
        self, rows: int | None, height: int, width: int, step: int, body: Any, whole: Dims = ()
    ) -> None:
        """body(corner, height, width) for all tiles. A tile has `width` columns, `step` apart.

        It also covers all of the axes in `whole`.
        """
        function, dims, columns = self.function, self.kernel.dims, self.kernel.axis

        def down(point: Point, then: Callable[[Point, int], object]) -> None:
            count = 1 if rows is None else dims[rows]
            function.tiles(count, height, lambda top, n: then(moved(point, rows, top), n))

        def along(point: Point, then: Callable[[Point, int], object]) -> None:
            count = -(-self.run.size // step) * step
            function.tiles(
                count, width * step, lambda left, n: then(moved(point, columns, left), n // step)
            )

        def across(point: Point) -> None:
            if self._rows_first(rows):
                down(point, lambda start, h: along(start, lambda corner, w: body(corner, h, w)))
            else:
                along(point, lambda start, w: down(start, lambda corner, h: body(corner, h, w)))

        def column(left: Point, w: int) -> None:
            self.nest(others, lambda top: down(top, lambda corner, h: body(corner, h, w)), left)

        others = self._outer_axes(rows, whole)
        # Weights that are too large for the cache go through it once, a few columns at a time.
        weights = (x for x in self.kernel.head.operands if not any(map(x.varies, others)))
        if (
            others
            and columns is not None
            and self.kernel.head.channels == columns
            and any(x.nbytes > CACHE for x in weights)
        ):
            return self.nest((), lambda origin: along(origin, column))
        self.nest(others, across)

    # Vectors across the results

    def _write_tiles(self) -> None:
        if taps := self._tap_axes():
            return self._write_windows(taps)
        (axis, size, lanes), rows = self.run, self._row_axis()
        head, widest = self.kernel.head, 8
        itemsize = head.target.dtype.itemsize
        if head.channels == axis:  # the weights of a column of tiles should stay in the cache
            widest = min(max(CACHE // (math.prod(head.inner) * lanes * itemsize), 2), widest)
        height, width = self.tile_shape(rows, self.run, self.machine.vectors_in(size), widest)
        parked = self.function.scratch(height * width * lanes * itemsize)

        bands = 1 if rows is None else math.ceil(self.kernel.dims[rows] / height)
        fetch = self._fetching(self._outer_axes(rows), bands * math.ceil(size / (width * lanes)))

        def tile(corner: Point, height: int, width: int) -> None:
            fetched = fetch(corner)
            self.prefetch(
                [x for x in self.beside() if x not in fetched], corner, rows, height, width
            )
            starts = [moved(corner, rows, i) for i in range(height)]
            points = [moved(start, axis, j * lanes) for start in starts for j in range(width)]
            totals = self.with_all_registers(lambda: self._results(points), len(points), parked)
            self.finish(totals, parked, corner, rows, height, width)

        self._each_tile(rows, height, width, lanes, tile)

    def _tap_axes(self) -> Dims:
        """The axes that a tile should cover whole, in the gradient of a weight with few inputs.

        No one of them is long enough to fill the registers, or to be worth a pass over the images.
        """
        kernel, dims = self.kernel, self.kernel.dims
        if (
            kernel.head.channels != kernel.axis
            or not kernel.head.is_product
            or kernel.statements[1:]
        ):
            return ()
        own = [a for a in range(len(dims)) if not kernel.head.operands[1].varies(a)]
        if kernel.axis in own or any(dims[a] >= _LONG_LOOP for a in own):
            return ()
        registers = self.machine.registers // self._registers_each(self.run.lanes) - 3
        while math.prod(dims[a] for a in own) > registers:
            own.pop(0)
        return tuple(own) if len(own) > 1 else ()

    def _write_windows(self, taps: Dims) -> None:
        kernel, (axis, size, lanes) = self.kernel, self.run
        dims = kernel.dims
        count, vectors = math.prod(dims[a] for a in taps), self.machine.vectors_in(size)
        most = max((self.machine.registers // self._registers_each(lanes) - 2) // (count + 1), 1)
        width = math.ceil(vectors / math.ceil(vectors / most))

        fetch = self._fetching(self._outer_axes(None, taps), math.ceil(vectors / width))

        def tile(corner: Point, _: int, width: int) -> None:
            fetch(corner)
            points = [moved(corner, axis, j * lanes) for j in range(width)]
            for tap in reversed(taps):
                points = [moved(point, tap, i) for i in range(dims[tap]) for point in points]
            for point, total in zip(points, self._results(points), strict=True):
                self.statements([point], [total])

        self._each_tile(None, 1, width, lanes, tile, taps)

    def prefetch(
        self, accesses: list[Access], corner: Point, rows: int | None, height: int, width: int
    ) -> None:
        """A tile's part of large arrays can be on its way from memory while the fold runs."""
        axis, _, lanes = self.run
        far = [x for x in accesses if x.nbytes > CACHE // 2]

        def row(i: Count) -> None:
            for access, j in product(far, range(width)):
                at = moved(moved(corner, rows, i), axis, j * lanes)
                self.function.prefetch(self.address(access, at)[0])

        if far:
            self.function.each(height, 1, row)

    def with_all_registers(
        self, fold: Callable[[], list[Vector]], count: int, parked: str
    ) -> list[Vector] | None:
        """The totals of a tile. None if they are parked, as a long formula's constants follow."""
        head, *others = self.kernel.statements
        is_crowded = 2 * count * self._registers_each(self.run.lanes) > self.machine.registers
        if not is_crowded or len(others) < _LONG_FORMULA or math.prod(head.inner) < _DEEP:
            return fold()
        self.function.apart(lambda: self._park(fold(), parked))
        return None

    def _park(self, totals: list[Vector], parked: str) -> None:
        for place, total in enumerate(totals):
            by = place * self.run.lanes
            self.function.store(total, self.function.advance(parked, by, total.dtype.itemsize))

    def finish(
        self,
        totals: list[Vector] | None,
        parked: str,
        corner: Point,
        rows: int | None,
        height: int,
        width: int,
    ) -> None:
        """The kernel's statements, for a tile whose folds are done."""
        function, (axis, _, lanes), dtype = self.function, self.run, self.kernel.head.target.dtype

        def at(i: Count | int, j: Count | int) -> Point:
            return moved(moved(corner, rows, i), axis, j)

        if totals and (len(totals) == 1 or len(self.kernel.statements) == 1):
            for place, total in enumerate(totals):
                self.statements([at(place // width, place % width * lanes)], [total])
            return
        # What follows the fold is written once, in a loop. That keeps compiling quick.
        self._park(totals or [], parked)

        def rest(places: list[tuple[Count, Count]]) -> None:
            kept = [function.address(parked, p, [width * lanes, 1], dtype) for p in places]
            self.statements(
                [at(*p) for p in places], [function.load(p, dtype, lanes) for p in kept]
            )

        self.each_group(height, width, lanes, rest)

    def tile_shape(
        self, rows: int | None, run: VectorAxis, columns: int, widest: int, heights: Dims = ()
    ) -> tuple[int, int]:
        """The height and width that get through the work in the fewest cycles."""
        kernel, axis = self.kernel, self.kernel.axis
        row_count = 1 if rows is None else kernel.dims[rows]
        registers = self.machine.registers // self._registers_each(run.lanes) - 2
        if kernel.head.formula:  # its terms need registers too, and each total repeats its code
            registers = min(registers // 2, _IN_FLIGHT)
        depth = math.prod(kernel.head.inner) / (1 if kernel.dot is None else run.lanes)
        moves = [
            (rows is not None and x.varies(rows), axis is not None and x.varies(axis))
            for x in kernel.head.operands
        ]
        shares = any(not down for down, _ in moves)  # a row's operands then stay in registers

        def cycles(height: int, width: int) -> float:
            loads = sum(
                (height if down else 1) * (width if across else 1) for down, across in moves
            )
            ending = 0 if kernel.dot is None else 1.5 * power_of_two(height * width) + 10
            # Vectors that all rows share, and that the first-level cache cannot hold, come slowly.
            is_far = shares and kernel.dot is None and depth * width * 4 * run.lanes > _NEAR
            busy = max(height * width / 2, loads / 2, is_far * width * _FAR_LOAD)
            return depth * (busy + loads / 8 + 0.5) + ending

        def total(shape: tuple[int, int]) -> float:
            heights, widths = _pieces(row_count, shape[0]), _pieces(columns, shape[1])
            work = sum(m * n * cycles(h, w) for h, m in heights for w, n in widths)
            code = sum(h * w for h, _ in heights for w, _ in widths)
            return work * (1 + code / 1000) + code / 4

        shapes = [
            (height, width)
            for width in range(1, min(columns, widest) + 1)
            for height in heights or range(1, min(row_count, 16) + 1)
            if (height + (height > 1 and shares)) * width <= max(registers, 2)
        ]
        return min(shapes, key=total)

    # Vectors along the folded axis

    def _write_dots(self) -> None:
        kernel, run, rows = self.kernel, self.run_along(self.kernel.dot), self._row_axis()
        target = kernel.head.target
        height, width = self.tile_shape(rows, run, self.run.size, min(self.run.lanes, 16))

        def tile(corner: Point, height: int, width: int) -> None:
            starts = [moved(corner, rows, i) for i in range(height)]
            points = [moved(start, kernel.axis, j) for start in starts for j in range(width)]
            totals = self._totals(points, run)
            if not kernel.dims:
                return self.statements([corner], [self._across_lanes(totals).astype(target.dtype)])
            spare = totals[0].like(neutral(kernel.head.op, target.dtype))
            sums = self._across_lanes(totals + [spare] * (power_of_two(len(totals)) - len(totals)))
            sums = sums.astype(target.dtype)
            for i, start in enumerate(starts):
                pointer, steps = self.address(target, start)
                step = steps[kernel.axis or 0]
                # One whole vector can be handed straight to the load that follows.
                count = sums.lanes if height == 1 and width == self.run.size else width
                if step == 1:
                    padded = not buffer_of(target).glued
                    lanes = range(i * width, i * width + (count if padded else width))
                    self.function.store(sums.shuffle(lanes), pointer)
                    continue
                for j in range(width):
                    place = self.function.advance(pointer, j * step, target.dtype.itemsize)
                    self.function.store(sums.shuffle([i * width + j]), place)

        self._each_tile(rows, height, width, 1, tile)

    def _across_lanes(self, vectors: list[Vector]) -> Vector:
        """One vector with a lane for each of `vectors`: the fold of its lanes."""
        op, each = self.kernel.head.op, vectors[0].lanes  # lanes that still make up one result
        half, size = each // 2, each * vectors[0].dtype.itemsize
        if size == 4 * self.machine.lanes == 32 and len(vectors) >= half:
            # With AVX it is slow to cross between the halves of a register, so that comes last.
            evens = [start + i for start in (0, each, half, each + half) for i in range(0, half, 2)]
            for _ in range(half.bit_length() - 1):
                vectors = _paired(op, vectors, evens, 1)
            lows = [start + i for start in (0, each)[: len(vectors)] for i in range(half)]
            vectors, each = _paired(op, vectors, lows, half), 1
        while len(vectors) > 1 or each > 1:
            if each == 1:
                return joined(vectors)
            count = vectors[0].lanes * min(len(vectors), 2)
            vectors, each = _paired(op, vectors, range(0, count, 2), 1), each // 2
        return vectors[0]

    # The loop over the folded axes

    def _results(self, points: Sequence[Point]) -> list[Vector]:
        dtype = self.kernel.head.target.dtype
        return [total.astype(dtype) for total in self._totals(points, self.run)]

    def _totals(self, points: Sequence[Point], run: VectorAxis) -> list[Vector]:
        """A vector for each point. Those of a long sum are float64."""
        head = self.kernel.head
        sizes = self._inner_loops(run)
        *_, last = sizes
        step = run.lanes if last == run.axis else 1
        long = head.is_long_sum(min(step, sizes[last]))
        count = self._vectors_of_results()
        # With few results, each gets several totals, or every step would wait for the one before.
        in_flight = _IN_FLIGHT // 2 if head.formula else _IN_FLIGHT
        split = max(1, min(in_flight // count, sizes[last] // step // 2))
        shift = [Count()] * len(points[0])
        if long:
            return self._long_totals(points, run, shift, sizes, split)
        return self._short_totals(points, run, shift, sizes, split)

    def _inner_loops(self, run: VectorAxis) -> dict[int, int]:
        """The size of each folded axis, outermost first: as the largest operand lies in memory."""
        head = self.kernel.head
        sizes = dict(enumerate(head.inner, len(head.dims)))
        arrays = [x for x in head.operands if isinstance(x.source, Buffer)]
        largest = max(arrays, key=lambda x: buffer_of(x).size, default=None)
        if largest is not None and buffer_of(largest).size > CACHE // 2:
            steps = largest.flat().steps
            sizes = dict(sorted(sizes.items(), key=lambda item: -abs(steps[item[0]])))
            last = max(reversed(sizes), key=lambda axis: min(sizes[axis], _LONG_LOOP))
        else:
            last = max(reversed(sizes), key=sizes.__getitem__)
        last = run.axis if run.axis is not None and run.axis in sizes else last
        sizes[last] = sizes.pop(last)
        return sizes

    def _vectors_of_results(self) -> int:
        """Of the whole kernel, so that sharing it out among threads changes no sum."""
        across = self.kernel.axis if self.kernel.dot is None else None
        dims = buffer_of(self.kernel.head.target).dims
        return math.prod(
            self.machine.vectors_in(size) if axis == across else size
            for axis, size in enumerate(dims)
        )

    def _long_totals(
        self,
        points: Sequence[Point],
        run: VectorAxis,
        shift: Point,
        sizes: dict[int, int],
        split: int,
    ) -> list[Vector]:
        """Short sums over parts of the folded axes, added up in memory: the registers are full."""
        function, lanes = self.function, run.lanes
        scratch = function.scratch(len(points) * lanes * float64.itemsize)
        places = [
            function.advance(scratch, i * lanes, float64.itemsize) for i in range(len(points))
        ]
        for place in places:
            function.store(function.constant(0, float64, lanes), place)

        def add(shift: Point, sizes: dict[int, int]) -> None:
            totals = self._short_totals(points, run, shift, sizes, split)
            for place, total in zip(places, totals, strict=True):
                function.store(function.load(place, float64, lanes) + total.astype(float64), place)

        def enter(shift: Point, sizes: dict[int, int]) -> None:
            (axis, size), *others = sizes.items()
            rest = dict(others)
            chain = math.prod(-(-n // lanes) if a == run.axis else n for a, n in others)
            if chain > LONGEST_CHAIN:
                return function.each(size, 1, lambda k: enter(moved(shift, axis, k), rest))
            unit = lanes if axis == run.axis else 1
            length = _even_part(size, LONGEST_CHAIN // chain * unit, unit)
            function.tiles(size, length, lambda k, n: add(moved(shift, axis, k), {axis: n} | rest))

        enter(shift, sizes)
        return [function.load(place, float64, lanes) for place in places]

    def _short_totals(
        self,
        points: Sequence[Point],
        run: VectorAxis,
        shift: Point,
        sizes: dict[int, int],
        split: int,
    ) -> list[Vector]:
        """The fold over `sizes` from `shift` on. Each point has `split` totals on the way."""
        function, head, count = self.function, self.kernel.head, len(points)
        *outer, last = sizes
        step = run.lanes if last == run.axis else 1
        rounds = sizes[last] // step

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
        start = [function.constant(neutral(head.op, dtype), dtype, run.lanes)] * (count * split)
        totals = enter(outer, shift, start)
        while len(totals) > count:
            pairs = zip(totals[:count], totals[count : 2 * count], strict=True)
            totals = totals[2 * count :] + [elementwise.compute(head.op, [a, b]) for a, b in pairs]
        return totals

    def _step(
        self, points: Sequence[Point], shift: Point, totals: list[Vector], run: VectorAxis
    ) -> list[Vector]:
        head = self.kernel.head
        for pointer, step in self._ahead:
            order = self._inner_loops(run)
            steps = [step * n for n in row_major(list(order.values()))]
            place = self.function.address(pointer, [shift[axis] for axis in order], steps, uint8)
            for offset in range(0, step, LINE):
                self.function.prefetch(self.function.advance(place, offset))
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
            values = [fetch(position, x, point) for position, x in enumerate(head.operands)]
            for op, arguments, detail in head.formula:
                values.append(elementwise.compute(op, [values[n] for n in arguments], detail))
            a, *b = values[-1:] if head.formula else values
            new = add_product(a, b[0], total) if b else elementwise.compute(head.op, [total, a])
            results.append(new if mask is None else mask.select(new, total))
        return results


def _paired(op: str, vectors: list[Vector], lanes: Sequence[int], apart: int) -> list[Vector]:
    """One vector for every two: these lanes of the pair, combined with those `apart` further on."""
    pairs = zip_longest(vectors[::2], vectors[1::2])
    sides = [[a.shuffle((i + by for i in lanes), b) for by in (0, apart)] for a, b in pairs]
    return [elementwise.compute(op, pair) for pair in sides]


def _even_part(size: int, most: int, unit: int) -> int:
    """A multiple of `unit` up to `most`. If it divides `size`, no code is needed for a rest."""
    return next((n for n in range(most, most // 2, -unit) if size % n == 0), most)


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    """(length, how many) for `total` cut into pieces of `size`."""
    return [(size, total // size)] + [(total % size, 1)] * bool(total % size)


class PanelWriter(FoldWriter):
    """A fold with memory of its own to work in, at the offset `panel` in the arena.

    A thread's stack may be too small to hold that.
    """

    def __init__(
        self, kernel: Kernel, machine: Machine, declarations: dict[str, None], panel: int
    ) -> None:
        super().__init__(kernel, machine, declarations)
        self._panel = f"%p{len(self.pointers)}"
        self.pointers.append(Pointer(None, panel))
