"""The activation functions as layers. `inplace` is accepted, as in PyTorch, and does nothing."""

from typing import Any

from nbtensor.arrays.creation import full
from nbtensor.arrays.elementwise import tanh
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.nn import functions
from nbtensor.nn.module import Configured, Module
from nbtensor.nn.parameter import Parameter


class _Plain(Module):
    def __init__(self, inplace: bool = False) -> None:
        pass


class ReLU(_Plain):
    """max(x, 0)"""

    def forward(self, x: Any) -> Tensor:
        return functions.relu(x)


class ReLU6(_Plain):
    """x, held between 0 and 6."""

    def forward(self, x: Any) -> Tensor:
        return functions.relu6(x)


class LeakyReLU(Module):
    """x where it is positive, negative_slope * x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Any) -> Tensor:
        return functions.leaky_relu(x, self.negative_slope)

    def extra_repr(self) -> str:
        return str(self.negative_slope)


class PReLU(Configured):
    """A LeakyReLU that learns its slope: one in all, or one for each channel."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_parameters = num_parameters
        self.weight = Parameter(full(num_parameters, float(init), dtype, device=device))

    def forward(self, x: Any) -> Tensor:
        return functions.prelu(x, self.weight)


class ELU(Configured):
    """x where it is positive, alpha * (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Any) -> Tensor:
        return functions.elu(x, self.alpha)


class SELU(_Plain):
    """An ELU, scaled so that a standard normal input keeps its mean and variance."""

    def forward(self, x: Any) -> Tensor:
        return functions.selu(x)


class GELU(Configured):
    """x times the probability that a standard normal number is below x."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Any) -> Tensor:
        return functions.gelu(x, self.approximate)


class SiLU(_Plain):
    """x * sigmoid(x)"""

    def forward(self, x: Any) -> Tensor:
        return functions.silu(x)


class Mish(_Plain):
    """x * tanh(softplus(x))"""

    def forward(self, x: Any) -> Tensor:
        return functions.mish(x)


class Sigmoid(Module):
    """1 / (1 + exp(-x))"""

    def forward(self, x: Any) -> Tensor:
        return functions.sigmoid(x)


class LogSigmoid(Module):
    """log(sigmoid(x))"""

    def forward(self, x: Any) -> Tensor:
        return functions.logsigmoid(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Any) -> Tensor:
        return tanh(x)


class Hardtanh(Configured):
    """x, held between `min_val` and `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Any) -> Tensor:
        return functions.hardtanh(x, self.min_val, self.max_val)


class Softplus(Configured):
    """log(1 + exp(beta * x)) / beta"""

    def __init__(self, beta: float = 1.0) -> None:
        self.beta = beta

    def forward(self, x: Any) -> Tensor:
        return functions.softplus(x, self.beta)


class _AlongAxis(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Softmax(_AlongAxis):
    """exp(x), scaled to add up to 1 along the axis `dim`."""

    def forward(self, x: Any) -> Tensor:
        return functions.softmax(x, self.dim)


class LogSoftmax(_AlongAxis):
    """log(softmax(x)) along the axis `dim`."""

    def forward(self, x: Any) -> Tensor:
        return functions.log_softmax(x, self.dim)


class GLU(_AlongAxis):
    """a * sigmoid(b), where a and b are the two halves of x along the axis `dim`."""

    def forward(self, x: Any) -> Tensor:
        return functions.glu(x, self.dim)
