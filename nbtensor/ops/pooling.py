"""Pooling: one value for each stop of a sliding window, channel by channel.

All ops here take the settings `kernel`, `stride`, `padding` and `dilation`.
"""

import math
from typing import Any

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import bool_
from nbtensor.graph.op import OUT, Kind, Op, Spec, Value
from nbtensor.graph.sizes import Shape
from nbtensor.ops.activations import masked
from nbtensor.ops.movement import broadcast_to
from nbtensor.ops.windows import Window


def _unfolded(xp: ArrayModule, x: Array, window: Window, fill: float) -> Array:
    planes = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:], 1)
    view = window.view(xp, window.padded(xp, planes, fill))[..., 0]
    places = view.transpose(1, 2, 0, 3, 4).copy()
    return places.reshape(math.prod(window.kernel), *x.shape[:-2], *view.shape[3:])


class Pooling(Op):
    """(..., height, width) -> (..., *stops)"""

    kind = Kind.CONVOLUTION
    floating = True

    def infer(self, x: Spec, **window: Any) -> Spec:
        return Spec((*x.shape[:-2], *Window(**window).checked_stops(self, x.shape[-2:])), x.dtype)


class Unfold(Pooling):
    """What each place in the window sees: (..., height, width) -> (places, ..., *stops)."""

    def infer(self, x: Spec, **window: Any) -> Spec:
        return Spec((math.prod(window["kernel"]), *super().infer(x, **window).shape), x.dtype)

    def compute(self, xp: ArrayModule, x: Array, **window: Any) -> Array:
        return _unfolded(xp, x, Window(**window), 0)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, **window: Any) -> Value:
        return fold(g, size=x.shape[-2:], **window)


class Fold(Op):
    """`unfold` backwards: each value is added where it came from, in an image of `size`."""

    kind = Kind.CONVOLUTION

    def infer(self, places: Spec, *, size: Shape, **window: Any) -> Spec:
        return Spec((*places.shape[1:-2], *size), places.dtype)

    def compute(self, xp: ArrayModule, places: Array, *, size: Shape, **settings: Any) -> Array:
        window, leading = Window(**settings), places.shape[1:-2]
        canvas = window.canvas(xp, (math.prod(leading), *size, 1), places.dtype)
        values = places.reshape(*window.kernel, math.prod(leading), *places.shape[-2:], 1)
        window.add(window.view(xp, canvas), values.transpose(2, 0, 1, 3, 4, 5))
        return xp.ascontiguousarray(window.inside(canvas)).reshape(*leading, *size)

    def vjp(
        self, wrt: int, g: Value, out: Value, places: Value, *, size: Shape, **window: Any
    ) -> Value:
        return unfold(g, **window)


class AveragePool(Pooling):
    """The mean of each window. Padding counts as zeros."""

    def compute(self, xp: ArrayModule, x: Array, **window: Any) -> Array:
        return _unfolded(xp, x, Window(**window), 0).mean(0)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, **window: Any) -> Value:
        places = math.prod(window["kernel"])
        return fold(broadcast_to(g / places, shape=(places, *g.shape)), size=x.shape[-2:], **window)


class MaxPool(Pooling):
    """The largest element of each window. NaN wins, and the first of equals takes the gradient."""

    reads = ((0, OUT),)

    def compute(self, xp: ArrayModule, x: Array, **window: Any) -> Array:
        return _unfolded(xp, x, Window(**window), -math.inf).max(0)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, **window: Any) -> Value:
        return fold(masked(max_pool2d_winners(x, out, **window), g), size=x.shape[-2:], **window)


class Winners(Op):
    """Which place in each window gave `max_pool2d` its result: (places, ..., *stops)."""

    kind = Kind.CONVOLUTION

    def infer(self, x: Spec, largest: Spec, **window: Any) -> Spec:
        return Spec((math.prod(window["kernel"]), *largest.shape), bool_)

    def compute(self, xp: ArrayModule, x: Array, largest: Array, **window: Any) -> Array:
        places = _unfolded(xp, x, Window(**window), -math.inf)
        # Earlier places rank higher. This is many times faster than argmax along a short axis.
        count = places.shape[0]
        ranks = xp.arange(count, 0, -1).astype(np.min_scalar_type(count))
        ranks = ((places == largest) | xp.isnan(places)) * ranks.reshape(-1, *[1] * largest.ndim)
        return ranks == ranks.max(0)


unfold = Unfold("unfold")
fold = Fold("fold")
avg_pool2d = AveragePool("avg_pool2d")
max_pool2d = MaxPool("max_pool2d")
max_pool2d_winners = Winners("max_pool2d_winners")
