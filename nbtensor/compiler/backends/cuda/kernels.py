"""One kernel as one CUDA function. As a rule, each point of its loop gets a thread.

The text holds no size, step, address or constant: it reads them from its arguments, `n`. So layers
that differ only in those share their code, and a new shape seldom waits for NVRTC.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from nbtensor.compiler.backends.cuda.expressions import (
    BLOCK,
    c_type,
    check,
    divisor,
    expression,
    from_bits,
    literal,
)
from nbtensor.compiler.backends.cuda.parallel import ATOMIC, LAST_WINS, parts_of, team_for
from nbtensor.compiler.backends.cuda.products import LoopAxis, merged
from nbtensor.compiler.ir import (
    CHECKS,
    Access,
    Buffer,
    Form,
    Kernel,
    Scalar,
    Statement,
    buffer_of,
    neutral,
)
from nbtensor.graph.dtypes import DType, int64
from nbtensor.graph.errors import CompileError
from nbtensor.ops.kernels import LONGEST_CHAIN


class Address(NamedTuple):
    """So many bytes into a buffer. None is the *status*, whose first int64 a failed check sets."""

    buffer: Buffer | None
    offset: int = 0

    @classmethod
    def of(cls, access: Access) -> "Address":
        return cls(buffer_of(access), access.flat().offset * access.dtype.itemsize)


Argument: TypeAlias = int | Address


class Function(NamedTuple):
    """Work for some blocks of threads. The `lines` see the block's number, `block`, and `n`."""

    lines: tuple[str, ...]
    blocks: int
    arguments: list[Argument]


