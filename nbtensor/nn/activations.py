"""Activations, as functions and as layers. `inplace` is accepted, and does nothing."""

from typing import Any, Never

from nbtensor.arrays.creation import asarray, full
from nbtensor.arrays.elementwise import tanh, unary, where
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.tensor import Tensor, apply
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import float16
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import Op
from nbtensor.graph.shapes import one_axis
from nbtensor.nn.inputs import as_tensor_like, downcast, fixed_number, upcast
from nbtensor.nn.module import Configured, Module
from nbtensor.nn.parameter import Parameter
from nbtensor.ops import activations
from nbtensor.ops.normalisation import by_channel

relu = unary(activations.relu)
sigmoid = unary(activations.sigmoid)
silu = unary(activations.silu)
mish = unary(activations.mish)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, negative_slope * x elsewhere."""
    slope = fixed_number("negative_slope", negative_slope)
    out: Tensor = apply(activations.leaky_relu, (x,), {"slope": slope})
    return out


def prelu(x: Any, weight: Any) -> Tensor:
    """`leaky_relu` with a slope that can be learned: one in all, or one a channel (axis 1)."""
    tensor, slopes = as_tensor_like(x, weight), as_tensor_like(weight, x)
    if slopes.shape not in ((), (1,), tensor.shape[1:2]):
        raise ShapeError(
            f"prelu: the input has shape {tensor.shape} and the weight {slopes.shape}. Pass one "
            "slope, or one for each channel on axis 1."
        )
    slopes = slopes.reshape(()) if slopes.size == 1 else by_channel(slopes, tensor)
    return where(tensor > 0, tensor, slopes * tensor)


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """x where it is positive, alpha * (exp(x) - 1) elsewhere."""
    out: Tensor = apply(activations.elu, (x,), {"alpha": fixed_number("alpha", alpha)})
    return out


def selu(x: Any) -> Tensor:
    """`elu`, scaled so that a standard normal input keeps its mean and variance."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """x times the probability that a standard normal number is below x."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate is {approximate!r}. Choose 'none' or 'tanh'.")
    op = activations.gelu if approximate == "none" else activations.gelu_tanh
    out: Tensor = apply(op, (x,), {})
    return out


def hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """x, held between `min_val` and `max_val`."""
    if not min_val <= max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is above max_val {max_val}. Swap them.")
    bounds = {"low": fixed_number("min_val", min_val), "high": fixed_number("max_val", max_val)}
    out: Tensor = apply(activations.hardtanh, (x,), bounds)
    return out


def relu6(x: Any) -> Tensor:
    """x, held between 0 and 6."""
    return hardtanh(x, 0, 6)


def softplus(x: Any, beta: float = 1.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta"""
    plain = not isinstance(beta, Tensor) and beta == 1
    out: Tensor = apply(activations.softplus, (x if plain else beta * asarray(x),), {})
    return out if plain else out / beta


def logsigmoid(x: Any) -> Tensor:
    """log(sigmoid(x)), without rounding small probabilities to zero on the way."""
    return -softplus(-1.0 * asarray(x))


def glu(x: Any, axis: int = -1, **misspelt: Never) -> Tensor:
    """a * sigmoid(b), where a and b are the two halves of x along `axis`."""
    if misspelt:
        refuse_keywords(misspelt)
    tensor = asarray(x)
    axis = one_axis("glu", axis, tensor.shape)
    half, before = tensor.shape[axis] // 2, (slice(None),) * axis
    if 2 * half != tensor.shape[axis]:
        raise ShapeError(f"glu: axis {axis} of shape {tensor.shape} is odd. It must split in two.")
    return tensor[(*before, slice(half))] * sigmoid(tensor[(*before, slice(half, None))])


def _along(op: Op, x: Tensor, axis: int) -> Tensor:
    wide = upcast(x) if x.dtype == float16 else x  # its sum would soon overflow
    return downcast(op(wide, axis=one_axis(op.name, axis, x.shape)), x)


def softmax(x: Any, axis: int = -1, **misspelt: Never) -> Tensor:
    """exp(x), scaled to add up to 1 along `axis`."""
    if misspelt:
        refuse_keywords(misspelt)
    return _along(activations.softmax, asarray(x), axis)


def log_softmax(x: Any, axis: int = -1, **misspelt: Never) -> Tensor:
    """log(softmax(x)), without rounding small probabilities to zero on the way."""
    if misspelt:
        refuse_keywords(misspelt)
    return _along(activations.log_softmax, asarray(x), axis)


class _Plain(Module):
    def __init__(self, inplace: bool = False) -> None:
        pass


class ReLU(_Plain):
    """max(x, 0)"""

    def forward(self, x: Any) -> Tensor:
        return relu(x)


class ReLU6(_Plain):
    """x, held between 0 and 6."""

    def forward(self, x: Any) -> Tensor:
        return relu6(x)


class LeakyReLU(Module):
    """x where it is positive, negative_slope * x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Any) -> Tensor:
        return leaky_relu(x, self.negative_slope)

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
        return prelu(x, self.weight)


class ELU(Configured):
    """x where it is positive, alpha * (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Any) -> Tensor:
        return elu(x, self.alpha)


class SELU(_Plain):
    """An ELU, scaled so that a standard normal input keeps its mean and variance."""

    def forward(self, x: Any) -> Tensor:
        return selu(x)


class GELU(Configured):
    """x times the probability that a standard normal number is below x."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Any) -> Tensor:
        return gelu(x, self.approximate)


class SiLU(_Plain):
    """x * sigmoid(x)"""

    def forward(self, x: Any) -> Tensor:
        return silu(x)


class Mish(_Plain):
    """x * tanh(softplus(x))"""

    def forward(self, x: Any) -> Tensor:
        return mish(x)


class Sigmoid(Module):
    """1 / (1 + exp(-x))"""

    def forward(self, x: Any) -> Tensor:
        return sigmoid(x)


class LogSigmoid(Module):
    """log(sigmoid(x))"""

    def forward(self, x: Any) -> Tensor:
        return logsigmoid(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Any) -> Tensor:
        return tanh(x)


class Hardtanh(Configured):
    """x, held between `min_val` and `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Any) -> Tensor:
        return hardtanh(x, self.min_val, self.max_val)


class Softplus(Configured):
    """log(1 + exp(beta * x)) / beta"""

    def __init__(self, beta: float = 1.0) -> None:
        self.beta = beta

    def forward(self, x: Any) -> Tensor:
        return softplus(x, self.beta)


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


class GLU(_AlongAxis):
    """a * sigmoid(b), where a and b are the two halves of x along the axis `dim`."""

    def forward(self, x: Any) -> Tensor:
        return glu(x, self.dim)
