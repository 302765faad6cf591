"""Where the first NaN or infinity of a computation came from."""

import cmath
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from nbtensor.arrays.history import History, quietly
from nbtensor.arrays.tensor import Tensor, wrap
from nbtensor.graph.devices import CPU, Array, array_module, copied, device_of, move, using
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.op import Kind
from nbtensor.graph.source import Source, Sources
from nbtensor.ops.slicing import OnlyAt
from nbtensor.ops.sources import constant, pick

_LOG = "A logarithm needs positive input. Use log_softmax or a loss that takes logits, or clip it."
_BY_ZERO = "The divisor is 0, or nearly. Add a small number to it."
_FORWARD_ADVICE = {
    "log": _LOG,
    "log2": _LOG,
    "log10": _LOG,
    "log1p": "log1p needs input above -1. Clip it first.",
    "sqrt": "A square root needs input of 0 or more. Clip it first.",
    "divide": _BY_ZERO,
    "remainder": _BY_ZERO,
    "floor_divide": _BY_ZERO,
    "exp": "exp overflowed. Subtract the largest input first, as softmax and logsumexp do.",
    "power": "A power overflowed, or has a negative base with a fraction, or 0 with a negative.",
    "arcsin": "arcsin needs input from -1 to 1. Clip it first.",
    "arccos": "arccos needs input from -1 to 1. Clip it first.",
    "arccosh": "arccosh needs input of 1 or more. Clip it first.",
    "arctanh": "arctanh needs input between -1 and 1. Clip it first.",
}
_AT_ZERO = "Its slope is infinite at 0. Add a small number to the input, as in sqrt(x + 1e-8)."
_BACKWARD_ADVICE = {"sqrt": _AT_ZERO, "power": _AT_ZERO, "log": _AT_ZERO.replace("sqrt", "log")}
_OVERFLOW = "The numbers grew too large for {}. Lower the learning rate, or scale the data."
_EXPLOSION = "The gradient grew too large for {}. Clip gradients, or start from smaller weights."
_INSIDE = "It began inside {}. Run that code as a plain function to see at which op."
_GIVEN = (
    "It was there before any recorded operation. Check the data and the weights, or record the "
    "steps that made it, with record(keep=True)."
)
_MASKED = "An input holds an infinity, such as a mask that hides a whole row."
_NOT_TAKEN = (
    "where() drops it from the result, but not from the gradient. Make the input safe first: "
    "where(ok, {0}(where(ok, x, 1)), 0)."
)
_UNSURE = "Earlier values were freed, so it may have begun before. Use record(keep=True)."


@dataclass(frozen=True, repr=False)
class Fault:
    """The first NaN or infinity. Print it for a report."""

    phase: Literal["forward", "backward"]
    op: str  # "input" or "variable" if it came from outside
    kind: Literal["NaN", "inf"]
    count: int  # of the elements that are not finite
    shape: tuple[int, ...]  # of the value, or of the gradient that the op handed back
    index: tuple[int, ...]  # of the first of them
    inputs: tuple[Tensor | None, ...] = field(compare=False)  # copies; None for what was freed
    example: str  # that element worked out, such as `log(-1) = NaN`
    scope: str
    source: Source | None
    advice: str
    certain: bool  # False if values before it were freed
    number: int  # of the node

    @property
    def headline(self) -> str:
        what = f"The first {'NaN' if self.kind == 'NaN' else 'infinity'}"
        if not self.certain:
            return f"{what} still in sight is at {self.op}, in the {self.phase} pass"
        if not self.inputs and self.phase == "backward":
            return f"{what} came from adding up a parameter's gradient, in the backward pass"
        if not self.inputs:
            return f"{what} came in with {'a parameter' if self.op == 'variable' else 'an input'}"
        return f"{what} came from {self.op}, in the {self.phase} pass"

    @property
    def extent(self) -> str:
        if not self.shape:
            return ""
        what = "values" if self.phase == "forward" else "gradients"
        return f"{self.count:,} of {math.prod(self.shape):,} {what}, first at {list(self.index)}"

    def __repr__(self) -> str:
        lines = [f"{self.source}: {self.source.text}"] if self.source else []
        lines += [f"in {self.scope}"] if self.scope else []
        lines += [": ".join(filter(None, (self.extent, self.example)))]
        lines += [f"input {i}: {_described(x)}" for i, x in enumerate(self.inputs[:4])]
        return "\n  ".join(filter(None, [f"{self.headline}.", *lines, self.advice]))


def find_nan(y: Tensor) -> Fault | None:
    """The first NaN or infinity on the way to `y`, or else in its gradient. None if there is none.

    `y` is a recorded tensor, before or after `backward()`. No `.grad` changes. Values that the
    graph has freed are computed again where their inputs are unchanged; `record(keep=True)` makes
    that needless. A mask of minus infinity is taken to be meant.
    """
    if not isinstance(y, Tensor):
        raise TypeError(
            f"find_nan: a {type(y).__name__} has no graph. Pass a tensor that was computed inside "
            "`with nbt.record():`."
        )
    value, root = y._values("looks for a NaN"), y._node()
    with quietly():
        history = History([root], {root: value})
        history.recompute()
        return first_fault(history)


