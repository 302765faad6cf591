"""A loss and metrics on all of some data, from the model's outputs for one batch at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import full
from nbtensor.core.tensor import Tensor, symbol, symbolic
from nbtensor.debug.probe.structures import tensors_in, with_tensors
from nbtensor.graph.errors import DataError
from nbtensor.graph.node import Node
from nbtensor.graph.sizes import evaluate, symbols_in
from nbtensor.graph.walk import ancestry
from nbtensor.static.graph import Graph
from nbtensor.static.session import Session
from nbtensor.training.evaluation import metrics
from nbtensor.training.evaluation.comparison import Comparison, Loss, compare
from nbtensor.training.evaluation.metrics import BuiltInMetrics, Metric
from nbtensor.training.evaluation.outputs import OutputLayout, RowAxis

FEW_BYTES = 16 << 20  # of outputs, up to which it is quickest to join them
_UNTRACED = "it reads values or sizes into Python"

_ROWS = "rows"
_MERGE = {"max": np.maximum, "min": np.minimum}
_Values = list[tuple[NDArray[Any], int]]  # for each total: its value, and its weight


class BatchOutputs(NamedTuple):
    """The tensors that a function gets for some rows."""

    tensors: list[Tensor]
    rows: int


class Measurement:
    """A function is called once, on the joined outputs of all the batches.

    If those are large, or differ in shape and cannot be padded, it is computed from running
    totals. If it is no formula in totals either, they are kept up to a limit, or it is refused.
    """

    def __init__(
        self, wanted: Mapping[str, Metric | str], loss: Loss, layout: Callable[[], OutputLayout]
    ) -> None:
        self._wanted, self._loss, self._find_layout = wanted, loss, layout
        self._built_in = BuiltInMetrics([m for m in wanted.values() if isinstance(m, str)], loss)
        self._functions = {name: m for name, m in wanted.items() if not isinstance(m, str)}
        self._layout = OutputLayout(None, [])  # of the output and the target, as a pair
        self._held: list[BatchOutputs] | None = []  # None once they have been let go
        self._bytes = 0
        self._ragged = False
        self._totals: dict[str, RunningTotals] = {}
        self._reasons: dict[str, str] = {}  # why a function has none

    def add(self, output: Any, target: Tensor) -> None:
        # Over a whole set, even a count would overflow float16.
        tensors = tensors_in((output, target))
        tensors = [x.astype("float32") if x.dtype == "float16" else x for x in tensors]
        pair, part = with_tensors((output, target), tensors), BatchOutputs(tensors, len(target))
        self._built_in.add(*pair)
        if not self._functions:
            return
        if not self._layout.example:
            self._layout = OutputLayout(pair, [])
        elif not self._layout.axes:  # a single batch needs none, so any output will do
            self._layout = OutputLayout(self._layout.example, [*self._find_layout().axes, 0])
        if self._held is not None:
            self._held.append(part)
        self._bytes += sum(x.nbytes for x in tensors)
        if not self._layout.axes:
            return
        first = tensors_in(self._layout.example)
        self._ragged = self._ragged or self._row_shapes(tensors) != self._row_shapes(first)
        if self._totals or self._reasons:
            self._stream([part])
        elif self._bytes > FEW_BYTES:
            self._start_streaming()
        if self._reasons and (self._held is None or self._bytes > metrics.MOST_BYTES):
            raise self._refusal(part)
        if self._totals and not self._reasons and all(x.checked for x in self._totals.values()):
            self._held = None

    def values(self) -> dict[str, float]:
        whole: list[Tensor] = []
        if self._held and self._functions.keys() - self._totals.keys():
            whole = self._joined(self._held)
            if not (whole or self._totals or self._reasons):
                self._start_streaming()
            if self._reasons and not whole:
                raise self._refusal(self._held[-1])
        found = {}
        for name, metric in self._wanted.items():
            if isinstance(metric, str):
                found[name] = self._built_in.value(metric)
            elif name in self._totals:
                found[name] = self._totals[name].value()
            else:
                found[name] = float(self._call(name, whole))
        return found

    def _call(self, name: str, tensors: list[Tensor]) -> Any:
        return self._functions[name](*with_tensors(self._layout.example, tensors))

    def _start_streaming(self) -> None:
        for name in self._functions:
            self._totals[name] = RunningTotals(partial(self._call, name), self._layout.axes)
        self._stream(self._held or [])

    def _stream(self, parts: list[BatchOutputs]) -> None:
        for name, totals in list(self._totals.items()):
            try:
                for part in parts:
                    totals.add(part)
            except Exception as error:  # a fault of its own shows when it is called on values
                del self._totals[name]
                self._reasons[name] = str(error) if isinstance(error, NotASum) else _UNTRACED

    def _row_shapes(self, tensors: list[Tensor]) -> list[list[int]]:
        pairs = zip(tensors, self._layout.axes, strict=True)
        return [[n for place, n in enumerate(x.shape) if place != axis] for x, axis in pairs]

    def _joined(self, held: list[BatchOutputs]) -> list[Tensor]:
        """Nothing, if they differ in shape and cannot be padded."""
        if len(held) == 1:
            return held[0].tensors
        parts = self._padded(held) if self._ragged else [part.tensors for part in held]
        return self._layout.joined(parts, [part.rows for part in held]) if parts else []

    def _padded(self, held: list[BatchOutputs]) -> list[list[Tensor]]:
        """As wide as the widest, with zeros and with the target that the loss leaves out."""
        axes, by_tensor = self._layout.axes, list(zip(*(p.tensors for p in held), strict=True))
        widest = [[*map(max, zip(*(x.shape for x in xs), strict=True))] for xs in by_tensor]
        size = 0
        for part in held:
            for x, axis, shape in zip(part.tensors, axes, widest, strict=True):
                if isinstance(axis, int) and x.shape[axis] != part.rows:  # merged with the steps
                    return []
                size += math.prod(shape) * x.itemsize
        found = map(self._compared, (part.tensors for part in held))
        padding = next((c.padding for c in found if c and c.padding is not None), None)
        if padding is None or size > metrics.MOST_BYTES:
            return []
        fills = [*[0] * (len(axes) - 1), padding]
        padded = [[*map(_filled, part.tensors, axes, widest, fills)] for part in held]
        # The loss may change the labels before it leaves one out.
        narrowest = min(range(len(held)), key=lambda n: held[n].tensors[-1][0].size)
        before, after = map(self._compared, (held[narrowest].tensors, padded[narrowest]))
        return padded if before and after and before.count == after.count else []

    def _compared(self, tensors: list[Tensor]) -> Comparison | None:
        return compare(self._loss, *with_tensors(self._layout.example, tensors))

    def _refusal(self, part: BatchOutputs) -> DataError:
        name, reason = next(iter(self._reasons.items()))
        self._call(name, part.tensors)  # it may simply have a fault
        obstacle = f"they take more than {metrics.MOST_BYTES >> 20} MB. Evaluate on fewer rows"
        if self._ragged and self._bytes <= metrics.MOST_BYTES:
            obstacle = "the batches differ in shape. Pad all the rows to one length"
        return DataError(
            f"{name} needs the outputs for all the rows at once, as {reason}, but {obstacle}. Or "
            "write it as a formula in sums and means of tensors, and return the tensor."
        )


def _filled(x: Tensor, axis: RowAxis, widest: list[int], fill: float) -> Tensor:
    shape = tuple(x.shape[i] if i == axis else size for i, size in enumerate(widest))
    larger = full(shape, fill, x.dtype, device=x.device)
    larger[tuple(map(slice, x.shape))] = x
    return larger


class NotASum(ValueError):
    """Why a function is no formula in sums over rows."""


class _Total(NamedTuple):
    node: Node
    kind: str  # "sum", "mean", "max", "min" or "matmul", which is a sum
    weight: Any = 1  # of a mean: the number of its terms, as a formula in the sizes


class RunningTotals:
    """A function of all the rows, computed from one batch at a time.

    Most losses are a formula in a few sums over rows, such as the weighted losses and the weights.
    The function is traced with a free number of rows. Its graph is run up to those sums on each
    batch, and once from their totals to its end. `add` raises if it is not of that kind.
    """

    def __init__(self, function: Callable[[list[Tensor]], Any], axes: Sequence[RowAxis]) -> None:
        self._function, self._axes = function, axes
        self._shapes: list[tuple[Any, ...]] = []  # with a name for each size that has varied
        self._totals: list[_Total] = []
        self._values: _Values = []
        self.checked = False

    def add(self, part: BatchOutputs) -> None:
        arrays = [
            _by_row(x, axis, part.rows) for x, axis in zip(part.tensors, self._axes, strict=True)
        ]
        if (shapes := self._shapes_with(arrays)) != self._shapes:
            self._shapes = shapes
            self._trace(arrays)
        values = self._run(arrays)
        if part.rows > 1 and not self.checked:
            self._check(arrays, part.rows // 2, values)
        self._values = self._merged(self._values, values) if self._values else values

    def value(self) -> float:
        pairs = zip(self._totals, self._values, strict=True)
        feed = {symbolic(total.node): value.astype(total.node.dtype) for total, (value, _) in pairs}
        # The session wants to know the free sizes, though nothing after the totals reads them.
        unread = {
            x: np.zeros(evaluate(x.shape, dict.fromkeys(symbols_in(x.shape), 1)), x.dtype)
            for x in self._inputs
            if _has_rows(x._node())
        }
        return float(self._session.run(self._result, unread | feed))

    def _shapes_with(self, arrays: list[Tensor]) -> list[tuple[Any, ...]]:
        """Sizes that have been equal so far, such as two lengths of a sequence, share a name."""
        shapes = [
            tuple(_ROWS if place == axis else size for place, size in enumerate(x.shape))
            for x, axis in zip(arrays, self._axes, strict=True)
        ]
        return [
            tuple(
                a if a == b or isinstance(a, str) else f"size_{a}_{b}"
                for a, b in zip(*two, strict=True)
            )
            for two in zip(self._shapes or shapes, shapes, strict=True)
        ]

    def _trace(self, arrays: list[Tensor]) -> None:
        graph, self._inputs, tensors = Graph(), [], list[Tensor]()
        with graph:
            for x, shape, axis in zip(arrays, self._shapes, self._axes, strict=True):
                with graph.device(x.device):
                    given = graph.placeholder(f"input{len(tensors)}", shape, x.dtype)
                self._inputs.append(given)
                if isinstance(axis, int):
                    sizes = given.shape
                    given = given.reshape(
                        *sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :]
                    )
                tensors.append(given)
            self._result = self._function(tensors)
        pairs = zip(self._inputs, self._axes, strict=True)
        given_totals = {x._node(): axis for x, axis in pairs if isinstance(axis, str)}
        before, self._totals = self._totals, _totals_of(self._result._node(), given_totals)
        if before and [t.kind for t in before] != [t.kind for t in self._totals]:
            raise NotASum("its formula depends on the shape of the batch")
        self._session = Session(graph, seed=0, compile=False)

    def _run(self, arrays: list[Tensor]) -> _Values:
        shapes = zip(self._shapes, arrays, strict=True)
        sizes = {a: b for shape, x in shapes for a, b in zip(shape, x.shape, strict=True)}
        # A size is fetched by its formula, as the graph would round it to a float.
        computed = [symbolic(t.node) for t in self._totals if not _is_size(t.node)]
        found = iter(self._session.run(computed, dict(zip(self._inputs, arrays, strict=True))))
        values: _Values = []
        for node, _, weight in self._totals:
            value = evaluate(node.attrs["value"], sizes) if _is_size(node) else next(found).numpy()
            values.append((np.asarray(value, np.float64), evaluate(weight, sizes)))
        return values

    def _merged(self, first: _Values, second: _Values) -> _Values:
        merged = []
        for total, (a, m), (b, n) in zip(self._totals, first, second, strict=True):
            if total.kind == "mean":
                merged.append(((a * m + b * n) / (m + n), m + n))
            else:
                merged.append((_MERGE.get(total.kind, np.add)(a, b), 1))
        return merged

    def _check(self, arrays: list[Tensor], half: int, whole: _Values) -> None:
        """The graph's shapes do not show an op that mixes rows, such as a sort along them."""

        def run_on(rows: slice) -> _Values:
            pairs = zip(arrays, self._axes, strict=True)
            return self._run(
                [x if isinstance(a, str) else x[(*[slice(None)] * a, rows)] for x, a in pairs]
            )

        first, second = run_on(slice(half)), run_on(slice(half, None))
        for total, (a, _), (b, _), (part, _) in zip(
            self._totals, self._merged(first, second), whole, first, strict=True
        ):
            if total.node.inputs and (abs(a - b) > 1e-4 * (abs(b) + abs(part))).any():
                raise NotASum("it compares rows with each other")
        self.checked = True


