"""The optimisers. Each follows PyTorch's formula of the same name."""

from collections.abc import Iterable

from nbtensor.arrays.creation import zeros, zeros_like
from nbtensor.arrays.elementwise import sqrt
from nbtensor.arrays.tensor import Tensor
from nbtensor.optim.optimizer import Optimizer, State


class SGD(Optimizer):
    """Gradient descent: velocity = momentum * velocity + grad; param -= lr * velocity."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr)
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
            velocity = self.momentum * velocity + grad
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        return param - self.lr * grad, (velocity,)


class Adam(Optimizer):
    """Steps by the running mean of the gradient over the root of its running mean square."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr)
        self.betas = (
            self._checked("betas[0]", betas[0], 1),
            self._checked("betas[1]", betas[1], 1),
        )
        self.eps = self._checked("eps", eps)
        self.weight_decay = self._checked("weight_decay", weight_decay)

    def initial_state(self, param: Tensor) -> State:
        nothing = zeros((), param.dtype, device=param.device)
        return zeros_like(param), zeros_like(param), nothing, nothing

    def update(self, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        mean, square, mean_weight, square_weight = state
        beta1, beta2 = self.betas
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        mean = beta1 * mean + (1 - beta1) * grad
        square = beta2 * square + (1 - beta2) * (grad * grad)
        # Both means start at 0, which biases them. The same mean of ones, 1 - beta**t, undoes that.
        mean_weight = beta1 * mean_weight + (1 - beta1)
        square_weight = beta2 * square_weight + (1 - beta2)
        spread = sqrt(square) * (1 / sqrt(square_weight)) + self.eps
        value = param - (self.lr / mean_weight) * mean / spread
        return value, (mean, square, mean_weight, square_weight)
