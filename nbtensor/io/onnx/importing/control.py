"""If, Loop and Scan, and the lists of tensors that they pass around.

They become `cond`, `scan` and `while_loop`. ONNX allows more than those do: a carry may grow, or
decide a shape. So if that fails, the model is imported again with its loops written out.

Those rules are generators: they yield an `InnerCall` of a graph, and are sent its results. Lists
exist only while importing, so their lengths must be known then.
"""

import itertools
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from onnx import GraphProto

from nbtensor.arrays.shaping import concat, moveaxis, stack
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import bool_, int64
from nbtensor.graph.op import Spec
from nbtensor.graph.sizes import Symbol
from nbtensor.io.files import FileError
from nbtensor.io.onnx.importing.folding import as_constant
from nbtensor.io.onnx.importing.protos import with_inner
from nbtensor.io.onnx.importing.rules import (
    FreeRounds,
    Ints,
    Maybe,
    NodeContext,
    counting,
    only,
    part,
    rounds,
    rule,
)
from nbtensor.io.onnx.importing.shapes import pieces
from nbtensor.io.onnx.importing.sizes import Undecided
from nbtensor.ops import control
from nbtensor.ops.logic import where
from nbtensor.transforms.control.tracing import BodyTrace

_ENDLESS = 2**31 - 1  # a count of this or more means that only the condition ends the loop


class InnerCall(NamedTuple):
    graph: GraphProto
    inputs: list[Any]
    times: int = 1  # how often it is going to be run, as far as that is known


Steps: TypeAlias = Generator[InnerCall, list[Any], tuple[Any, ...]]
_T = TypeVar("_T")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")  # how the names of such ops begin


@dataclass
class _Attempt:
    writes_out: bool
    made_a_body: bool = False


_ATTEMPT: ContextVar[_Attempt] = ContextVar("nbtensor.onnx.attempt")


def either_way(importing: Callable[[], _T]) -> _T:
    """`importing()` with loops as loops, or failing that with them written out."""

    def run(attempt: _Attempt) -> _T:
        _ATTEMPT.set(attempt)
        return importing()

    try:
        return copy_context().run(run, first := _Attempt(writes_out=False))
    except FileError:
        if not first.made_a_body:
            raise
        try:
            return copy_context().run(run, _Attempt(writes_out=True))
        except FileError as second:
            if not isinstance(second.__cause__, FreeRounds):
                raise
        raise


def _can_hold(graphs: Sequence[GraphProto], values: Sequence[Any] = ()) -> bool:
    """Whether to make bodies of these. An imported draw has a number, and would repeat in one."""
    nodes = (node for graph in graphs for node in with_inner(graph.node))
    draws = any(node.op_type.startswith(_RANDOM) for node in nodes)
    return not (_ATTEMPT.get().writes_out or draws) and all(isinstance(x, Tensor) for x in values)


def _trace(at: NodeContext, arguments: Sequence[Any]) -> BodyTrace:
    _ATTEMPT.get().made_a_body = True
    return BodyTrace(at.op, arguments, CPU)


