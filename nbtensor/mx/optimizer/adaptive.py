"""Optimizers that give each element a rate of its own. The formulas are MXNet's, not PyTorch's."""

import math
from typing import Any

import numpy as np

from nbtensor.graph.devices import Array
from nbtensor.graph.op import Value
from nbtensor.mx.optimizer.base import Next, Now, Rule, held_within, norm, register
from nbtensor.ops.arithmetic import maximum, minimum
from nbtensor.ops.functions import absolute, sign, sqrt
from nbtensor.ops.logic import where


def _blend(old: Value, new: Value, keep: float) -> Value:
    return keep * old + (1 - keep) * new


class _TwoMoments(Rule):
    _parts = 2

    def __init__(
        self,
        learning_rate: float | None = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta1, self.beta2, self.epsilon = float(beta1), float(beta2), float(epsilon)

    def _moments(self, g: Value, state: Any) -> tuple[Value, Value]:
        return _blend(state[0], g, self.beta1), _blend(state[1], g * g, self.beta2)


@register
class Adam(_TwoMoments):
    """Steps by mean / (sqrt(mean square) + epsilon), and only then corrects for the zero start."""

    def __init__(self, *args: Any, lazy_update: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def _rate(self, now: Now) -> float:
        return now.lr * math.sqrt(1 - self.beta2**now.t) / (1 - self.beta1**now.t)

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        mean, square = self._moments(self._clipped(g + now.wd * w), state)
        return w - self._rate(now) * mean / (sqrt(square) + self.epsilon), (mean, square)

    def _in_place(self, w: Array, g: Array, state: Any, now: Now) -> bool:
        if self.clip_gradient or not w.ndim:
            return False
        mean, square = state
        g = g * float(self.rescale_grad)
        if now.wd:
            g += now.wd * w
        mean *= self.beta1
        mean += (1 - self.beta1) * g
        g *= g
        g *= 1 - self.beta2
        square *= self.beta2
        square += g
        np.sqrt(square, out=g)
        g += self.epsilon
        np.divide(mean, g, out=g)
        g *= self._rate(now)
        w -= g
        return True


@register
class Adamax(_TwoMoments):
    """`Adam` with a running maximum in place of the root mean square."""

    def __init__(
        self, learning_rate: float = 0.002, beta1: float = 0.9, beta2: float = 0.999, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, 0, **kwargs)

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        g = self._clipped(g + now.wd * w)
        mean, peak = _blend(state[0], g, self.beta1), maximum(self.beta2 * state[1], absolute(g))
        rate = now.lr / (1 - self.beta1**now.t)
        return w - rate * mean / where(peak > 0, peak, 1), (mean, peak)


@register
class Nadam(_TwoMoments):
    """`Adam` with Nesterov's momentum, which warms up at the pace `schedule_decay`."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        schedule_decay: float = 0.004,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, **kwargs)
        self.schedule_decay, self.m_schedule = schedule_decay, 1.0

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        g = self._clipped(g + now.wd * w)
        mean, square = self._moments(g, state)
        this, coming = (
            self.beta1 * (1 - 0.96 ** (t * self.schedule_decay) / 2) for t in (now.t, now.t + 1)
        )
        self.m_schedule *= this  # as in MXNet, all parameters share this product
        ahead = (1 - this) / (1 - self.m_schedule) * g
        ahead = ahead + coming / (1 - self.m_schedule * coming) * mean
        root = sqrt(square / (1 - self.beta2**now.t))
        return w - now.lr * ahead / (root + self.epsilon), (mean, square)


@register
class LAMB(_TwoMoments):
    """Adam's direction, scaled for each layer to the weight's norm, which the bounds can hold."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        bias_correction: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, **kwargs)
        self.lower_bound, self.upper_bound = lower_bound, upper_bound
        self.bias_correction = bias_correction

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        mean, square = moments = self._moments(self._clipped(g), state)
        if self.bias_correction:
            mean, square = mean / (1 - self.beta1**now.t), square / (1 - self.beta2**now.t)
        direction = mean / (sqrt(square) + self.epsilon) + now.wd * w
        size, length = norm(w), norm(direction)
        size = maximum(size, self.lower_bound) if self.lower_bound else size
        size = minimum(size, self.upper_bound) if self.upper_bound else size
        scaled = (size > 0) & (length > 0)
        return w - now.lr * where(scaled, size, 1) / where(scaled, length, 1) * direction, moments


@register
class FTML(_TwoMoments):
    """Follow the moving leader."""

    _parts = 3

    def __init__(
        self, beta1: float = 0.6, beta2: float = 0.999, epsilon: float = 1e-8, **kwargs: Any
    ) -> None:
        super().__init__(kwargs.pop("learning_rate", None), beta1, beta2, epsilon, **kwargs)

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        old_stiffness, square, pull = state
        g = self._clipped(g + now.wd * w)
        square = _blend(square, g * g, self.beta2)
        root = sqrt(square / (1 - self.beta2**now.t)) + self.epsilon
        stiffness = (1 - self.beta1**now.t) / now.lr * root
        pull = _blend(pull, g, self.beta1) - (stiffness - self.beta1 * old_stiffness) * w
        return -pull / stiffness, (stiffness, square, pull)


@register
class AdaGrad(Rule):
    """Divides by sqrt(sum of squared gradients + eps). The decay is not divided."""

    _parts = 1

    def __init__(self, eps: float = 1e-7, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.float_stable_eps = eps

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        g = self._clipped(g)
        total = state[0] + g * g
        return w - now.lr * (g / sqrt(total + self.float_stable_eps) + now.wd * w), (total,)


@register
class RMSProp(Rule):
    """Divides by sqrt(mean square + epsilon), where the mean keeps `gamma1` of its past.

    If `centered`, it takes the variance instead, with the momentum `gamma2`. `clip_weights` holds
    the weights within ± that.
    """

    def __init__(
        self,
        learning_rate: float = 0.001,
        gamma1: float = 0.9,
        gamma2: float = 0.9,
        epsilon: float = 1e-8,
        centered: bool = False,
        clip_weights: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.gamma1, self.gamma2, self.epsilon = gamma1, gamma2, epsilon
        self.centered, self.clip_weights = centered, clip_weights
        self._parts = 3 if centered else 1

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        g = self._clipped(g + now.wd * w)
        square = _blend(state[0], g * g, self.gamma1)
        if self.centered:
            mean = _blend(state[1], g, self.gamma1)
            variance = maximum(square - mean * mean, 0)  # rounding can take it below
            move = self.gamma2 * state[2] - now.lr * g / sqrt(variance + self.epsilon)
            state = square, mean, move
        else:
            move, state = -now.lr * g / sqrt(square + self.epsilon), (square,)
        return held_within(w + move, self.clip_weights), state


@register
class AdaDelta(Rule):
    """Scales the gradient by the size of past steps over that of past gradients. It has no rate."""

    _parts = 2

    def __init__(self, rho: float = 0.9, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rho, self.epsilon = rho, epsilon

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        g = self._clipped(g)
        square = _blend(state[0], g * g, self.rho)
        step = g * sqrt((state[1] + self.epsilon) / (square + self.epsilon))
        return w - step - now.wd * w, (square, _blend(state[1], step * step, self.rho))


@register
class Ftrl(Rule):
    """Follow the regularised leader. The L1 strength `lamda1` makes small weights exactly zero."""

    _parts = 2

    def __init__(
        self, lamda1: float = 0.01, learning_rate: float = 0.1, beta: float = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.lamda1, self.lr, self.beta = lamda1, learning_rate, beta

    def _next(self, w: Value, g: Value, state: Any, now: Now) -> Next:
        g = self._clipped(g)
        total = state[1] + g * g
        pull = state[0] + g - (sqrt(total) - sqrt(state[1])) * w / now.lr
        shrunk = sign(pull) * maximum(absolute(pull) - self.lamda1, 0)
        return -shrunk / ((self.beta + sqrt(total)) / now.lr + now.wd), (pull, total)
