"""The layers as functions."""

from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.dispatch import apply
from nbtensor.arrays.elementwise import unary
from nbtensor.arrays.modes import is_training
from nbtensor.arrays.random import unit
from nbtensor.arrays.tensor import Tensor
from nbtensor.graph.dtypes import float32
from nbtensor.graph.shapes import one_axis
from nbtensor.ops import activations, matmul

relu = unary(activations.relu)
sigmoid = unary(activations.sigmoid)
softplus = unary(activations.softplus)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, negative_slope * x elsewhere."""
    out: Tensor = apply(activations.leaky_relu, (x,), {"slope": float(negative_slope)})
    return out


def softmax(x: Any, axis: int = -1) -> Tensor:
    """exp(x), scaled to add up to 1 along `axis`."""
    x = asarray(x)
    out: Tensor = activations.softmax(x, axis=one_axis("softmax", axis, x.shape))
    return out


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """log(softmax(x)), without rounding small probabilities to zero on the way."""
    x = asarray(x)
    out: Tensor = activations.log_softmax(x, axis=one_axis("log_softmax", axis, x.shape))
    return out


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """x @ weight.T + bias"""
    out: Tensor = apply(matmul.linear, (x, weight) if bias is None else (x, weight, bias), {})
    return out


def check_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"Dropout: p is {p}. It is the share to drop, from 0 to 1.")
    return float(p)


def dropout(x: Any, p: float = 0.5, training: bool | None = None) -> Tensor:
    """In training mode, zero each element with probability `p` and scale up the rest."""
    tensor, p = asarray(x), check_probability(p)
    if p and (is_training() if training is None else training):
        tensor = activations.dropout(tensor, unit(tensor.shape, float32, tensor.device), p=p)
    return tensor
