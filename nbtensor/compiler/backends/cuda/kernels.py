"""One kernel as one CUDA function. As a rule, each point of its loop gets a thread."""

import math
from collections.abc import Sequence

from nbtensor.compiler.backends.cuda.expressions import c_type, check, expression, literal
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
from nbtensor.graph.dtypes import DType
from nbtensor.ops.kernels import LONGEST_CHAIN

# The arena starts with two int64: whether a check has failed, and how many steps have succeeded.
FAILED, DONE = "((long long*)arena)[0]", "((long long*)arena)[1]"
BLOCK = 256  # threads
_WARP = 32
_PLENTY = 1 << 15  # threads, to keep a GPU busy
_LONGEST_ALONE = 1 << 12  # terms that one thread adds up, however many points there are
_ATOMIC = {"float32": "float", "float64": "double", "int32": "unsigned", "uint32": "unsigned"}
_ATOMIC |= {"int64": "u64", "uint64": "u64"}


class CudaKernelWriter:
    """The function takes the arena, and the offset of each place in it that it uses.

    So kernels that do the same to different buffers, as in an unrolled loop, share their code.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, head = kernel, kernel.head
        self.offsets: list[int] = []
        self._lines: list[str] = []
        self._pointers: dict[tuple[Buffer, int], str] = {}
        self._values: dict[Access, str] = {}
        self._terms: dict[Access, list[str]] = {
            access: []
            for statement in kernel.statements
            for access in (*statement.operands, *statement.targets)
            if not isinstance(access.source, Scalar)
        }
        sizes = [math.prod(x.shape) for x in self._terms]
        sizes += [math.prod(x.source.dims) for x in self._terms if isinstance(x.source, Buffer)]
        small = max(sizes) < 2**31 - BLOCK and all(
            abs(x.flat().offset) < 2**31 for x in self._terms
        )
        self._index = "int" if small else "long long"  # a GPU divides 64-bit numbers slowly

        # The points of a scatter that may write to one place take turns, in a single thread.
        axes = range(len(kernel.dims))
        in_turn = head.form is Form.SCATTER and not _is_atomic(head)
        self._serial = [axis for axis in axes if in_turn and not head.target.varies(axis)]
        self._parallel = [axis for axis in axes if axis not in self._serial]
        self._points = math.prod(kernel.dims[axis] for axis in self._parallel)
        self._team = _team(self._points, math.prod(head.inner)) if head.form is Form.FOLD else 1
        self.threads = (
            self._team if self._team > 1 else min(BLOCK, -(-self._points // _WARP) * _WARP)
        )
        self.blocks = self._points if self._team > 1 else -(-self._points // self.threads)

    def text(self) -> str:
        """The parameters and the body."""
        kernel, write, index = self._kernel, self._lines.append, self._index
        if any(statement.commits for statement in kernel.statements):
            write(f"if ({FAILED}) return;")
        if self._team > 1:
            write(f"const {index} point = blockIdx.x;")
        else:
            write(f"const {index} point = ({index})blockIdx.x * {self.threads} + threadIdx.x;")
            write(f"if (point >= {self._points}) return;")
        self._count("point", "i", self._parallel, kernel.dims)
        if kernel.head.form is Form.SCATTER:
            self._scatter(kernel.head)
        else:
            self._statements()
        declarations = [
            f"{c_type(buffer.dtype)}* const {name} = ({c_type(buffer.dtype)}*)(arena + at{place});"
            for place, ((buffer, _), name) in enumerate(self._pointers.items())
        ]
        offsets = [f"long long at{place}" for place in range(len(self.offsets))]
        return function_text(["char* arena", *offsets], declarations + self._lines)

    def _statements(self) -> None:
        kernel = self._kernel
        results = []
        for statement in kernel.statements:
            if statement.form is Form.FOLD:
                value = self._fold(statement)
            elif statement.form is Form.GATHER:
                table, *indices = statement.operands
                value = self._element(table, self._indexed(statement, table, indices))
            else:
                value = self._map(statement)
            self._values[statement.target] = name = self._named(value, statement.target.dtype)
            results.append((statement.target, name))
        for target, name in results:
            if target.source in kernel.stored:
                self._lines.append(f"{self._element(target)} = {name};")

    def _map(self, statement: Statement) -> str:
        operands, takes = list(map(self._load, statement.operands)), statement.operands[-1].dtype
        if statement.op not in CHECKS:
            return expression(statement.op, operands, takes, statement.target.dtype)
        valid, value = check(statement.op, operands[0], takes, statement.detail)
        self._lines.append(f"if (!({valid})) {FAILED} = 1;")
        return f"{valid} ? {value} : 0"

    def _fold(self, fold: Statement) -> str:
        """One thread sums a point's terms, or a block shares them and then adds up in pairs."""
        write, team, dtype = self._lines.append, self._team, fold.target.dtype
        sizes, kind = fold.dims + fold.inner, c_type(dtype)

        def combined(a: str, b: str, op: str = fold.op) -> str:
            return expression(op, [a, b], dtype, dtype)

        write(f"{kind} total = {literal(Scalar.of(neutral(fold.op, dtype), dtype))};")
        if long := fold.is_long_sum(team):  # most GPUs are slow in double precision
            self._lines += ["double earlier = 0;", "unsigned taken = 0;"]
        first = "threadIdx.x" if team > 1 else "0"
        count = math.prod(fold.inner)
        outside = {access: list(terms) for access, terms in self._terms.items()}
        write(f"for ({self._index} term = {first}; term < {count}; term += {team}) {{")
        self._count("term", "k", range(len(fold.dims), len(sizes)), sizes)
        term, *factors = map(self._load, fold.operands)
        for factor in factors:
            term = self._named(combined(term, factor, "multiply"), dtype)
        write(f"total = {combined('total', term)};")
        if long:
            write(f"if (++taken % {LONGEST_CHAIN // 2} == 0) earlier += total, total = 0;")
        write("}")
        if long:
            write("total = (float)(earlier + total);")
        # What the loop declared ends with it. A gather below has inner axes of its own.
        self._values.clear()
        self._terms = outside
        if team == 1:
            return "total"
        own, other = "totals[threadIdx.x]", "totals[threadIdx.x + half]"
        self._lines += [
            f"__shared__ {kind} totals[{team}];",
            f"{own} = total;",
            f"for (unsigned half = {team // 2}; half; half /= 2) {{",
            "__syncthreads();",
            f"if (threadIdx.x < half) {own} = {combined(own, other)};",
            "}",
            "if (threadIdx.x) return;",
        ]
        return "totals[0]"

    def _scatter(self, scatter: Statement) -> None:
        write, target, dtype = self._lines.append, scatter.target, scatter.target.dtype
        turns = math.prod(scatter.dims[axis] for axis in self._serial)
        write(f"for ({self._index} turn = 0; turn < {turns}; turn++) {{")
        self._count("turn", "j", self._serial, scatter.dims)
        value = self._load(scatter.operands[0])
        place = self._element(target, self._indexed(scatter, target, scatter.operands[1:]))
        if _is_atomic(scatter):
            kind = _ATOMIC[dtype.name]
            write(f"atomicAdd(({kind}*)&{place}, ({kind}){value});")
        else:
            total = (
                expression("add", [place, value], dtype, dtype) if scatter.op == "add" else value
            )
            write(f"{place} = {total};")
        write("}")

    # Memory

    def _count(self, number: str, letter: str, axes: Sequence[int], sizes: Sequence[int]) -> None:
        """Take `number` apart into counters for these axes, and add them to every index."""
        steps = [(*x.flat().steps, *[0] * len(sizes)) for x in self._terms]
        loop = merged([LoopAxis(sizes[axis], tuple(s[axis] for s in steps)) for axis in axes])
        for place, axis in enumerate(loop):
            below = math.prod(later.size for later in loop[place + 1 :])
            counter = number + f" / {below}" * (below > 1) + f" % {axis.size}" * (place > 0)
            self._lines.append(f"const {self._index} {letter}{place} = {counter};")
            for terms, step in zip(self._terms.values(), axis.steps, strict=True):
                if step:
                    terms.append(f"{letter}{place}" + f" * {step}" * (step != 1))

    def _indexed(self, statement: Statement, table: Access, indices: list[Access]) -> list[str]:
        """How far the indices lead. They are kept inside their axes, whatever their values."""
        steps = table.flat().steps[len(statement.dims) :]
        return [
            f"inside({self._load(index)}, {size}) * {step}"
            for index, size, step in zip(indices, statement.inner, steps, strict=True)
        ]

    def _element(self, access: Access, further: Sequence[str] = ()) -> str:
        buffer, start = buffer_of(access), access.flat().offset
        if (buffer, start) not in self._pointers:
            self._pointers[buffer, start] = f"a{len(self.offsets)}"
            self.offsets.append(buffer.offset + start * buffer.dtype.itemsize)
        return (
            f"{self._pointers[buffer, start]}[{' + '.join([*self._terms[access], *further]) or 0}]"
        )

    def _load(self, access: Access) -> str:
        if access not in self._values:
            if isinstance(access.source, Scalar):  # by name: `x % 0` would not compile
                value = literal(access.source)
            elif isinstance(access.source, Buffer):
                value = self._element(access)
            else:
                terms = [f"{access.flat().offset}LL", *(f"1LL * {t}" for t in self._terms[access])]
                value = f"({c_type(access.dtype)})({' + '.join(terms)})"
            self._values[access] = self._named(value, access.dtype)
        return self._values[access]

    def _named(self, value: str, dtype: DType) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{c_type(dtype)} {name} = {value};")
        return name


def function_text(parameters: Sequence[str], lines: Sequence[str]) -> str:
    """All of a function but its name."""
    depth, body = 1, []
    for line in lines:
        depth -= line == "}"
        body.append("  " * depth + line)
        depth += line.endswith("{")
    return "\n".join([f"({', '.join(parameters)}) {{", *body, "}"])


def _is_atomic(scatter: Statement) -> bool:
    return scatter.op == "add" and scatter.target.dtype.name in _ATOMIC


def _team(points: int, terms: int) -> int:
    """How many threads share the terms of one point: 1, or a power of two."""
    if terms < 2 * _WARP or (points >= _PLENTY and terms <= _LONGEST_ALONE):
        return 1
    return min(BLOCK, 1 << (terms // 2).bit_length() - 1)
