"""`jvp` through a `while_loop`, which is the same loop with a tangent beside each value.

`jvp` makes a backward pass only to take the backward pass of that. A loop with no bound cannot be
run backward, so it leaves a node in the first pass whose own rule is the loop of tangents.
"""

from collections.abc import Sequence
from typing import Any

from nbtensor.arrays.creation import zeros_like
from nbtensor.core.tensor import Tensor
from nbtensor.graph.op import Kind, Mapped, Op, Spec, Value
from nbtensor.graph.subgraph import Subgraph
from nbtensor.ops import control
from nbtensor.transforms.batching import on_all_rows
from nbtensor.transforms.control.functions import while_loop
from nbtensor.transforms.grad import FOR_JVP
from nbtensor.transforms.jacobians import jvp


def while_gradients(
    wrts: list[int], g: Sequence[Value], operands: Sequence[Value], body: Subgraph, carries: int
) -> list[Value]:
    if not FOR_JVP.get():
        raise control.unbounded()
    return list(_backward(*operands, *g, body=body, carries=carries, moving=tuple(wrts)))


class _Backward(Op):
    """(*the loop's operands, *its results' gradients) -> ones, for each `moving` operand."""

    kind = Kind.MOVEMENT
    promoted = slice(0)
    built_in = False

    def infer(self, *operands: Spec, moving: tuple[int, ...], **_: Any) -> list[Spec]:
        return [Spec(operands[place].shape, operands[place].dtype) for place in moving]

    def define(self, *operands: Value, moving: tuple[int, ...], **_: Any) -> Value:
        return tuple(control.zeros_like(operands[place]) + 1 for place in moving)

    def batch(self, mapped: Mapped, *operands: Value, **attrs: Any) -> Value:
        return NotImplemented

    def kept(self, wrt: int, count: int) -> tuple[int, ...]:
        return tuple(range(count))

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        count = len(attrs["body"].inputs)
        if min(wrts) < count:
            raise control.unbounded()
        tangents = dict(zip(attrs["moving"], known[0], strict=True))
        last = _last_tangents(attrs["body"], attrs["carries"], known[2 : 2 + count], tangents)
        return [last[wrt - count] for wrt in wrts]


_backward = _Backward("while_loop")


def _last_tangents(
    body: Subgraph, carries: int, operands: Sequence[Tensor], tangents: dict[int, Tensor]
) -> list[Tensor]:
    """Those of the loop's results, given those of some of its operands, by their places."""
    carry, _, constants = control.apart(operands, carries, 0)
    moving = sorted({*tangents, *(i for i, x in enumerate(carry) if x.dtype.kind in "fc")})

    def turn(state: tuple[list[Tensor], list[Tensor]]) -> tuple[Any, ...]:
        inputs, slopes = dict(enumerate([*state[0], *constants])), dict(enumerate(state[1]))

        def following(*moved: Tensor) -> list[Tensor]:
            values = inputs | dict(zip(moving, moved, strict=True))
            return on_all_rows(body, list(values.values()))

        return jvp(following, [inputs[i] for i in moving], [(tangents | slopes)[i] for i in moving])

    first = [tangents[i] if i in tangents else zeros_like(x) for i, x in enumerate(carry)]
    return while_loop(lambda state: state[0][0], turn, (carry, first))[1]
