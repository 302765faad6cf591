"""PyTorch's tensors as NumPy arrays on the host, and back."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from nbtensor.debug.probe.structures import leaves_in
from nbtensor.graph.devices import Array
from nbtensor.graph.dtypes import DType


def tensors_of(value: Any) -> list[torch.Tensor]:
    """Those in a nest, from left to right."""
    return [x for x in leaves_in(value) if isinstance(x, torch.Tensor)]


def is_dense(x: torch.Tensor) -> bool:
    """Whether it is a plain block of numbers."""
    return x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_meta)


@cache
def dtype_of(dtype: torch.dtype) -> DType:
    """Floats that NumPy lacks, such as bfloat16, widen to float32 with no loss."""
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return np.dtype("complex64" if dtype.is_complex else "float32")


def as_array(x: torch.Tensor) -> Array:
    """It may share the tensor's memory."""
    x = x.detach() if x.layout is torch.strided else x.detach().to_dense()
    if dtype_of(x.dtype).itemsize > x.dtype.itemsize:
        x = x.to(torch.complex64 if x.is_complex() else torch.float32)
    return x.numpy(force=True)


def are_equal(a: Array, b: Array) -> bool:
    return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")


class Form(NamedTuple):
    """What an array forgets of the tensor that it came from."""

    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Any) -> Form:
        return cls(x.dtype, x.device)

    def tensor(self, array: Array) -> torch.Tensor:
        """It may share the array's memory."""
        return torch.from_numpy(np.require(array, requirements="W")).to(self.device, self.dtype)