def _by_row(x: Tensor, axis: RowAxis, rows: int) -> Tensor:
    """With an axis for the rows alone, also where the model has merged them with the steps."""
    if isinstance(axis, str):
        return x
    return x.reshape(*x.shape[:axis], rows, x.shape[axis] // rows, *x.shape[axis + 1 :])


def _has_rows(node: Node) -> bool:
    return _ROWS in symbols_in([node.shape, *(part.shape for part in node.parts)])


def _is_size(node: Node) -> bool:
    return node.op.name == "constant" and bool(symbols_in(node.attrs["value"]))


def _grows_with_rows(size: Any) -> bool:
    """Whether it is in proportion to them, so that its values for the batches add up."""
    others = dict.fromkeys(symbols_in(size), 7)
    one, many = (evaluate(size, others | {_ROWS: rows}) for rows in (1, 1009))
    return bool(many == 1009 * one)


def _totals_of(result: Node, given: dict[Node, Any]) -> list[_Total]:
    """The nodes at which the rows end. `given` are inputs that are means or sums already."""
    totals: list[_Total] = []
    later: set[Node] = set()  # what can be known only after the last batch
    varying: set[Node] = set()  # what differs between the batches, though not by their rows
    for node in ancestry([result]):
        sources = () if node.op.name == "positions" else node.inputs  # it reads only the device
        kind, rows = node.op.name, [source for source in sources if _has_rows(source)]
        if (rows or _has_rows(node)) and not later.isdisjoint(sources):
            raise NotASum("it goes through the rows again with a figure of them all")
        if _has_rows(node):
            if not node.parts and not _grows_with_rows(math.prod(node.shape)):
                raise NotASum("it compares rows with each other")
            continue
        if node in given:
            totals.append(_Total(node, given[node], symbol(_ROWS)))
        elif _is_size(node) and _ROWS in symbols_in(node.attrs["value"]):
            if not _grows_with_rows(node.attrs["value"]):
                raise NotASum(f"it uses the size {node.attrs['value']}")
            totals.append(_Total(node, "sum"))
        elif rows:
            if kind not in ("sum", "mean", "max", "min", "matmul") or symbols_in(node.shape):
                raise NotASum(f"it takes {kind} over the rows")
            totals.append(_Total(node, kind, math.prod(rows[0].shape)))
        elif later.isdisjoint(sources):
            if _is_size(node) or symbols_in(node.shape) or not varying.isdisjoint(sources):
                varying.add(node)
            continue
        elif not varying.isdisjoint(sources):
            raise NotASum("it uses a size that differs between the batches")
        later.add(node)
    return totals
