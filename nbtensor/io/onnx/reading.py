"""Reading an ONNX file that may be damaged or hostile.

Every size that a file claims is checked against the bytes that are there before any memory is set
aside for it. The only other files that are opened are plain ones inside the model's folder.
"""

import math
import os
import stat
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import ModelProto, SparseTensorProto, TensorProto

from nbtensor.io.files import AGAIN, FileError, check_is_file, other_format
from nbtensor.io.onnx import wire

MOST_BYTES = 2**31 - 1  # in one file: protobuf's own limit
_MOST_SPARSE = 2**28  # elements that a sparse tensor may stand for
_MOST_REUSE = 4  # times that the tensors may read their data files over, as tied weights do
_MOST_FIELDS = 100_000  # of the model itself, which are walked just to say what is wrong
_READABLE = (
    "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE "
    "COMPLEX64 COMPLEX128"
)


class Damage(Exception):
    """What is wrong with a file, worded to follow its name."""


def read(path: Path) -> tuple[ModelProto, dict[str, NDArray[Any]]]:
    """The model, with every tensor of the size that it claims, and its large weights by name.

    Those are read straight into their arrays, and the model has only their names and shapes.
    """
    check_is_file(path, "an .onnx file")
    with path.open("rb") as file:
        outside = _ExternalData(path, file)
        try:
            model = _parsed(file, outside)
            tensors = list(_tensors(model))
            places = {id(each): outside.place(each) for each in tensors if _is_external(each)}
            for tensor in tensors:
                if not _is_external(tensor):
                    _check_size(tensor)
            weights: dict[str, NDArray[Any]] = {}
            for graph in (*(info.algorithm for info in model.training_info), model.graph):
                for tensor in graph.initializer:
                    weights.pop(tensor.name, None)
                    if id(tensor) in places and tensor.data_type != TensorProto.BFLOAT16:
                        kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                        data = outside.read(*places.pop(id(tensor))).view(kind.newbyteorder("<"))
                        weights[tensor.name] = data.astype(kind, copy=False).reshape(tensor.dims)
            for tensor in tensors:
                if id(tensor) in places:
                    tensor.raw_data = outside.read(*places[id(tensor)]).tobytes()
                    tensor.ClearField("data_location")
                    tensor.ClearField("external_data")
        except Damage as damage:
            raise FileError(f"{path} {damage}.") from None
    return model, weights


def _parsed(file: BinaryIO, outside: "_ExternalData") -> ModelProto:
    size = os.fstat(file.fileno()).st_size
    start = file.read(32)
    if not start:
        raise Damage(f"is empty. {AGAIN}")
    # This comes first, as the length that such a file begins with may well begin with an 8.
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < size:
        raise Damage("is not an ONNX file, but a safetensors file. Read it with nbt.load")
    if start[0] != 8:  # a model begins with field 1, its version
        words = other_format(start)
        raise Damage(
            f"is not an ONNX file, but {words}"
            if words
            else f"is not an ONNX file: it begins with {start[:16]!r}"
        )
    if size > MOST_BYTES:
        raise Damage(f"has {size:,} bytes, over the 2 GB that one ONNX file can hold")
    if (claimed := _claimed_size(file, size)) > MOST_BYTES:
        raise Damage(f"is damaged: it has {size:,} bytes, but claims {claimed:,}")
    if claimed > size:
        raise Damage(f"is cut off: it has {size:,} bytes, but claims {claimed:,}. {AGAIN}")
    try:
        model = ModelProto.FromString(wire.without_weights(file, size, outside.stand_in))
    except (DecodeError, UnicodeError):
        raise Damage("is damaged: its protobuf cannot be read") from None
    if not model.HasField("graph") or not model.opset_import:
        lacking = "opset" if model.HasField("graph") else "graph"
        raise Damage(f"is cut off, or is not a whole model: it has no {lacking}. {AGAIN}")
    return model


