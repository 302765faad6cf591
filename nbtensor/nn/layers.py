"""The layers of a dense network, as functions and as modules."""

import math
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.random import normal, uniform, unit
from nbtensor.core.modes import is_training, pause
from nbtensor.core.tensor import Tensor, apply
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import float32
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import as_shape, one_axis
from nbtensor.nn.inputs import AXIS_NAMES, fixed_number
from nbtensor.nn.module import Configured, Module
from nbtensor.nn.parameter import Parameter
from nbtensor.ops import activations, matmul
from nbtensor.ops.indexing import embedding as look_up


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
    return fixed_number("p", p)


def dropout(x: Any, p: float = 0.5, training: bool | None = None) -> Tensor:
    """In training mode, zero each element with probability `p` and scale up the rest."""
    tensor, p = x if isinstance(x, Tensor) else asarray(x), check_probability(p)
    if p and (is_training() if training is None else training):
        noise = unit(tensor.shape, float32, tensor.device)
        tensor = apply(activations.dropout, (tensor, noise), {"p": p})
    return tensor


def _channel_dropout(rank: int, x: Any, p: float, training: bool | None) -> Tensor:
    tensor, p = asarray(x), check_probability(p)
    if tensor.ndim <= rank:
        raise ShapeError(
            f"dropout{rank}d: got shape {tensor.shape}. Pass (..., channels, {AXIS_NAMES[rank]})."
        )
    if p and (is_training() if training is None else training):
        noise = unit((*tensor.shape[:-rank], *[1] * rank), float32, tensor.device)
        tensor = activations.dropout(tensor, noise, p=p)
    return tensor


def dropout1d(x: Any, p: float = 0.5, training: bool | None = None) -> Tensor:
    """`dropout` of whole channels: (..., channels, length)."""
    return _channel_dropout(1, x, p, training)


def dropout2d(x: Any, p: float = 0.5, training: bool | None = None) -> Tensor:
    """`dropout` of whole channels: (..., channels, height, width)."""
    return _channel_dropout(2, x, p, training)


def dropout3d(x: Any, p: float = 0.5, training: bool | None = None) -> Tensor:
    """`dropout` of whole channels: (..., channels, depth, height, width)."""
    return _channel_dropout(3, x, p, training)


def uniform_parameter(shape: Any, fan_in: int, dtype: Any, device: Device | None) -> Parameter:
    """How most weights and biases start: uniform in ±1/sqrt(fan_in)."""
    bound = 1 / math.sqrt(max(fan_in, 1))
    return Parameter(uniform(-bound, bound, shape, dtype, device=device))


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class Linear(Module):
    """x @ weight.T + bias: (..., in_features) -> (..., out_features).

    The weight has shape (out_features, in_features). Both start uniform in ±1/sqrt(in_features).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        self.out_features, self.in_features = shape = as_shape((out_features, in_features))
        self.weight = uniform_parameter(shape, in_features, dtype, device)
        self.bias = uniform_parameter(shape[0], in_features, dtype, device) if bias else None

    def forward(self, x: Any) -> Tensor:
        return linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        no_bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_features}, {self.out_features}{no_bias}"


class Embedding(Configured):
    """A vector for each token: ids (...) -> (..., embedding_dim).

    The weight starts standard normal, but its row `padding_idx` starts at zero and never learns.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = shape = as_shape((num_embeddings, embedding_dim))
        self.padding_idx = padding_row(padding_idx, num_embeddings)
        self.weight = Parameter(normal(0, 1, shape, dtype, device=device))
        if self.padding_idx is not None:
            with pause():
                self.weight[self.padding_idx] = 0

    def forward(self, ids: Any) -> Tensor:
        return embedding(ids, self.weight, self.padding_idx)


class Dropout(Module):
    """In training mode, zeroes each element with probability `p` and scales up the rest."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = check_probability(p)

    def forward(self, x: Any) -> Tensor:
        return dropout(x, self.p)

    def extra_repr(self) -> str:
        return str(self.p)


class Dropout1d(Dropout):
    """`Dropout` of each whole channel of a signal."""

    def forward(self, x: Any) -> Tensor:
        return dropout1d(x, self.p)


class Dropout2d(Dropout):
    """`Dropout` of each whole channel of an image."""

    def forward(self, x: Any) -> Tensor:
        return dropout2d(x, self.p)


class Dropout3d(Dropout):
    """`Dropout` of each whole channel of a volume."""

    def forward(self, x: Any) -> Tensor:
        return dropout3d(x, self.p)


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`: by default, all but the batch axis."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Any) -> Tensor:
        tensor = asarray(x)
        shape = tensor.shape
        start, end = (one_axis("Flatten", axis, shape) for axis in (self.start_dim, self.end_dim))
        if start > end:
            raise ShapeError(f"Flatten: axis {start} comes after axis {end}. Swap them.")
        return tensor.reshape(
            (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])
        )


class Unflatten(Configured):
    """Splits the axis `dim` into axes of `unflattened_size`, of which one may be -1."""

    def __init__(self, dim: int, unflattened_size: tuple[int, ...]) -> None:
        self.dim, self.unflattened_size = dim, list(as_shape(unflattened_size, free=True))

    def forward(self, x: Any) -> Tensor:
        tensor = asarray(x)
        shape, axis = tensor.shape, one_axis("Unflatten", self.dim, tensor.shape)
        return tensor.reshape((*shape[:axis], *self.unflattened_size, *shape[axis + 1 :]))
