"""An op, and the gradients of a node, as functions that the compiler can make a program of.

They only call the op's own rules, so there is no second set of formulas for any device.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from nbtensor.graph.node import Node
from nbtensor.graph.op import Op, Operand, Value
from nbtensor.ops.reductions import sum_to


@cache
def _finder() -> Callable[..., Any]:
    from nbtensor.compiler import eager

    return eager.program_for


def program_for(*arguments: Any) -> Any:
    """See compiler/eager.py."""
    return _finder()(*arguments)


def results(*inputs: Value, op: Op, **attrs: Any) -> list[Value]:
    found = op(*inputs, **attrs)
    return list(found) if type(found) is tuple else [found]


def compiled_shares(
    node: Node, wrts: list[int], known: list[Value], find: Callable[..., Any], **options: Any
) -> tuple[list[Value], Sequence[int]] | None:
    """What the rule of `node` gives on bare arrays, and which `wrts` get memory of their own.

    None if `find`, which is like `program_for`, has no program. `options` are for its call.
    """
    g, out, *inputs = known
    ends = [*g, *(out if type(out) is tuple else [out] * len(g))] if node.parts else [g, out]
    settings = {"op": node.op, "wrts": wrts, "parts": len(node.parts), "attrs": node.attrs}
    operands = ends + inputs
    program = find(_shares, operands, settings, node.device)
    if program is None or (shares := program(operands, **options)) is None:
        return None
    given = set(map(id, operands))
    return shares, [wrt for wrt, g in zip(wrts, shares, strict=True) if id(g) not in given]


def _shares(
    *operands: Value, op: Op, wrts: list[int], parts: int, attrs: dict[str, Any]
) -> Sequence[Value] | None:
    count = parts or 1
    g, out, inputs = list(operands[:count]), operands[count : 2 * count], operands[2 * count :]
    shares = op.vjps(wrts, [*((g, out) if parts else (*g, *out)), *inputs], attrs)
    if not all(isinstance(share, Operand) for share in shares):
        return None  # they are worked out in place
    shapes = [inputs[wrt].shape for wrt in wrts]
    pairs = zip(shares, shapes, strict=True)
    shares = [g if g.shape == shape else sum_to(g, shape) for g, shape in pairs]
    return None if all(g._storage is operands[0]._storage for g in shares) else shares
