"""Ops that rearrange elements and compute nothing."""

import math
from itertools import accumulate
from typing import Any

from nbtensor.graph.devices import Array, ArrayModule, Device, move
from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.graph.op import Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.shapes import broadcast
from nbtensor.graph.sizes import Shape, Symbol, may_be_equal


class View(Op):
    """Another way to look at the same memory."""

    kind = Kind.MOVEMENT
    is_view = True
    checks_itself = True

    def put_back(self, *args: Any, **attrs: Any) -> Value:
        """(x, seen) -> what `x` becomes when this view of it is overwritten with `seen`."""
        raise NotImplementedError


class Reshape(View):
    """The same elements in the same order, under another shape."""

    def infer(self, x: Spec, *, shape: Shape) -> Spec:
        if not may_be_equal(math.prod(shape), math.prod(x.shape)):  # binding checks again
            raise ShapeError(
                f"reshape: shape {x.shape} holds {math.prod(x.shape)} elements but {shape} holds "
                f"{math.prod(shape)}. Write -1 for one size to have it worked out.",
                mismatch=ShapeMismatch("reshape", "reshape", (x.shape, shape)),
            )
        return Spec(shape, x.dtype)

    def compute(self, xp: ArrayModule, x: Array, *, shape: Shape) -> Array:
        return x.reshape(shape)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, shape: Shape) -> Value:
        return reshape(g, shape=x.shape)

    def put_back(self, x: Value, seen: Value, *, shape: Shape) -> Value:
        return reshape(seen, shape=x.shape)

    def batch(self, mapped: Mapped, x: Value, *, shape: Shape) -> Value:
        return reshape(x, shape=(x.shape[0], *shape))

    def onnx(self, builder: Builder, x: Value, *, shape: Shape) -> Value:
        if shape == x.shape:
            return x
        free = tuple(-1 if isinstance(size, Symbol) else size for size in shape)
        if free.count(-1) <= 1 and 0 not in free:  # the runtime can work one size out
            return builder.Reshape(x, free)
        return builder.Reshape(x, shape, allowzero=1)


class Transpose(View):
    """The axes in another order."""

    def infer(self, x: Spec, *, axes: tuple[int, ...]) -> Spec:
        if sorted(axes) != list(range(len(x.shape))):
            raise ShapeError(
                f"transpose: {axes} does not order the axes of shape {x.shape}. "
                f"Name each of its {len(x.shape)} axes once, or swap two with x.swapaxes(a, b)."
            )
        return Spec(tuple(x.shape[axis] for axis in axes), x.dtype)

    def compute(self, xp: ArrayModule, x: Array, *, axes: tuple[int, ...]) -> Array:
        return x.transpose(axes)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axes: tuple[int, ...]) -> Value:
        return self.put_back(x, g, axes=axes)

    def put_back(self, x: Value, seen: Value, *, axes: tuple[int, ...]) -> Value:
        return transpose(seen, axes=tuple(map(axes.index, range(len(axes)))))

    def batch(self, mapped: Mapped, x: Value, *, axes: tuple[int, ...]) -> Value:
        return transpose(x, axes=(0, *(axis + 1 for axis in axes)))

    def onnx(self, builder: Builder, x: Value, *, axes: tuple[int, ...]) -> Value:
        return builder.Transpose(x, perm=axes) if x.ndim > 1 else x


class BroadcastTo(View):
    """The elements repeated along new axes, and along axes of size 1."""

    def infer(self, x: Spec, *, shape: Shape) -> Spec:
        if broadcast(self.name, x.shape, shape) != shape:
            raise ShapeError(
                f"broadcast_to: shape {x.shape} cannot stretch to {shape}. Only sizes of 1 grow, "
                "and new axes go on the left."
            )
        return Spec(shape, x.dtype)

    def compute(self, xp: ArrayModule, x: Array, *, shape: Shape) -> Array:
        return xp.broadcast_to(x, shape)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, shape: Shape) -> Value:
        return g

    def batch(self, mapped: Mapped, x: Value, *, shape: Shape) -> Value:
        count, *own = x.shape
        x = reshape(x, shape=(count, *[1] * (len(shape) - len(own)), *own))
        return broadcast_to(x, shape=(count, *shape))

    def onnx(self, builder: Builder, x: Value, *, shape: Shape) -> Value:
        return x if shape == x.shape else builder.Expand(x, shape)


class Concat(Op):
    """The inputs end to end along `axis`."""

    kind = Kind.MOVEMENT
    checks_itself = True

    def infer(self, *inputs: Spec, axis: int) -> Spec:
        first = inputs[0].shape
        for x in inputs:
            rest = (*x.shape[:axis], *x.shape[axis + 1 :])
            if len(x.shape) != len(first) or rest != (*first[:axis], *first[axis + 1 :]):
                raise ShapeError(
                    f"concat: shapes {first} and {x.shape} cannot be joined along axis {axis}. "
                    "They must agree along every other axis.",
                    mismatch=ShapeMismatch(
                        "concat", "concat", tuple(x.shape for x in inputs), axis
                    ),
                )
        length = sum(x.shape[axis] for x in inputs)
        return Spec((*first[:axis], length, *first[axis + 1 :]), inputs[0].dtype)

    def compute(self, xp: ArrayModule, *arrays: Array, axis: int) -> Array:
        return xp.concatenate(arrays, axis)

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        g, inputs, axis = known[0], known[2:], attrs["axis"]
        starts = [0, *accumulate(x.shape[axis] for x in inputs)]
        return [g[(*[slice(None)] * axis, slice(starts[wrt], starts[wrt + 1]))] for wrt in wrts]

    def batch(self, mapped: Mapped, *inputs: Value, axis: int) -> Value:
        count, pairs = inputs[mapped.index(True)].shape[0], zip(inputs, mapped, strict=True)
        parts = (
            x if has_rows else broadcast_to(x, shape=(count, *x.shape)) for x, has_rows in pairs
        )
        return concat(*parts, axis=axis + 1)


class ToDevice(Op):
    """A copy on `device` of a value that is on `source`."""

    kind = Kind.MOVEMENT

    def infer(self, x: Spec, *, source: Device, device: Device) -> Spec:
        return Spec(x.shape, x.dtype)

    def compute(self, xp: ArrayModule, x: Array, *, source: Device, device: Device) -> Array:
        return x.copy() if source is device else move(x, device)

    def vjp(
        self, wrt: int, g: Value, out: Value, x: Value, *, source: Device, device: Device
    ) -> Value:
        return to_device(g, source=device, device=source)

    def batch(self, mapped: Mapped, x: Value, *, source: Device, device: Device) -> Value:
        return to_device(x, source=source, device=device)

    def onnx(self, builder: Builder, x: Value, *, source: Device, device: Device) -> Value:
        return x  # the runtime places the ops


reshape = Reshape("reshape")
transpose = Transpose("transpose")
broadcast_to = BroadcastTo("broadcast_to")
concat = Concat("concat", onnx="Concat")
to_device = ToDevice("to_device")
