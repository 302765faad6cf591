"""Tensors of ours and of PyTorch's on the same memory, so that each sees what the other writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbtensor.arrays.creation import tensor
from nbtensor.arrays.interop import from_dlpack
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import DTypeError
from nbtensor.nn.parameter import Parameter

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
OUR_DTYPES: dict[Any, DType] = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
THEIR_DTYPES = {ours: theirs for theirs, ours in OUR_DTYPES.items()}

_MIRRORS = WeakIdKeyDictionary()  # for as long as PyTorch's tensor lives: its place, and our tensor


def ours(x: Any, name: str = "A tensor") -> Tensor:
    """A new tensor on the memory of PyTorch's `x`."""
    if isinstance(x, torch.nn.parameter.UninitializedTensorMixin):
        raise ValueError(f"{name} is lazy, and has no shape yet. Call the model once first.")
    if x.dtype not in OUR_DTYPES or x.layout is not torch.strided or x.is_meta or x.is_mps:
        raise DTypeError(
            f"{name} is {x.dtype}, {x.layout} and on {x.device}, so nbtensor cannot share it. Use "
            "model.float().cpu(), or keep your own loop and watch it with nbt.live(model=model)."
        )
    with Switch(trace=None, recording=False):
        return from_dlpack(x.detach().resolve_conj())


def theirs(x: Tensor) -> Any:
    """A copy of `x` for PyTorch, whose code may write to it."""
    data = x._values("hands a tensor to PyTorch")
    return torch.from_dlpack(data.copy())


def mirror(x: Any, name: str = "A tensor") -> Tensor:
    """The one tensor of ours that stands for a weight of PyTorch's, and is frozen if that is."""
    place, own = _MIRRORS.get(x, (None, None))
    if own is None or place != _place(x):
        own = shared = ours(x, name)
        if isinstance(x, torch.nn.Parameter) or x.requires_grad:
            own = Parameter.__new__(Parameter)  # its constructor would copy
            own._storage, own._step, own._data = shared._storage, None, shared._data
        _MIRRORS[x] = _place(x), own
    if isinstance(own, Parameter) and own.requires_grad != x.requires_grad:
        with Switch(trace=None):
            own.requires_grad = x.requires_grad
    return own


def copied(x: Any, name: str) -> Tensor:
    """A weight of our own, with the values of PyTorch's."""
    values = tensor(ours(x, name))
    return Parameter(values, x.requires_grad) if isinstance(x, torch.nn.Parameter) else values


def memory_of(x: Any) -> int:
    """A number that is the same for one of PyTorch's tensors and its views."""
    return int(x.untyped_storage()._cdata) if x.layout is torch.strided else id(x)


def has_mirror(x: Any) -> bool:
    return x in _MIRRORS


class Weights:
    """Those of some layers, and some loose ones, which are to stay on the memory that we share."""

    def __init__(self, layers: Sequence[Any], loose: Sequence[Any]) -> None:
        homes = (home for layer in layers for home in (layer._parameters, layer._buffers))
        self._homes = [(home, k, x) for home in homes for k, x in home.items() if x is not None]
        tensors = dict.fromkeys([*(x for _, _, x in self._homes), *loose])
        self._memory = [(x, x.detach()) for x in tensors]

    def share(self) -> None:
        """After `self.buffer = ...` or `weight.data = ...`, move the values back to that memory."""
        for home, name, first in self._homes:
            if (now := home.get(name)) is not first and _fits(now, first):
                first.data.copy_(now.detach())
                home[name] = first
        for x, first in self._memory:
            if x.data_ptr() != first.data_ptr() and _fits(x, first):
                x.data = first.copy_(x.detach())
            mirror(x)  # it may have been frozen

    def forget_gradients(self) -> None:
        for x, _ in self._memory:
            x.grad = None


def _fits(new: Any, old: Any) -> bool:
    return new is not None and (new.shape, new.dtype) == (old.shape, old.dtype)


def _place(x: Any) -> tuple[Any, ...]:
    return x.data_ptr(), x.shape, x.stride(), x.dtype
