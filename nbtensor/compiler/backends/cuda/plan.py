"""All the decisions about a program for a GPU, made before any code is written."""

import math
from collections.abc import Iterator, Sequence

from nbtensor.compiler.backends.cuda.expressions import has_op
from nbtensor.compiler.backends.cuda.products import as_product
from nbtensor.compiler.backends.interface import Routine
from nbtensor.compiler.ir import Buffer, Form, Kernel, buffer_of, row_major
from nbtensor.compiler.passes.fuse import fuse, mark_stores
from nbtensor.compiler.passes.lower import lower
from nbtensor.compiler.passes.memory import Arena
from nbtensor.compiler.plan import Plan, Schedule
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node
from nbtensor.graph.walk import ancestry
from nbtensor.native import Machine
from nbtensor.ops.indexing import group_ids, labels
from nbtensor.ops.linalg import OnMatrices
from nbtensor.ops.movement import to_device

_ALIGNMENT = 64  # bytes
# Their `compute` makes the host wait for the GPU: to check values, or inside a sort.
_WAITING = frozenset(
    "argsort binary_cross_entropy cross_entropy embedding in_range isin labels nll_loss sort topk "  # noqa: SIM905
    "unless".split()
)


def make_plan(routines: Sequence[Routine]) -> Plan:
    """Raises `CompileError` if a step could not run without the host looking at its values."""
    lowered, shared = lower([_in_one_place(routine) for routine in routines], has_op)
    arena = _Arena(Machine("nvptx64", "", "", lanes=1, registers=255))
    for access in (*shared.state.values(), *(place for place, _ in shared.constants)):
        arena.keep(buffer_of(access))
    schedules = []
    for routine in lowered:
        for statement in (*routine.setup, *routine.body):
            if statement.form is Form.HOST:
                _refuse_waiting(statement.detail)
            for access in (*statement.operands, *statement.targets):
                if isinstance(access.source, Buffer):
                    _lay_out(access.source)
        setup, body = (list(_products_apart(fuse(part))) for part in (routine.setup, routine.body))
        mark_stores(setup + body)
        for kernel in setup + body:
            if as_product(kernel.head):
                kernel.stored.add(buffer_of(kernel.head.target))
        for output in routine.outputs:
            arena.keep(buffer_of(output))
        arena.share([buffer_of(feed) for feed in routine.feeds], setup + body)
        schedules.append(Schedule(setup, body, routine.feeds, routine.outputs))
    return Plan(schedules, shared, arena.size, threads=1)


def _in_one_place(routine: Routine) -> Routine:
    """The routine with no devices. The host's part, such as the count of steps, joins the rest."""
    new: dict[Node, Node] = {}
    for old in ancestry(routine.roots):
        op, inputs, attrs = old.op, tuple(new[source] for source in old.inputs), old.attrs
        if op is to_device:
            new[old] = inputs[0]
            continue
        if op is group_ids:  # the same check but for its message, which an eager step gives
            op, attrs = labels, {"classes": attrs["count"]}
        new[old] = node = Node(op, inputs, attrs, old.shape, old.dtype, CPU)
        node.parts, node.scope = old.parts, old.scope
    return routine.with_roots([new[root] for root in routine.roots])


def _refuse_waiting(node: Node) -> None:
    op = node.op
    if op.name in _WAITING or isinstance(op, OnMatrices) or not op.built_in:
        raise CompileError(f"its {op} of {node.inputs[0].dtype} makes the host wait for the GPU")


def _products_apart(kernels: list[Kernel]) -> Iterator[Kernel]:
    for kernel in kernels:
        if as_product(kernel.head) and kernel.statements[1:]:
            yield from (Kernel([kernel.head]), Kernel(kernel.statements[1:]))
        else:
            yield kernel


def _lay_out(buffer: Buffer) -> None:
    """Row-major and with no gaps, which is what cuBLAS takes without a copy."""
    order = [axis for run in buffer.runs() for axis in run]
    strides = dict(zip(order, row_major([buffer.dims[axis] for axis in order]), strict=True))
    buffer.strides = tuple(strides[axis] for axis in range(len(order)))
    buffer.size = -(-math.prod(buffer.dims) * buffer.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


class _Arena(Arena):
    def _shape(self, buffer: Buffer) -> None:
        _lay_out(buffer)
