"""Following one axis of a value through the operations. Sizes cannot tell, as two may be equal."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbtensor.display.explorer.items import Item
from nbtensor.graph.op import Kind

# The names are of our ops, and of those of PyTorch's calls that we have no op for.
RECURRENCES = ("rnn", "gru", "lstm")
ATTENTIONS = ("scaled_dot_product_attention", "multi_head_attention", "attention_weights")
_ALONG = ("softmax", "log_softmax")


class Place(NamedTuple):
    """A reshape may fold it into a longer axis, in which it then moves `stride` at a time."""

    axis: int
    size: int
    stride: int = 1


@dataclass
class Trail:
    places: dict[Item, Place]  # in each value that still has the axis
    mixing: list[Item] = field(default_factory=list)  # each combines entries from along it
    is_turned: bool = False  # it is reversed somewhere

    def whole_axis(self, item: Item) -> int | None:
        """The axis of `item` that is this one and nothing else."""
        place = self.places.get(item)
        return place.axis if place and item.shape[place.axis] == place.size else None


def follow(items: Iterable[Item], starts: Mapping[Item, int]) -> Trail:
    """From the given axis of each of `starts`."""
    trail = Trail({x: Place(axis, x.shape[axis]) for x, axis in starts.items()})
    places = trail.places
    several: dict[Item, tuple[int, Item]] = {}  # the operand by which it went into such an op
    for item in items:
        call, operands = item, [(n, x) for n, x in enumerate(item.inputs) if x in places]
        if any(_mixes(item, n, x, places[x]) for n, x in operands):
            trail.mixing.append(item)
        if item.several and operands:
            several[item] = operands[0]
            continue
        if item.inputs and item.inputs[0] in several:  # one of its results
            call, operands = item.inputs[0], [several[item.inputs[0]]]
        for position, source in operands if item not in starts else ():
            place = places[source]
            if call.op == "index" and isinstance(part := _part(call, place.axis), slice):
                trail.is_turned |= (part.step or 1) < 0
            if found := _moved(call, item, position, source, place):
                places[item] = found
                break
    return trail


def _moved(call: Item, result: Item, position: int, source: Item, place: Place) -> Place | None:
    if call.op == "reshape":
        return _reshaped(place, source.shape, result.shape)
    axis = _axis_after(call, result, position, source, place.axis)
    if axis is None or not 0 <= axis < len(result.shape):
        return None
    return place._replace(axis=axis) if result.shape[axis] == source.shape[place.axis] else None


def _reshaped(place: Place, old: tuple[int, ...], new: tuple[int, ...]) -> Place | None:
    """The elements keep their order, so the axis keeps its step among them."""
    step, found = place.stride * math.prod(old[place.axis + 1 :]), []
    for axis, length in enumerate(new):
        stride, rest = divmod(step, math.prod(new[axis + 1 :]) or 1)
        if stride and not rest and length % (stride * place.size or 1) == 0:
            found.append(Place(axis, place.size, stride))
    # There are several only if its size is 1.
    return min(found, key=lambda one: new[one.axis] != one.size, default=None)


def _axis_after(call: Item, result: Item, position: int, source: Item, axis: int) -> int | None:
    op, attrs, rank = call.op, call.attrs, len(source.shape)
    from_right = axis + len(result.shape) - rank  # as in broadcasting
    if op == "transpose":
        return int(attrs["axes"].index(axis))
    if op == "index":
        return _after_index(call, axis)
    if op == "gather":
        return _after_gather(call, position, source, axis)
    if op == "embedding":
        return axis if position else None
    if op in ("matmul", "linear"):
        if _is_contracted(call, position, rank, axis):
            return None
        if op == "matmul" and len(call.inputs[1 - position].shape) == 1:  # a vector leaves no axis
            return min(axis, len(result.shape) - 1)
        return from_right
    if op.startswith("conv"):
        return axis if position == 0 and axis != 1 else None
    if op in RECURRENCES:
        return _after_recurrence(call, result, position, rank, axis)
    if op == "scan":
        is_row = 0 <= position - attrs["carries"] < attrs["scanned"]
        is_stacked = result.attrs.get("part", 0) >= attrs["carries"]
        return axis - is_row + is_stacked
    if op == "attention_weights":  # (batch, heads, queries, keys)
        steps = 0 if attrs.get("steps_first") else rank - 2
        return len(result.shape) - 2 + position if axis == steps else axis - (axis > steps)
    if op == "stack":
        return axis + (axis >= (attrs["axis"] or 0) % len(result.shape))
    if op == "put":
        return None if position else axis
    if "axes" in attrs:  # a reduction
        gone = sum(other < axis for other in attrs["axes"]) * (len(result.shape) < rank)
        return None if axis in attrs["axes"] else axis - gone
    if op in ("unfold", "broadcast_to") or (call.kind is Kind.ELEMENTWISE and op != "batch_norm"):
        return from_right
    length = source.shape[axis]
    if result.shape[axis : axis + 1] == (length,):  # as in a norm, a pooling or a loss
        return axis
    is_unique = source.shape.count(length) == result.shape.count(length) == 1
    return result.shape.index(length) if is_unique and len(result.shape) != rank else None


def _part(index: Item, axis: int) -> object:
    return [part for part in index.attrs["key"] if part is not None][axis]


def _after_index(index: Item, axis: int) -> int | None:
    key, part = index.attrs["key"], _part(index, axis)
    if not isinstance(part, slice) or (part.step or 1) < 0:
        return None
    at = [i for i, each in enumerate(key) if each is not None][axis]
    return sum(each is None or isinstance(each, slice) for each in key[:at])


def _after_gather(gather: Item, position: int, source: Item, axis: int) -> int | None:
    table, *indices = gather.inputs
    picked = len(gather.shape) - len(table.shape) + len(indices)  # the axes of the indices
    if position:
        return axis + picked - len(source.shape)
    if axis >= len(indices):
        return axis + picked - len(indices)
    index = indices[axis]  # in x[arange(n), last], row i stays row i
    rows = index.value.array if index.value and index.size == source.shape[axis] else None
    if rows is None or not np.array_equal(rows.reshape(-1), np.arange(index.size)):
        return None
    return int(np.argmax(index.shape or 0)) + picked - len(index.shape)


def _after_recurrence(call: Item, result: Item, position: int, rank: int, axis: int) -> int | None:
    """The first result has every step, and the others are last states."""
    if position or axis == rank - 1:
        return None
    if result.attrs.get("part", 0) == 0 or (call.steps and len(result.shape) == rank):
        return axis
    return None if axis == _steps_axis(call, rank) else len(result.shape) - 2


def _steps_axis(recurrence: Item, rank: int) -> int:
    return 0 if recurrence.attrs.get("steps_first", True) or rank < 3 else 1


def _is_contracted(product: Item, position: int, rank: int, axis: int) -> bool:
    return axis == max(rank - 1 - (product.op == "matmul" and position == 1), 0)


def _mixes(item: Item, position: int, source: Item, place: Place) -> bool:
    """A mean does not count: a batch norm takes one over the samples."""
    op, attrs, rank, axis = item.op, item.attrs, len(source.shape), place.axis
    if op in RECURRENCES:
        return position == 0 and axis in (_steps_axis(item, rank), rank - 1)
    if op == "scan":
        return axis == 0 and 0 <= position - attrs["carries"] < attrs["scanned"]
    if place.size == 1:
        return False
    if op in ("matmul", "linear"):
        return _is_contracted(item, position, rank, axis)
    if op in ATTENTIONS:
        return position < 3 and (axis != 1 if attrs.get("steps_first") else axis >= rank - 2)
    if op in _ALONG:
        return axis == (attrs["axis"] or 0) % rank
    return axis > 0 and position == 0 and op.startswith("conv")
