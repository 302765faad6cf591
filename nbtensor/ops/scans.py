"""Running totals and products along the last axis.

The gradients of products never divide, so they are right at zeros too, to any order.
"""

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import int64
from nbtensor.graph.op import OUT, Builder, Kind, Op, Spec, Value
from nbtensor.ops.logic import where
from nbtensor.ops.movement import concat, transpose
from nbtensor.ops.sources import positions
from nbtensor.ops.summation import running_sums


def _delayed(x: Value, steps: int, fill: float) -> Value:
    """`x` moved `steps` places along its last axis, with `fill` in the places left empty."""
    turned = concat(x[..., -steps:], x[..., :-steps], axis=x.ndim - 1)
    return where(positions(x, shape=x.shape[-1:]) < steps, fill, turned)


class Scan(Op):
    kind = Kind.REDUCTION

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)


class Cumsum(Scan):
    """Each element plus all before it."""

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return running_sums(xp, x)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return cumsum(g[..., ::-1])[..., ::-1]

    def onnx(self, builder: Builder, x: Value) -> Value:
        return builder.CumSum(x, int64.type(-1))


class Cumprod(Scan):
    """Each element times all before it."""

    reads = ((0, OUT),)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return xp.cumprod(x, axis=-1, dtype=x.dtype)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        # From the end backwards, total[i] = g[i] + x[i + 1] * total[i + 1]. Each round below
        # doubles the number of terms that every total holds.
        total, factor, reach = g[..., ::-1], _delayed(x[..., ::-1], 1, 0), 1
        while reach < x.shape[-1]:
            total = total + factor * _delayed(total, reach, 0)
            factor, reach = factor * _delayed(factor, reach, 0), 2 * reach
        return _delayed(out, 1, 1) * total[..., ::-1]

    def onnx(self, builder: Builder, x: Value) -> Value:
        steps = transpose(x, axes=(x.ndim - 1, *range(x.ndim - 1)))
        ones, zeros = (
            builder.constant(1, x.shape[:-1], x.dtype),
            builder.constant(0, x.shape[-1:], x.dtype),
        )
        return transpose(builder.running(ones, steps, zeros), axes=(*range(1, x.ndim), 0))


class Prod(Op):
    """The product along the last axis."""

    kind = Kind.REDUCTION
    reads = ((0,),)

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape[:-1], x.dtype)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return xp.prod(x, axis=-1, dtype=x.dtype)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        before = cumprod(_delayed(x, 1, 1))
        after = cumprod(_delayed(x[..., ::-1], 1, 1))[..., ::-1]
        return g[..., None] * before * after

    def onnx(self, builder: Builder, x: Value) -> Value:
        return builder.ReduceProd(x, (x.ndim - 1,), keepdims=0)


cumsum = Cumsum("cumsum")
cumprod = Cumprod("cumprod")
prod = Prod("prod")
