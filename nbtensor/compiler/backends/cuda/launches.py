"""The functions of a wave as one launch, and the launches of a step as a queue.

A kernel has one parameter: a table of int64. For several functions, it lists for each how many
blocks it takes, the length of its entry, which function it is, and then that function's arguments.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor.compiler.backends.cuda import cublas
from nbtensor.compiler.backends.cuda.expressions import BLOCK, PRELUDE
from nbtensor.compiler.backends.cuda.kernels import Address, Argument, Function
from nbtensor.compiler.backends.cuda.products import Product
from nbtensor.compiler.ir import Buffer, Statement
from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import DType, int64

OPTIONS = ("--std=c++17",)
_LONGEST_TABLE = 512  # CUDA allows 4 kB of parameters
_HEADING = 3


class Launch(NamedTuple):
    kernel: str
    blocks: int
    table: list[Argument]


class Multiplication(NamedTuple):
    product: Product
    dtype: DType
    table: list[Argument]  # the addresses of the two operands and the result

    @classmethod
    def of(cls, fold: Statement) -> "Multiplication":
        places = (*fold.operands, fold.target)
        return cls(fold.detail, fold.target.dtype, list(map(Address.of, places)))


Task: TypeAlias = Launch | Multiplication


class Source:
    """CUDA C++ that grows by the launches that are asked of it."""

    def __init__(self) -> None:
        self._functions: dict[tuple[str, ...], int] = {}
        self._kernels: dict[tuple[int, tuple[str, ...]], str] = {}

    @property
    def text(self) -> str:
        parts = [
            _braced(f"__device__ __forceinline__ void f{n}(int block, const long long* n)", lines)
            for lines, n in self._functions.items()
        ]
        parts += [
            _braced(f'extern "C" __global__ void {name}(const Table<{length}> table)', lines)
            for (length, lines), name in self._kernels.items()
        ]
        return "\n\n".join([PRELUDE, *parts]) + "\n"

    def launches(self, functions: Sequence[Function]) -> Iterator[Launch]:
        """As few as the tables allow. The functions must not depend on each other."""
        group: list[Function] = []
        length = 0
        for function in sorted(functions, key=lambda f: -f.blocks):  # most blocks look no further
            length += (own := _HEADING + len(function.arguments))
            if group and length > _LONGEST_TABLE:
                yield self._launch(group)
                group, length = [], own
            group.append(function)
        if group:
            yield self._launch(group)

    def _launch(self, functions: list[Function]) -> Launch:
        numbers = [self._functions.setdefault(f.lines, len(self._functions)) for f in functions]
        if len(functions) == 1:
            table, lines = functions[0].arguments, [f"f{numbers[0]}(blockIdx.x, table.n);"]
        else:
            table = []
            for (_, blocks, arguments), number in zip(functions, numbers, strict=True):
                table += [blocks, _HEADING + len(arguments), number, *arguments]
            table += [0] * (-len(table) % 64)  # so that more waves share a kernel
            lines = [
                "int block = blockIdx.x, at = 0;",
                "while (block >= (int)table.n[at]) block -= table.n[at], at += table.n[at + 1];",
                "switch ((int)table.n[at + 2]) {",
                *(f"case {n}: return f{n}(block, table.n + at + 3);" for n in sorted({*numbers})),
                "}",
            ]
        name = self._kernels.setdefault((len(table), tuple(lines)), f"kernel{len(self._kernels)}")
        return Launch(name, sum(function.blocks for function in functions), table)


def _braced(heading: str, lines: Sequence[str]) -> str:
    depth, body = 1, []
    for line in lines:
        depth -= line == "}"
        body.append("  " * depth + line)
        depth += line.endswith("{")
    return "\n".join([f"{heading} {{", *body, "}"])


class Queue:
    """Tasks that are ready to be queued on the current stream, for any addresses.

    Args:
        xp: CuPy. The GPU on which the tasks are to run must be current.
        source: The text that has their kernels.
        tasks: In order.
        outside: The buffers that are not in the arena, each with its number.
    """

    def __init__(
        self,
        xp: ArrayModule,
        source: str,
        tasks: Sequence[Task],
        outside: Mapping[Buffer, int] | None = None,
    ) -> None:
        module = xp.RawModule(code=source, options=OPTIONS)  # CuPy caches it, also on disk
        self._xp, self._calls, start = xp, list[tuple[Any, ...]](), 0
        for task in tasks:
            part = slice(start, start := start + len(task.table))
            if isinstance(task, Launch):
                struct = np.dtype([("n", int64, (len(task.table),))])
                self._calls.append((module.get_function(task.kernel), part, (task.blocks,), struct))
            else:
                self._calls.append((cublas.Gemm(task.product, task.dtype), part, None, None))
        entries = [_entry(argument, outside or {}) for task in tasks for argument in task.table]
        self._bases, self._offsets = np.array(entries, int64).reshape(-1, 2).T.copy()
        self.multiplies = any(isinstance(task, Multiplication) for task in tasks)
        self.uses_arena = bool(np.isin(self._bases, (1, 2)).any())

    def __call__(self, addresses: Sequence[int], workspace: Array | None = None) -> None:
        """`addresses` are those of the status, the arena and then each buffer outside it."""
        tables = np.array([0, *addresses], int64)[self._bases]
        tables += self._offsets
        handle = cublas.handle_for(self._xp, workspace) if self.multiplies else None
        for call, part, grid, struct in self._calls:
            if grid is None:
                call(handle, *tables[part].tolist())
            else:
                call(grid, (BLOCK,), (tables[part].view(struct),))


def _entry(argument: Argument, outside: Mapping[Buffer, int]) -> tuple[int, int]:
    """Which address it is counted from, with 0 for none, and what is added to that."""
    if not isinstance(argument, Address):
        return 0, argument
    buffer, offset = argument
    if buffer is None:
        return 1, offset
    return (3 + outside[buffer], offset) if buffer in outside else (2, buffer.offset + offset)
