"""Reductions that need care at zero, at infinity, or far from zero."""

import math
from typing import ClassVar

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.op import OUT, Builder, Value
from nbtensor.ops.functions import exp, log, over_length, sqrt
from nbtensor.ops.logic import isfinite, where
from nbtensor.ops.movement import reshape
from nbtensor.ops.reductions import Axes, Reduction, Selection, max_, mean, sum_, unreduced

_TINY_SPREAD = 3e-3  # of the mean, which may itself be off by 6e-6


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


class SquaredDeviations(Reduction):
    """The total of the squared distances from the mean."""

    floating = True
    takes = "buif"
    reads: ClassVar[tuple[tuple[int, ...], ...]] = ((0,),)

    def compute(self, xp: ArrayModule, x: Array, *, axes: Axes, keepdims: bool) -> Array:
        if xp is np:
            centre = mean.compute(np, x, axes=axes, keepdims=True)
            squares = x - centre
            squares *= squares
            total = sum_.compute(np, squares, axes=axes, keepdims=True)
            # Unless the spread is tiny beside the mean, the rounding of the mean does not show.
            count = x.size // (total.size or 1)
            if not (abs(centre) * (_TINY_SPREAD * math.sqrt(count)) > np.sqrt(total)).any():
                return total if keepdims else total.squeeze(axes)
        return self.define(x, axes=axes, keepdims=keepdims)

    def define(self, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        deviations = _centred(_centred(x, axes), axes)  # again, as the first mean was rounded
        return sum_(deviations * deviations, axes=axes, keepdims=keepdims)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return _centred(_centred(x, axes) * (2 * unreduced(g, x, axes)), axes)


class NormOfDeviations(SquaredDeviations):
    """The square root of `squared_deviations`. Where that is 0, so is the gradient."""

    reads = ((0, OUT),)

    def compute(self, xp: ArrayModule, x: Array, *, axes: Axes, keepdims: bool) -> Array:
        return xp.sqrt(squared_deviations.compute(xp, x, axes=axes, keepdims=keepdims))

    def define(self, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return sqrt(super().define(x, axes=axes, keepdims=keepdims))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axes: Axes, keepdims: bool) -> Value:
        return super().vjp(wrt, over_length(g, 2 * out), out, x, axes=axes, keepdims=keepdims)


def _centred(x: Value, axes: Axes) -> Value:
    return x - mean(x, axes=axes, keepdims=True)


squared_deviations = SquaredDeviations("squared_deviations")
norm_of_deviations = NormOfDeviations("norm_of_deviations")
logsumexp = LogSumExp("logsumexp")
norm = Norm("norm", onnx="ReduceL2")
