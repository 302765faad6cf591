"""`scan`, `cond` and `while_loop` under `vmap`. Each is the same again, with a body for all rows.

If the rows disagree about a flag, the body runs for all of them, and each keeps what it chose. The
rows that would not have run it are given the values of one that does. So a branch never sees what
its flag was there to keep away, such as a zero to divide by or an index that is out of range.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from nbtensor.arrays.creation import zeros
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import int64
from nbtensor.graph.op import Mapped
from nbtensor.graph.sizes import Size, same_size
from nbtensor.graph.subgraph import Subgraph, depending_on
from nbtensor.ops.batching import count_rows, padded, swapped
from nbtensor.ops.control import apart
from nbtensor.ops.indexing import gather
from nbtensor.ops.logic import where
from nbtensor.ops.movement import broadcast_to
from nbtensor.transforms.batching import on_all_rows
from nbtensor.transforms.control.functions import cond, scan, while_loop


def scan_over_rows(
    mapped: Mapped,
    operands: Sequence[Tensor],
    *,
    body: Subgraph,
    carries: int,
    scanned: int,
    length: Any,
    reverse: bool,
) -> list[Tensor]:
    count, carried = count_rows(mapped, operands), _settled(body, mapped, carries)
    carry, xs, constants = apart(operands, carries, scanned)
    steps = [swapped(x) if has else x for x, has in zip(xs, mapped[carries:], strict=False)]

    def step(state: Sequence[Tensor], row: Sequence[Tensor]) -> tuple[Any, Any]:
        results = on_all_rows(body, [*state, *row, *constants])
        return _widened(body, results[:carries], carried, count), results[carries:]

    last, ys = scan(step, _widened(body, carry, carried, count), steps, length, reverse)
    pairs = zip(ys, body.outputs[carries:], strict=True)
    return [*last, *(swapped(y) if y.ndim > node.ndim + 1 else y for y, node in pairs)]


def cond_over_rows(
    mapped: Mapped, operands: Sequence[Tensor], *, bodies: tuple[Subgraph, ...]
) -> list[Tensor]:
    (flag, *inputs), count = operands, count_rows(mapped, operands)
    sides = zip(*(_mapped_outputs(body, mapped[1:]) for body in bodies), strict=True)
    wanted = [mapped[0] or any(either) for either in sides]

    def branch(body: Subgraph, values: Sequence[Tensor]) -> list[Tensor]:
        return _widened(body, on_all_rows(body, values), wanted, count)

    if not mapped[0]:
        return list(cond(flag, partial(branch, bodies[0]), partial(branch, bodies[1]), inputs))

    def if_any(takers: Tensor, body: Subgraph) -> Any:
        return cond(
            takers.any(),
            lambda: branch(body, _as_takers(takers, mapped[1:], inputs)),
            lambda: [zeros((count, *y.shape), y.dtype, device=y.device) for y in body.outputs],
        )

    return _chosen(flag, if_any(flag, bodies[0]), if_any(~flag, bodies[1]))


def while_over_rows(
    mapped: Mapped, operands: Sequence[Tensor], *, body: Subgraph, carries: int
) -> list[Tensor]:
    count, carried = count_rows(mapped, operands), _settled(body, mapped, carries)
    carry, _, constants = apart(operands, carries, 0)
    ends_apart = carried[0]  # the flag
    carried = [True] * carries if ends_apart else carried

    def step(state: Sequence[Tensor]) -> list[Tensor]:
        inputs = [*state, *constants]
        if not ends_apart:
            return _widened(body, on_all_rows(body, inputs), carried, count)
        inputs = _as_takers(state[0], [*carried, *mapped[carries:]], inputs)
        return _chosen(state[0], on_all_rows(body, inputs), state)

    first = _widened(body, carry, carried, count)
    return list(while_loop(lambda state: state[0].any(), step, first))


def _mapped_outputs(body: Subgraph, mapped: Mapped) -> list[bool]:
    sources = (node for node, has_rows in zip(body.inputs, mapped, strict=True) if has_rows)
    reached = depending_on(sources, body.nodes)
    return [node in reached for node in body.outputs]


def _settled(body: Subgraph, mapped: Mapped, carries: int) -> list[bool]:
    """Which parts of the carry differ from row to row. Some do so only after a few turns."""
    carried = list(mapped[:carries])
    while True:
        following = _mapped_outputs(body, [*carried, *mapped[carries:]])
        if (more := [a or b for a, b in zip(carried, following, strict=False)]) == carried:
            return carried
        carried = more


def _widened(body: Subgraph, values: Sequence[Tensor], wanted: Mapped, count: Size) -> list[Tensor]:
    """Values for the body's first outputs, of which all that are `wanted` are mapped."""
    return [
        broadcast_to(x, shape=(count, *x.shape)) if wants and x.ndim == node.ndim else x
        for x, wants, node in zip(values, wanted, body.outputs, strict=False)
    ]


def _chosen(flag: Tensor, first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(first, second, strict=True)
    return [where(padded(flag, b.ndim - 1), a, b) for a, b in pairs]


def _as_takers(takers: Tensor, mapped: Mapped, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs, in which each row that is not among the `takers` is a copy of the first taker."""
    first = takers.astype(int64).argmax(0) if not same_size(takers.shape[0], 0) else None
    return [
        where(padded(takers, x.ndim - 1), x, gather(x, first).detach())
        if has_rows and first is not None
        else x
        for x, has_rows in zip(inputs, mapped, strict=True)
    ]
