"""Weights that were made outside `train`. They are put back, so that no trial inherits training."""

import copy
import gc
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import FrameType, FunctionType, ModuleType
from typing import Any

from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import array_module
from nbtensor.graph.errors import GraphError
from nbtensor.graph.scopes import LIBRARY
from nbtensor.nn.module import Module
from nbtensor.training.checkpoints.python_state import _names_in
from nbtensor.training.state import put

# The packages whose objects are looked into, beside the user's. Others could lead anywhere.
_FOLLOWED = ("builtins", "collections", "functools", "types", "nbtensor")

Found = dict[int, Any]  # tensors, and what else has a `state_dict`, by their ids


def weights_in(*roots: Any) -> Found:
    """The weights, buffers, optimisers and sessions that `roots` refer to."""
    torch = sys.modules.get("torch")
    found: Found = {}
    seen: Found = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) in seen or issubclass(kind := type(value), FrameType | ModuleType):
            continue
        seen[id(value)] = value
        if kind in (list, tuple, dict):  # a data set may have millions
            waiting += filter(gc.is_tracked, gc.get_referents(value))
            continue
        if issubclass(kind, Tensor) or (torch and issubclass(kind, torch.Tensor)):
            trained = value._storage.attached if isinstance(value, Tensor) else value.requires_grad
            own, parts = [value] if trained else [], []
        elif issubclass(kind, Module):
            own, parts = [x for _, x in value._each_tensor_once()], _parts(value)
        elif torch and issubclass(kind, torch.nn.Module):
            own, parts = [*value.parameters(), *value.buffers()], _parts(value)
        elif hasattr(kind, "load_state_dict") and _comes_from(kind, "nbtensor.", "torch.optim."):
            own, parts = [value], _parts(value)
        else:
            own, parts = [], _parts(value)
        found |= {id(x): x for x in own if not isinstance(x, Tensor) or x._data is not None}
        waiting += filter(gc.is_tracked, parts)
    return found


def _parts(value: Any) -> list[Any]:
    if (kind := type(value)) is FunctionType:
        return list(_used_by(value))
    if issubclass(kind, type):
        users = filter(is_users_class, value.__mro__)
        return [part for base in users for part in vars(base).values()]
    if _comes_from(
        kind, "nbtensor.compiler.", "nbtensor.capture.", "nbtensor.static."
    ):  # graphs hold only stand-ins
        return [getattr(value, "__wrapped__", None)]
    followed = str(kind.__module__).partition(".")[0] in _FOLLOWED or is_users_class(kind)
    return gc.get_referents(value) if followed else []


@cache
def is_users(file: str | bool | None) -> bool:
    """Whether code from this file is the user's: not ours, not Python's and not a library's."""
    if not isinstance(file, str):
        return bool(file)
    libraries = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    return not file.startswith((LIBRARY, "<frozen", *libraries))


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    in_notebook = kind.__module__ == "__main__" or module is None
    return in_notebook or is_users(getattr(module, "__file__", None))


def _comes_from(kind: type, *packages: str) -> bool:
    return any(str(base.__module__).startswith(packages) for base in kind.__mro__)


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
    if is_users(function.__code__.co_filename):
        variables, words = _names_in(function.__code__)
        for value in map(function.__globals__.get, variables):
            yield value
            if isinstance(value, ModuleType) and is_users(vars(value).get("__file__")):
                yield from map(vars(value).get, words)


def with_weights_put_back(run: Callable[[], Any], found: Found, older: Found | None) -> Any:
    """What `run` returns, with the weights that it had. `older` is what the sweep began with."""
    saved = {key: _saved(value) for key, value in found.items()}
    try:
        result = run()
        changed = [key for key, (has_changed, _) in saved.items() if has_changed()]
        if older is not None and any(
            key not in older and hasattr(found[key], "shape") for key in changed
        ):
            raise RuntimeError(
                "This trial went on with weights that an earlier trial had made, as happens with "
                "a cached model or one that takes its shapes from the first batch. Make the model "
                "inside train."
            )
        try:
            return copy.deepcopy(result) if changed else result
        except Exception as error:
            raise RuntimeError(
                "The weights that train refers to are put back after each trial, and what it "
                f"returned cannot be copied first ({error}). Return numbers or a model, or make "
                "the model inside train."
            ) from None
    finally:
        for has_changed, put_back in saved.values():
            if has_changed():
                put_back()


def _saved(x: Any) -> tuple[Callable[[], bool], Callable[[], Any]]:
    """A function that tells whether `x` may have changed since, and one that puts it back."""
    if isinstance(x, Tensor):
        old = x._storage.lend(x._data, x._step)  # copied only if it is written to
        held, equal = old.array, partial(array_module(x.device).array_equal, equal_nan=True)
        return (
            lambda: (old.array is not held or x._storage.shared) and not equal(old.array, x._data),
            lambda: put(x, old.array),
        )
    if hasattr(x, "load_state_dict"):
        try:
            state = copy.deepcopy(x.state_dict())
        except GraphError:  # a closed session, or an optimiser whose state the sessions hold
            return lambda: False, lambda: None
        return lambda: True, lambda: x.load_state_dict(state)
    values = x.detach().clone()  # PyTorch's
    same = partial(values.allclose, rtol=0, atol=0, equal_nan=True)
    return lambda: not same(x.to(values)), lambda: x.detach().copy_(values)
