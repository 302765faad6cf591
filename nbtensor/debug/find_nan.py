"""Where the first NaN or infinity of a computation came from."""

import cmath
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from nbtensor.core.backward import is_end
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.debug.foreign import as_ours
from nbtensor.debug.history import History, quietly
from nbtensor.graph.devices import CPU, Array, array_module, copied, device_of, move, using
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.op import Kind
from nbtensor.graph.source import Source, Sources
from nbtensor.graph.walk import ancestry
from nbtensor.ops.slicing import OnlyAt
from nbtensor.ops.sources import constant, pick

_LOG = "A logarithm needs positive input. Use log_softmax or a loss that takes logits, or clip it."
_BY_ZERO = "The divisor is 0, or nearly. Add a small number to it."
_FORWARD_ADVICE = {
    "log": _LOG,
    "log2": _LOG,
    "log10": _LOG,
    "log1p": "log1p needs input above -1. Clip it first.",
    "rsqrt": "rsqrt needs positive input. Add a small number to it.",
    "reciprocal": _BY_ZERO,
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
_HEAD = "Check the gradient that was passed to backward()."
_UNSURE = (
    "The values that would tell were freed, or have changed since. Call find_nan before "
    "backward(), or compute it again inside record(keep=True)."
)


@dataclass(frozen=True, repr=False)
class Fault:
    """The first NaN or infinity. Print it for a report."""

    phase: Literal["forward", "backward"]
    op: str | None  # "input" or "variable" if it came from outside; None if it cannot be told
    kind: Literal["NaN", "inf"]
    count: int  # of the elements that are not finite
    shape: tuple[int, ...]  # of the value, or of the gradient that the op handed back
    index: tuple[int, ...]  # of the first of them
    inputs: tuple[Tensor | None, ...] = field(compare=False)  # copies; None for what was freed
    example: str  # that element worked out, such as `log(-1) = NaN`
    scope: str  # the layer's path as in `state_dict`, or outside any layer the named scopes
    layer: str  # its class
    source: Source | None
    advice: str
    number: int  # of the node
    summed: bool = False  # the shares of a gradient were finite, but not their sum

    @property
    def certain(self) -> bool:
        """Whether its origin is known. If not, the other facts are of where it is first seen."""
        return self.op is not None

    @property
    def place(self) -> str:
        """`blocks.1 (Linear)`."""
        both = self.scope and self.layer
        return f"{self.scope} ({self.layer})" if both else self.scope or self.layer

    @property
    def headline(self) -> str:
        what = f"The first {'NaN' if self.kind == 'NaN' else 'infinity'}"
        if not self.certain:
            what = "A NaN" if self.kind == "NaN" else "An infinity"
            return f"{what} arose by the end of the {self.phase} pass, but its op cannot be told"
        if self.summed:
            whose = f"the gradient of {self.op}" if self.inputs else "a parameter's gradient"
            return f"{what} came from adding up {whose}, in the backward pass"
        if not self.inputs and self.phase == "backward":
            return f"{what} came in with the head gradient"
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
        lines += [f"in {self.place}"] if self.place else []
        lines += [": ".join(filter(None, (self.extent, self.example)))]
        lines += [f"input {i}: {_described(x)}" for i, x in enumerate(self.inputs[:4])]
        return "\n  ".join(filter(None, [f"{self.headline}.", *lines, self.advice]))


def find_nan(y: Any) -> Fault | None:
    """The first NaN or infinity on the way to `y`, or else in its gradient. None if there is none.

    `y` is a recorded tensor, ours or PyTorch's, before or after `backward()`. No `.grad` changes.
    Values that the graph has freed are computed again where their inputs are unchanged;
    `record(keep=True)` makes that needless. If the op at fault cannot be told, `.op` is None.

    A mask of minus infinity is taken to be meant.
    """
    if not isinstance(y := as_ours(y), Tensor):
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
    """The origin of what spoils a result, or else a gradient; or else a harmless one."""
    if fault := _forward(history, _spoiled(history, history.roots)):
        return fault
    if found := _backward(history):
        # A rule that reads a NaN hands one back, but did not make it.
        node, fault = found
        read = [node, *node.inputs, *history.picks(node)]
        return (fault.certain and _forward(history, _spoiled(history, read))) or fault
    # Beside the gradient's way, an infinity that came to nothing is meant, as in log(tril(ones)).
    return _forward(history, history.nodes, only_tracked=history.root.tracked)


def _spoiled(history: History, ends: Iterable[Node]) -> list[Node]:
    """The nodes from which a NaN or an infinity may have come, unbroken, to one of `ends`."""
    values = history.values
    bad = [node for node in ends if not node.parts and not _is_finite(values.get(node))]
    return ancestry(bad, lambda x: bool(x.parts) or x not in values or not _is_finite(values[x]))


def _forward(history: History, nodes: list[Node], *, only_tracked: bool = False) -> Fault | None:
    values = history.values
    meant: dict[Node, None] = {}  # masks, and the infinities that they lead to
    for node in nodes:
        value = values.get(node)
        if value is None or node.parts or _is_finite(value):
            continue
        inputs = _maker(node).inputs
        follows = any(source in meant for source in inputs)
        is_meant = (only_tracked and not node.tracked) if inputs else _is_mask(node, value)
        if not _has_nan(value) and (follows or is_meant):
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
    if not (op := _maker(node).op).repeatable:
        return _INSIDE.format(op.name)
    return _FORWARD_ADVICE.get(op.name, _OVERFLOW.format(node.dtype))


def _backward(history: History) -> tuple[Node, Fault] | None:
    """Follow the bad gradients from the parameters up to the rules that made them."""
    gradients = history.gradients
    bad = {node for node, g in gradients.items() if not _is_finite(g)}
    if not bad:
        return None
    readers: dict[Node, list[tuple[Node, int]]] = {}
    for node in history.reached:
        for wrt, source in enumerate(node.inputs):
            readers.setdefault(source, []).append((node, wrt))
    waiting = [node for node in bad if is_end(node)] or list(bad)
    seen = set(waiting)
    origins: dict[Node, Array | None] = {}  # each with its bad share; None if it is the sum
    for node in waiting:  # which grows as it is walked
        explained = False
        for reader, wrt in readers.get(node, ()):
            shares = history.shares(reader, [wrt])
            share = shares and (shares[0].g if type(shares[0]) is OnlyAt else shares[0])
            if shares and _is_finite(share):
                continue
            explained = True
            above = bad.intersection(history.picks(reader) if reader.parts else [reader])
            if shares and not above:
                origins[reader] = share
            waiting += above - seen
            seen |= above
        if not explained:
            origins[node] = None
    node = max(origins or seen, key=lambda each: each.number)
    if (share := origins.get(node)) is not None:
        advice = _BACKWARD_ADVICE.get(node.op.name, _EXPLOSION.format(share.dtype))
        advice = advice if node.op.repeatable else _INSIDE.format(node.op.name)
        return node, _fault(history, "backward", node, share, advice)
    advice = _EXPLOSION.format(node.dtype)
    fault = _fault(history, "backward", node, gradients[node], advice, bool(origins))
    if node is history.root:
        return node, replace(fault, op="input", inputs=(), example="", advice=_HEAD)
    return node, replace(fault, example="", summed=fault.certain)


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
    path, layer = node.scope.layer if node.scope and certain else ("", "")
    if node.scope and certain and not layer:
        path = "/".join(node.scope.path)
    return Fault(
        phase=phase,
        op=node.op.name if certain else None,
        kind="NaN" if np.isnan(array[index]) else "inf",
        count=int(bad.sum()),
        shape=array.shape,
        index=index,
        inputs=tuple(x if x is None else wrap(copied(x)) for x in inputs if certain),
        example=_example(node, phase, inputs, array, index) if certain else "",
        scope=path,
        layer=layer,
        source=Sources().source(node.calls or ()) if certain else None,
        advice=advice if certain else _UNSURE,
        number=node.number,
    )


def _example(node: Node, phase: str, inputs: list[Any], out: Array, index: tuple[int, ...]) -> str:
    known = inputs and all(x is not None for x in inputs) and out.shape == node.shape
    own_shapes = node.op.name == "batch_norm" or not node.op.repeatable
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
        return _number(array.flat[0]) if array.size == 1 else f"shape {x.shape}"
    return f"shape {x.shape}, from {_number(array.min())} to {_number(array.max())}"


def _number(value: Any) -> str:
    """Three digits, or all if those would pass for another whole number, as in arcsin(1) = NaN."""
    text = f"{value + 0:.3g}"
    short = math.nan if value.dtype.kind == "c" else float(text)
    if short.is_integer() and abs(short) < 1e10 and short != float(value):
        text = np.format_float_positional(value, trim="-") if value % 1 else str(int(value))
    return text.replace("nan", "NaN")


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
