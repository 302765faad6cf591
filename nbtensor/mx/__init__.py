"""MXNet 1.9's interface on nbtensor's tensors, so that programs written for it run again."""

from importlib import import_module
from typing import Any

from nbtensor.mx.base import MXNetError
from nbtensor.mx.context import Context, cpu, cpu_pinned, cpu_shared, current_context, gpu

__version__ = "1.9.1"  # the release whose behaviour this is; programs test for it

# Both tables load on first use. A submodule: the name that users write, and the module behind it.
_SUBMODULES = {
    "autograd": "autograd",
    "base": "base",
    "context": "context",
    "gluon": "gluon",
    "init": "initializer",
    "initializer": "initializer",
    "lr_scheduler": "lr_scheduler",
    "nd": "nd",
    "ndarray": "nd",
    "optimizer": "optimizer",
    "random": "random",
    "rnd": "random",
}
# Any other name, and the module that has it.
_LAZY: dict[str, str] = {}

__all__ = [
    "Context",
    "MXNetError",
    "cpu",
    "cpu_pinned",
    "cpu_shared",
    "current_context",
    "gpu",
]
__all__ += [*_SUBMODULES, *_LAZY]  # noqa: PLE0604


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        value: Any = import_module(f"nbtensor.mx.{_SUBMODULES[name]}")
    elif name in _LAZY:
        value = getattr(import_module(f"nbtensor.mx.{_LAZY[name]}"), name)
    else:
        raise AttributeError(f"module 'nbtensor.mx' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
