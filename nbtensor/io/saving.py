"""`save` and `load`: tensors, dicts of them and modules, as safetensors files."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.core.nests import unwrapped
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import CPU, Device, as_device, move
from nbtensor.graph.dtypes import as_dtype
from nbtensor.io import safetensors_files
from nbtensor.io.files import FileError, PathLike, as_path, check_version
from nbtensor.io.safetensors_files import Arrays
from nbtensor.nn.module import Module

VERSION = "1"  # of the layouts below
_VERSION_KEY, _LAYOUT_KEY = "nbtensor.version", "nbtensor.layout"
_ONLY = "tensor"  # the name of a tensor that is saved alone
_MOST_DEPTH = 32


def save(value: Any, path: PathLike) -> None:
    """Write `value` to a safetensors file. If that fails, a file that was there stays as it was.

    Args:
        value: A tensor or an array, a module or an optimiser (its `state_dict`), or a dict of any
            of these and of numbers, with text keys.
        path: The file, usually with the suffix ".safetensors".
    """
    if isinstance(value, str | os.PathLike):
        raise TypeError("save takes the value first and the path second: nbt.save(model, path).")
    write_nest(as_path(path, "save"), value, {})


def load(path: PathLike, *, device: Device | None = None) -> Any:
    """What a safetensors file holds: a dict of tensors by name, or what `save` was given.

    For a module that is its state: `model.load_state_dict(nbt.load(path))`. bfloat16 becomes
    float32, exactly. Loading runs no code and opens no other file.
    """
    place = as_device(device)

    def as_tensors(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: as_tensors(inner) for name, inner in part.items()}
        return wrap(move(np.require(part, requirements=["W", "A"]), place))

    return as_tensors(read_nest(as_path(path, "load"))[0])


def write_nest(path: Path, value: Any, metadata: dict[str, str]) -> None:
    leaves = dict(_leaves(value, ()))
    depth = max(map(len, leaves), default=1)
    for keys in leaves:
        if keys == ("__metadata__",) or (depth > 1 and any("/" in key for key in keys)):
            raise ValueError(
                f"save: the key {_shown(keys)} cannot be used. The format keeps '__metadata__' for "
                "itself, and '/' joins the keys of nested dicts. Rename it."
            )
    layout = "tensor" if not depth else "flat" if depth == 1 else "nested"
    # "format" says whose conventions the weights follow. Hugging Face's loaders ask for it.
    ours = {"format": "pt", _VERSION_KEY: VERSION, _LAYOUT_KEY: layout}
    arrays = {"/".join(keys) if keys else _ONLY: array for keys, array in leaves.items()}
    safetensors_files.write(path, arrays, ours | metadata)


def read_nest(path: Path) -> tuple[Any, dict[str, str]]:
    """An array or dicts of arrays, and the file's metadata."""
    arrays, metadata = safetensors_files.read(path)
    check_version(path, metadata.get(_VERSION_KEY, VERSION), VERSION)
    layout = metadata.get(_LAYOUT_KEY)
    if layout == "tensor" and list(arrays) == [_ONLY]:
        return arrays[_ONLY], metadata
    return _nested(path, arrays) if layout == "nested" else arrays, metadata


def _leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], NDArray[Any]]]:
    if isinstance(value, Module) and type(value).state_dict is Module.state_dict:
        value = value._named_tensors()  # the same, without a copy of every weight
    elif hasattr(value, "state_dict"):
        value = value.state_dict()
    if not isinstance(value, Mapping):
        yield keys, _as_array(value, keys)
        return
    if len(keys) >= _MOST_DEPTH:
        raise ValueError(f"save: dicts are nested over {_MOST_DEPTH} deep. Does one hold itself?")
    if keys and not value:
        raise ValueError(f"save: {_shown(keys)} holds no tensors, so would be lost. Leave it out.")
    for key, inner in value.items():
        if not isinstance(key, str):
            raise TypeError(f"save: the key {_shown((*keys, key))} is not text. Use str(key).")
        yield from _leaves(inner, (*keys, key))


def _as_array(value: Any, keys: tuple[str, ...]) -> NDArray[Any]:
    value = unwrapped(value)
    if isinstance(value, bool | int | float | np.generic | np.ndarray):
        array = np.asarray(value)
        if array.dtype.kind in "buifc":
            return array.astype(as_dtype(array.dtype), copy=False)
    elif (
        isinstance(value, Tensor) or hasattr(value, "__dlpack__") or hasattr(value, "__nbtensor__")
    ):
        tensor = value if isinstance(value, Tensor) else asarray(value)
        return np.asarray(move(tensor._values("is saved"), CPU))
    raise TypeError(
        f"save: {_shown(keys) or 'the value'} is a {type(value).__name__}"
        f"{f' of {value.dtype}' if hasattr(value, 'dtype') else ''}, but safetensors holds only "
        "numbers by name. Pass tensors, arrays, numbers or modules, alone or in a dict."
    )


def _shown(keys: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" for key in keys)


def _nested(path: Path, arrays: Arrays) -> dict[str, Any]:
    top: dict[str, Any] = {}
    for name in sorted(arrays):  # so a name comes before all that begin with it
        *outer, last = name.split("/")
        level: Any = top if len(outer) < _MOST_DEPTH else None
        for key in outer:
            level = level.setdefault(key, {}) if isinstance(level, dict) else None
        if not isinstance(level, dict):
            raise FileError(f"{path} is damaged: {name[:100]!r} has no place in its nested dicts.")
        level[last] = arrays[name]
    return top
