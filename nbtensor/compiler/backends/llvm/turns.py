"""Copying a buffer into another layout, one square of elements at a time."""

from nbtensor.compiler.backends.llvm.ir import Count, in_memory
from nbtensor.compiler.backends.llvm.kernels import KernelWriter, Point, moved


class TurnWriter(KernelWriter):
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
                place = self.address(target, moved(corner, old.axis, j))[0]
                function.store(vectors[j].shuffle(range(new.lanes)), place)

        def plane(point: Point) -> None:
            def band(top: Count, rows: int) -> None:
                left = moved(point, new.axis, top)
                function.tiles(
                    old.size, old.lanes, lambda j, n: square(moved(left, old.axis, j), rows, n)
                )

            function.tiles(new.size, new.lanes, band)

        self.nest([a for a in range(len(head.dims)) if a not in (old.axis, new.axis)], plane)
