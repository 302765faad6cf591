"""`npx`: the neural-network operators and the switches that go with `mx.np`."""

from importlib import import_module
from typing import Any

from nbtensor.mx.context import (
    Context,
    cpu,
    cpu_pinned,
    current_context,
    gpu,
    gpu_memory_info,
    num_gpus,
)
from nbtensor.mx.nd import files, waitall
from nbtensor.mx.np import ndarray
from nbtensor.mx.npx import operators
from nbtensor.mx.npx.operators import constraint_check, nonzero, reshape
from nbtensor.mx.util import is_np_array, is_np_shape, reset_np, set_np

__all__ = [
    "Context", "constraint_check", "cpu", "cpu_pinned", "current_context", "gpu",
    "gpu_memory_info", "image", "is_np_array", "is_np_shape", "load", "nonzero", "num_gpus",
    "random", "reset_np", "reshape", "save", "set_np", "waitall",
]  # fmt: skip
__all__ += operators.SHARED


def save(file: Any, arr: Any) -> None:
    """Write arrays to a file in MXNet's format.

    Args:
        file: The path.
        arr: An array, a list of arrays, or a dict of them by name.
    """
    several = arr.values() if isinstance(arr, dict) else arr if isinstance(arr, list) else [arr]
    if not all(isinstance(x, ndarray) for x in several):
        raise TypeError("npx.save takes an mx.np array, or a list or a dict of them.")
    files.save(file, arr)


def load(file: Any) -> Any:
    """The list, or the dict, of arrays that `save` wrote to the path `file`."""
    return files.load_as(ndarray, file)


def __getattr__(name: str) -> Any:
    if name in ("image", "random"):
        return import_module(f"{__name__}.{name}")
    if name not in operators.SHARED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = globals()[name] = operators.shared(name, operators.SHARED[name])
    return function


def __dir__() -> list[str]:
    return list(__all__)
