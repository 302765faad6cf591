"""The table of operators, and how the settings of a call reach one."""

import ast
import functools
from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

# By name in `nd`. A dot sets a name in a submodule, as in "linalg.gemm".
OPERATORS: dict[str, Callable[..., Any]] = {}

# Settings that tuned MXNet's engine, or named a symbol. None of them changes a result.
_IGNORED = frozenset(
    {"name", "attr", "cudnn_off", "cudnn_tune", "workspace", "forward_stype", "num_args"}
)


def operator(*names: str) -> Callable[[_F], _F]:
    """Enter a function in the table under these names; by default, under its own."""

    def enter(function: _F) -> _F:
        for name in names or (function.__name__,):
            OPERATORS[name] = function
        return function

    return enter


def understood(settings: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a call, as an operator takes them."""
    return {
        k: _parsed(v) if type(v) is str else v for k, v in settings.items() if k not in _IGNORED
    }


@functools.lru_cache(256)
def _parsed(text: str) -> Any:
    """MXNet's engine gets every setting as text, so "(3, 3)" and "false" serve as their values."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text  # a name, such as "relu"
