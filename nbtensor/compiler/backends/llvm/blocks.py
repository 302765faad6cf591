"""Large matrix products, a block at a time, so that what a tile reads is still in the cache.

The folded axis is cut into stretches, and the rows into bands. For each column of tiles in a band,
the vectors that they all read are first copied side by side, into a panel.
"""

import math

from nbtensor.compiler.backends.llvm.folds import FoldWriter
from nbtensor.compiler.backends.llvm.ir import Count
from nbtensor.compiler.backends.llvm.kernels import Point, Pointer, moved
from nbtensor.compiler.backends.llvm.vector import Vector
from nbtensor.compiler.backends.llvm.winograd import Layout
from nbtensor.compiler.ir import Blocking, Kernel
from nbtensor.compiler.passes.memory import LINE
from nbtensor.graph.dtypes import int64
from nbtensor.native import Machine

_BAND = 384  # rows, whose stretches stay in the second-level cache
_WIDEST = 8  # vectors across a tile


def panel_size(kernel: Kernel, machine: Machine) -> int:
    """The most bytes that its panel can take, in whole cache lines."""
    if kernel.winograd is not None:
        return Layout(kernel, machine).size
    if kernel.blocks is None:
        return 0
    size = kernel.blocks.stretch * _WIDEST * machine.lanes * kernel.head.target.dtype.itemsize
    return -(-size // LINE) * LINE


class BlockWriter(FoldWriter):
    """`panel` is an offset in the arena. A thread's stack may be too small to hold one."""

    def __init__(
        self, kernel: Kernel, machine: Machine, declarations: dict[str, None], panel: int
    ) -> None:
        super().__init__(kernel, machine, declarations)
        self._panel = f"%p{len(self.pointers)}"
        self.pointers.append(Pointer(None, panel))

    def write(self) -> None:
        kernel, function, (axis, size, lanes) = self.kernel, self.function, self.run
        assert kernel.blocks is not None
        self._blocks: Blocking = kernel.blocks
        rows, stretch, (depth,) = self._blocks.rows, self._blocks.stretch, kernel.head.inner
        height, width = self.tile_shape(rows, self.run, self.machine.vectors_in(size), _WIDEST)
        band = height * math.ceil(kernel.dims[rows] / height / math.ceil(kernel.dims[rows] / _BAND))
        vector_bytes = lanes * kernel.head.target.dtype.itemsize
        self._parked = function.scratch(height * width * vector_bytes)

        def block(point: Point, length: int, last: bool) -> None:
            def across(start: Point, count: int) -> None:
                def column(left: Count, span: int) -> None:
                    top, w = moved(start, axis, left), span // lanes
                    self._fill_panel(top, length, w)
                    function.tiles(
                        count,
                        height,
                        lambda i, h: self._tile(moved(top, rows, i), length, h, w, last),
                    )

                function.tiles(self.machine.vectors_in(size) * lanes, width * lanes, column)

            function.tiles(kernel.dims[rows], band, lambda i, n: across(moved(point, rows, i), n))

        def product(point: Point) -> None:
            folded, early = len(kernel.dims), (depth - 1) // stretch * stretch
            function.each(early, stretch, lambda k: block(moved(point, folded, k), stretch, False))
            block(moved(point, folded, early), depth - early, True)

        self.nest([a for a in range(len(kernel.dims)) if a not in (rows, axis)], product)

    def _in_panel(self, k: Count, j: int, width: int) -> str:
        lanes, dtype = self.run.lanes, self.kernel.head.target.dtype
        return self.function.address(self._panel, [k, Count((), j)], [width * lanes, lanes], dtype)

    def _fill_panel(self, corner: Point, length: int, width: int) -> None:
        (axis, _, lanes), folded = self.run, len(self.kernel.dims)
        operand = self.kernel.head.operands[self._blocks.shared]

        def copy(k: Count) -> None:
            for j in range(width):
                at = moved(moved(corner, folded, k), axis, j * lanes)
                self.function.store(self.load(operand, at, self.run), self._in_panel(k, j, width))

        self.function.each(length, 1, copy)

    def _tile(self, corner: Point, length: int, height: int, width: int, last: bool) -> None:
        function, head, (axis, _, lanes) = self.function, self.kernel.head, self.run
        rows, folded, dtype = self._blocks.rows, len(head.dims), head.target.dtype
        starts = [moved(corner, rows, i) for i in range(height)]
        points = [moved(start, axis, j * lanes) for start in starts for j in range(width)]

        def step(k: Count, totals: list[Vector]) -> list[Vector]:
            shared = [
                function.load(self._in_panel(k, j, width), dtype, lanes) for j in range(width)
            ]
            own, earlier, results = head.operands[1 - self._blocks.shared], iter(totals), []
            for start in starts:
                factor = self.load(own, moved(start, folded, k), self.run)
                results += [factor.times_plus(vector, next(earlier)) for vector in shared]
            return results

        self.prefetch(self.beside() if last else [head.target], corner, rows, height, width)
        totals = function.loop(length, 1, step, [function.constant(0, dtype, lanes)] * len(points))
        # Between stretches the sums wait in the product's buffer, which at first holds anything.
        if (done := corner[folded]) != Count():
            count = function.spread(function.integer([done], [1]), int64, 1)
            begun = count.ne(0).shuffle([0] * lanes)
            totals = [
                total + begun.select(self.load(head.target, point, self.run), 0)
                for point, total in zip(points, totals, strict=True)
            ]
        if last:
            return self.finish(totals, self._parked, corner, rows, height, width)
        for point, total in zip(points, totals, strict=True):
            self.store(head, point, total)
