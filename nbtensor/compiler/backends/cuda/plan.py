"""All the decisions about a program for a GPU, made before any code is written."""

import math
from collections.abc import Iterator
from typing import Any

from nbtensor.compiler.backends.cuda.expressions import has_op
from nbtensor.compiler.backends.cuda.products import as_product
from nbtensor.compiler.backends.interface import ProgramSpec
from nbtensor.compiler.ir import (
    Buffer,
    Form,
    Kernel,
    buffer_of,
    each_statement,
    row_major,
    written_out,
)
from nbtensor.compiler.passes.fuse import fuse, mark_stores
from nbtensor.compiler.passes.lower import lower
from nbtensor.compiler.passes.memory import Arena
from nbtensor.compiler.plan import KernelSchedule, Plan
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node
from nbtensor.graph.subgraph import bodies_in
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


def make_plan(spec: ProgramSpec) -> Plan:
    """Raises `CompileError` if a step could not run without the host looking at its values."""
    graphs = [graph.rewrite(_in_one_place) for graph in spec.graphs]
    lowered, shared = lower(spec._replace(graphs=graphs), has_op)
    arena = _Arena(Machine("nvptx64", "", "", lanes=1, registers=255))
    for access in (*shared.state.values(), *(place for place, _ in shared.constants)):
        arena.keep(buffer_of(access))
    schedules = []
    for each in lowered:
        for statement in each_statement([*each.setup, *each.body]):
            if statement.form in (Form.WHILE, Form.BRANCH):
                raise CompileError(f"its {statement.op} on a value makes the host wait for the GPU")
            if statement.form is Form.HOST:
                _refuse_waiting(statement.detail)
            for access in (*statement.operands, *statement.targets):
                if isinstance(access.source, Buffer):
                    _lay_out(access.source)
        setup, body = (
            list(_products_apart(list(written_out(fuse(part))))) for part in (each.setup, each.body)
        )
        mark_stores(setup + body)
        for kernel in setup + body:
            if as_product(kernel.head):
                kernel.stored.add(buffer_of(kernel.head.target))
        for output in each.outputs:
            arena.keep(buffer_of(output))
        arena.share([buffer_of(feed) for feed in each.feeds], setup + body)
        schedules.append(KernelSchedule(setup, body, each.feeds, each.outputs))
    return Plan(schedules, shared, arena.size, threads=1, batched=spec.batched)


def _in_one_place(old: Node, inputs: list[Node], attrs: dict[str, Any]) -> Node:
    """Takes the devices out. The host's part, such as the count of steps, joins the rest."""
    if old.op is to_device:
        return inputs[0]
    node = old.with_inputs(inputs, attrs)
    node.device = CPU
    if old.op is group_ids:  # the same check but for its message, which an eager step gives
        node.op, node.attrs = labels, {"classes": attrs["count"]}
    return node


def _refuse_waiting(node: Node) -> None:
    op, has_body = node.op, any(map(bodies_in, node.attrs.values()))
    if op.name in _WAITING or has_body or isinstance(op, OnMatrices) or not op.built_in:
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
