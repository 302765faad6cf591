"""Reading and writing a part of an array that a key picks out.

A `key` is a tuple of ints, slices and None, one int or slice for each axis.
"""

from dataclasses import dataclass
from typing import Any

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import int64
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.sizes import Size, Symbol, is_negative
from nbtensor.ops.batching import all_mapped
from nbtensor.ops.indexing import onnx_scatter, out_of_range
from nbtensor.ops.movement import View
from nbtensor.ops.sources import positions

Key = tuple[Any, ...]


# These two gradients differ from zero, or from `g`, in a small part only. They are described and
# not computed, so that the backward pass can work in place and a loop over rows stays linear.
@dataclass(frozen=True)
class OnlyAt:
    """A gradient that is `g` at `key` and zero elsewhere."""

    g: Value
    key: Key


@dataclass(frozen=True)
class ExceptAt:
    """A gradient that is zero at `key` and `g` elsewhere."""

    g: Value
    key: Key


def _length(part: slice, size: Size) -> Size:
    if not any(isinstance(n, Symbol) for n in (size, part.start, part.stop)):
        return len(range(*part.indices(size)))
    step = part.step or 1
    if step < 0 and (part.start is not None or part.stop is not None):
        raise ShapeError(f"An axis of symbolic size {size} can be reversed only as a whole.")
    # Bounds are taken to lie inside the axis; binding the symbols checks that they do.
    start, stop = (
        size + n if is_negative(n) else n
        for n in (0 if part.start is None else part.start, size if part.stop is None else part.stop)
    )
    length: Size = (stop - start + abs(step) - 1) // abs(step)
    return length


def _bounds(part: slice, size: Size) -> tuple[Size, Size, int]:
    """The start, stop and step of a slice as ONNX takes them: a far number stands for None."""
    if _length(part, size) == 0:
        return 0, 0, 1
    step = part.step or 1
    first, last = (0, 2**63 - 1) if step > 0 else (-1, -(2**63))
    return (
        first if part.start is None else part.start,
        last if part.stop is None else part.stop,
        step,
    )


class Index(View):
    """x[key]"""

    def infer(self, x: Spec, *, key: Key) -> Spec:
        shape: list[Size] = []
        axes = enumerate(x.shape)
        for part in key:
            if part is None:
                shape.append(1)
                continue
            axis, size = next(axes)
            if isinstance(part, slice):
                shape.append(_length(part, size))
            elif isinstance(part, int) and isinstance(size, int) and not -size <= part < size:
                raise out_of_range(part, axis, size)
        return Spec(tuple(shape), x.dtype)

    def compute(self, xp: ArrayModule, x: Array, *, key: Key) -> Array:
        return x[(*key, ...)]  # the ellipsis makes even one element a view

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, key: Key) -> Value:
        return OnlyAt(g, key)

    def put_back(self, x: Value, seen: Value, *, key: Key) -> Value:
        return put(x, seen, key=key)

    def batch(self, mapped: Mapped, x: Value, *, key: Key) -> Value:
        return index(x, key=(slice(None), *key))

    def onnx(self, builder: Builder, x: Value, *, key: Key) -> Value:
        parts = [part for part in key if part is not None]
        if parts and parts[0] == -1 and (last := builder.last_step(x)) is not None:
            first = key.index(-1)
            return index(last, key=key[:first] + key[first + 1 :])
        slices = tuple(part if isinstance(part, slice) else slice(None) for part in parts)
        cuts = [
            (*_bounds(part, x.shape[axis]), axis)
            for axis, part in enumerate(slices)
            if part != slice(None)
        ]
        if cuts:
            starts, stops, steps, axes = zip(*cuts, strict=True)
            whole, like = x.shape, self.infer(x, key=slices)
            x = builder.Slice(x, starts, stops, axes, steps, like=like)
            if any(isinstance(whole[i], Symbol) and isinstance(like.shape[i], int) for i in axes):
                # Slice would shorten x[:3] to fit, while all that follows counts on three rows.
                x = builder.Reshape(x, like.shape, allowzero=1)
        for axis, part in reversed(list(enumerate(parts))):
            if not isinstance(part, slice):
                like = Spec(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)
                x = builder.Gather(x, builder.constant(part, (), int64), axis=axis, like=like)
        kept = [part for part in key if part is None or isinstance(part, slice)]
        new = tuple(axis for axis, part in enumerate(kept) if part is None)
        return builder.Unsqueeze(x, new) if new else x


class Put(Op):
    """x with x[key] replaced by `value`, which has that shape."""

    kind = Kind.MOVEMENT

    def infer(self, x: Spec, value: Spec, *, key: Key) -> Spec:
        return Spec(x.shape, x.dtype)

    def compute(self, xp: ArrayModule, x: Array, value: Array, *, key: Key) -> Array:
        out = xp.array(x, order="C")
        out[key] = value
        return out

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, value: Value, *, key: Key) -> Value:
        return ExceptAt(g, key) if wrt == 0 else index(g, key=key).copy()

    def batch(self, mapped: Mapped, *inputs: Value, key: Key) -> Value:
        return put(*all_mapped(mapped, inputs), key=(slice(None), *key))

    def onnx(self, builder: Builder, x: Value, value: Value, *, key: Key) -> Value:
        places = index(positions(x, shape=x.shape), key=key)
        return onnx_scatter(builder, x, value, places, x.ndim)


index = Index("index")
put = Put("put")
