"""How the losses of the parts of a batch make up the loss of the whole.

Nearly every loss is a sum over rows, a mean, or a mean with weights that the targets decide. Each
worker can then take the loss of its own rows. Which it is, is read from the loss's graph and
confirmed on a few rows. Any other loss is taken on the client, from the outputs of all the rows.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.modes import Switch, record
from nbtensor.arrays.nests import leaves_of, map_leaves
from nbtensor.arrays.shaping import concat
from nbtensor.arrays.tensor import Tensor, wrap
from nbtensor.compiler.capture import capture
from nbtensor.compiler.guards import Snapshot
from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.graph.devices import CPU, move
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.node import Node
from nbtensor.graph.op import Spec
from nbtensor.graph.walk import ancestry

Rule = Literal["mean", "sum", "weighted", "whole"]

TRIAL_ROWS = 11
_FIRST_PART = 4
_CUTS = slice(_FIRST_PART), slice(_FIRST_PART, None), slice(None)
# Rows in a trace: a prime, so that an axis that grows with the batch gives itself away.
_MARK = 1009
_LINEAR = {"add", "astype", "copy", "divide", "index", "matmul", "mean", "multiply", "negative"}
_LINEAR |= {"reshape", "subtract", "sum", "transpose"}
_PRODUCTS = {"divide", "matmul", "multiply"}


def tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(output) if isinstance(leaf, Tensor)]


def with_tensors(output: Any, tensors: Sequence[Any]) -> Any:
    """The same output of a model, with others in the place of its tensors."""
    supply = iter(tensors)
    return map_leaves(lambda x: next(supply) if isinstance(x, Tensor) else x, output)


class Layout(NamedTuple):
    """Where the rows are in a model's output."""

    example: Any
    axes: list[int | Literal["mean", "sum"]]  # by tensor; one with no rows is a mean or a sum

    def joined(self, parts: Sequence[Sequence[Tensor]], rows: Sequence[int]) -> list[Tensor]:
        """The output for a whole batch, from those for its parts, which have so many rows."""
        whole = []
        for axis, tensors in zip(self.axes, zip(*parts, strict=True), strict=True):
            if isinstance(axis, int):
                whole.append(concat(tensors, axis=axis))
            else:
                shares = [count / sum(rows) if axis == "mean" else 1 for count in rows]
                first, *others = (x * share for x, share in zip(tensors, shares, strict=True))
                whole.append(sum(others, first))
        return whole


class LossGraph:
    """A loss, traced apart from its model. `example` gives the form of the model's output."""

    def __init__(self, loss: Any, example: Any, outputs: Sequence[Spec], target: Spec) -> None:
        def function(*feeds: Tensor) -> Tensor:
            with record():
                return loss(with_tensors(example, feeds[:-1]), feeds[-1])

        self._capture = capture(function, [[*outputs, target]], Snapshot({"loss": loss}), set())
        (routine,) = self._capture.routines
        *self.outputs, self.target = routine.feeds
        self.nodes = ancestry(routine.outputs)
        self.of_output, self.of_batch = self._after(self.outputs), self._after(routine.feeds)

    def _after(self, sources: Sequence[Node]) -> set[Node]:
        found = set(sources)
        for node in self.nodes:  # `positions` takes only the device from its input
            if node.op.name != "positions" and not found.isdisjoint(node.inputs):
                found.add(node)
        return found

    @contextmanager
    def with_other_weights(self) -> Iterator[None]:
        """Stir the weights that the loss reads itself: a penalty on them often starts at 0."""
        cells = [cell for cell in self._capture.cells.values() if cell.attached]
        before, noise = [move(cell.buffer, CPU).copy() for cell in cells], np.random.default_rng(0)
        try:
            for cell, values in zip(cells, before, strict=True):
                cell.opened()[...] = move(_stirred(values, noise), cell.device)
            yield
        finally:
            with interrupts_deferred():
                for cell, values in zip(cells, before, strict=True):
                    cell.opened()[...] = move(values, cell.device)

    def total_weight(self, target: NDArray[Any]) -> float:
        """What a weighted mean divides by: the last sum that depends on the target alone."""
        sums = [n for n in self.nodes if n.op.name == "sum" and math.prod(n.shape) == 1]
        total = next(n for n in sums[::-1] if n in self.of_batch and n not in self.of_output)
        state, values = self._capture.state(), {self.target: target}
        for node in ancestry([total]):
            if node.op.name == "input" and node is not self.target:
                values[node] = state[node.attrs["slot"]]
            elif node is not self.target:
                inputs = [values[source] for source in node.inputs]
                values[node] = node.op.compute(np, *inputs, **node.attrs)
        return float(values[total].item())


def study(model: Any, loss: Any, batch: Sequence[Tensor]) -> tuple[Rule, Layout]:
    """Try the model and the loss on `TRIAL_ROWS` rows, in two parts and whole."""
    with record():
        layout, parts = _tried(model, batch)
    try:
        graph = _marked_graph(loss, layout, batch[-1])
        targets = [batch[-1][cut] for cut in _CUTS]
        with graph.with_other_weights():
            rules = [r for r in _possible_rules(graph) if _holds(r, loss, layout, parts, targets)]
    except Exception:  # the loss cannot be traced
        rules = []
    return rules[0] if rules else "whole", layout


