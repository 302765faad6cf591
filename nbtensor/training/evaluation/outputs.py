"""Where the rows are in a model's output, so that those for parts of a batch can be joined."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from nbtensor.arrays.shaping import concat
from nbtensor.core.tensor import Tensor
from nbtensor.debug.probe.structures import tensors_in, with_tensors
from nbtensor.graph.errors import ShapeError

RowAxis = int | Literal["mean", "sum"]  # a tensor with no axis of rows is a mean or a sum

TRIAL_ROWS = 11
_FIRST_PART = 4
CUTS = slice(_FIRST_PART), slice(_FIRST_PART, None), slice(None)


class OutputLayout(NamedTuple):
    """Where the rows are in a model's output."""

    example: Any
    axes: list[RowAxis]  # by tensor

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


def probe_layout(model: Any, batch: Sequence[Tensor]) -> tuple[OutputLayout, list[list[Tensor]]]:
    """The layout of the output for the whole batch, and the outputs for its two parts."""
    outputs = [model(*(x[cut] for x in batch[:-1])) for cut in CUTS]
    *parts, whole = ([x.detach() for x in tensors_in(output)] for output in outputs)
    axes = [_axis(*tensors) for tensors in zip(*parts, whole, strict=True)]
    return OutputLayout(with_tensors(outputs[-1], whole), axes), parts


def _axis(first: Tensor, second: Tensor, whole: Tensor) -> RowAxis:
    grown = [axis for axis, size in enumerate(first.shape) if size != whole.shape[axis]]
    if not grown:
        a, b, both = (x.numpy().astype(np.float64) for x in (first, second, whole))
        mean = (a * _FIRST_PART + b * (TRIAL_ROWS - _FIRST_PART)) / TRIAL_ROWS
        return "sum" if abs(a + b - both).sum() < abs(mean - both).sum() else "mean"
    axis = grown[0]
    if len(grown) > 1 or first.shape[axis] * TRIAL_ROWS != whole.shape[axis] * _FIRST_PART:
        raise ShapeError(
            f"The model gives shape {first.shape} for {_FIRST_PART} rows but {whole.shape} for "
            f"{TRIAL_ROWS}, so its batch cannot be taken in parts. Return one result for "
            "each row, and compare the rows with each other in the loss."
        )
    return axis


def joins_badly(
    model: Any, batch: Sequence[Tensor], layout: OutputLayout, parts: list[list[Tensor]]
) -> bool | None:
    """Whether the parts from `probe_layout` do not make the whole. None if the model is random."""

    def differ(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
        pairs = ((x.numpy(), y.numpy()) for x, y in zip(ours, theirs, strict=True))
        return any(
            abs(x - y).max() > np.finfo(y.dtype).eps ** 0.4 * abs(y).max()  # far above rounding
            for x, y in pairs
            if y.dtype.kind == "f" and y.size
        )

    whole = tensors_in(layout.example)
    if differ(tensors_in(model(*batch[:-1])), whole):
        return None
    return differ(layout.joined(parts, [_FIRST_PART, TRIAL_ROWS - _FIRST_PART]), whole)