def first_fault(history: History) -> Fault | None:
    """The first fault among the values and gradients that `history` knows."""
    return _forward(history) or _backward(history)


def _forward(history: History) -> Fault | None:
    values = history.values
    meant: dict[Node, None] = {}  # masks, and the infinities that they lead to
    for node in history.nodes:
        value = values.get(node)
        if value is None or node.parts or _is_finite(value):
            continue
        inputs = _maker(node).inputs
        follows = any(source in meant for source in inputs)
        if not _has_nan(value) and (follows or (not inputs and _is_mask(node, value))):
            meant[node] = None
            continue
        return _fault(history, "forward", node, value, _forward_advice(history, node, follows))
    if history.root in meant:
        node = next(iter(meant))
        return _fault(history, "forward", node, values[node], _GIVEN)
    return None


def _forward_advice(history: History, node: Node, follows_mask: bool) -> str:
    if not node.inputs:
        return _GIVEN
    if follows_mask:
        return _MASKED
    if _is_finite(history.values.get(history.root)) and any(
        each.op.name == "where" for each in history.nodes if each.number > node.number
    ):
        return _NOT_TAKEN.format(node.op.name if len(node.inputs) == 1 else "f")
    if not (op := _maker(node).op).built_in:
        return _INSIDE.format(op.name)
    return _FORWARD_ADVICE.get(op.name, _OVERFLOW.format(node.dtype))


def _backward(history: History) -> Fault | None:
    bad = {node for node, g in history.gradients.items() if not _is_finite(g)}
    if not bad:
        return None
    for node in reversed(history.nodes):
        if node in bad:  # though no one share was: their sum overflowed, or they were freed
            readers = [n for n in history.reached if node in n.inputs]
            known = all(history.shares(n, [n.inputs.index(node)]) for n in readers)
            advice = _EXPLOSION.format(node.dtype)
            return _fault(history, "backward", node, history.gradients[node], advice, known)
        wrts = [wrt for wrt, source in enumerate(node.inputs) if source in bad]
        for share in (wrts and node in history.reached and history.shares(node, wrts)) or ():
            share = share.g if type(share) is OnlyAt else share
            if not _is_finite(share):
                advice = _BACKWARD_ADVICE.get(node.op.name, _EXPLOSION.format(share.dtype))
                return _fault(history, "backward", node, share, advice)
    return None


def _fault(
    history: History,
    phase: Literal["forward", "backward"],
    node: Node,
    array: Array,
    advice: str,
    certain: bool = True,
) -> Fault:
    array, node = np.asarray(move(array, CPU)), _maker(node)
    bad = ~np.isfinite(array)
    index = tuple(int(i) for i in np.unravel_index(bad.argmax(), array.shape))
    inputs = [None if x.parts else history.values.get(x) for x in node.inputs]
    certain = certain and (phase == "backward" or all(x is not None for x in inputs))
    return Fault(
        phase=phase,
        op=node.op.name,
        kind="NaN" if np.isnan(array[index]) else "inf",
        count=int(bad.sum()),
        shape=array.shape,
        index=index,
        inputs=tuple(x if x is None else wrap(copied(x)) for x in inputs),
        example=_example(node, phase, inputs, array, index),
        scope="/".join(node.scope.path) if node.scope else "",
        source=Sources().source(node.calls or ()),
        advice=advice if certain else _UNSURE,
        certain=certain,
        number=node.number,
    )


def _example(node: Node, phase: str, inputs: list[Any], out: Array, index: tuple[int, ...]) -> str:
    known = inputs and all(x is not None for x in inputs) and out.shape == node.shape
    own_shapes = node.op.name == "batch_norm" or not node.op.built_in
    if node.op.kind is not Kind.ELEMENTWISE or own_shapes or not known:
        return ""
    operands = (np.broadcast_to(move(x, CPU), out.shape)[index] for x in inputs)
    call = f"{node.op}({', '.join(map(_number, operands))})"
    result = _number(out[index])
    return f"{call} = {result}" if phase == "forward" else f"the gradient of {call} is {result}"


def _described(x: Tensor | None) -> str:
    if x is None:
        return "freed"
    array = x.numpy()
    if array.size <= 1 or array.dtype.kind == "c":
        return _number(array.item()) if array.size == 1 else f"shape {x.shape}"
    return f"shape {x.shape}, from {_number(array.min())} to {_number(array.max())}"


def _number(value: Any) -> str:
    return f"{value + 0:.3g}".replace("nan", "NaN")


def _maker(node: Node) -> Node:
    return node.inputs[0] if node.op is pick else node


def _is_finite(array: Array | None) -> bool:
    if array is None or array.dtype.kind not in "fc":
        return True
    if array.size <= TINY and cmath.isfinite(sum(array.ravel().tolist())):  # by far the quickest
        return True
    with using(device := device_of(array)):
        return bool(array_module(device).isfinite(array).all())


def _has_nan(array: Array) -> bool:
    with using(device_of(array)):
        return bool((array != array).any())


def _is_mask(node: Node, value: Array) -> bool:
    if node.op is constant and not node.shape:
        return True
    with using(device_of(value)):
        return bool(((value == 0) | (value == -math.inf)).all())
