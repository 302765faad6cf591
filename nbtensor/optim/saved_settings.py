"""An optimiser's settings as tensors, which is all that a `state_dict` and its file can hold.

A float or a tuple of floats is float64. Any other value is JSON in a vector of bytes. Arrays inside
it are saved beside it, and the JSON has their names. docs/optim.md describes the format.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray, tensor
from nbtensor.core.tensor import Tensor
from nbtensor.optim import schedules

_CODE = {"code": None}  # in the place of a function, or of another object that is not data
_SEQUENCES = {kind.__name__: kind for kind in (tuple, list, set)}


class _NotData(Exception):
    pass


def encoded(key: str, value: Any, params: Sequence[Tensor]) -> dict[str, Tensor]:
    """The entries of a `state_dict` for one setting: `key`, and one for each array in it."""
    numbers = value if type(value) is tuple else (value,)
    kind = Real if key.endswith(".lr") else float | np.floating  # as in `optimizer.lr = 0`
    if numbers and all(isinstance(number, kind) for number in numbers):
        return {key: tensor(value, np.float64)}
    places = {id(param): place for place, param in enumerate(params)}
    arrays: dict[str, Tensor] = {}

    def plain(x: Any) -> Any:
        x = x.item() if isinstance(x, np.generic) else x
        if type(x) in (bool, int, float, str, type(None)):
            return x
        if id(x) in places:
            return {"param": places[id(x)]}
        if isinstance(x, Tensor | np.ndarray) and x.dtype.kind in "buif":
            if isinstance(x, Tensor) and x.requires_grad:  # another's, such as a model's weight
                raise _NotData
            arrays[name := f"array.{key}.{len(arrays)}"] = tensor(x)
            return {"tensor" if isinstance(x, Tensor) else "ndarray": name}
        if type(x) in _SEQUENCES.values():
            return {type(x).__name__: list(map(plain, x))}
        if type(x) in (dict, defaultdict):
            return {"dict": [[plain(name), plain(item)] for name, item in x.items()]}
        if type(x).__module__ == schedules.__name__:
            return {"schedule": [type(x).__name__, plain(vars(x))]}
        raise _NotData

    try:
        data = plain(value)
    except (_NotData, RecursionError):
        data, arrays = _CODE, {}
    return {key: tensor(np.frombuffer(json.dumps(data).encode(), np.uint8)), **arrays}


def decoded(key: str, state: Mapping[str, Any], present: Any, params: Sequence[Tensor]) -> Any:
    """The setting that `state` holds under `key`; `present` itself if that is the same.

    Raises ValueError, with words that follow the key, if it cannot be had.
    """
    saved, own = asarray(state[key], np.float64).tolist(), encoded(key, present, params)
    if asarray(state[key]).dtype.kind == "f" or not isinstance(saved, list):
        return tuple(saved) if isinstance(saved, list) else saved

    def made(x: Any) -> Any:
        if not isinstance(x, dict):
            return x
        ((kind, inside),) = x.items()
        if kind == "param":
            return params[inside]
        if kind == "tensor":
            like = own.get(inside, params[0])
            return tensor(state[inside], device=like.device)
        if kind == "ndarray":
            return asarray(state[inside]).numpy()
        if kind == "dict":
            return {made(name): made(item) for name, item in inside}
        if kind == "schedule":
            return schedules.BUILT_IN[inside[0]](**made(inside[1]))
        return _SEQUENCES[kind](map(made, inside))

    same = own[key].tolist() == saved
    if same and len(own) == 1:  # compiled code takes a new object for a change
        return present
    try:
        data = json.loads(bytes(map(int, saved)))
        value = None if data == _CODE else made(data)
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        raise ValueError("is damaged") from None
    if data == _CODE:
        raise ValueError(f"was a function or another object of your own, but is {present!r} here")
    if type(present) is defaultdict and type(value) is dict:
        return defaultdict(present.default_factory, value)
    return value
