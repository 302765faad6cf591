"""From a graph to the tasks that a GPU is given, with a place for every buffer."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any

from nbtensor.compiler.backends.cuda.expressions import has_op
from nbtensor.compiler.backends.cuda.kernels import CudaKernelWriter
from nbtensor.compiler.backends.cuda.launches import Multiplication, Source, Task
from nbtensor.compiler.backends.cuda.parallel import in_parallel, in_two_stages
from nbtensor.compiler.backends.cuda.products import Product, through_cublas
from nbtensor.compiler.backends.cuda.waves import Wave
from nbtensor.compiler.backends.interface import ProgramSpec
from nbtensor.compiler.ir import (
    Buffer,
    Form,
    Kernel,
    Statement,
    buffer_of,
    each_statement,
    row_major,
    with_counts,
    written_out,
)
from nbtensor.compiler.passes.fuse import fuse, mark_stores
from nbtensor.compiler.passes.lower import Lowered, Shared, lower
from nbtensor.compiler.passes.memory import Arena
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node
from nbtensor.native import Machine
from nbtensor.ops.indexing import group_ids, labels
from nbtensor.ops.movement import to_device

_ALIGNMENT = 256  # bytes, as cuBLAS likes
_MOST_KERNELS = 50_000  # in a step. A CUDA graph has each turn of a loop written out.


def lowered_for_gpu(spec: ProgramSpec) -> tuple[list[Lowered], Shared]:
    return lower(spec._replace(graphs=[g.rewrite(_in_one_place) for g in spec.graphs]), has_op)


def _in_one_place(old: Node, inputs: list[Node], attrs: dict[str, Any]) -> Node:
    """Takes the devices out. The host's part, such as the count of steps, joins the rest."""
    if old.op is to_device:
        return inputs[0]
    if not old.op.built_in and old.device is CPU and not old.op.composite:
        raise CompileError(f"it computes {old.op} on the CPU, between the kernels of a GPU")
    node = old.with_inputs(inputs, attrs)
    node.device = CPU
    if old.op is group_ids:  # the same check but for its message, which an eager step gives
        node.op, node.attrs = labels, {"classes": attrs["count"]}
    return node


def kernels_of(lowered: Lowered) -> tuple[list[Kernel], list[Kernel]]:
    """Those of the set-up, and those of a step. A buffer that has its strides keeps them."""
    for statement in each_statement([*lowered.setup, *lowered.body]):
        if statement.form in (Form.WHILE, Form.BRANCH):
            raise CompileError(f"its {statement.op} on a value makes the host wait for the GPU")
        for access in (*statement.operands, *statement.targets):
            if isinstance(access.source, Buffer):
                _lay_out(access.source)
    parts = [fuse(_for_gpu(part)) for part in (lowered.setup, lowered.body)]
    if (count := sum(n for part in parts for _, n in with_counts(part))) > _MOST_KERNELS:
        raise CompileError(
            f"its loops take {count:,} kernels, and a GPU's limit is {_MOST_KERNELS:,}"
        )
    setup, body = (list(_products_apart(written_out(part))) for part in parts)
    mark_stores(setup + body)
    return setup, _without_last_copies(body)


def _for_gpu(statements: list[Statement]) -> list[Statement]:
    new = []
    for statement in statements:
        statement.bodies = list(map(_for_gpu, statement.bodies))
        if statement.form is Form.FOLD:
            new += through_cublas(statement) or in_two_stages(statement)
        else:
            new += in_parallel(statement) if statement.form is Form.SCATTER else [statement]
    return new


def _is_product(kernel: Kernel) -> bool:
    return isinstance(kernel.head.detail, Product)


def _products_apart(kernels: Iterator[Kernel]) -> Iterator[Kernel]:
    for kernel in kernels:
        if _is_product(kernel) and kernel.statements[1:]:
            yield from (Kernel([kernel.head]), Kernel(kernel.statements[1:]))
        else:
            yield kernel


def _without_last_copies(kernels: list[Kernel]) -> list[Kernel]:
    """A product that is only copied to an output is written there at once."""
    readers = Counter(buffer for kernel in kernels for buffer in kernel.reads())
    products = {kernel.head.target: kernel for kernel in kernels if _is_product(kernel)}
    kept = []
    for kernel in kernels:
        copy, target = kernel.head, buffer_of(kernel.head.target)
        is_output = (copy.form, copy.op) == (Form.MAP, "copy") and target.dense and target.lasting
        product = products.get(copy.operands[0]) if is_output else None
        if product and not kernel.statements[1:]:
            result = product.head.target
            if readers[buffer_of(result)] == 1 and result.flat() == copy.target.flat():
                product.head.targets, product.stored = [copy.target], {target}
                continue
        kept.append(kernel)
    return kept


def _lay_out(buffer: Buffer) -> None:
    """Row-major and with no gaps, which is what cuBLAS takes without a copy."""
    if not buffer.strides:
        order = [axis for run in buffer.runs() for axis in run]
        strides = dict(zip(order, row_major([buffer.dims[axis] for axis in order]), strict=True))
        buffer.strides = tuple(strides[axis] for axis in range(len(order)))
    buffer.size = -(-math.prod(buffer.dims) * buffer.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


class GpuArena(Arena):
    def __init__(self) -> None:
        super().__init__(Machine("nvptx64", "", "", lanes=1, registers=255))
        self._end = _ALIGNMENT

    def share_among(self, feeds: Sequence[Buffer], waves: Sequence[Wave]) -> None:
        """All the kernels of a wave run at once."""
        wholes = [
            Kernel([s for k in wave for s in k.statements], {b for k in wave for b in k.stored})
            for wave in waves
        ]
        self.share(feeds, wholes)

    def _shape(self, buffer: Buffer) -> None:
        _lay_out(buffer)


def tasks_of(
    waves: Sequence[Wave], source: Source, by_value: Container[Buffer] = ()
) -> list[Task | Statement]:
    """A statement among them is for CuPy to compute."""
    may_fail = any(s.can_fail for wave in waves for kernel in wave for s in kernel.statements)
    tasks: list[Task | Statement] = []
    for wave in waves:
        functions = []
        for kernel in wave:
            if kernel.head.form is Form.HOST:
                tasks.append(kernel.head)
            elif _is_product(kernel):
                tasks.append(Multiplication.of(kernel.head))
            elif kernel.stored or any(statement.can_fail for statement in kernel.statements):
                functions.append(CudaKernelWriter(kernel, may_fail, by_value).function())
        tasks += source.launches(functions)
    return tasks
