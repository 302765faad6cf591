"""If, Loop and Scan, and the lists of tensors that they pass around.

Our graphs have no control flow, so a branch is chosen or a loop written out. Those rules are
generators: they yield an `InnerCall` of a graph, and are sent its results. Lists exist only while
importing, so their lengths must be known then.
"""

import itertools
from collections.abc import Generator
from typing import Any, NamedTuple, TypeAlias

from onnx import GraphProto

from nbtensor.arrays.shaping import concat, stack
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import bool_, int64
from nbtensor.io.onnx.importing.folding import as_constant
from nbtensor.io.onnx.importing.rules import Ints, Maybe, NodeContext, part, rounds, rule
from nbtensor.io.onnx.importing.shapes import pieces
from nbtensor.io.onnx.importing.sizes import Undecided
from nbtensor.ops.logic import where

_ENDLESS = 2**31 - 1  # a count of this or more means that only the condition ends the loop


class InnerCall(NamedTuple):
    graph: GraphProto
    inputs: list[Any]
    times: int = 1  # how often it is going to be run, as far as that is known


Steps: TypeAlias = Generator[InnerCall, list[Any], tuple[Any, ...]]


@rule("If")
def _if(
    at: NodeContext, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto
) -> Steps:
    if (known := at.folder.peek(condition)) is not None:
        return tuple((yield InnerCall(then_branch if known.item() else else_branch, [])))
    yes, no = (yield InnerCall(then_branch, [])), (yield InnerCall(else_branch, []))
    for a, b in zip(yes, no, strict=True):
        if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape):
            at.number(condition)  # which says what the condition waits for
            raise Undecided("its branches give different shapes")
    return tuple(where(condition.reshape(()), a, b) for a, b in zip(yes, no, strict=True))


def _stacked(history: list[list[Tensor]], count: int) -> list[list[Tensor]]:
    if count and not history:
        raise ValueError("it makes no rounds, so the shapes of what it collects are unknown")
    return [[items[i] for items in history] for i in range(count)]


def _decides(body: GraphProto) -> bool:
    """Whether a loop's body does more with the condition than hand it on."""
    copied = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    return body.input[1].name not in (body.output[0].name, copied.get(body.output[0].name))


@rule("Loop")
def _loop(
    at: NodeContext, most: Maybe = None, going: Maybe = None, *carried: Any, body: GraphProto
) -> Steps:
    limit = _ENDLESS if most is None else at.number(most)
    watched, history = going is not None, []
    going = as_constant(True, bool_) if going is None else going
    may_stop = watched and (_decides(body) or not at.number(going))
    times = 1 if limit >= _ENDLESS and may_stop else len(rounds(limit, "rounds"))
    for count in itertools.count():
        if count >= limit or (watched and not at.number(going)):
            break
        rounds(count, "rounds")
        going, *results = yield InnerCall(body, [as_constant(count, int64), going, *carried], times)
        carried = tuple(results[: len(carried)])
        history.append(results[len(carried) :])
    collected = _stacked(history, len(body.output) - 1 - len(carried))
    return *carried, *map(stack, collected)


@rule("Scan")
def _scan(
    at: NodeContext,
    *inputs: Tensor,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> Steps:
    if at.opset < 9:
        raise ValueError("it has the form of opset 8. Export the model with opset 9 or later")
    carried, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    none = [0] * (len(inputs) + len(body.output))
    axes = [at.axis(axis, x) for axis, x in zip(scan_input_axes or none, scanned, strict=False)]
    lines = list(zip(scanned, axes, scan_input_directions or none, strict=False))
    steps, history = rounds(scanned[0].shape[axes[0]], "steps"), []
    for t in steps:
        items = [part(x, axis, -1 - t if backwards else t) for x, axis, backwards in lines]
        results = yield InnerCall(body, [*carried, *items], len(steps))
        carried = results[: len(carried)]
        history.append(results[len(carried) :])
    collected = _stacked(history, len(body.output) - len(carried))
    ways = zip(collected, scan_output_axes or none, scan_output_directions or none, strict=False)
    return *carried, *(stack(items[::-1] if back else items, axis) for items, axis, back in ways)


@rule("SequenceConstruct", "SequenceEmpty")
def _construct(at: NodeContext, *items: Tensor, dtype: int = 1) -> list[Tensor]:
    return list(items)


@rule("SequenceAt")
def _at(at: NodeContext, items: list[Tensor], place: Tensor) -> Tensor:
    return items[at.number(place)]


@rule("SequenceInsert")
def _insert(
    at: NodeContext, items: list[Tensor], item: Tensor, place: Maybe = None
) -> list[Tensor]:
    cut = len(rounds(len(items), "items")) if place is None else at.number(place)
    return [*items[:cut], item, *items[cut:]]


@rule("SequenceErase")
def _erase(at: NodeContext, items: list[Tensor], place: Maybe = None) -> list[Tensor]:
    left = items.copy()
    del left[-1 if place is None else at.number(place)]
    return left


@rule("SequenceLength")
def _length(at: NodeContext, items: list[Tensor]) -> Tensor:
    return as_constant(len(items), int64)


@rule("ConcatFromSequence")
def _concat(at: NodeContext, items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return stack(items, axis) if new_axis else concat(items, axis)


@rule("SplitToSequence")
def _split(
    at: NodeContext, x: Tensor, split: Maybe = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = at.axis(axis, x)
    if split is not None and split.shape:
        return pieces(x, axis, at.sizes(split))
    each = 1 if split is None else at.number(split)
    starts = [i * each for i in rounds((x.shape[axis] + each - 1) // each, "parts")]
    keys: list[Any] = [slice(start, start + each) for start in starts]
    return [part(x, axis, key) for key in (starts if split is None and not keepdims else keys)]
