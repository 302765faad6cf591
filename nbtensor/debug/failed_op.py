"""The node that an operation would have made, had it not raised."""

from types import CodeType, FrameType
from typing import Any

from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import bool_
from nbtensor.graph.errors import FailedCall, FailedModule
from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind, Op
from nbtensor.ops.indexing import in_range, labels


class Failed(Op):
    """Stands for the call that raised."""

    kind = Kind.MOVEMENT
    built_in = False


def failed_node(error: BaseException) -> tuple[Node, list[Tensor]] | None:
    """The node of the call that raised `error`, and its operands. None if it had no tensors."""
    frames: list[tuple[FrameType, int]] = []
    entry = error.__traceback__
    while entry is not None:
        frames.append((entry.tb_frame, entry.tb_lasti))
        entry = entry.tb_next
    # The checks of indices see only those, and not what they index.
    call = next((c for c in FailedCall.of(error) if c.op not in (in_range, labels)), None)
    if call is not None:
        name, operands, scope = call.op.name, _tensors(call.operands), call.scope
    else:
        name, operands = _last_holder([frame for frame, _ in frames[1:] or frames])
        scope = next((call.scope for call in reversed(FailedModule.of(error))), None)
    if not operands:
        return None
    inputs = tuple(x._node() for x in operands)
    node = Node(Failed(name), inputs, {}, (), bool_, inputs[0].device)
    calls: list[CodeType | int] = []
    for frame, offset in reversed(frames):
        calls += [frame.f_code, offset]
    node.calls, node.scope = calls, scope
    return node, operands


def _last_holder(frames: list[FrameType]) -> tuple[str, list[Tensor]]:
    """If no op raised: the innermost function that holds a result, as a debugger would show it."""
    holders = [(frame, found) for frame in frames if (found := _held(frame))]
    recorded = [(f, found) for f, found in holders if any(x._storage.tracked for x in found)]
    if not holders:
        return "", []
    frame, found = (recorded or holders)[-1]
    if frame.f_locals is frame.f_globals:  # a notebook has many: take the newest
        return "error", [max(found, key=lambda x: getattr(x._storage.node, "number", -1))]
    return frame.f_code.co_name.strip("_"), found


def _held(frame: FrameType) -> list[Tensor]:
    values = (value for name, value in frame.f_locals.items() if not name.startswith("_"))
    return list({id(x): x for x in _tensors(values)}.values())


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]
