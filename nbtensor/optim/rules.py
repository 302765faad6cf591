"""The optimisers. Each follows PyTorch's formula of the same name."""

from typing import Unpack

from nbtensor.arrays.creation import full_like, zeros, zeros_like
from nbtensor.core.tensor import Tensor
from nbtensor.ops.arithmetic import maximum
from nbtensor.ops.functions import sqrt
from nbtensor.optim.optimizer import Optimizer, Options, Params, State
from nbtensor.optim.updates import iadd, imul, isub, sgd_shortcut


def _scalar(like: Tensor) -> Tensor:
    return zeros((), like.dtype, device=like.device)


class SGD(Optimizer, built_in=True):
    """Gradient descent: velocity = momentum * velocity + grad; param -= lr * velocity."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, **options)
        self.momentum = self._checked("momentum", momentum)
        self.weight_decay = self._checked("weight_decay", weight_decay)
        self.nesterov = nesterov

    def initial_state(self, param: Tensor) -> State:
        return (zeros_like(param),)

    def update(self, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        (velocity,) = state
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        if self.momentum:
            velocity = iadd(imul(velocity, self.momentum), grad)
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        return isub(param, self.lr * grad), (velocity,)

    def _shortcut(self) -> bool:
        groups, lr, momentum = self.param_groups, self.lr, self.momentum
        return (
            self._built_in
            and not (self.weight_decay or self.nesterov)
            and self.schedule is None
            and self.clip_norm is self.clip_value is None
            and len(groups) == len(groups[0]) == 1  # with no settings of its own
            and type(lr) is type(momentum) is float
            and sgd_shortcut(self.params, self._states, lr, momentum)
        )


class Adam(Optimizer, built_in=True):
    """Steps by the running mean of the gradient over the root of its running mean square.

    With `amsgrad`, it divides by the largest mean square so far.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, **options)
        self.betas = (
            self._checked("betas[0]", betas[0], 1),
            self._checked("betas[1]", betas[1], 1),
        )
        self.eps = self._checked("eps", eps)
        self.weight_decay = self._checked("weight_decay", weight_decay)
        self.amsgrad = amsgrad

    def initial_state(self, param: Tensor) -> State:
        zero, nothing = zeros_like(param), _scalar(param)
        return (zero, zero, nothing, nothing, *[zero] * self.amsgrad)

    def decayed(self, param: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The parameter and its gradient, once weight decay has had its say."""
        return param, grad + self.weight_decay * param

    def update(self, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        mean, square, mean_weight, square_weight, *peak = state
        beta1, beta2 = self.betas
        if self.amsgrad and not peak:
            raise ValueError(
                f"{type(self).__name__}: amsgrad was switched on, but the largest mean squares so "
                "far have not been kept. Make a new optimiser with amsgrad=True."
            )
        if self.weight_decay:
            param, grad = self.decayed(param, grad)
        mean = iadd(imul(mean, beta1), (1 - beta1) * grad)
        used = square = iadd(imul(square, beta2), (1 - beta2) * (grad * grad))
        if self.amsgrad:
            used = peak[0] = maximum(peak[0], square)
        # Both means start at 0, which biases them. The same mean of ones, 1 - beta**t, undoes that.
        mean_weight = beta1 * mean_weight + (1 - beta1)
        square_weight = beta2 * square_weight + (1 - beta2)
        spread = sqrt(used) * (1 / sqrt(square_weight)) + self.eps
        value = isub(param, (self.lr / mean_weight) * mean / spread)
        return value, (mean, square, mean_weight, square_weight, *peak)


class AdamW(Adam, built_in=True):
    """Adam, but weight decay shrinks the weights directly and not through the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def decayed(self, param: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        return param * (1 - self.lr * self.weight_decay), grad


class RMSprop(Optimizer, built_in=True):
    """Steps by the gradient over the root of its running mean square, or variance if `centered`."""

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, **options)
        self.alpha = self._checked("alpha", alpha, 1)
        self.eps = self._checked("eps", eps)
        self.weight_decay = self._checked("weight_decay", weight_decay)
        self.momentum = self._checked("momentum", momentum)
        self.centered = centered

    def initial_state(self, param: Tensor) -> State:
        return (zeros_like(param),) * 3

    def update(self, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        square, mean, velocity = state
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        spread = square = iadd(imul(square, self.alpha), (1 - self.alpha) * (grad * grad))
        if self.centered:
            mean = self.alpha * mean + (1 - self.alpha) * grad
            spread = maximum(square - mean * mean, 0)  # rounding can take it below
        move = grad / (sqrt(spread) + self.eps)
        if self.momentum:
            move = velocity = self.momentum * velocity + move
        return isub(param, self.lr * move), (square, mean, velocity)


class Adagrad(Optimizer, built_in=True):
    """Steps by the gradient over the root of the sum of all its squares so far."""

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, **options)
        self.lr_decay = self._checked("lr_decay", lr_decay)
        self.weight_decay = self._checked("weight_decay", weight_decay)
        self._start = self._checked("initial_accumulator_value", initial_accumulator_value)
        self.eps = self._checked("eps", eps)

    def initial_state(self, param: Tensor) -> State:
        return full_like(param, self._start), _scalar(param)

    def update(self, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        total, steps = state
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        total = iadd(total, grad * grad)
        rate = self.lr / (1 + steps * self.lr_decay)
        return isub(param, rate * grad / (sqrt(total) + self.eps)), (total, steps + 1)


class Adadelta(Optimizer, built_in=True):
    """Scales the gradient by the size of recent moves over the size of recent gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, **options)
        self.rho = self._checked("rho", rho, 1)
        self.eps = self._checked("eps", eps)
        self.weight_decay = self._checked("weight_decay", weight_decay)

    def initial_state(self, param: Tensor) -> State:
        return zeros_like(param), zeros_like(param)

    def update(self, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        square, moved = state
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        square = self.rho * square + (1 - self.rho) * (grad * grad)
        move = sqrt(moved + self.eps) / sqrt(square + self.eps) * grad
        moved = self.rho * moved + (1 - self.rho) * (move * move)
        return isub(param, self.lr * move), (square, moved)


RMSProp = RMSprop
