"""Activations as layers."""

from typing import Any

from nbtensor.mx import initializer
from nbtensor.mx.gluon.nn.layer import Layer, Unsaid
from nbtensor.mx.gluon.values import computed, operated, require
from nbtensor.nn.functions import sigmoid, silu


class Activation(Layer):
    """One of "relu", "sigmoid", "tanh", "softrelu" and "softsign"."""

    def __init__(self, activation: str, **kwargs: Any) -> None:
        self._act_type = activation
        super().__init__(**kwargs)

    def _alias(self) -> str:
        return self._act_type

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("Activation", x, act_type=self._act_type)

    def extra_repr(self) -> str:
        return self._act_type


class LeakyReLU(Layer):
    """x where it is positive, `alpha` * x elsewhere."""

    def __init__(self, alpha: float, **kwargs: Any) -> None:
        require(alpha >= 0, f"LeakyReLU: alpha is {alpha}. It must be 0 or more.")
        super().__init__(**kwargs)
        self._alpha = alpha

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("LeakyReLU", x, act_type="leaky", slope=self._alpha)

    def extra_repr(self) -> str:
        return str(self._alpha)


class PReLU(Unsaid):
    """`LeakyReLU` with a slope that is learned, from 0.25: one in all, or one for each channel."""

    def __init__(self, alpha_initializer: Any = None, in_channels: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = self._add(
            "alpha", (in_channels,), alpha_initializer or initializer.Constant(0.25)
        )

    def hybrid_forward(self, F: Any, x: Any, alpha: Any) -> Any:
        return operated("LeakyReLU", x, alpha, act_type="prelu")

    def infer_shape(self, x: Any, *args: Any) -> None:
        self.alpha.shape = (self._size_of(x, 1),)


class ELU(Unsaid):
    """x where it is positive, `alpha` * (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._alpha = alpha

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("LeakyReLU", x, act_type="elu", slope=self._alpha)


class SELU(Unsaid):
    """`ELU`, scaled so that a standard normal input keeps its mean and variance."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("LeakyReLU", x, act_type="selu")


class GELU(Unsaid):
    """x times the probability that a standard normal number is below x."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("LeakyReLU", x, act_type="gelu")


class Swish(Unsaid):
    """x * sigmoid(`beta` * x)"""

    def __init__(self, beta: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._beta = beta

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        beta = self._beta
        return computed("Swish", lambda x: silu(x) if beta == 1 else x * sigmoid(beta * x), x)
