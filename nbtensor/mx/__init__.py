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
    "engine": "engine",
    "gluon": "gluon",
    "image": "image",
    "img": "image",
    "init": "initializer",
    "initializer": "initializer",
    "io": "io",
    "lr_scheduler": "lr_scheduler",
    "metric": "metric",
    "nd": "nd",
    "ndarray": "nd",
    "np": "np",
    "npx": "npx",
    "numpy": "np",
    "numpy_extension": "npx",
    "optimizer": "optimizer",
    "profiler": "profiler",
    "random": "random",
    "rnd": "random",
    "runtime": "runtime",
    "test_utils": "test_utils",
    "util": "util",
}
# Any other name, and the module that has it.
_LAZY = {
    "install": "importing",
    "is_np_array": "util",
    "is_np_shape": "util",
    "np_array": "util",
    "np_shape": "util",
    "set_np_shape": "util",
    "use_np": "util",
    "use_np_array": "util",
    "use_np_shape": "util",
}

__all__ = [
    "Context",
    "MXNetError",
    "cpu",
    "cpu_pinned",
    "cpu_shared",
    "current_context",
    "gpu",
]
__all__ += [*_SUBMODULES, *_LAZY]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        value: Any = import_module(f"nbtensor.mx.{_SUBMODULES[name]}")
    elif name in _LAZY:
        value = getattr(import_module(f"nbtensor.mx.{_LAZY[name]}"), name)
    elif name in ("load_ipython_extension", "unload_ipython_extension"):
        value = getattr(import_module("nbtensor.mx.importing"), name)
    else:
        value = import_module("nbtensor.mx.unsupported").top_level(name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
