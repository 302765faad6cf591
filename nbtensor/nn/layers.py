"""The layers of a dense network."""

import math
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.random import uniform
from nbtensor.arrays.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.shapes import as_shape, one_axis
from nbtensor.nn.functions import check_probability, dropout, linear
from nbtensor.nn.module import Module, Parameter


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
        bound = 1 / math.sqrt(max(in_features, 1))
        self.weight = Parameter(uniform(-bound, bound, shape, dtype, device=device))
        self.bias = (
            Parameter(uniform(-bound, bound, shape[0], dtype, device=device)) if bias else None
        )

    def forward(self, x: Any) -> Tensor:
        return linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        no_bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_features}, {self.out_features}{no_bias}"


class Dropout(Module):
    """In training mode, zeroes each element with probability `p` and scales up the rest."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = check_probability(p)

    def forward(self, x: Any) -> Tensor:
        return dropout(x, self.p)

    def extra_repr(self) -> str:
        return str(self.p)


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
