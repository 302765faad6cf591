"""The activation functions as layers."""

from typing import Any

from nbtensor.arrays.elementwise import tanh
from nbtensor.arrays.tensor import Tensor
from nbtensor.nn.functions import leaky_relu, log_softmax, relu, sigmoid, softmax, softplus
from nbtensor.nn.module import Module


class ReLU(Module):
    """max(x, 0)"""

    def forward(self, x: Any) -> Tensor:
        return relu(x)


class LeakyReLU(Module):
    """x where it is positive, negative_slope * x elsewhere."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Any) -> Tensor:
        return leaky_relu(x, self.negative_slope)

    def extra_repr(self) -> str:
        return str(self.negative_slope)


class Sigmoid(Module):
    """1 / (1 + exp(-x))"""

    def forward(self, x: Any) -> Tensor:
        return sigmoid(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Any) -> Tensor:
        return tanh(x)


class Softplus(Module):
    """log(1 + exp(x))"""

    def forward(self, x: Any) -> Tensor:
        return softplus(x)


class _AlongAxis(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Softmax(_AlongAxis):
    """exp(x), scaled to add up to 1 along the axis `dim`."""

    def forward(self, x: Any) -> Tensor:
        return softmax(x, self.dim)


class LogSoftmax(_AlongAxis):
    """log(softmax(x)) along the axis `dim`."""

    def forward(self, x: Any) -> Tensor:
        return log_softmax(x, self.dim)
