"""A loss and metrics on all of some data, from the model's outputs for one batch at a time."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from nbtensor.arrays.creation import full
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import DataError
from nbtensor.training.evaluation import metrics
from nbtensor.training.evaluation.comparison import Comparison, Loss, compare
from nbtensor.training.evaluation.metrics import BuiltInMetrics, Metric
from nbtensor.training.evaluation.outputs import Axis, Layout, tensors_in, with_tensors
from nbtensor.training.evaluation.totals import NotASum, Part, Totals

FEW_BYTES = 16 << 20  # of outputs, up to which it is quickest to join them
_UNTRACED = "it reads values or sizes into Python"


class Measurement:
    """A function is called once, on the joined outputs of all the batches.

    If those are large, or differ in shape and cannot be padded, it is computed from running
    totals. If it is no formula in totals either, they are kept up to a limit, or it is refused.
    """

    def __init__(
        self, wanted: Mapping[str, Metric | str], loss: Loss, layout: Callable[[], Layout]
    ) -> None:
        self._wanted, self._loss, self._find_layout = wanted, loss, layout
        self._built_in = BuiltInMetrics([m for m in wanted.values() if isinstance(m, str)], loss)
        self._functions = {name: m for name, m in wanted.items() if not isinstance(m, str)}
        self._layout = Layout(None, [])  # of the output and the target, as a pair
        self._held: list[Part] | None = []  # None once they have been let go
        self._bytes = 0
        self._ragged = False
        self._totals: dict[str, Totals] = {}
        self._reasons: dict[str, str] = {}  # why a function has none

    def add(self, output: Any, target: Tensor) -> None:
        # Over a whole set, even a count would overflow float16.
        tensors = tensors_in((output, target))
        tensors = [x.astype("float32") if x.dtype == "float16" else x for x in tensors]
        pair, part = with_tensors((output, target), tensors), Part(tensors, len(target))
        self._built_in.add(*pair)
        if not self._functions:
            return
        if not self._layout.example:
            self._layout = Layout(pair, [])
        elif not self._layout.axes:  # a single batch needs none, so any output will do
            self._layout = Layout(self._layout.example, [*self._find_layout().axes, 0])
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
            self._totals[name] = Totals(partial(self._call, name), self._layout.axes)
        self._stream(self._held or [])

    def _stream(self, parts: list[Part]) -> None:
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

    def _joined(self, held: list[Part]) -> list[Tensor]:
        """Nothing, if they differ in shape and cannot be padded."""
        if len(held) == 1:
            return held[0].tensors
        parts = self._padded(held) if self._ragged else [part.tensors for part in held]
        return self._layout.joined(parts, [part.rows for part in held]) if parts else []

    def _padded(self, held: list[Part]) -> list[list[Tensor]]:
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

    def _refusal(self, part: Part) -> DataError:
        name, reason = next(iter(self._reasons.items()))
        self._call(name, part.tensors)  # it may simply have a fault
        obstacle = f"they take more than {metrics.MOST_BYTES >> 20} MB. Evaluate on fewer rows"
        if self._ragged and self._bytes <= metrics.MOST_BYTES:
            obstacle = "the batches differ in shape. Pad all the rows to one length"
        return DataError(
            f"{name} needs the outputs for all the rows at once, as {reason}, but {obstacle}. Or "
            "write it as a formula in sums and means of tensors, and return the tensor."
        )


def _filled(x: Tensor, axis: Axis, widest: list[int], fill: float) -> Tensor:
    shape = tuple(x.shape[i] if i == axis else size for i, size in enumerate(widest))
    larger = full(shape, fill, x.dtype, device=x.device)
    larger[tuple(map(slice, x.shape))] = x
    return larger
