"""Activations and the plainest layers, as functions."""

from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.elementwise import unary, where
from nbtensor.arrays.random import unit
from nbtensor.core.dispatch import apply
from nbtensor.core.modes import is_training
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float16, float32
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import Op
from nbtensor.graph.shapes import one_axis
from nbtensor.nn.inputs import beside, narrowed, setting, widened
from nbtensor.ops import activations, matmul
from nbtensor.ops.embedding import embedding as look_up
from nbtensor.ops.normalisation import by_channel

relu = unary(activations.relu)
sigmoid = unary(activations.sigmoid)
silu = unary(activations.silu)
mish = unary(activations.mish)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, negative_slope * x elsewhere."""
    slope = setting("negative_slope", negative_slope)
    out: Tensor = apply(activations.leaky_relu, (x,), {"slope": slope})
    return out


def prelu(x: Any, weight: Any) -> Tensor:
    """`leaky_relu` with a slope that can be learned: one in all, or one a channel (axis 1)."""
    tensor, slopes = beside(x, weight), beside(weight, x)
    if slopes.shape not in ((), (1,), tensor.shape[1:2]):
        raise ShapeError(
            f"prelu: the input has shape {tensor.shape} and the weight {slopes.shape}. Pass one "
            "slope, or one for each channel on axis 1."
        )
    slopes = slopes.reshape(()) if slopes.size == 1 else by_channel(slopes, tensor)
    return where(tensor > 0, tensor, slopes * tensor)


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """x where it is positive, alpha * (exp(x) - 1) elsewhere."""
    out: Tensor = apply(activations.elu, (x,), {"alpha": setting("alpha", alpha)})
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
    bounds = {"low": setting("min_val", min_val), "high": setting("max_val", max_val)}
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


def glu(x: Any, axis: int = -1) -> Tensor:
    """a * sigmoid(b), where a and b are the two halves of x along `axis`."""
    tensor = asarray(x)
    axis = one_axis("glu", axis, tensor.shape)
    half, before = tensor.shape[axis] // 2, (slice(None),) * axis
    if 2 * half != tensor.shape[axis]:
        raise ShapeError(f"glu: axis {axis} of shape {tensor.shape} is odd. It must split in two.")
    return tensor[(*before, slice(half))] * sigmoid(tensor[(*before, slice(half, None))])


def _along(op: Op, x: Tensor, axis: int) -> Tensor:
    wide = widened(x) if x.dtype == float16 else x  # its sum would soon overflow
    return narrowed(op(wide, axis=one_axis(op.name, axis, x.shape)), x)


def softmax(x: Any, axis: int = -1) -> Tensor:
    """exp(x), scaled to add up to 1 along `axis`."""
    return _along(activations.softmax, asarray(x), axis)


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """log(softmax(x)), without rounding small probabilities to zero on the way."""
    return _along(activations.log_softmax, asarray(x), axis)


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """x @ weight.T + bias"""
    out: Tensor = apply(matmul.linear, (x, weight) if bias is None else (x, weight, bias), {})
    return out


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(f"embedding: padding_idx is {padding_idx}. Choose one of {rows} rows.")
    return None if padding_idx is None else padding_idx % rows


def embedding(ids: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """weight[ids]: (...) -> (..., width). The row `padding_idx` gets no gradient."""
    table = asarray(weight)
    ids = ids if isinstance(ids, Tensor) else asarray(ids, device=table.device)
    out: Tensor = look_up(table, ids, padding=padding_row(padding_idx, len(table)))
    return out


def check_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"Dropout: p is {p}. It is the share to drop, from 0 to 1.")
    return setting("p", p)


def dropout(x: Any, p: float = 0.5, training: bool | None = None) -> Tensor:
    """In training mode, zero each element with probability `p` and scale up the rest."""
    tensor, p = asarray(x), check_probability(p)
    if p and (is_training() if training is None else training):
        tensor = activations.dropout(tensor, unit(tensor.shape, float32, tensor.device), p=p)
    return tensor


def dropout2d(x: Any, p: float = 0.5, training: bool | None = None) -> Tensor:
    """`dropout` of whole channels: (..., channels, height, width)."""
    tensor, p = asarray(x), check_probability(p)
    if tensor.ndim < 3:
        raise ShapeError(f"dropout2d: got shape {tensor.shape}. Pass (..., channels, h, w).")
    if p and (is_training() if training is None else training):
        noise = unit((*tensor.shape[:-2], 1, 1), float32, tensor.device)
        tensor = activations.dropout(tensor, noise, p=p)
    return tensor
