"""Lists of tensors. They exist only while importing, so their lengths must be known then."""

from typing import Any

from nbtensor.arrays.shaping import concat, stack
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import int64
from nbtensor.io.onnx.importing.folding import as_constant
from nbtensor.io.onnx.importing.rules import Maybe, Site, part, rounds, rule
from nbtensor.io.onnx.importing.shapes import pieces


@rule("SequenceConstruct", "SequenceEmpty")
def _construct(at: Site, *items: Tensor, dtype: int = 1) -> list[Tensor]:
    return list(items)


@rule("SequenceAt")
def _at(at: Site, items: list[Tensor], place: Tensor) -> Tensor:
    return items[at.number(place)]


@rule("SequenceInsert")
def _insert(at: Site, items: list[Tensor], item: Tensor, place: Maybe = None) -> list[Tensor]:
    cut = len(rounds(len(items), "items")) if place is None else at.number(place)
    return [*items[:cut], item, *items[cut:]]


@rule("SequenceErase")
def _erase(at: Site, items: list[Tensor], place: Maybe = None) -> list[Tensor]:
    left = items.copy()
    del left[-1 if place is None else at.number(place)]
    return left


@rule("SequenceLength")
def _length(at: Site, items: list[Tensor]) -> Tensor:
    return as_constant(len(items), int64)


@rule("ConcatFromSequence")
def _concat(at: Site, items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return stack(items, axis) if new_axis else concat(items, axis)


@rule("SplitToSequence")
def _split(
    at: Site, x: Tensor, split: Maybe = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = at.axis(axis, x)
    if split is not None and split.shape:
        return pieces(x, axis, at.sizes(split))
    each = 1 if split is None else at.number(split)
    starts = [i * each for i in rounds((x.shape[axis] + each - 1) // each, "parts")]
    keys: list[Any] = [slice(start, start + each) for start in starts]
    return [part(x, axis, key) for key in (starts if split is None and not keepdims else keys)]
