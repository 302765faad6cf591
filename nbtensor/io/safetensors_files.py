"""Arrays by name, to and from safetensors files.

The safetensors library checks and reads them. This adds bfloat16, which NumPy lacks, and says in
plain words what is wrong with a file that the library refuses.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.graph.errors import DTypeError
from nbtensor.io.files import (
    AGAIN,
    FileError,
    check_is_file,
    other_format,
    replacing,
    with_plain_booleans,
)

Arrays = dict[str, NDArray[Any]]

_LENGTH = 8  # bytes, which say how long the header is
_MOST_HEADER = 100_000_000  # bytes: the format's own limit
_MOST_EXPLAINED = 8_000_000  # bytes of a bad header that are parsed just to say what is wrong
_READABLE = "BOOL U8 I8 U16 I16 U32 I32 U64 I64 F16 BF16 F32 F64 C64"


def write(path: Path, arrays: Mapping[str, NDArray[Any]], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    for name, array in arrays.items():
        if array.dtype == np.complex128:
            raise DTypeError(
                f"{name!r} is complex128, which safetensors cannot hold. Save it as complex64, or "
                "as its real and imaginary parts."
            )
    # The library writes an array's memory as it lies, whatever its strides.
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with replacing(path) as draft:
        try:
            save_file(packed, str(draft), metadata)
        except SafetensorError as error:
            raise OSError(f"{path} could not be written, and is as it was: {error}") from None


def read(path: Path) -> tuple[Arrays, dict[str, str]]:
    """The arrays, with bfloat16 as float32, and the metadata."""
    from safetensors import SafetensorError, safe_open

    check_is_file(path, "a .safetensors file")
    path.open("rb").close()  # the library takes any failure to open for a missing file
    try:
        # By default it maps the file, whose pages then stay in memory beside their copies.
        with safe_open(str(path), framework="numpy", backend="pread") as file:
            names = file.keys()
            kinds = {name: file.get_slice(name).get_dtype() for name in names}
            _check_kinds(path, kinds)
            widened = _bfloat16(path) if "BF16" in kinds.values() else {}
            arrays = {
                name: widened[name]
                if name in widened
                else with_plain_booleans(file.get_tensor(name))
                for name in names
            }
            return arrays, file.metadata() or {}
    except FileError:
        raise
    except (SafetensorError, ValueError, OverflowError) as error:
        raise FileError(f"{path} {_what_is_wrong(path, error)}.") from None


def _check_kinds(path: Path, kinds: dict[str, str]) -> None:
    for name, kind in kinds.items():
        if kind not in _READABLE.split():
            raise FileError(
                f"{path} holds {name!r} as {kind}, a dtype that nbtensor lacks. Convert it to "
                "float32 with the program that wrote it."
            )


def _bfloat16(path: Path) -> Arrays:
    """The bfloat16 arrays of a sound file. Each value is the upper half of a float32."""
    arrays = {}
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH), "little")
        for name, entry in _entries(file.read(length)).items():
            if entry["dtype"] == "BF16":
                start, end = entry["data_offsets"]
                file.seek(_LENGTH + length + start)
                bits = np.frombuffer(file.read(end - start), "<u2").astype(np.uint32)
                bits <<= 16
                arrays[name] = bits.view(np.float32).reshape(entry["shape"])
    return arrays


def _entries(header: bytes) -> dict[str, Any]:
    return {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}


def _what_is_wrong(path: Path, error: Exception) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_LENGTH + _MOST_EXPLAINED)
    if not size:
        return f"is empty. {AGAIN}"
    if start[_LENGTH : _LENGTH + 1] != b"{":
        if words := other_format(start):
            return f"is not a safetensors file, but {words}"
        if size <= _LENGTH:
            return f"is cut off: it has only {size} bytes. {AGAIN}"
        return f"is not a safetensors file: it begins with {start[:16]!r}"
    length = int.from_bytes(start[:_LENGTH], "little")
    if length > _MOST_HEADER:
        return f"is damaged: it claims a header of {length:,} bytes, over the limit of 100 MB"
    if _LENGTH + length > size:
        return f"is cut off: it has {size:,} bytes, but its header alone takes {length:,}. {AGAIN}"
    try:
        entries = _entries(start[_LENGTH : _LENGTH + length]).values()
        claimed = _LENGTH + length + max((int(e["data_offsets"][1]) for e in entries), default=0)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        claimed = size
    if claimed > size:
        return f"is cut off: it has {size:,} bytes, but its header claims {claimed:,}. {AGAIN}"
    if claimed < size:
        return f"is damaged: it has {size:,} bytes, but its header claims only {claimed:,}"
    return f"is damaged: its header makes no sense ({str(error)[:200]})"