def mixes_rows(model: Any, batch: Sequence[Tensor]) -> bool:
    """Whether the outputs for two parts of a batch are seen not to make up those for the whole."""

    def differ(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
        pairs = ((x.numpy(), y.numpy()) for x, y in zip(ours, theirs, strict=True))
        return any(
            abs(x - y).max() > np.finfo(y.dtype).eps ** 0.4 * abs(y).max()  # far above rounding
            for x, y in pairs
            if y.dtype.kind == "f" and y.size
        )

    for training in (True, False):  # dropout hides it in the first
        with suppress(Exception), record(train=training):  # a model may serve one mode alone
            layout, parts = _tried(model, batch)
            whole = tensors_in(layout.example)
            if not differ(tensors_in(model(*batch[:-1])), whole):
                return differ(layout.joined(parts, [_FIRST_PART, TRIAL_ROWS - _FIRST_PART]), whole)
    return False


def _tried(model: Any, batch: Sequence[Tensor]) -> tuple[Layout, list[list[Tensor]]]:
    """The layout of the output for the whole batch, and the outputs for its two parts."""
    outputs = [model(*(x[cut] for x in batch[:-1])) for cut in _CUTS]
    *parts, whole = ([x.detach() for x in tensors_in(output)] for output in outputs)
    axes = [_axis(*tensors) for tensors in zip(*parts, whole, strict=True)]
    return Layout(with_tensors(outputs[-1], whole), axes), parts


def _axis(first: Tensor, second: Tensor, whole: Tensor) -> int | Literal["mean", "sum"]:
    grown = [axis for axis, size in enumerate(first.shape) if size != whole.shape[axis]]
    if not grown:
        a, b, both = (x.numpy().astype(np.float64) for x in (first, second, whole))
        mean = (a * _FIRST_PART + b * (TRIAL_ROWS - _FIRST_PART)) / TRIAL_ROWS
        return "sum" if abs(a + b - both).sum() < abs(mean - both).sum() else "mean"
    axis = grown[0]
    if len(grown) > 1 or first.shape[axis] * TRIAL_ROWS != whole.shape[axis] * _FIRST_PART:
        raise ShapeError(
            f"The model gives shape {first.shape} for {_FIRST_PART} rows but {whole.shape} for "
            f"{TRIAL_ROWS}, so its batch cannot be shared among workers. Return one result for "
            "each row, and compare the rows with each other in the loss."
        )
    return axis


def _marked_graph(loss: Any, layout: Layout, target: Tensor) -> LossGraph:
    def marked(x: Tensor, axis: int | str) -> Spec:
        sizes = (n * _MARK // TRIAL_ROWS if i == axis else n for i, n in enumerate(x.shape))
        return Spec(tuple(sizes), x.dtype)

    specs = list(map(marked, tensors_in(layout.example), layout.axes))
    return LossGraph(loss, layout.example, specs, marked(target, 0))


def _possible_rules(graph: LossGraph) -> list[Rule]:
    """What the graph allows. A few rows would not show a label that is rare, or a clamp."""

    def has_rows(node: Node) -> bool:
        shapes = [node.shape, *(part.shape for part in node.parts)]
        return any(size % _MARK == 0 for shape in shapes for size in shape)

    flat = [node for node in graph.nodes if node in graph.of_batch and not has_rows(node)]
    totals = [node for node in flat if not node.inputs or any(map(has_rows, node.inputs))]
    for node in flat:
        if node in graph.of_output and node.inputs:
            varying = [source in graph.of_output for source in node.inputs]
            curved = node.op.name in _PRODUCTS and node not in totals and all(varying)
            if node.op.name not in _LINEAR or curved or (node.op.name == "divide" and varying[1]):
                return []
    weights = [node for node in totals if node not in graph.of_output]
    if not weights:
        return ["mean", "sum"]
    is_ratio = len(weights) == 1 and len(totals) == 2 and weights[0].op.name == "sum"
    return ["weighted"] if is_ratio and math.prod(weights[0].shape) == 1 else []


def _holds(
    rule: Rule, loss: Any, layout: Layout, parts: list[list[Tensor]], targets: list[Tensor]
) -> bool:
    noise = np.random.default_rng(0)

    def stirred(x: Tensor) -> Tensor:
        """An untrained model says the same of every row."""
        return wrap(move(_stirred(x.numpy(), noise), x.device)) if x.dtype.kind == "f" else x

    def weight(target: Tensor, part: list[Tensor]) -> float:
        if rule != "weighted":
            return len(target)
        specs = [Spec(x.shape, x.dtype) for x in part]
        graph = LossGraph(loss, layout.example, specs, Spec(target.shape, target.dtype))
        return graph.total_weight(target.numpy())

    parts = [list(map(stirred, part)) for part in parts]
    parts.append(layout.joined(parts, [len(target) for target in targets[:2]]))
    targets = [y.astype(np.float64) if y.dtype.kind == "f" else y for y in targets]
    with Switch(recording=False, training=True):
        a, b, whole = (
            loss(with_tensors(layout.example, part), target).item()
            for part, target in zip(parts, targets, strict=True)
        )
    first, second = map(weight, targets[:2], parts)
    combined = a + b if rule == "sum" else (a * first + b * second) / (first + second)
    return whole != 0 and math.isclose(combined, whole, rel_tol=1e-9)


def _stirred(values: NDArray[Any], noise: np.random.Generator) -> NDArray[Any]:
    """Other values, in float64. Probabilities stay probabilities."""
    scale, shift = noise.uniform(0.5, 0.9, values.shape), noise.uniform(0, 0.1, values.shape)
    return np.asarray(values * scale + shift)