@rule("If")
def _if(
    at: NodeContext, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto
) -> Steps:
    if (known := at.folder.peek(condition)) is not None:
        return tuple((yield InnerCall(then_branch if known.item() else else_branch, [])))
    if _can_hold([then_branch, else_branch]):
        trace = _trace(at, [])
        for branch in (then_branch, else_branch):
            with trace.running():
                trace.ends_with((yield InnerCall(branch, [])))
        return tuple(trace.call_op(control.cond, [condition.reshape(())]))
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
    watched, history = going is not None, []
    going = as_constant(True, bool_) if going is None else going
    begins = at.folder.peek(going)
    may_stop = watched and (_decides(body) or begins is None or not begins.item())
    can_hold = _can_hold([body], carried)
    can_stay_open = can_hold and len(body.output) == 1 + len(carried)  # it collects nothing
    turns = _ENDLESS if most is None else _known_count(at, most)
    is_counted = isinstance(turns, Symbol) or (turns is not None and 0 < turns < _ENDLESS)
    if can_hold and is_counted and begins is not None and begins.item():
        trace = _trace(at, [*carried, Spec((), int64)])
        with trace.running() as (*inside, number):
            told, *results = yield InnerCall(body, [number, going, *inside])
            trace.ends_with(results)
        # Exporters give a `for` loop a condition too, which is always true.
        if not watched or at.folder.peek(told):
            settings = {"scanned": 1, "length": turns, "reverse": False}
            operands = [*carried, counting(turns)]
            return tuple(trace.call_op(control.scan, operands, len(carried), **settings))
    if can_stay_open and type(turns) is not int:
        return (yield from _open_loop(at, 0, most, going if watched else None, carried, body))
    # While its condition is known the rounds are written out, and so have a gradient.
    limit = _ENDLESS if most is None else at.number(most)
    times = 1 if may_stop and (can_stay_open or limit >= _ENDLESS) else len(rounds(limit, "rounds"))
    for count in itertools.count():
        if count < limit and watched and can_stay_open and at.folder.peek(going) is None:
            return (yield from _open_loop(at, count, most, going, carried, body))
        if count >= limit or (watched and not at.number(going)):
            break
        rounds(count, "rounds")
        going, *results = yield InnerCall(body, [as_constant(count, int64), going, *carried], times)
        carried = tuple(results[: len(carried)])
        history.append(results[len(carried) :])
    collected = _stacked(history, len(body.output) - 1 - len(carried))
    return *carried, *map(stack, collected)


def _known_count(at: NodeContext, most: Tensor) -> Any:
    """A number or a free size. None if the data decides."""
    with suppress(ValueError):
        return only(at.sizes(most))
    return None


def _open_loop(
    at: NodeContext, done: int, most: Maybe, going: Maybe, carried: Sequence[Any], body: GraphProto
) -> Steps:
    """The rounds of a `Loop` after the first `done`, when the data decides how many they are."""
    yes = as_constant(True, bool_)

    def goes_on(number: Tensor, condition: Tensor) -> Tensor:
        flag = yes if going is None else condition.reshape(())
        return flag if most is None else flag & (number < most.reshape(()))

    start, condition = as_constant(done, int64), yes if going is None else going
    operands = [goes_on(start, condition), start, *carried]
    trace = _trace(at, operands)
    with trace.running() as (flag, number, *inside):
        told, *results = yield InnerCall(body, [number, flag.reshape(condition.shape), *inside])
        trace.ends_with([goes_on(number + 1, told), number + 1, *results])
    return tuple(trace.call_op(control.while_loop, operands, len(operands))[2:])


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
    ways = list(zip(scan_output_axes or none, scan_output_directions or none, strict=False))
    if _can_hold([body], inputs):
        xs = [
            moveaxis(x, axis, 0)[:: -1 if backwards else 1] if axis or backwards else x
            for x, axis, backwards in lines
        ]
        trace, count = (
            _trace(at, [*carried, *(Spec(x.shape[1:], x.dtype) for x in xs)]),
            len(carried),
        )
        with trace.running() as inside:
            trace.ends_with((yield InnerCall(body, inside)))
        settings = {"scanned": len(xs), "length": xs[0].shape[0], "reverse": False}
        results = trace.call_op(control.scan, [*carried, *xs], count, **settings)
        ys = zip(results[count:], ways, strict=False)
        return *results[:count], *(
            moveaxis(y[::-1] if back else y, 0, axis) if axis or back else y
            for y, (axis, back) in ys
        )
    steps, history = rounds(scanned[0].shape[axes[0]], "steps"), []
    for t in steps:
        items = [part(x, axis, -1 - t if backwards else t) for x, axis, backwards in lines]
        results = yield InnerCall(body, [*carried, *items], len(steps))
        carried = results[: len(carried)]
        history.append(results[len(carried) :])
    collected = _stacked(history, len(body.output) - len(carried))
    pairs = zip(collected, ways, strict=False)
    return *carried, *(stack(items[::-1] if back else items, axis) for items, (axis, back) in pairs)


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
