"""The layers of a dense network."""

import math
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.random import normal, uniform
from nbtensor.core.modes import pause
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import as_shape, one_axis
from nbtensor.nn.functions import (
    check_probability,
    dropout,
    dropout2d,
    embedding,
    linear,
    padding_row,
)
from nbtensor.nn.module import Configured, Module
from nbtensor.nn.parameter import Parameter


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


class Dropout2d(Dropout):
    """In training mode, zeroes each channel with probability `p` and scales up the rest."""

    def forward(self, x: Any) -> Tensor:
        return dropout2d(x, self.p)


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
