"""Saving and loading arrays in MXNet's own format, that of `.params` files.

A file is a list of arrays, with or without names. All numbers are little-endian.

    file    u64 0x112, u64 0, u64 count, arrays, u64 count, names (each u64 length, bytes)
    array   u32 version, i32 storage, shape, i32 device kind, i32 device, i32 dtype, values
    shape   i32 axes, i64 for each

Version 1 has no storage kind. Before it there was no version either, and sizes were u32. Version 3
is version 2 with NumPy's shapes: no axes means a scalar, where before it meant no array.
"""

import io
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nbtensor.arrays.creation import adopt
from nbtensor.graph.devices import CPU, move
from nbtensor.io.files import FileError, PathLike, as_path, other_format, replacing
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import MXNetError
from nbtensor.mx.context import cpu, device_of, gpu, num_gpus
from nbtensor.mx.nd.ndarray import NDArray

_MAGIC, _V1, _V2, _V3 = 0x112, 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DTYPES = [np.dtype(f"<{code}") for code in "f4 f8 f2 u1 i4 i1 i8 ? i2 u2 u4 u8".split()]  # noqa: SIM905
_BFLOAT16 = 12
_DENSE, _ROW_SPARSE, _CSR = 0, 1, 2  # also the number of index arrays that each has
_CPU, _GPU = 1, 2
_MOST_AXES = 32
_MOST_FILLED = 1 << 32  # bytes that the sparse arrays of one file may take up as dense ones

Values = np.ndarray[Any, Any]


class BadFile(MXNetError, FileError):
    """A file is damaged, or is not one of MXNet's."""


class Entry(NamedTuple):
    values: Values
    gpu: int | None = None  # where it was when it was saved


class _Reader:
    """Checks every length against what is left of the file before it takes any memory."""

    def __init__(self, file: BinaryIO, label: str) -> None:
        self.file, self.label = file, label
        self.size = self.left = file.seek(0, io.SEEK_END)
        self.filled = 0
        file.seek(0)

    def damaged(self, what: str) -> BadFile:
        return BadFile(
            f"{self.label} is damaged at byte {self.size - self.left:,} of {self.size:,}: {what}. "
            "Copy or download it again."
        )

    def need(self, count: int, what: str) -> None:
        if count > self.left:
            raise self.damaged(f"{what} needs {count:,} bytes, but only {self.left:,} are left")

    def take(self, count: int, what: str) -> bytearray:
        self.need(count, what)
        data = bytearray(count)
        if self.file.readinto(data) != count:  # type: ignore[attr-defined]
            raise self.damaged("it shrank as it was being read")
        self.left -= count
        return data

    def numbers(self, layout: str, what: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}"), what))

    def sizes(self, axes: int, code: str = "q") -> tuple[int, ...]:
        if not 0 <= axes <= _MOST_AXES:
            raise self.damaged(f"an array has {axes:,} axes")
        shape = self.numbers(f"{axes}{code}", "a shape")
        if min(shape, default=0) < 0 or math.prod(n or 1 for n in shape) >= 1 << 59:
            raise self.damaged(f"an array has shape {shape}")
        return shape

    def shape(self) -> tuple[int, ...]:
        return self.sizes(self.numbers("i", "a shape")[0])

    def values(self, flag: int, shape: tuple[int, ...]) -> Values:
        if flag == _BFLOAT16:  # the upper half of a float32
            halves = self.values(_DTYPES.index(np.dtype("<u2")), shape)
            return np.asarray(halves.astype(np.uint32) << 16).view(np.float32)
        if not 0 <= flag < len(_DTYPES):
            raise self.damaged(f"an array has the unknown dtype number {flag}")
        dtype = _DTYPES[flag]
        data = self.take(math.prod(shape) * dtype.itemsize, f"an array of shape {shape}")
        if dtype.kind == "b":
            return (np.frombuffer(data, np.uint8) != 0).reshape(shape)
        return np.frombuffer(data, dtype).astype(dtype.name, copy=False).reshape(shape)

    def entry(self) -> Entry:
        (version,) = self.numbers("I", "an array")
        (storage,) = self.numbers("i", "an array") if version in (_V2, _V3) else (_DENSE,)
        if storage not in (-1, _DENSE, _ROW_SPARSE, _CSR):
            raise self.damaged(f"an array has the unknown storage kind {storage}")
        stored = self.shape() if storage > _DENSE else ()
        if version in (_V1, _V2, _V3):
            (axes,) = self.numbers("i", "a shape")
            empty = axes == (-1 if version == _V3 else 0)
            shape = () if empty else self.sizes(axes)
        else:
            empty, shape = not version, self.sizes(version, "I")
        if empty:
            return Entry(np.zeros(0, np.float32))
        kind, device, flag = self.numbers("3i", "an array")
        if storage > _DENSE:
            values = self.sparse(storage, flag, stored, shape)
        else:
            values = self.values(flag, shape)
        return Entry(values, device if kind == _GPU else None)

    def sparse(
        self, storage: int, flag: int, stored: tuple[int, ...], shape: tuple[int, ...]
    ) -> Values:
        """A sparse array, with its zeros filled in."""
        specs = [(self.numbers("i", "an index")[0], self.shape()) for _ in range(storage)]
        values = self.values(flag, stored)
        indices = [self.values(*spec) for spec in specs]
        fits = bool(shape) and all(x.ndim == 1 and x.dtype.kind == "i" for x in indices)
        if fits and storage == _CSR and not values.size:
            indices, values = [np.zeros(0, int)] * 2, values.reshape(0)
        elif fits and storage == _CSR:
            starts = indices[0].astype(np.int64)
            fits = len(starts) == shape[0] + 1 and starts[0] == 0 and starts[-1] == values.size
            if fits := fits and bool((starts[1:] >= starts[:-1]).all()):
                indices[0] = np.repeat(np.arange(shape[0]), np.diff(starts))
        if not (
            fits
            and len(shape) >= storage
            and all(values.shape == (len(x), *shape[storage:]) for x in indices)
            and all(((x >= 0) & (x < n)).all() for x, n in zip(indices, shape, strict=False))
        ):
            raise self.damaged(f"the indices of a sparse array do not fit its shape, {shape}")
        self.filled += math.prod(shape) * values.itemsize
        if self.filled > _MOST_FILLED:
            raise BadFile(
                f"{self.label} holds a sparse array of shape {shape}. Sparse arrays are read as "
                f"dense ones, up to {_MOST_FILLED >> 30} GiB a file. Split it where MXNet runs."
            )
        dense = np.zeros(shape, values.dtype)
        dense[tuple(indices)] = values
        return dense

    def name(self) -> str:
        data = self.take(self.numbers("Q", "a name")[0], "a name")
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise self.damaged("a name is not text") from None


