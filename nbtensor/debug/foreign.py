"""Telling PyTorch's objects, which imports nothing, and handing its tensors to our views."""

import sys
from typing import Any

from nbtensor.debug.probe.structures import leaves_in, map_tensors


def has_pytorch() -> bool:
    """Whether the program has imported it."""
    return hasattr(sys.modules.get("torch"), "compiler")  # which comes near the end of that import


def pytorch_types() -> tuple[Any, Any]:
    """Its tensor and its module. If it is not loaded, types that nothing has."""
    torch: Any = sys.modules.get("torch")
    return (torch.Tensor, torch.nn.Module) if has_pytorch() else (_Nothing, _Nothing)


def is_pytorch(value: Any) -> bool:
    """Whether it is a tensor or a module of PyTorch, or a nest that holds one."""
    return any(issubclass(type(leaf), pytorch_types()) for leaf in leaves_in(value))


def as_ours(value: Any) -> Any:
    """With a tensor of ours, that has the same values and the same past, for each of PyTorch's."""
    if not is_pytorch(value):
        return value
    from nbtensor.pytorch.seeing import nodes

    return map_tensors(nodes.as_ours, value, kind=pytorch_types()[0])


class _Nothing:
    pass
