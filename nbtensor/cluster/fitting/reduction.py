"""How the losses of the parts of a batch make up the loss of the whole.

Nearly every loss is a sum over rows, a mean, or a mean with weights that the targets decide. Each
worker can then take the loss of its own rows. Which it is, is read from the loss's graph and
confirmed on a few rows. Any other loss is taken on the client, from the outputs of all the rows.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nbtensor.capture.guards.guard import Guard
from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.compiler.loop import TracedLoop
from nbtensor.core.modes import Switch, record
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.debug.probe.structures import tensors_in, with_tensors
from nbtensor.graph.devices import CPU, move
from nbtensor.graph.node import Node
from nbtensor.graph.op import Spec
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import ancestry
from nbtensor.training.evaluation.outputs import (
    CUTS,
    TRIAL_ROWS,
    OutputLayout,
    joins_badly,
    probe_layout,
)

Rule = Literal["mean", "sum", "weighted", "whole"]

# Rows in a trace: a prime, so that an axis that grows with the batch gives itself away.
_MARK = 1009
_LINEAR = {"add", "astype", "copy", "divide", "index", "matmul", "mean", "multiply", "negative"}
_LINEAR |= {"reshape", "subtract", "sum", "transpose"}
_PRODUCTS = {"divide", "matmul", "multiply"}


class LossGraph:
    """A loss, traced apart from its model. `example` gives the form of the model's output."""

    def __init__(self, loss: Any, example: Any, outputs: Sequence[Spec], target: Spec) -> None:
        def function(*feeds: Tensor) -> Tensor:
            with record():
                return loss(with_tensors(example, feeds[:-1]), feeds[-1])

        self._traced = TracedLoop(function, [[*outputs, target]], Guard({"loss": loss}))
        (self._graph,) = self._traced.spec.graphs
        feeds = self._graph.inputs[: len(outputs) + 1]
        *self.outputs, self.target = feeds
        self.nodes = ancestry(self._graph.outputs)
        self.of_output, self.of_batch = self._after(self.outputs), self._after(feeds)

    def _after(self, sources: Sequence[Node]) -> set[Node]:
        found = set(sources)
        for node in self.nodes:  # `positions` takes only the device from its input
            if node.op.name != "positions" and not found.isdisjoint(node.inputs):
                found.add(node)
        return found

    @contextmanager
    def with_other_weights(self) -> Iterator[None]:
        """Stir the weights that the loss reads itself: a penalty on them often starts at 0."""
        storages = [storage for storage in self._traced.storages if storage.attached]
        before = [move(storage.buffer, CPU).copy() for storage in storages]
        noise = np.random.default_rng(0)
        try:
            for storage, values in zip(storages, before, strict=True):
                storage.opened()[...] = move(_stirred(values, noise), storage.device)
            yield
        finally:
            with interrupts_deferred():
                for storage, values in zip(storages, before, strict=True):
                    storage.opened()[...] = move(values, storage.device)

    def total_weight(self, target: NDArray[Any]) -> float:
        """What a weighted mean divides by: the last sum that depends on the target alone."""
        sums = [n for n in self.nodes if n.op.name == "sum" and math.prod(n.shape) == 1]
        total = next(n for n in sums[::-1] if n in self.of_batch and n not in self.of_output)
        values = [*(None for _ in self.outputs), target, *self._traced.state()]
        return float(Subgraph(self._graph.inputs, [total]).evaluate(values)[0].item())


def study(model: Any, loss: Any, batch: Sequence[Tensor]) -> tuple[Rule, OutputLayout]:
    """Try the model and the loss on `TRIAL_ROWS` rows, in two parts and whole."""
    with record():
        layout, parts = probe_layout(model, batch)
    try:
        graph = _marked_graph(loss, layout, batch[-1])
        targets = [batch[-1][cut] for cut in CUTS]
        with graph.with_other_weights():
            rules = [r for r in _possible_rules(graph) if _holds(r, loss, layout, parts, targets)]
    except Exception:  # the loss cannot be traced
        rules = []
    return rules[0] if rules else "whole", layout


def mixes_rows(model: Any, batch: Sequence[Tensor], modes: Sequence[bool]) -> bool:
    """Whether the outputs for two parts of a batch are seen not to make up those for the whole."""

    for training in modes:  # dropout hides it in training
        with suppress(Exception), record(train=training):  # a model may serve one mode alone
            layout, parts = probe_layout(model, batch)
            if (found := joins_badly(model, batch, layout, parts)) is not None:
                return found
    return False


def _marked_graph(loss: Any, layout: OutputLayout, target: Tensor) -> LossGraph:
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
    rule: Rule, loss: Any, layout: OutputLayout, parts: list[list[Tensor]], targets: list[Tensor]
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