def _read_entries(file: BinaryIO, label: str) -> tuple[list[Entry], list[str]]:
    """The arrays of a file, and their names if they have any. `label` names it in errors."""
    reader = _Reader(file, label)
    start = bytes(reader.take(min(reader.left, 24), "the header"))
    if start[:8] != _MAGIC.to_bytes(8, "little"):
        what = other_format(start) or "of another kind, or damaged"
        what = "a safetensors file. Read it with nbtensor.load" if start[8:10] == b'{"' else what
        raise BadFile(f"{label} is not a file of MXNet arrays: it is {what if start else 'empty'}.")
    if len(start) < 24:
        raise reader.damaged("it ends inside its header")
    count = int.from_bytes(start[16:], "little")
    reader.need(4 * count, f"a list of {count:,} arrays")
    entries = [reader.entry() for _ in range(count)]
    (named,) = reader.numbers("Q", "the list of names")
    if named not in (0, count):
        raise reader.damaged(f"it has {count:,} arrays but {named:,} names")
    return entries, [reader.name() for _ in range(named)]


def _write_entries(
    file: BinaryIO, entries: Sequence[Entry], names: Sequence[str], *, numpy: bool
) -> None:
    """Write version 2, or for `numpy` arrays version 3. MXNet reads each only in its own mode."""
    file.write(struct.pack("<3Q", _MAGIC, 0, len(entries)))
    for values, number in entries:
        dtype = values.dtype.newbyteorder("<")
        if dtype not in _DTYPES:
            raise MXNetError(f"MXNet's files cannot hold {values.dtype}. Use nbtensor.save.")
        shape = values.shape if numpy else values.shape or (1,)
        place = (_CPU, 0) if number is None else (_GPU, number)
        head = _V3 if numpy else _V2, _DENSE, len(shape), *shape, *place, _DTYPES.index(dtype)
        file.write(struct.pack(f"<I2i{len(shape)}q3i", *head))
        file.write(np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data)
    file.write(struct.pack("<Q", len(names)))
    for name in names:
        text = name.encode()
        file.write(struct.pack("<Q", len(text)) + text)


class _NotThere(MXNetError, FileNotFoundError):
    """MXNet raises the first, and Python programs expect the second."""


def refused(fault: OSError, what: str) -> MXNetError:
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
            _write_entries(file, entries, names, numpy=numpy)
    except OSError as fault:
        raise refused(fault, f"write {path}") from None


def _gpu_of(array: BaseArray) -> int | None:
    return array._ctx.device_id if array._ctx.device_type == "gpu" else None


def read(file: BinaryIO, label: str, kind: type[BaseArray] = NDArray) -> Any:
    """The list or the dict in an open file, as arrays of this kind."""
    entries, names = _read_entries(file, label)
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
        raise refused(fault, f"read {path}") from None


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
