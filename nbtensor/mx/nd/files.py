"""Saving and loading arrays in MXNet's own format, that of `.params` files."""

import io
from collections.abc import Mapping
from typing import Any, BinaryIO

from nbtensor.arrays.creation import adopt
from nbtensor.graph.devices import CPU, move
from nbtensor.io.files import PathLike, as_path, replacing
from nbtensor.mx import file_format
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import MXNetError
from nbtensor.mx.context import cpu, device_of, gpu, num_gpus
from nbtensor.mx.file_format import Entry
from nbtensor.mx.nd.ndarray import NDArray

__all__ = ["load", "load_frombuffer", "save"]


class _NotThere(MXNetError, FileNotFoundError):
    """MXNet raises the first, and Python programs expect the second."""


def _refused(fault: OSError, what: str) -> MXNetError:
    kind = _NotThere if isinstance(fault, FileNotFoundError) else MXNetError
    return kind(f"Cannot {what}: {fault.strerror or fault}.")


def save(fname: PathLike, data: Any) -> None:
    """Write a file that MXNet can read. If that fails, a file that was there stays as it was.

    Args:
        fname: The file.
        data: An array, a list of arrays, or a dict of them with text keys.
    """
    path = as_path(fname, "nd.save")
    names = list(data) if isinstance(data, Mapping) else []
    arrays = list(data.values()) if isinstance(data, Mapping) else data
    arrays = [arrays] if isinstance(arrays, BaseArray) else arrays
    if not isinstance(arrays, list | tuple):
        raise ValueError(f"save takes an array, a list or a dict, not a {type(data).__name__}.")
    odd = [x for x in arrays if not isinstance(x, BaseArray)]
    if odd := odd + [name for name in names if not isinstance(name, str)]:
        raise TypeError(
            f"save takes MXNet arrays, with text keys if in a dict, but got a "
            f"{type(odd[0]).__name__}. Convert data with nd.array(data), and a key with str(key)."
        )
    entries = [Entry(move(x._tensor._values("is saved"), CPU), _gpu_of(x)) for x in arrays]
    numpy = any(type(x) is not NDArray for x in arrays)
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            file_format.write(file, entries, names, numpy=numpy)
    except OSError as fault:
        raise _refused(fault, f"write {path}") from None


def _gpu_of(array: BaseArray) -> int | None:
    return array._ctx.device_id if array._ctx.device_type == "gpu" else None


def read(file: BinaryIO, label: str, kind: type[BaseArray] = NDArray) -> Any:
    """The list or the dict in an open file, as arrays of this kind."""
    entries, names = file_format.read(file, label)
    count = num_gpus() if any(entry.gpu is not None for entry in entries) else 0
    arrays = []
    for values, number in entries:
        ctx = gpu(number) if number is not None and 0 <= number < count else cpu()
        values = values.reshape(values.shape or 1) if kind is NDArray else values
        arrays.append(kind._wrap(adopt(move(values, device_of(ctx))), ctx))
    return dict(zip(names, arrays, strict=True)) if names else arrays


def load_as(kind: type[BaseArray], fname: PathLike) -> Any:
    """`load`, for either kind of array. Only `mx.np`'s can be scalars."""
    path = as_path(fname, "nd.load")
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise MXNetError(f"{path} is a folder or a device. Give the name of a file.")
        with path.open("rb") as file:
            return read(file, str(path), kind)
    except OSError as fault:
        raise _refused(fault, f"read {path}") from None


def load(fname: PathLike) -> Any:
    """The list or the dict of arrays in a file from any version of MXNet. It runs no code.

    An array goes back to its GPU if that is there. A sparse one becomes dense.
    """
    return load_as(NDArray, fname)


def load_frombuffer(buf: bytes) -> Any:
    """`load`, from the bytes of a file."""
    if not isinstance(buf, bytes | bytearray | memoryview):
        raise TypeError(f"load_frombuffer takes bytes, not a {type(buf).__name__}.")
    return read(io.BytesIO(buf), "The buffer")
