"""MXNet's optimizers. The formulas are its own, not PyTorch's: a velocity includes the rate."""

import math
from typing import Any

from nbtensor.arrays.random import normal
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU
from nbtensor.graph.op import Value
from nbtensor.mx.optimizer.base import Next, Rule, Update, clipped, register
from nbtensor.ops.arithmetic import maximum, minimum
from nbtensor.ops.functions import absolute, sign, sqrt
from nbtensor.ops.logic import where
from nbtensor.optim.updates import iadd, imul, isub

__all__ = [
    "DCASGD", "FTML", "LAMB", "LARS", "NAG", "SGD", "SGLD", "AdaDelta", "AdaGrad", "Adam", "Adamax",
    "Ftrl", "Nadam", "RMSProp", "Signum",
]  # fmt: skip


def _norm(x: Value) -> Value:
    return sqrt((x * x).sum())


# Gradient descent and its near relatives


class _WithMomentum(Rule):
    _parts = 1

    def __init__(self, momentum: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum

    def create_state(self, index: Any, weight: Any) -> Any:
        return super().create_state(index, weight) if self.momentum else None

    def _moved(self, w: Value, move: Value, state: Any, momentum: float) -> Next:
        if not state:
            return iadd(w, move), ()
        velocity = iadd(imul(state[0], float(momentum)), move)
        return iadd(w, velocity), (velocity,)


@register
class SGD(_WithMomentum):
    """velocity = momentum * velocity - lr * (grad + wd * weight); weight += velocity"""

    def __init__(self, momentum: float = 0.0, lazy_update: bool = True, **kwargs: Any) -> None:
        super().__init__(momentum, **kwargs)

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        if self.clip_gradient:
            move = self._gradient(g) * -now.lr
        else:  # one pass for both factors
            move = g * (-now.lr * float(self.rescale_grad))
        if now.wd:
            move = isub(move, (now.lr * now.wd) * w)
        return self._moved(w, move, state, self.momentum)


@register
class NAG(_WithMomentum):
    """`SGD` with Nesterov's momentum."""

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        g, momentum = self._gradient(g), float(self.momentum)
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

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        if not state:
            return (1 - now.lr * now.wd) * w - now.lr * sign(g * float(self.rescale_grad)), ()
        mean = self.momentum * state[0] - (1 - self.momentum) * (self._gradient(g) + now.wd * w)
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

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        if self._seen_update != self.num_update:
            self._seen_update = self.num_update
            self.last_lr, self.cur_lr = self.cur_lr, self.learning_rate
        change = self.cur_lr / self.last_lr if self.momentum_correction and self.last_lr else 1
        move = -now.lr * (self._gradient(g) + now.wd * w)
        if not now.name.endswith(("bias", "gamma", "beta")):
            size, slope = _norm(w), _norm(g * float(self.rescale_grad))
            scaled = (size > 0) & (slope > 0)
            below = where(scaled, slope + now.wd * size + self.eps, 1)
            move = move * where(scaled, self.eta * size / below, 1)
        return self._moved(w, move, state, self.momentum * change)


@register
class DCASGD(_WithMomentum):
    """`SGD` that makes up for a late gradient, by `lamda` times its square times the last move."""

    def __init__(self, momentum: float = 0.0, lamda: float = 0.04, **kwargs: Any) -> None:
        super().__init__(momentum, **kwargs)
        self.lamda = lamda

    def create_state(self, index: Any, weight: Any) -> Any:
        velocity = Rule.create_state(self, index, weight)
        return velocity, weight.astype(velocity.dtype)

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        g, before = self._gradient(g), w.copy()
        move = -now.lr * (g + now.wd * w + self.lamda * g * g * (w - state[1]))
        w, (velocity,) = self._moved(w, move, state, self.momentum)
        return w, (velocity, before)


@register
class SGLD(Rule):
    """Half a step of gradient descent, plus normal noise of variance `lr`."""

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        is_tensor = isinstance(w, Tensor)
        noise = normal(
            0, math.sqrt(now.lr), w.shape, w.dtype, device=w.device if is_tensor else CPU
        )
        step = now.lr / 2 * (self._gradient(g) + now.wd * w)
        return w - step + (noise if is_tensor else noise._data), ()


# Optimizers that give each element a rate of its own


def _running_mean(old: Value, new: Value, keep: float) -> Value:
    return iadd(imul(old, keep), (1 - keep) * new)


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
        """The running means of `g` and of its square. It may overwrite `g`."""
        mean = _running_mean(state[0], g, self.beta1)
        return mean, iadd(imul(state[1], self.beta2), imul(imul(g, g), 1 - self.beta2))


@register
class Adam(_TwoMoments):
    """Steps by mean / (sqrt(mean square) + epsilon), and only then corrects for the zero start."""

    def __init__(self, *args: Any, lazy_update: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        mean, square = self._moments(self._gradient(g, w, now.wd), state)
        rate = now.lr * math.sqrt(1 - self.beta2**now.t) / (1 - self.beta1**now.t)
        step = imul(mean / iadd(sqrt(square), self.epsilon), rate)
        return isub(w, step), (mean, square)


@register
class Adamax(_TwoMoments):
    """`Adam` with a running maximum in place of the root mean square."""

    def __init__(
        self, learning_rate: float = 0.002, beta1: float = 0.9, beta2: float = 0.999, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, 0, **kwargs)

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        g = self._gradient(g, w, now.wd)
        mean = _running_mean(state[0], g, self.beta1)
        peak = maximum(self.beta2 * state[1], absolute(g))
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

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        g = self._gradient(g, w, now.wd)
        mean, square = self._moments(g.copy(), state)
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

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        mean, square = moments = self._moments(self._gradient(g), state)
        if self.bias_correction:
            mean, square = mean / (1 - self.beta1**now.t), square / (1 - self.beta2**now.t)
        direction = mean / (sqrt(square) + self.epsilon) + now.wd * w
        size, length = _norm(w), _norm(direction)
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

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        old_stiffness, square, pull = state
        g = self._gradient(g, w, now.wd)
        square = _running_mean(square, g * g, self.beta2)
        root = sqrt(square / (1 - self.beta2**now.t)) + self.epsilon
        stiffness = (1 - self.beta1**now.t) / now.lr * root
        pull = _running_mean(pull, g, self.beta1) - (stiffness - self.beta1 * old_stiffness) * w
        return -pull / stiffness, (stiffness, square, pull)


@register
class AdaGrad(Rule):
    """Divides by sqrt(sum of squared gradients + eps). The decay is not divided."""

    _parts = 1

    def __init__(self, eps: float = 1e-7, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.float_stable_eps = eps

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        g = self._gradient(g)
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

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        g = self._gradient(g, w, now.wd)
        square = _running_mean(state[0], g * g, self.gamma1)
        if self.centered:
            mean = _running_mean(state[1], g, self.gamma1)
            variance = maximum(square - mean * mean, 0)  # rounding can take it below
            move = self.gamma2 * state[2] - now.lr * g / sqrt(variance + self.epsilon)
            state = square, mean, move
        else:
            move, state = -now.lr * g / sqrt(square + self.epsilon), (square,)
        return clipped(w + move, self.clip_weights), state


@register
class AdaDelta(Rule):
    """Scales the gradient by the size of past steps over that of past gradients. It has no rate."""

    _parts = 2

    def __init__(self, rho: float = 0.9, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rho, self.epsilon = rho, epsilon

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        g = self._gradient(g)
        square = _running_mean(state[0], g * g, self.rho)
        step = g * sqrt((state[1] + self.epsilon) / (square + self.epsilon))
        return w - step - now.wd * w, (square, _running_mean(state[1], step * step, self.rho))


@register
class Ftrl(Rule):
    """Follow the regularised leader. The L1 strength `lamda1` makes small weights exactly zero."""

    _parts = 2

    def __init__(
        self, lamda1: float = 0.01, learning_rate: float = 0.1, beta: float = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.lamda1, self.lr, self.beta = lamda1, learning_rate, beta

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        g = self._gradient(g)
        total = state[1] + g * g
        pull = state[0] + g - (sqrt(total) - sqrt(state[1])) * w / now.lr
        shrunk = sign(pull) * maximum(absolute(pull) - self.lamda1, 0)
        return -shrunk / ((self.beta + sqrt(total)) / now.lr + now.wd), (pull, total)
