"""The operators behind Gluon's plain layers: dense, activations, dropout, embedding, softmax."""

from typing import Any

import nbtensor as nbt
from nbtensor import nn
from nbtensor.arrays.random import unit
from nbtensor.core.modes import is_training
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import one_axis, some_axes
from nbtensor.mx.base import dtype_of
from nbtensor.mx.operators.operands import as_tuple, one_of, places, same_dtype
from nbtensor.mx.operators.picking import pick
from nbtensor.mx.operators.shaping import flatten as as_rows
from nbtensor.mx.operators.table import operator
from nbtensor.nn.layers import check_probability
from nbtensor.ops import activations
from nbtensor.ops.sources import positions

_ACTIVATIONS = {
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "tanh": nbt.tanh,
    "softrelu": activations.softplus,
    "softsign": lambda x: x / (1 + abs(x)),
}


def used_bias(bias: Tensor | None, no_bias: bool) -> Tensor | None:
    if bias is None and not no_bias:
        raise TypeError("there is no bias. Pass one, or no_bias=True.")
    return None if no_bias else bias


def check_count(name: str, given: int | None, found: int) -> None:
    """MXNet asks for sizes that the weight tells as well. If given, they must agree with it."""
    if given is not None and given != found:
        raise ShapeError(f"{name} is {given}, but the weight is for {found}.")


@operator()
def FullyConnected(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    num_hidden: int | None = None,
    no_bias: bool = False,
    flatten: bool = True,
) -> Tensor:
    """data @ weight.T + bias. With `flatten`, all axes but the first are merged before."""
    same_dtype(data, weight, bias)
    check_count("num_hidden", num_hidden, weight.shape[0])
    x = as_rows(data) if flatten and data.ndim != 2 else data
    return nn.linear(x, weight, used_bias(bias, no_bias))


@operator()
def Activation(data: Tensor, act_type: str) -> Any:
    """The function "relu", "sigmoid", "tanh", "softrelu" or "softsign" of each element."""
    if act_type not in _ACTIVATIONS:
        one_of("act_type", act_type, *_ACTIVATIONS)
    return _ACTIVATIONS[act_type](data)


@operator()
def LeakyReLU(
    data: Tensor,
    gamma: Tensor | None = None,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Tensor:
    """A relative of relu: "leaky", "elu", "selu", "gelu", "prelu" (slopes `gamma`) or "rrelu"."""
    one_of("act_type", act_type, "leaky", "elu", "selu", "gelu", "prelu", "rrelu")
    if act_type == "prelu":
        if gamma is None:
            raise TypeError("prelu needs its slopes, gamma.")
        if gamma.ndim > 1 or data.ndim == 1:
            lined_up = gamma.reshape(gamma.shape + (1,) * (data.ndim - gamma.ndim))
            return nbt.where(data > 0, data, lined_up * data)
        return nn.prelu(data, gamma)
    if act_type == "rrelu":
        if not is_training():
            return nn.leaky_relu(data, (lower_bound + upper_bound) / 2)
        slopes = unit(data.shape, data.dtype, data.device) * (upper_bound - lower_bound)
        return nbt.where(data > 0, data, (slopes + lower_bound) * data)
    if act_type in ("selu", "gelu"):
        return nn.selu(data) if act_type == "selu" else nn.gelu(data)
    return nn.elu(data, slope) if act_type == "elu" else nn.leaky_relu(data, slope)


@operator()
def Dropout(data: Tensor, p: float = 0.5, mode: str = "training", axes: Any = ()) -> Tensor:
    """In "training" mode, or "always": zero a share `p`, the same all along `axes`; scale up."""
    one_of("mode", mode, "training", "always")
    p = check_probability(p)
    if not p or not (mode == "always" or is_training()):
        return data
    shared = some_axes("Dropout", as_tuple(axes), data.shape)
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(data.shape))
    dropped: Tensor = activations.dropout(data, unit(shape, nbt.float32, data.device), p=p)
    return dropped


@operator("Embedding", "contrib.SparseEmbedding")
def Embedding(
    data: Tensor,
    weight: Tensor,
    input_dim: int | None = None,
    output_dim: int | None = None,
    dtype: Any = None,
    sparse_grad: bool = False,
) -> Tensor:
    """weight[data]: (...) -> (..., output_dim). Ids out of range are clipped."""
    check_count("input_dim", input_dim, weight.shape[0])
    check_count("output_dim", output_dim, weight.shape[-1])
    return nn.embedding(places(data, weight.shape[0]), weight)


def _scores(data: Tensor, temperature: float | None, dtype: Any) -> Tensor:
    x = data if dtype is None else data.astype(dtype_of(dtype), copy=False)
    return x if temperature in (None, 1) else x / temperature


@operator()
def softmax(
    data: Tensor,
    length: Tensor | None = None,
    axis: int = -1,
    temperature: float | None = None,
    dtype: Any = None,
    use_length: bool = False,
) -> Tensor:
    """exp(x / temperature), scaled to add up to 1. With `use_length`, 0 past each line's length."""
    if isinstance(length, int):
        raise TypeError(f"the second argument is the length, not the axis. Write axis={length}.")
    x = _scores(data, temperature, dtype)
    if not use_length or length is None:
        return nn.softmax(x, axis)
    axis = one_axis("softmax", axis, x.shape)
    lengths = length.astype(nbt.int64).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    valid = positions(lengths, shape=(x.shape[axis], *[1] * (x.ndim - axis - 1))) < lengths
    lowest = float(nbt.finfo(x.dtype).min)  # not -inf, or an empty line would give NaN
    return nbt.where(valid, nn.softmax(nbt.where(valid, x, lowest), axis), 0)


@operator()
def log_softmax(
    data: Tensor,
    axis: int = -1,
    temperature: float | None = None,
    dtype: Any = None,
    use_length: bool = False,
) -> Tensor:
    """log(softmax(x)), without rounding small probabilities to zero on the way."""
    return nn.log_softmax(_scores(data, temperature, dtype), axis)


@operator()
def softmin(
    data: Tensor,
    axis: int = -1,
    temperature: float | None = None,
    dtype: Any = None,
    use_length: bool = False,
) -> Tensor:
    """softmax(-x)"""
    return nn.softmax(-_scores(data, temperature, dtype), axis)


@operator()
def SoftmaxActivation(data: Tensor, mode: str = "instance") -> Tensor:
    """Softmax over each whole "instance" of a batch, or along its "channel" axis."""
    one_of("mode", mode, "instance", "channel")
    return nn.softmax(data if mode == "channel" else as_rows(data), 1).reshape(data.shape)


@operator()
def softmax_cross_entropy(data: Tensor, label: Tensor) -> Tensor:
    """The cross-entropy of rows of scores with their class numbers, added up."""
    return -pick(nn.log_softmax(data), label).sum(keepdims=True)
