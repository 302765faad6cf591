"""Gradient descent and its near relatives. Unlike PyTorch's, a velocity includes the rate."""

import math
from typing import Any

from nbtensor.arrays.random import normal
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Array
from nbtensor.graph.op import Value
from nbtensor.mx.optimizer.base import Next, Now, Rule, norm, register
from nbtensor.ops.functions import sign
from nbtensor.ops.logic import where


class _WithMomentum(Rule):
    _parts = 1

    def __init__(self, momentum: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum

    def create_state(self, index: Any, weight: Any) -> Any:
        return super().create_state(index, weight) if self.momentum else None

    def _descend(self, w: Value, step: Value, state: Any, momentum: float) -> Next:
        if not state:
            return w - step, ()
        velocity = float(momentum) * state[0] - step
        return w + velocity, (velocity,)


@register
class SGD(_WithMomentum):
    """velocity = momentum * velocity - lr * (grad + wd * weight); weight += velocity"""

    def __init__(self, momentum: float = 0.0, lazy_update: bool = True, **kwargs: Any) -> None:
        super().__init__(momentum, **kwargs)

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        return self._descend(w, now.lr * (self._clipped(g) + now.wd * w), state, self.momentum)

    def _in_place(self, w: Array, g: Array, state: Any, now: Now) -> bool:
        if self.clip_gradient:
            return False
        step = g * (now.lr * float(self.rescale_grad))
        if now.wd:
            step += (now.lr * now.wd) * w
        if state:
            velocity = state[0]
            velocity *= float(self.momentum)
            velocity -= step
            w += velocity
        else:
            w -= step
        return True


@register
class NAG(_WithMomentum):
    """`SGD` with Nesterov's momentum."""

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        g, momentum = self._clipped(g), float(self.momentum)
        step = now.lr * (g + now.wd * w)
        if not state:
            return w - step, ()
        w = w + momentum * (momentum * state[0] - step) - step
        # MXNet works in place, so the velocity's decay sees the weight that has just moved.
        return w, (momentum * state[0] - now.lr * (g + now.wd * w),)


@register
class Signum(_WithMomentum):
    """Steps by the sign of the running mean of the gradient. `wd_lh` decays outside that sign."""

    def __init__(
        self, learning_rate: float = 0.01, momentum: float = 0.9, wd_lh: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(momentum, learning_rate=learning_rate, **kwargs)
        self.wd_lh = wd_lh

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        if not state:
            return (1 - now.lr * now.wd) * w - now.lr * sign(g), ()
        mean = self.momentum * state[0] - (1 - self.momentum) * (self._clipped(g) + now.wd * w)
        return (1 - now.lr * self.wd_lh) * w + now.lr * sign(mean), (mean,)


@register
class LARS(_WithMomentum):
    """`SGD` whose rate, for each layer, is scaled by eta * |weight| / |gradient|.

    With `momentum_correction`, the velocity follows a change of the rate.
    """

    def __init__(
        self,
        momentum: float = 0.0,
        lazy_update: bool = True,
        eta: float = 0.001,
        eps: float = 0,
        momentum_correction: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(momentum, **kwargs)
        self.eta, self.eps, self.momentum_correction = eta, eps, momentum_correction
        self.last_lr = self.cur_lr = 0.0
        self._seen_update = -1

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        if self._seen_update != self.num_update:
            self._seen_update = self.num_update
            self.last_lr, self.cur_lr = self.cur_lr, self.learning_rate
        change = self.cur_lr / self.last_lr if self.momentum_correction and self.last_lr else 1
        step = now.lr * (self._clipped(g) + now.wd * w)
        if not now.name.endswith(("bias", "gamma", "beta")):
            size, slope = norm(w), norm(g)
            scaled = (size > 0) & (slope > 0)
            below = where(scaled, slope + now.wd * size + self.eps, 1)
            step = step * where(scaled, self.eta * size / below, 1)
        return self._descend(w, step, state, self.momentum * change)


@register
class DCASGD(_WithMomentum):
    """`SGD` that makes up for a late gradient, by `lamda` times its square times the last move."""

    def __init__(self, momentum: float = 0.0, lamda: float = 0.04, **kwargs: Any) -> None:
        super().__init__(momentum, **kwargs)
        self.lamda = lamda

    def create_state(self, index: Any, weight: Any) -> Any:
        velocity = Rule.create_state(self, index, weight)
        return velocity, weight.astype(velocity.dtype)

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        g = self._clipped(g)
        step = now.lr * (g + now.wd * w + self.lamda * g * g * (w - state[1]))
        moved, (velocity,) = self._descend(w, step, state, self.momentum)
        return moved, (velocity, w.copy())


@register
class SGLD(Rule):
    """Half a step of gradient descent, plus normal noise of variance `lr`."""

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        is_tensor = isinstance(w, Tensor)
        noise = normal(
            0, math.sqrt(now.lr), w.shape, w.dtype, device=w.device if is_tensor else CPU
        )
        step = now.lr / 2 * (self._clipped(g) + now.wd * w)
        return w - step + (noise if is_tensor else noise._data), ()
