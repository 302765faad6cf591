"""Reductions that need care at zero or at infinity."""

import math

from nbtensor.graph.op import OUT, Builder, Value
from nbtensor.ops.functions import exp, log, sqrt
from nbtensor.ops.logic import isfinite, where
from nbtensor.ops.movement import reshape
from nbtensor.ops.reductions import Axes, Reduction, Selection, max_, sum_, unreduced
from nbtensor.ops.trigonometry import over_length


class LogSumExp(Selection):
    """log(sum(exp(x))), without overflow."""

    floating = True
    reads = ((0, OUT),)

    def define(self, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        top = max_(x, axes=axes, keepdims=True)
        usable = isfinite(top)  # otherwise it is the answer itself, and inf - inf would be NaN
        shifted = where(usable, x - where(usable, top, 0), 0)
        out = top + log(sum_(exp(shifted), axes=axes, keepdims=True))
        return reshape(out, shape=self.infer(x, axes=axes, keepdims=keepdims).shape)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        out = where(out == -math.inf, 0, out)  # a line that is all masked out gets no gradient
        weights = exp(x - unreduced(out, x, axes))
        total = sum_(weights, axes=axes, keepdims=True)  # 1, but for the rounding of a large `out`
        return weights * over_length(unreduced(g, x, axes), total)

    def onnx(self, builder: Builder, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return self.define(x, axes=axes, keepdims=keepdims)  # ONNX's own may overflow


class Norm(Reduction):
    """The Euclidean length. Its gradient at zero is 0."""

    floating = True
    reads = ((0, OUT),)

    def define(self, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return sqrt(sum_(x * x, axes=axes, keepdims=keepdims))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return x * unreduced(over_length(g, out), x, axes)


logsumexp = LogSumExp("logsumexp")
norm = Norm("norm", onnx="ReduceL2")
