"""`mx.np`: MXNet's NumPy-like interface. Its arrays are float32 by default, and can be recorded."""

import builtins
from types import ModuleType
from typing import Any

import numpy

from nbtensor.mx.np import creation, elementwise, fallback, linalg, random, reductions, shaping
from nbtensor.mx.np.multiarray import ndarray


def _functions_of(module: ModuleType) -> dict[str, Any]:
    """The public functions that a module defines itself."""
    return {
        name: value
        for name, value in vars(module).items()
        if name[0] != "_" and callable(value) and value.__module__ == module.__name__
    }


_NAMES: dict[str, Any] = fallback.FUNCTIONS | elementwise.FUNCTIONS
_NAMES |= reductions.FUNCTIONS | shaping.FUNCTIONS
for _module in (creation, elementwise, reductions, shaping):
    _NAMES |= _functions_of(_module)
_SYNONYMS = {
    "amax": "max",
    "amin": "min",
    "may_share_memory": "shares_memory",
    "product": "prod",
    "round": "around",
    "round_": "around",
    "row_stack": "vstack",
    "sometrue": "any",
}
_NAMES |= {name: _NAMES[usual] for name, usual in _SYNONYMS.items()}

_OF_NUMPY = "bool_ e finfo float16 float32 float64 inf int8 int32 int64 nan newaxis pi uint8"
_NAMES |= {name: getattr(numpy, name) for name in _OF_NUMPY.split()}
_NAMES |= {"NAN": numpy.nan, "NaN": numpy.nan, "NINF": -numpy.inf, "PINF": numpy.inf}
_NAMES |= {"NZERO": -0.0, "PZERO": 0.0, "bool": builtins.bool}

__all__ = ["linalg", "ndarray", "random"]
__all__ += _NAMES


def __getattr__(name: str) -> Any:
    elsewhere = " Use NumPy's on x.asnumpy()." if hasattr(numpy, name) else ""
    raise AttributeError(f"mx.np has no attribute {name!r}, as MXNet 1.9 had none.{elsewhere}")


def __dir__() -> list[str]:
    return list(__all__)


globals().update(_NAMES)  # last, as `max`, `sum` and `bool` are among them