def _claimed_size(file: BinaryIO, size: int) -> int:
    """Where the outermost fields say that the file ends."""
    end = 0
    for _ in range(_MOST_FIELDS):
        if end >= size:
            break
        file.seek(end)
        kind = wire.read_varint(file) & 7
        if kind not in (0, 2):  # a number, or a length and so many bytes: a model has no others
            break
        short, value = file.tell() == size, wire.read_varint(file)
        end = file.tell() + short + (value if kind == 2 else 0)
    return end


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor, wherever it is: in attributes, subgraphs, functions and so on."""
    waiting: list[Any] = [model]
    while waiting:
        message = waiting.pop()
        if isinstance(message, TensorProto):
            yield message
            continue
        if isinstance(message, SparseTensorProto) and _count(message) > _MOST_SPARSE:
            raise Damage(f"has a sparse tensor of shape {tuple(message.dims)}, which is too large")
        for field, value in message.ListFields():
            if field.message_type is not None and not isinstance(value, onnx.TypeProto):
                waiting += [value] if hasattr(value, "ListFields") else value


def _is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _shown(tensor: TensorProto) -> str:
    return f"the tensor {tensor.name[:100]!r} of shape {tuple(tensor.dims[:64])}"


def _count(tensor: Any) -> int:
    dims = tensor.dims
    if len(dims) > 64 or min(dims, default=0) < 0 or math.prod(filter(None, dims)) > 2**56:
        raise Damage(f"is damaged: it claims a tensor of shape {tuple(dims[:64])}")
    return math.prod(dims)


def _item_size(tensor: TensorProto) -> int:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise Damage(f"is damaged: {_shown(tensor)} has the unknown type {tensor.data_type}")
    name = TensorProto.DataType.Name(tensor.data_type)
    if name not in _READABLE.split():
        raise Damage(f"holds {tensor.name[:100]!r} as {name}, a dtype that nbtensor lacks")
    if name == "BFLOAT16":
        return 2
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _check_size(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.STRING and len(tensor.string_data) == _count(tensor) > 0:
        return  # the names of a classifier's classes. The importer refuses any other text.
    count, item = _count(tensor), _item_size(tensor)
    if tensor.HasField("raw_data"):
        held, unit, count = len(tensor.raw_data), "bytes", count * item
    else:
        field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
        held, unit = len(getattr(tensor, field)), "numbers"
        count *= 2 if tensor.data_type in (TensorProto.COMPLEX64, TensorProto.COMPLEX128) else 1
    if held != count:
        raise Damage(f"is damaged: {_shown(tensor)} needs {count:,} {unit}, but has {held:,}")


class _ExternalData:
    """The files beside a model that hold its large tensors. Its own file counts as one."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._folder, self._own_path, self._own_file = path.parent.resolve(), path, file
        self._own_name = os.urandom(16).hex()  # which no file can claim
        self._left: dict[Path, int] = {}  # bytes that may still be read

    def stand_in(self, offset: int, length: int) -> bytes:
        """The fields by which a tensor points to these bytes of the model's own file."""
        tensor = TensorProto(data_location=TensorProto.EXTERNAL)
        for key, value in {"location": self._own_name, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor.SerializeToString()

    def read(self, path: Path, offset: int, length: int) -> NDArray[np.uint8]:
        # The model's file stays open, in case another takes its name meanwhile.
        with nullcontext(self._own_file) if path is self._own_path else path.open("rb") as file:
            file.seek(offset)
            data = np.fromfile(file, np.uint8, length)
        if len(data) < length:
            raise Damage("shrank as it was being read")
        return data

    def place(self, tensor: TensorProto) -> tuple[Path, int, int]:
        """The file, offset and length of the tensor's bytes."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        name = entries.get("location", "")
        path, size = self._file(name)
        needed = _count(tensor) * _item_size(tensor)
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        except ValueError:
            offset = length = -1
        if offset < 0 or length != needed:
            raise Damage(f"is damaged: the offset or length of {_shown(tensor)} does not fit it")
        if offset + length > size:
            raise Damage(
                f"needs {offset + length:,} bytes of {name!r}, which is cut off: it has {size:,}. "
                f"{AGAIN}"
            )
        self._left[path] = self._left.get(path, _MOST_REUSE * size) - length
        if self._left[path] < 0:
            raise Damage(f"is damaged: its tensors claim the bytes of {name!r} many times over")
        return path, offset, length

    def _file(self, name: str) -> tuple[Path, int]:
        if name == self._own_name:
            return self._own_path, os.fstat(self._own_file.fileno()).st_size
        outside = Damage(
            f"keeps data in {name[:200]!r}, which leads outside the model's folder. nbtensor does "
            "not read there. Put the data file itself, not a link to it, beside the model"
        )
        # The name is judged first, so that no look is taken elsewhere, as at a network share.
        if not isinstance(name, str) or (parsed := PureWindowsPath(name)).anchor:
            raise outside
        if ".." in parsed.parts:
            raise outside
        try:
            path = (self._folder / name).resolve()
            if not path.is_relative_to(self._folder):
                raise outside
            status = path.stat()
        except (OSError, ValueError, RuntimeError):  # the last two: a NUL, and links in a ring
            raise Damage(
                f"keeps data in {name[:200]!r}, which is missing. Put that file beside the model"
            ) from None
        if not stat.S_ISREG(status.st_mode):
            raise Damage(f"keeps data in {name[:200]!r}, which is a folder or a device")
        return path, status.st_size