class CudaKernelWriter:
    """Writes the function of a kernel.

    Args:
        kernel: Its buffers must have their strides.
        may_fail: Whether a check may have failed earlier, so that state must stay as it is.
        by_value: The buffers of one element whose "address" is the value itself.
    """

    def __init__(self, kernel: Kernel, may_fail: bool, by_value: Container[Buffer] = ()) -> None:
        self._kernel, self._may_fail, self._by_value = kernel, may_fail, by_value
        self._lines: list[str] = []
        self._arguments: list[Argument] = []
        self._pointers: dict[Address, str] = {}
        self._values: dict[Access, str] = {}
        # For each access to memory, the terms that its index has so far.
        self._terms: dict[Access, list[str]] = {
            access: []
            for access in (*(x for s in kernel.statements for x in s.operands), *kernel.stores())
            if not isinstance(access.source, Scalar)
        }
        self._steps = {access: access.flat().steps for access in self._terms}
        reach = [math.prod(kernel.dims), *(math.prod(s.inner) for s in kernel.statements)]
        reach += [np.dot(np.abs(steps), access.shape) for access, steps in self._steps.items()]
        # A GPU divides 64-bit numbers slowly.
        self._index = "int" if max(reach) < 2**30 else "long long"

    def function(self) -> Function:
        kernel, head = self._kernel, self._kernel.head
        if self._may_fail and any(statement.commits for statement in kernel.statements):
            self._lines.append(f"if ({self._failed()}) return;")
        # Neighbouring threads write to neighbouring places.
        written = (kernel.stores() or head.operands)[0].flat().steps
        axes = sorted(range(len(kernel.dims)), key=lambda axis: -abs(written[axis]))
        if head.form is Form.SCATTER:
            blocks = self._scatter(head)
        else:
            blocks = self._fold(head, axes) if head.form is Form.FOLD else self._start(axes)
            self._statements(kernel.statements[head.form is Form.FOLD :])
        return Function(tuple(self._lines), blocks, self._arguments)

    def _start(self, axes: Sequence[int]) -> int:
        """Give each point along these axes a thread. Returns the number of blocks."""
        dims, index = self._kernel.dims, self._index
        points = math.prod(dims[axis] for axis in axes)
        self._lines.append(f"const {index} point = ({index})block * {BLOCK} + threadIdx.x;")
        self._lines.append(f"if (point >= {self._number(points)}) return;")
        self._count("point", axes, dims)
        return -(-points // BLOCK)

    def _statements(self, statements: Sequence[Statement]) -> None:
        results = dict(self._values)
        for statement in statements:
            if statement.form is Form.GATHER:
                table, *indices = statement.operands
                value = self._element(table, self._indexed(statement, table, indices))
            else:
                value = self._map(statement)
            name = self._named(value, c_type(statement.target.dtype))
            self._values[statement.target] = results[statement.target] = name
        for target in self._kernel.stores():
            self._lines.append(f"{self._element(target)} = {results[target]};")

    def _map(self, statement: Statement) -> str:
        operands, takes = list(map(self._load, statement.operands)), statement.operands[-1].dtype
        if statement.op not in CHECKS:
            return expression(statement.op, operands, takes, statement.target.dtype)
        size = statement.detail["size" if statement.op == "in_range" else "classes"]
        valid, value = check(statement.op, operands[0], takes, self._argument(size))
        self._lines.append(f"if (!({valid})) {self._failed()} = 1;")
        return f"{valid} ? {value} : 0"

    def _fold(self, fold: Statement, axes: list[int]) -> int:
        """One thread combines a point's terms, or a team shares them and then combines in pairs."""
        write, index, dtype = self._lines.append, self._index, fold.target.dtype
        team, parts, points = team_for(fold), parts_of(fold), math.prod(fold.dims)
        axes.sort(key=lambda axis: axis == team.lane_axis)
        if team.size == 1:
            blocks, first = self._start(axes), "0"
        else:
            blocks, first = self._start_teams(axes, team.size, team.gap), "member"
        if parts > 1:
            part = self._quotient("point", points // parts)
            first += f" + {part} * {self._number(team.size)}"

        def combined(a: str, b: str, op: str = fold.op) -> str:
            return expression(op, [a, b], dtype, dtype)

        kind = c_type(dtype)
        write(f"{kind} total = {literal(Scalar.of(neutral(fold.op, dtype), dtype))};")
        if long := fold.is_long_sum(team.size * parts):  # most GPUs are slow in double precision
            self._lines += ["double earlier = 0;", "unsigned taken = 0;"]
        count, stride = self._number(math.prod(fold.inner)), self._number(team.size * parts)
        outside = {access: list(terms) for access, terms in self._terms.items()}
        write("#pragma unroll 4")
        write(f"for ({index} term = {first}; term < {count}; term += {stride}) {{")
        self._count("term", team.inner, fold.dims + fold.inner)
        term, *factors = map(self._load, fold.operands)
        for factor in factors:
            term = self._named(combined(term, factor, "multiply"), kind)
        write(f"total = {combined('total', term)};")
        if long:
            write(f"if (++taken % {LONGEST_CHAIN // 2} == 0) earlier += total, total = 0;")
        write("}")
        if long:
            write("total = (float)(earlier + total);")
        if team.size > 1:
            self._lines += [
                f"{kind}* const own = ({kind}*)partial + threadIdx.x;",
                "*own = total;",
                "for (int half = 1 << team >> 1; half; half >>= 1) {",
                "__syncthreads();",
                f"if (member < half) *own = total = {combined('total', 'own[half << gap]')};",
                "}",
                "if (member || spare) return;",
            ]
        # What the loop declared ends with it. A gather below has inner axes of its own.
        self._terms, self._values = outside, {fold.target: "total"}
        return blocks

    def _start_teams(self, axes: Sequence[int], size: int, gap: int) -> int:
        """Give each point `size` threads, which lie `gap` apart. Both are powers of two."""
        dims, index = self._kernel.dims, self._index
        team, apart = (self._argument(n.bit_length() - 1) for n in (size, gap))
        points = self._number(math.prod(dims))
        self._lines += [
            f"const int team = (int){team}, gap = (int){apart};",
            "const int member = threadIdx.x >> gap & (1 << team) - 1;",
            "const int place = threadIdx.x >> gap + team << gap | threadIdx.x & (1 << gap) - 1;",
            f"const {index} wanted = ({index})block * ({BLOCK} >> team) + place;",
            f"const bool spare = wanted >= {points};",  # it must still come to the barriers
            f"const {index} point = spare ? 0 : wanted;",
        ]
        self._count("point", axes, dims)
        return -(-math.prod(dims) * size // BLOCK)

    def _scatter(self, scatter: Statement) -> int:
        write, target, dtype = self._lines.append, scatter.target, scatter.target.dtype
        axes, kind = range(len(scatter.dims)), ATOMIC.get(dtype.name)
        # With no atomic sum for the dtype, the points that may meet take turns in one thread.
        serial = [a for a in axes if scatter.op == "add" and not kind and not target.varies(a)]
        blocks = self._start([axis for axis in axes if axis not in serial])
        turns = math.prod(scatter.dims[axis] for axis in serial)
        if serial:
            write(f"for ({self._index} turn = 0; turn < {self._number(turns)}; turn++) {{")
            self._count("turn", serial, scatter.dims)
        value, *indices = scatter.operands[: 1 + len(scatter.inner)]
        given = self._load(value)
        place = self._element(target, self._indexed(scatter, target, indices))
        if scatter.detail is LAST_WINS:
            last, own = scatter.operands[-2:]
            winner = self._element(last, self._indexed(scatter, last, indices))
            write(f"if ({winner} != {self._load(own)}) return;")
        if scatter.op == "copy":
            write(f"{place} = {given};")
        elif kind:
            function = "atomicAdd" if scatter.op == "add" else "atomicMax"
            write(f"{function}(({kind}*)&{place}, ({kind}){given});")
        else:
            write(f"{place} = {expression('add', [place, given], dtype, dtype)};")
        if serial:
            write("}")
        return blocks

    # Indices

    def _count(self, number: str, axes: Sequence[int], sizes: Sequence[int]) -> None:
        """Take `number` apart into counters for these axes, and add them to every index."""
        steps = [(*self._steps[access], *[0] * len(sizes)) for access in self._terms]
        loop = merged([LoopAxis(sizes[axis], tuple(s[axis] for s in steps)) for axis in axes])
        counters = []
        for axis in loop[:0:-1]:
            above = self._named(self._quotient(number, axis.size), self._index)
            counters.append(self._named(f"{number} - {above} * {self._number(axis.size)}"))
            number = above
        counters = [number, *reversed(counters)]
        sums: dict[tuple[int, ...], str] = {}  # accesses that move alike share their index
        for place, terms in enumerate(self._terms.values()):
            if any(own := tuple(axis.steps[place] for axis in loop)):
                if own not in sums:
                    sums[own] = self._named(" + ".join(self._scaled(counters, own)))
                terms.append(sums[own])

    def _scaled(self, counters: Sequence[str], steps: Sequence[int]) -> list[str]:
        return [
            counter if step == 1 else f"{counter} * {self._number(step)}"
            for counter, step in zip(counters, steps, strict=True)
            if step
        ]

    def _quotient(self, number: str, size: int) -> str:
        if self._index == "int":
            return f"quotient({number}, {self._argument(divisor(size))})"
        return f"{number} / {self._argument(size)}"

    def _indexed(self, statement: Statement, table: Access, indices: list[Access]) -> list[str]:
        """How far the indices lead. They are kept inside their axes, whatever their values."""
        pairs = zip(indices, statement.inner, strict=True)
        counters = [f"inside({self._load(index)}, {self._argument(size)})" for index, size in pairs]
        return self._scaled(counters, self._steps[table][len(statement.dims) :])

    # Values

    def _element(self, access: Access, further: Sequence[str] = ()) -> str:
        if (address := Address.of(access)).buffer in self._by_value:
            raise CompileError("it indexes a Python number")
        if address not in self._pointers:
            self._pointers[address] = f"(({c_type(access.dtype)}*){self._argument(address)})"
        return f"{self._pointers[address]}[{' + '.join([*self._terms[access], *further]) or 0}]"

    def _load(self, access: Access) -> str:
        if access not in self._values:
            self._values[access] = self._named(self._read(access), c_type(access.dtype))
        return self._values[access]

    def _read(self, access: Access) -> str:
        source, dtype = access.source, access.dtype
        if isinstance(source, Scalar):
            return self._constant(source.bits, dtype)
        if not isinstance(source, Buffer):
            terms = [self._argument(access.flat().offset), *self._terms[access]]
            return f"({c_type(dtype)})({' + '.join(terms)})"
        if source in self._by_value:
            return from_bits(dtype, self._argument(Address(source)))
        return self._element(access)

    def _constant(self, bits: bytes, dtype: DType) -> str:
        words = np.frombuffer(bits.ljust(8, b"\0"), int64).tolist()
        return from_bits(dtype, *map(self._argument, words))

    def _failed(self) -> str:
        return f"*(long long*){self._argument(Address(None))}"

    def _number(self, value: int) -> str:
        return f"({self._index}){self._argument(value)}"

    def _argument(self, value: Argument) -> str:
        self._arguments.append(value)
        return f"n[{len(self._arguments) - 1}]"

    def _named(self, value: str, kind: str | None = None) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"const {kind or self._index} {name} = {value};")
        return name
